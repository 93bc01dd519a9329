"""What a call launched, summed up for the judge."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from kettle.wire.replies import Work
from kettle.worker.clocks.cupti import Activity

_MAX_KERNEL_NAMES = 200
_MAX_SYMBOL_CHARS = 16_000


class WorkItem(NamedTuple):
    name: str
    own: bool
    nanoseconds: int
    activity: Activity | None = None

    @classmethod
    def of(cls, activity: Activity, *, own: bool) -> "WorkItem":
        return cls(activity.name, own, activity.end_ns - activity.start_ns, activity)


def summarise(launches: Iterable[WorkItem]) -> tuple[Work, ...]:
    """Summed by name; the slowest first."""
    by_name: dict[tuple[str, bool], list[WorkItem]] = defaultdict(list)
    for launch in launches:
        by_name[launch.name, launch.own].append(launch)
    totals_ns = {key: sum(max(e.nanoseconds, 0) for e in group) for key, group in by_name.items()}
    works = []
    # Own work goes first, so that no cut can lose it.
    for name, own in sorted(by_name, key=lambda k: (not k[1], -totals_ns[k]))[:_MAX_KERNEL_NAMES]:
        group = by_name[name, own]
        longest = max(group, key=lambda launch: launch.nanoseconds).activity
        works.append(
            Work(
                name=_readable(name),
                own=own,
                launches=len(group),
                time_us=totals_ns[name, own] / 1000,
                symbol=name[:_MAX_SYMBOL_CHARS] if longest else "",
                shape=longest.shape if longest else None,
            )
        )
    return tuple(works)


def _readable(name: str) -> str:
    return (torch._C._demangle(name) if name.startswith("_Z") else name)[:400]
