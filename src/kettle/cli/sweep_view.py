"""What a sweep or a regrade shows: a line for each episode that ends, and the totals so far."""

import asyncio
import json
import sys
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column
from rich.text import Text

from kettle.cli.progress import one_line
from kettle.cli.run import INTERRUPTED_STATUS, until_terminated
from kettle.common.errors import MachineError, UsageError
from kettle.common.text import visible
from kettle.common.units import dollars, ratio, seconds
from kettle.records.events import EpisodeEnded, Event, ProviderFailed
from kettle.report.site import check_site, write_report
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.folder import RUN_FILE, RunFolder
from kettle.search.tally import RunTally, RunWatcher


class SweepView(RunWatcher):
    """Progress goes to stderr: with live totals on a terminal, and as plain lines elsewhere."""

    def __init__(self, folder: Path, how_to_resume: str) -> None:
        self._folder, self._how_to_resume = RunFolder(folder), how_to_resume
        check_site(self._folder.report)  # before any work is paid for
        self._tally: RunTally | None = None
        self._fault: Exception | None = None
        self._console = Console(stderr=True)
        self._live = Progress(
            SpinnerColumn(),
            BarColumn(12),
            TextColumn("{task.description}", markup=False, table_column=Column(ratio=1)),
            console=self._console,
            expand=True,
            transient=True,
            redirect_stdout=False,  # stdout may be carrying JSON
        )
        self._is_live = sys.stderr.isatty() and self._console.is_interactive
        self._bar = self._live.add_task("Checking the devices and the models", total=None)

    def begin(self, tally: RunTally) -> None:
        self._tally = tally
        self._print(f"{self._folder.path}: {describe(tally)}", "bold")
        self._update(tally)

    def note(self, line: str) -> None:
        self._print(line, "yellow", cut=False)

    def observe(self, log: EpisodeLog, event: Event) -> None:
        assert self._tally, "events come after the beginning"
        episode_id, totals = log.started.episode_id, self._update(self._tally)
        if isinstance(event, ProviderFailed) and event.retry_in_s is not None:
            again = f"trying again in {event.retry_in_s:.1f} s"
            self._print(f"{episode_id}: {again}: {event.message}", "yellow")
        elif isinstance(event, EpisodeEnded) and event.ending != "interrupted":
            outcome, gain = event.verdict_or_ending, event.result and event.result.gain
            is_correct = outcome == "correct"
            line = f"{episode_id}: {outcome}{' (fallback)' if event.fallback else ''}"
            if not is_correct:
                line += f": {event.message}"
            elif gain:
                line += f", {ratio(gain.speedup)}"
            self._print(line, "green" if is_correct else "red")
            if not self._is_live:
                self._print(f"  {totals}")

    def follow(self, work: Coroutine[Any, Any, None]) -> None:
        """Run the work. An interruption or a `UsageError` waits until there is a report."""
        try:
            if self._is_live:
                self._live.start()
            asyncio.run(until_terminated(work))
        except (KeyboardInterrupt, asyncio.CancelledError):
            self.note(f"Interrupted. {self._how_to_resume}.")
            self._fault = typer.Exit(INTERRUPTED_STATUS)
            if not (self._tally and self._folder.logs()):
                raise self._fault from None
        except MachineError as error:
            kept = f" What was logged is kept. {self._how_to_resume}." if self._tally else ""
            raise MachineError(f"{error}{kept}") from error
        except UsageError as error:
            if self._tally is None:
                raise
            self._fault = error
        finally:
            if self._is_live:
                self._live.stop()

    def conclude(self, as_json: bool, has_unreadable_logs: bool) -> None:
        """Write the report, print the totals, and leave with the right status."""
        assert self._tally, "work that never began has raised"
        tally, report = self._tally, _fresh_report(self._folder)
        if as_json:
            summary = {
                "format_version": 1,
                "run": str(self._folder.path),
                "report": str(report),
                "planned": tally.planned,
                "finished": tally.finished,
                "outcomes": +tally.outcomes,
                "tokens": tally.tokens,
                "cost_usd": tally.cost_usd,
            }
            typer.echo(json.dumps(summary, indent=2))
        else:
            typer.echo(visible(f"{describe(tally)}\nReport: {report}"))
        if self._fault:
            raise self._fault
        if tally.faults:
            self.note(f"A provider or the machine failed some episodes. {self._how_to_resume}.")
            raise typer.Exit(MachineError.exit_status)
        if has_unreadable_logs:
            raise typer.Exit(UsageError.exit_status)

    def _update(self, tally: RunTally) -> str:
        totals = describe(tally)
        if left_s := tally.seconds_left:
            totals += f"; about {seconds(round(left_s) or 1)} left"
        ended = tally.outcomes.total()
        self._live.update(self._bar, description=totals, total=tally.planned, completed=ended)
        return totals

    def _print(self, line: str, style: str = "", cut: bool = True) -> None:
        self._console.print(Text(one_line(line) if cut else visible(line), style), soft_wrap=True)


def describe(tally: RunTally) -> str:
    parts = [f"{tally.finished:,} of {tally.planned:,} finished"]
    if outcomes := tally.outcomes.most_common():
        parts.append(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes))
    if tally.tokens:
        cost = "" if tally.cost_usd is None else f", {dollars(tally.cost_usd)}"
        parts.append(f"{tally.tokens:,} tokens{cost}")
    return "; ".join(parts)


def _fresh_report(folder: RunFolder) -> Path:
    index = folder.report / "index.html"
    with suppress(OSError):
        written = index.stat().st_mtime_ns
        sources = [folder.path / RUN_FILE, *folder.logs()]
        if all(source.stat().st_mtime_ns < written for source in sources):
            return index
    return write_report([folder.path], folder.report)
