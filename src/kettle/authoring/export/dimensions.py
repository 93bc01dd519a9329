"""Which dimensions of a case may vary, and how far: each alone first, and then all together."""

import math
import string
from collections.abc import Awaitable, Callable, Mapping, Sequence

from kettle.authoring.export.ladder import Ladder, largest_within, power_below, work_at
from kettle.records.guard import Axis, Case, Dimension, Group, GuardedTensor

Shapes = list[list[int]]  # one for each input
Trial = list[Shapes]
# Has the judge try these in order. It stops after the first on which the kernel fails.
Judge = Callable[[Sequence[Trial]], Awaitable[list[bool]]]

Point = tuple[int, ...]  # a size for each dimension

_MOST_DIMENSIONS = 4


async def widened(case: Case, groups: Sequence[Group], budget: float, judge: Judge) -> Case:
    """`budget` is the most work that a trial may be, unless the case itself is near that."""
    found: list[Ladder] = []
    waiting = list(groups)
    while waiting and len(found) < _MOST_DIMENSIONS:
        ladders: list[Ladder] = []
        for group in list(waiting):
            if _overlaps(group, found):
                waiting.remove(group)
            elif not _overlaps(group, ladders) and len(found + ladders) < _MOST_DIMENSIONS:
                waiting.remove(group)
                ladders.append(Ladder(group, largest_within(group, budget)))
        await _climb(case, ladders, judge)
        found += [ladder for ladder in ladders if ladder.dimension]
    is_narrowed = False
    while len(found) > 1:
        if points := await _together(case, found, budget, judge):
            return _with_dimensions(case, found, points)
        if is_narrowed:
            found.pop()
        for ladder in found if not is_narrowed else ():  # a far corner may be all that fails
            ladder.narrow()
        is_narrowed = True
    return _with_dimensions(case, found, [])


async def widened_at_once(case: Case, groups: Sequence[Group], judge: Judge) -> Case | None:
    """For a kernel whose own tests cover all sizes, so that only the original is in question.

    Its dimensions are tried together, and get no upper limit. None if it fails at any size above 1.
    """
    found: list[Ladder] = []
    for group in groups:
        if not _overlaps(group, found):
            found.append(Ladder(group, group.size, passed=[group.size]))
    chosen, count = [ladder.group for ladder in found], len(found)
    own = tuple(group.size for group in chosen)
    odd = tuple((size + 2 * index + 1) | 1 for index, size in enumerate(own))
    trials = [[own, odd, (2,) * count, (7, 3, 5, 2, *own[4:])[:count]], [(1,) * count]]
    outcomes = await judge([[_shapes_at(case, chosen, point) for point in t] for t in trials])
    if not outcomes[0]:
        return None
    wide = _with_dimensions(case, found, [])
    limits = Dimension(least=1 if outcomes[1:] == [True] else 2, most=None, step=1)
    return wide.model_copy(update={"dimensions": dict.fromkeys(wide.dimensions, limits)})


def shapes_with(case: Case, sizes: Mapping[Axis, int]) -> Shapes:
    return [
        [sizes.get((index, axis), int(size)) for axis, size in enumerate(tensor.shape)]
        for index, tensor in enumerate(case.inputs)
    ]


def covers(wide: Case, other: Case) -> bool:
    """Whether a guard with the first needs no second. That one has its own sizes only."""
    sizes: dict[str, int] = {}
    for ours, theirs in zip(wide.inputs, other.inputs, strict=False):
        for name, size in zip(ours.shape, theirs.shape, strict=False):
            if isinstance(name, str) and isinstance(size, int):
                limits = wide.dimensions[name]
                if limits.least <= size <= (limits.most or size) and size % limits.step == 0:
                    sizes.setdefault(name, size)
    most = max((math.prod(point.values()) for point in wide.largest), default=math.inf)
    if sizes.keys() != wide.dimensions.keys() or math.prod(sizes.values()) > most:
        return False

    def at(tensor: GuardedTensor) -> GuardedTensor:
        def value(part: int | str) -> int:
            return sizes[part] if isinstance(part, str) else part

        shape = tuple(map(value, tensor.shape))
        pairs = zip(shape, tensor.strides, strict=True)
        strides = tuple((math.prod(map(value, parts)) * (size != 1),) for size, parts in pairs)
        return tensor.model_copy(update={"shape": shape, "strides": strides, "without": None})

    apart = {"size", "inputs", "dimensions", "largest", "same_offsets", "output_orders"}
    alike = wide.model_dump(exclude=apart) == other.model_dump(exclude=apart)
    return alike and list(map(at, wide.inputs)) == list(map(at, other.inputs))


def rigid(case: Case) -> Case:
    """With its own sizes only."""
    return _with_dimensions(case, [], [])


def _overlaps(group: Group, ladders: Sequence[Ladder]) -> bool:
    return any(set(group.axes) & set(ladder.group.axes) for ladder in ladders)


async def _climb(case: Case, ladders: Sequence[Ladder], judge: Judge) -> None:
    while rungs := [(ladder, rung) for ladder in ladders for rung in ladder.rungs]:
        trials = [
            [shapes_with(case, dict.fromkeys(ladder.group.axes, size)) for size in rung]
            for ladder, rung in rungs
        ]
        for (ladder, rung), passed in zip(rungs, await judge(trials), strict=False):
            ladder.note(rung, passed=passed)


async def _together(
    case: Case, ladders: Sequence[Ladder], budget: float, judge: Judge
) -> list[Point]:
    """The corners of the ranges that passed; none if the kernel fails inside those."""
    limits = [ladder.dimension for ladder in ladders if ladder.dimension]
    groups = [ladder.group for ladder in ladders]
    own, least = tuple(g.size for g in groups), tuple(each.least for each in limits)
    alone = [_but(own, i, each.most or 0) for i, each in enumerate(limits)]
    corners = [_but(least, i, each.most or 0) for i, each in enumerate(limits)]

    async def passes(points: Sequence[Sequence[Point]]) -> list[bool]:
        trials = [[_shapes_at(case, groups, point) for point in each] for each in points]
        return await judge(trials)

    odd = [
        tuple(_within(size + (shift + i) * each.step, each) for i, (size, each) in numbered)
        for shift in (1, -3)
        if (numbered := enumerate(zip(own, limits, strict=True)))
    ]
    large = _all_large(groups, limits, budget, max(map(math.prod, alone)))
    needed = [[least], [*odd, large], *(corners[i : i + 4] for i in range(0, len(corners), 4))]
    # With the others small, one dimension has room to grow further, as a batch has in decoding.
    further = [
        _but(least, i, size)
        for i, (ladder, each) in enumerate(zip(ladders, limits, strict=True))
        if (size := _further(i, ladder, groups, least, budget)) > (each.most or 0) >= _top(ladder)
    ]
    outcomes = await passes(
        [*needed, *([point, _beside(point, least, limits)] for point in further)]
    )
    if len(outcomes) < len(needed) or not all(outcomes[: len(needed)]):
        return []
    extended = zip(further, outcomes[len(needed) :], strict=False)
    return [*alone, large, *(point for point, passed in extended if passed)]


def _top(ladder: Ladder) -> int:
    """What it reaches if the kernel never fails."""
    return power_below(ladder.top // ladder.step) * ladder.step


def _further(
    index: int, ladder: Ladder, groups: Sequence[Group], least: Point, budget: float
) -> int:
    others = [
        work_at(g, n) for i, (g, n) in enumerate(zip(groups, least, strict=True)) if i != index
    ]
    most = min(largest_within(ladder.group, budget / math.prod(others)), 2**17 + 1)
    return (power_below(most // ladder.step) + 1) * ladder.step


def _beside(point: Point, least: Point, limits: Sequence[Dimension]) -> Point:
    """A size in the midst of a block, between the old range and this point."""
    return tuple(
        size if size == low else size * 3 // 4 // each.step * each.step - 2 * each.step
        for size, low, each in zip(point, least, limits, strict=True)
    )


def _all_large(
    groups: Sequence[Group], limits: Sequence[Dimension], budget: float, most_product: int
) -> Point:
    """Each dimension grows in turn, as far as the work allows and as one has gone alone."""
    point = tuple(group.size for group in groups)
    for turn in range(20 * len(groups)):
        index = turn % len(groups)
        each = limits[index]
        grown = _but(point, index, _within(2 * point[index] + each.step, each))
        work = sum(groups[0].work) * math.prod(map(work_at, groups, grown))
        if work <= budget and math.prod(grown) <= most_product:
            point = grown
    return point


def _within(size: int, limits: Dimension) -> int:
    return min(max(size, limits.least), limits.most or size)


def _but(point: Point, index: int, size: int) -> Point:
    return (*point[:index], size, *point[index + 1 :])


def _shapes_at(case: Case, groups: Sequence[Group], point: Point) -> Shapes:
    sizes = {axis: size for group, size in zip(groups, point, strict=True) for axis in group.axes}
    return shapes_with(case, sizes)


def _with_dimensions(case: Case, ladders: Sequence[Ladder], points: Sequence[Point]) -> Case:
    names = string.ascii_lowercase[: len(ladders)]
    named = {
        axis: n for n, ladder in zip(names, ladders, strict=True) for axis in ladder.group.axes
    }
    dimensions = {}
    for index, (name, ladder) in enumerate(zip(names, ladders, strict=True)):
        assert ladder.dimension is not None
        most = max([ladder.dimension.most or 0, *(point[index] for point in points)])
        dimensions[name] = ladder.dimension.model_copy(update={"most": most})
    inputs = []
    for index, tensor in enumerate(case.inputs):
        shape = tuple(named.get((index, axis), size) for axis, size in enumerate(tensor.shape))
        strides = []
        for stride in tensor.strides:
            parts = [shape[int(part)] or 1 if isinstance(part, str) else part for part in stride]
            factor = math.prod(part for part in parts if isinstance(part, int))
            strides.append((factor, *(part for part in parts if isinstance(part, str))))
        inputs.append(tensor.model_copy(update={"shape": shape, "strides": tuple(strides)}))
    largest = tuple(dict(zip(names, point, strict=True)) for point in dict.fromkeys(points))
    changes = {"inputs": tuple(inputs), "dimensions": dimensions, "largest": largest}
    return case.model_copy(update=changes)
