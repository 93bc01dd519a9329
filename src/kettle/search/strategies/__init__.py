"""A strategy names the next episodes, as a pure function of the planned ones and the logs.

So a run that was killed goes on where it was. A new strategy is one file here and one row below.
"""

from collections.abc import Callable, Mapping
from typing import Any

from kettle.runs.episode_log import EpisodeStatus
from kettle.search.strategies.independent import independent

# All by episode id. It is asked again when those have ended, until it names no new episode.
Strategy = Callable[[Mapping[str, Any], Mapping[str, EpisodeStatus]], Mapping[str, Any]]

STRATEGIES: dict[str, Strategy] = {
    "independent": independent,
}
