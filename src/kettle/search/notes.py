"""What earlier episodes tried and how it did, short enough for every later prompt."""

import re
from collections.abc import Iterator, Sequence

from kettle.agent.prompts import Note
from kettle.common.units import duration, ratio
from kettle.records.job_record import BLAMELESS
from kettle.records.result import Result, geomean
from kettle.runs.candidate import Candidate
from kettle.runs.episode_log import EpisodeLog
from kettle.tools.phrases import clip

MOST_PASSES = 12
MOST_FAILURES = 6
MAX_CHARS = 240


def notes_on(logs: Sequence[EpisodeLog], start: Candidate | None) -> list[Note]:
    """The fastest kernels, then the latest failures."""
    tried: dict[str, tuple[str, Result, bool]] = {}
    for log in logs:
        for source, idea, result in _kernels(log):
            first_idea = tried[source][0] if source in tried else idea
            tried[source] = first_idea, result, log.started.hide_speedup
    passes, failures = [], []
    for source, (idea, result, hide_speedup) in tried.items():
        note = Note(idea, _outcome(result, hide_speedup), bool(start and start.solution == source))
        if result.failure:
            failures.append(note)
        else:
            passes.append((result.speedup or 0, note))
    passes.sort(key=lambda each: -each[0])
    return [*(note for _, note in passes[:MOST_PASSES]), *failures[-MOST_FAILURES:]]


def _kernels(log: EpisodeLog) -> Iterator[tuple[str, str, Result]]:
    """Each one's source, the words that it came with, and its most telling result."""
    results: dict[str, Result] = {}
    for each in [*log.candidates(), *filter(None, [log.best])]:
        known, result = results.get(each.solution), each.result
        if result.verdict not in BLAMELESS and (not known or result.failure or result.timing):
            results[each.solution] = result
    turns = {answer.solution: answer.turn for answer in reversed(log.answers)}
    for source, result in results.items():
        if source and log.replies:
            said = log.replies[turns.get(source, log.turn) - 1].reply.text.partition("```")[0]
            comment = re.match(r'\s*(?:#|""")(.*)', source)
            yield source, _short(said.strip() or (comment[1] if comment else "")), result


def _outcome(result: Result, hide_speedup: bool) -> str:
    if result.failure:
        return f"{result.verdict}: {_short(result.message)}"
    if (speedup := result.speedup) is None:
        return "correct, not timed"
    gain = "" if hide_speedup else f", {ratio(speedup)} over eager PyTorch"
    return f"{duration(geomean(each.solution.median_us for each in result.timings))}{gain}"


def _short(text: str) -> str:
    return clip(" ".join(text.split()), MAX_CHARS)
