"""Which axes of the inputs change together, as the original itself shows by running or failing."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from kettle.records.guard import Axis, Group

# The work of a call with these axes at this size; None if it is refused or too large.
Attempt = Callable[[Sequence[Axis], int], float | None]

_MOST_ATTEMPTS = 120  # for each size


def find_groups(
    shapes: Sequence[Sequence[int]],
    free: Sequence[Sequence[Axis]],
    attempt: Attempt,
    *,
    may_grow: bool,
) -> list[Group]:
    """Each of `free` is an axis, with the same one of the inputs that are the same tensor."""
    by_size: dict[int, list[Sequence[Axis]]] = defaultdict(list)
    for axes in free:
        by_size[shapes[axes[0][0]][axes[0][1]]].append(axes)
    likely, unions = [], []
    for size, candidates in by_size.items():
        sizes = [size + 1 + (size == 1), 2 * size] * may_grow + [size - 1, size // 2]
        sizes = [each for each in dict.fromkeys(sizes) if each > 1]

        def runs(axes: Sequence[Axis], sizes: list[int] = sizes) -> bool:
            return any(attempt(axes, each) is not None for each in sizes)

        groups = _merged(list(_smallest(candidates, runs)), shapes)
        likely += [(axes, size) for axes in groups]
        # What the original broadcasts, a kernel may want to have the same size.
        for pair in itertools.combinations(groups, 2):
            if _in_other_tensors(*pair) and pair[0][0][1] == pair[1][0][1]:
                unions.append((sorted(pair[0] + pair[1]), size))
    likely.sort(key=lambda each: (each[0][0][1] == len(shapes[each[0][0][0]]) - 1, each[0]))
    return [
        Group(axes=tuple(axes), size=size, work=_growth(axes, size, attempt, may_grow))
        for axes, size in likely + unions
    ]


def _smallest(
    candidates: Sequence[Sequence[Axis]], runs: Callable[[Sequence[Axis]], bool]
) -> Iterator[list[Axis]]:
    left, attempts = list(candidates), 0
    for count in range(1, len(candidates) + 1):
        for chosen in itertools.combinations(left, count):
            axes = sorted(itertools.chain(*chosen))
            is_last = len(chosen) == len(left)
            if all(each in left for each in chosen) and (attempts < _MOST_ATTEMPTS or is_last):
                attempts += 1
                if runs(axes):
                    left = [each for each in left if each not in chosen]
                    yield axes
            elif attempts >= _MOST_ATTEMPTS:
                break


def _merged(groups: list[list[Axis]], shapes: Sequence[Sequence[int]]) -> list[list[Axis]]:
    """The batch of a query and that of a key are one dimension, even if nothing combines them."""

    def place(axes: list[Axis]) -> tuple[int, int]:
        return len(shapes[axes[0][0]]), axes[0][1]

    merged: list[list[Axis]] = []
    for axes in groups:
        alike = (m for m in merged if place(m) == place(axes) and _in_other_tensors(m, axes))
        if found := next(alike, None):
            found += axes
        else:
            merged.append(axes)
    return merged


def _in_other_tensors(first: Sequence[Axis], second: Sequence[Axis]) -> bool:
    return {tensor for tensor, _ in first}.isdisjoint(tensor for tensor, _ in second)


def _growth(
    axes: Sequence[Axis], size: int, attempt: Attempt, may_grow: bool
) -> tuple[float, float, float]:
    """The parabola through the work at three sizes: larger ones if they run, else smaller ones."""
    one = attempt(axes, size) or 1.0
    for step in (size, -(size // 4)) if may_grow else ():
        third = step and attempt(axes, size + 2 * step)
        if third and (second := attempt(axes, size + step)):
            apart = step / size
            square = max((third - 2 * second + one) / (2 * apart**2), 0)
            linear = max((second - one) / apart - (2 + apart) * square, 0)
            return max(one - linear - square, 0), linear, square
    return 0, 0, one
