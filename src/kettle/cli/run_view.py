"""What `kettle run` shows: a line for each step as it happens, then a table or JSON."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kettle.cli.progress import StatusLine, one_line
from kettle.common.text import visible
from kettle.common.units import dollars, duration, ratio
from kettle.records.events import (
    Best,
    EpisodeEnded,
    EpisodeStarted,
    Event,
    ModelReplied,
    ProviderFailed,
    ToolFinished,
)
from kettle.records.result import Outcome, Result
from kettle.runs.episode_log import BEST_FILE, SOLUTION_FILE, EpisodeLog, best_kernels
from kettle.runs.folder import RunFolder
from kettle.runs.totals import Totals, totals
from kettle.scores.headline import without_model
from kettle.search.run import problem_key
from kettle.search.tally import RunTally, RunWatcher

ENDING_FIELDS = {"ending", "message", "result", "fallback", "best"}


class RunView(RunWatcher):
    """Follows a run's events, so that it can also sum up one that was cut short."""

    def __init__(self, status: StatusLine) -> None:
        self._status = status
        self._tally = RunTally((), {})
        self._logs: dict[str, EpisodeLog] = {}
        self._fastest: dict[str, float] = {}  # the best speedup so far, by problem

    @property
    def has_episodes(self) -> bool:
        return bool(self._logs)

    def recall(self, log: EpisodeLog) -> None:
        self._logs[log.started.episode_id] = log

    def begin(self, tally: RunTally) -> None:
        self._tally = tally
        if self._logs:
            self.note(f"Resuming: {tally.finished} of {tally.planned} episodes are finished.")
        for log in self._winners():
            self._note_if_fastest(log, log.best.result if log.best else None)

    def note(self, line: str) -> None:
        self._status.note(line, "yellow")

    def observe(self, log: EpisodeLog, event: Event) -> None:
        note, id_ = self._status.note, log.started.episode_id
        self._logs[id_] = log
        turn = f"  {id_}, turn" if self._tally.planned > 1 else "  turn"
        match event:
            case EpisodeStarted():
                note(f"[{len(self._logs)}/{self._tally.planned}] {_title(event)}", "bold")
            case ModelReplied() if not event.reply.calls and log.started.tools:
                note(f"{turn} {event.turn}: no tool call: {event.reply.text.strip()[:80]}")
            case ProviderFailed() if event.retry_in_s is not None:
                again = f"trying again in {event.retry_in_s:.1f} s"
                note(f"{turn} {event.turn}: {again}: {event.message}", "yellow")
            case ToolFinished():
                outcome = "ok" if event.ok else "failed"
                head = f"{turn} {event.turn}: {event.name[:40]} {outcome} in {event.seconds:.1f} s"
                note(head if event.ok else f"{head}: {event.text}", "green" if event.ok else "red")
                self._note_if_fastest(log, event.outcome)
            case EpisodeEnded(best=Best(result=result)):
                self._note_if_fastest(log, result)

    def _note_if_fastest(self, log: EpisodeLog, outcome: Outcome | None) -> None:
        key = problem_key(log.started.episode_id)
        if isinstance(outcome, Result) and (speedup := outcome.speedup or 0) > self._fastest.get(
            key, 0
        ):
            self._fastest[key] = speedup
            figures = f"{ratio(speedup)}, {duration(outcome.medians_us[0])}"
            self._status.note(f"Best so far: {figures}, in {_title(log.started)}", "bold green")

    def _in_order(self) -> list[EpisodeLog]:
        keys = {key: at for at, key in enumerate(dict.fromkeys(map(problem_key, self._logs)))}

        def place(log: EpisodeLog) -> tuple[int, int, int]:
            return keys[problem_key(log.started.episode_id)], log.started.round, log.started.sample

        return sorted(self._logs.values(), key=place)

    def _winners(self) -> Iterator[EpisodeLog]:
        """For each problem that has a correct kernel, the episode with the best."""
        for _, logs in groupby(self._in_order(), lambda log: problem_key(log.started.episode_id)):
            for best in best_kernels(logs)[:1]:
                yield self._logs[best.started.episode_id]

    def print_table(self, report: Path) -> None:
        console, logs = Console(), self._in_order()
        numbers = ("speedup", "kernel", "eager", "turns", "took")
        table = Table(
            Column("problem", overflow="fold"),
            Column("verdict", no_wrap=True),
            *(Column(name, justify="right", no_wrap=True) for name in numbers),
            box=box.SIMPLE_HEAD,
            padding=(0, 1, 0, 0),
        )
        for log in logs:
            table.add_row(Text(one_line(_title(log.started))), *_cells(log))
        console.print(Text(f"\n{_describe_run(logs[0].started)}"), soft_wrap=True)
        console.print(table)
        for log in logs:
            if log.result and len(log.result.timings) > 1:
                sizes = ", ".join(
                    f"{w.name} {ratio(w.timing.speedup)}" for w in log.result.workloads if w.timing
                )
                console.print(Text(one_line(f"{_title(log.started)}: {sizes}")), soft_wrap=True)
            if over := log.result and log.result.gain_over_start:
                gain = f"{ratio(over.speedup)} over the starting kernel"
                console.print(Text(one_line(f"{_title(log.started)}: {gain}")), soft_wrap=True)
            if log.ended and (log.ended.fallback or log.ended.verdict_or_ending != "correct"):
                reason = one_line(f"{_title(log.started)}: {log.ended.message}")
                console.print(Text(reason), soft_wrap=True)
        for log in self._winners():
            if line := _describe_best(log):
                console.print(Text(line), soft_wrap=True)
        for line in _describe_totals(totals([event for log in logs for event in log.events])):
            console.print(Text(line), soft_wrap=True)
        console.print(Text(f"Report: {visible(str(report))}"), soft_wrap=True)

    def print_json(self, folder: Path, report: Path) -> None:
        episodes = []
        for log in self._in_order():
            episode_id = log.started.episode_id
            if ended := log.ended:
                solution = RunFolder(folder).log_path(episode_id).with_name(SOLUTION_FILE)
                episodes.append(
                    {
                        "id": episode_id,
                        "problem": log.started.problem.name,
                        "model": log.started.model,
                        "round": log.started.round,
                        "sample": log.started.sample,
                        "turns": log.turn,
                        **ended.model_dump(mode="json", include=ENDING_FIELDS),
                        "totals": log.totals.model_dump(),
                        "solution": None if ended.solution is None else str(solution),
                    }
                )
        paths = {"run": str(folder), "report": str(report)}
        print(json.dumps({"format_version": 1, **paths, "episodes": episodes}, indent=2))


def _title(started: EpisodeStarted) -> str:
    is_first = (started.round, started.sample) == (1, 1)
    place = "" if is_first else f", round {started.round}, sample {started.sample}"
    return started.problem.name + place


def _describe_run(started: EpisodeStarted) -> str:
    model = started.model
    if without_model(model):
        model += " (no language model)"
    setting = ", ".join([started.backend, started.settings.precision, *started.settings.sizes])
    return visible(f"{model} on {started.machine.device.name}: {setting}")


def _describe_best(log: EpisodeLog) -> str | None:
    if not (log.path and log.ended and (best := log.ended.best)):
        return None
    notes = [ratio(best.result.speedup)] if best.result.speedup else []
    notes += [] if best.solution == log.ended.solution else ["not the one submitted"]
    notes += [] if best.confirmed else ["not graded again"]
    said = f" ({', '.join(notes)})" if notes else ""
    return visible(f"Best kernel{said}: {log.path.with_name(BEST_FILE)}")


def _describe_totals(used: Totals) -> Iterator[str]:
    if used.input_tokens is not None:
        cached = f" ({used.cached_tokens:,} cached)" if used.cached_tokens else ""
        thought = f" ({used.reasoning_tokens:,} reasoning)" if used.reasoning_tokens else ""
        cost = "" if used.cost_usd is None else f"; {dollars(used.cost_usd)}"
        yield f"Tokens: {used.input_tokens:,} in{cached}, {used.output_tokens:,} out{thought}{cost}"
    yield (
        f"Time: model {used.model_s:.1f} s, queue {used.queue_s:.1f} s, "
        f"build {used.build_s:.1f} s, device {used.device_s:.1f} s"
    )


def _cells(log: EpisodeLog) -> list[Text | str]:
    if log.ended is None:
        return ["unfinished"]
    verdict = log.ended.verdict_or_ending
    timed = ["—"] * 3
    if log.result and (gain := log.result.gain):
        timed = [ratio(gain.speedup), *map(duration, log.result.medians_us)]
    took = f"{(log.ended.at - log.started.at).total_seconds():.0f} s"
    label = f"{verdict} (fallback)" if log.ended.fallback else verdict
    return [Text(label, "green" if verdict == "correct" else "red"), *timed, str(log.turn), took]
