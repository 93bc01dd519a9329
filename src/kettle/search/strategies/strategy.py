"""What a strategy is asked, and what it answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kettle.runs.candidate import Candidate
from kettle.runs.episode_log import EpisodeLog
from kettle.search.options import Search


class Step(NamedTuple):
    """An episode to begin or to finish. Its round and sample tell it from the others."""

    round: int
    sample: int
    start: Candidate | None = None  # None: the user's starting kernel, if there is one
    told_of: Sequence[EpisodeLog] = ()  # its prompt has notes on these


class Next(NamedTuple):
    steps: Sequence[Step] = ()
    early_stop: str | None = None  # why there are none, though more were allowed


# It is asked again when those episodes have ended, until it names no new one.
Strategy = Callable[[Search, Sequence[EpisodeLog]], Next]
