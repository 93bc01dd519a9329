"""Naming the evaluations that may share their draws."""

import secrets
from collections import Counter
from collections.abc import Sequence

from kettle.records.job import Problem, Settings


def terms_key(problem: Problem, settings: Settings) -> int:
    """A collision would do no harm: the judge compares the terms themselves."""
    return hash((problem.model_dump_json(), settings.model_dump_json()))


def group_names(keys: Sequence[int]) -> list[str | None]:
    """A new name for each key that occurs more than once.

    Results reveal the seed, so all the solutions must have been written by now.
    """
    names = {key: secrets.token_hex(16) for key, count in Counter(keys).items() if count > 1}
    return [names.get(key) for key in keys]


def side_by_side(names: Sequence[str | None]) -> list[int]:
    """All positions, with each group's together: a judge holds one group's work at a time."""
    starts: dict[str | int, int] = {}
    places = [starts.setdefault(name or index, index) for index, name in enumerate(names)]
    return sorted(range(len(names)), key=places.__getitem__)
