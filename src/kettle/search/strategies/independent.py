"""Each planned episode once, and none builds on another."""

from collections.abc import Mapping
from typing import TypeVar

from kettle.runs.episode_log import EpisodeStatus

T = TypeVar("T")


def independent(planned: Mapping[str, T], statuses: Mapping[str, EpisodeStatus]) -> dict[str, T]:
    """Those that have begun come first, since they are partly paid for."""
    begun = [id_ for id_, status in statuses.items() if id_ in planned and not status.is_finished]
    fresh = [id_ for id_ in planned if id_ not in statuses]
    return {id_: planned[id_] for id_ in (*begun, *fresh)}
