"""Progress on stderr: one live line on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from kettle.common.text import visible

MAX_LINE_CHARS = 300


class StatusLine:
    """Call it, from any thread, with what is happening now."""

    def __init__(self, console: Console, live: Progress | None) -> None:
        self._console = console
        self._live = live
        self._last = ""

    def __call__(self, line: str) -> None:
        if line == self._last:
            return
        self._last = line
        if self._live is None:
            self.note(f"  {line}")
        else:
            self._live.reset(self._live.task_ids[0], description=one_line(line))

    def note(self, line: str, style: str = "") -> None:
        """A line that stays."""
        self._console.print(Text(one_line(line), style), soft_wrap=True)


@contextmanager
def status_line() -> Iterator[StatusLine]:
    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield StatusLine(console, None)
        return
    words = TextColumn(
        "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)
    )
    with Progress(
        SpinnerColumn(),
        TimeElapsedColumn(),
        words,
        console=console,
        expand=True,
        transient=True,
        redirect_stdout=False,  # stdout may be carrying JSON
    ) as live:
        live.add_task("starting", total=None)
        yield StatusLine(console, live)


def one_line(text: str) -> str:
    """The first line of text that may come from a model, with no power over the terminal."""
    line = visible(text.lstrip("\r\n").partition("\n")[0].rstrip().replace("\r", " "))
    return line if len(line) <= MAX_LINE_CHARS else f"{line[:MAX_LINE_CHARS]}..."
