"""What `kettle run` shows: a line for each step as it happens, then a table or JSON."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kettle.cli.progress import StatusLine, one_line
from kettle.common.text import visible
from kettle.records.events import (
    EpisodeEnded,
    EpisodeStarted,
    Event,
    ModelReplied,
    ProviderFailed,
    ToolFinished,
)
from kettle.records.totals import Totals, totals
from kettle.runs.layout import EPISODES_FOLDER, SOLUTION_FILE
from kettle.tools.text.phrases import format_speedup, format_time

ENDING_FIELDS = {"ending", "message", "result", "fallback"}


@dataclass
class _Row:
    started: EpisodeStarted
    events: list[Event] = field(default_factory=list)
    turns: int = 0
    ended: EpisodeEnded | None = None


class RunView:
    """Follows a run's events, so that it can also sum up one that was cut short."""

    def __init__(self, status: StatusLine, total: int) -> None:
        self._status = status
        self._total = total
        self._rows: dict[str, _Row] = {}

    @property
    def has_episodes(self) -> bool:
        return bool(self._rows)

    def observe(self, episode_id: str, event: Event) -> None:
        note = self._status.note
        match event:
            case EpisodeStarted():
                self._rows[episode_id] = _Row(event)
                note(f"[{len(self._rows)}/{self._total}] {event.problem.name}", "bold")
            case ModelReplied():
                self._rows[episode_id].turns = event.turn
                if not event.reply.calls and self._rows[episode_id].started.tools:
                    note(f"  turn {event.turn}: no tool call: {event.reply.text.strip()[:80]}")
            case ProviderFailed() if event.retry_in_s is not None:
                again = f"trying again in {event.retry_in_s:.1f} s"
                note(f"  turn {event.turn}: {again}: {event.message}", "yellow")
            case ToolFinished():
                outcome = "ok" if event.ok else "failed"
                head = f"  turn {event.turn}: {event.name[:40]} {outcome} in {event.seconds:.1f} s"
                note(head if event.ok else f"{head}: {event.text}", "green" if event.ok else "red")
            case EpisodeEnded():
                self._rows[episode_id].ended = event
        self._rows[episode_id].events.append(event)

    def print_table(self, report: Path) -> None:
        console, rows = Console(), list(self._rows.values())
        numbers = ("speedup", "kernel", "eager", "turns", "took")
        table = Table(
            Column("problem", overflow="fold"),
            Column("verdict", no_wrap=True),
            *(Column(name, justify="right", no_wrap=True) for name in numbers),
            box=box.SIMPLE_HEAD,
            padding=(0, 1, 0, 0),
        )
        for row in rows:
            table.add_row(Text(one_line(row.started.problem.name)), *_cells(row))
        console.print(Text(f"\n{_describe_run(rows[0].started)}"), soft_wrap=True)
        console.print(table)
        for row in rows:
            timing = row.ended and row.ended.result and row.ended.result.timing
            if timing and timing.start:
                gain = f"{format_speedup(timing.start.speedup)} over the starting kernel"
                console.print(Text(one_line(f"{row.started.problem.name}: {gain}")), soft_wrap=True)
            if row.ended and (row.ended.fallback or row.ended.verdict_or_ending != "correct"):
                reason = one_line(f"{row.started.problem.name}: {row.ended.message}")
                console.print(Text(reason), soft_wrap=True)
        for line in _describe_totals(totals([event for row in rows for event in row.events])):
            console.print(Text(line), soft_wrap=True)
        console.print(Text(f"Report: {visible(str(report))}"), soft_wrap=True)

    def print_json(self, folder: Path, report: Path) -> None:
        episodes = []
        for episode_id, row in self._rows.items():
            if ended := row.ended:
                solution = folder / EPISODES_FOLDER / episode_id / SOLUTION_FILE
                episodes.append(
                    {
                        "id": episode_id,
                        "problem": row.started.problem.name,
                        "model": row.started.model,
                        "turns": row.turns,
                        **ended.model_dump(mode="json", include=ENDING_FIELDS),
                        "totals": totals(row.events).model_dump(),
                        "solution": None if ended.solution is None else str(solution),
                    }
                )
        paths = {"run": str(folder), "report": str(report)}
        print(json.dumps({"format_version": 1, **paths, "episodes": episodes}, indent=2))


def _describe_run(started: EpisodeStarted) -> str:
    model = started.model
    if model == "shipped" or model.startswith("replay/"):
        model += " (no language model)"
    setting = ", ".join([started.backend, started.settings.precision, *started.settings.sizes])
    return visible(f"{model} on {started.machine.device.name}: {setting}")


def _describe_totals(used: Totals) -> Iterator[str]:
    if used.input_tokens is not None:
        cached = f" ({used.cached_tokens:,} cached)" if used.cached_tokens else ""
        thought = f" ({used.reasoning_tokens:,} reasoning)" if used.reasoning_tokens else ""
        cost = "" if used.cost_usd is None else f"; ${used.cost_usd:.4f}"
        yield f"Tokens: {used.input_tokens:,} in{cached}, {used.output_tokens:,} out{thought}{cost}"
    yield (
        f"Time: model {used.model_s:.1f} s, queue {used.queue_s:.1f} s, "
        f"build {used.build_s:.1f} s, device {used.device_s:.1f} s"
    )


def _cells(row: _Row) -> list[Text | str]:
    if row.ended is None:
        return ["unfinished"]
    verdict = row.ended.verdict_or_ending
    timed = ["—"] * 3
    if timing := row.ended.result and row.ended.result.timing:
        medians = (timing.solution.median_us, timing.reference.median_us)
        timed = [format_speedup(timing.speedup), *map(format_time, medians)]
    took = f"{(row.ended.at - row.started.at).total_seconds():.0f} s"
    label = f"{verdict} (fallback)" if row.ended.fallback else verdict
    return [Text(label, "green" if verdict == "correct" else "red"), *timed, str(row.turns), took]
