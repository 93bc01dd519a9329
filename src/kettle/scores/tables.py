"""Scores in the terminal. Every cell is a `Text`, so nothing in it is read as markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kettle.common import units
from kettle.common.text import visible
from kettle.scores.boards import Board, Breakdown, Score, notes
from kettle.scores.columns import Column, set_apart, views
from kettle.scores.estimators import Figure
from kettle.scores.headline import METHODS
from kettle.scores.summary import Entrant

_NAME_WIDTH, _WIDEST = 26, 17
_WIDTHS = {"share": 9, "ratio": 14}


def print_scores(console: Console, boards: Sequence[Board], by: Breakdown | None) -> None:
    if not boards:
        console.print("There is no episode to score.")
        return
    about = notes(episode.entrant for board in boards for episode in board.episodes)
    meanings: dict[str, str] = {}
    for board in boards:
        scores = board.scores_by(by) if by else board.scores
        timed = f" · timed by {METHODS[board.method]}" if board.method else ""
        console.print(_text(board.title + timed, "bold"))
        for view, columns in views(board, scores).items():
            meanings.update(column.meaning for column in columns)
            for some in _fitting(columns, console.width):
                console.print(_table(view, some, scores, about, by))
        for score in scores:
            name = " · ".join(line.plain for line in _name(score, about, by))
            console.print(Text(f"{name}: {_coverage(score)}"))
        if board.is_uneven:
            console.print("The rows are averaged over different problems.")
        console.print()
    console.print(Text("Below each figure: its 95 % interval, and n if not all problems.", "dim"))
    for term, meaning in meanings.items():
        console.print(Text(f"{term}: {meaning}", "dim"))


def _fitting(columns: Sequence[Column], width: int) -> list[list[Column]]:
    """As many to a table as the terminal takes. A classic figure stays beside ours."""
    tables: list[list[Column]] = []
    room = 0
    for column in columns:
        needed = _WIDTHS.get(column.kind, _WIDEST)
        if not tables or (needed > room and not column.is_classic):
            tables.append([])
            room = width - _NAME_WIDTH
        tables[-1].append(column)
        room -= needed
    return tables


def _table(
    view: str,
    columns: Sequence[Column],
    scores: Sequence[Score],
    about: dict[Entrant, str],
    by: Breakdown | None,
) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    table.add_column(view, overflow="fold")
    for column in columns:
        table.add_column(column.title, justify="right", overflow="fold")
    for score in scores:
        for position, (method, figures) in enumerate(score.lines):
            if position and not any(column.name in figures for column in columns):
                continue
            name = [Text(f"  by {method}")] if position else _name(score, about, by)
            missing = Text("" if position else units.MISSING)
            cells = (
                _cell(c, figures[c.name], score) if c.name in figures else missing for c in columns
            )
            table.add_row(Text("\n").join(name), *cells)
    return table


def _name(score: Score, about: dict[Entrant, str], by: Breakdown | None) -> list[Text]:
    part = "" if by is None else f"no {by}" if score.part is None else f"{by} {score.part}"
    notes = (_text(note, "dim") for note in (about[score.entrant], part) if note)
    return [_text(score.entrant.model), *notes]


def _cell(column: Column, figure: Figure, score: Score) -> Text:
    over = f"n={figure.problems}" if figure.problems != len(score.problems) else ""
    below = "".join(f"\n{line}" for line in (column.interval(figure), over) if line)
    return Text.assemble(column.value(figure), (below, "dim"))


def _coverage(score: Score) -> str:
    counted = f"{units.count(score.counted, 'episode')} on "
    counted += units.count(len(score.problems), "problem")
    degenerate = f", {score.degenerate} degenerate" if score.degenerate else ""
    return counted + degenerate + (f"; apart: {set_apart(score)}" if score.apart else "")


def _text(words: str, style: str = "") -> Text:
    return Text(" ".join(visible(words).split()), style)
