"""Scores in the terminal. Every cell is a `Text`, so nothing in it is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kettle.common import units
from kettle.common.text import visible
from kettle.scores.boards import Board, Breakdown, Score, notes
from kettle.scores.columns import INTERVALS, OTHER_METHOD, Column, remarks, views
from kettle.scores.comparisons import conclusions
from kettle.scores.coverage import Coverage
from kettle.scores.headline import METHODS
from kettle.scores.summary import Entrant

_NAME_WIDTH, _WIDEST = 26, 17
_WIDTHS = {"share": 9, "ratio": 14}


def print_scores(
    console: Console, boards: Sequence[Board], by: Breakdown | None, runs: Iterable[Coverage]
) -> None:
    for warning in (warning for run in runs for warning in run.warnings):
        console.print(_text(warning, "yellow"))
    if not boards:
        console.print("There is no episode to score.")
        return
    about = notes(episode.entrant for board in boards for episode in board.episodes)
    meanings: dict[str, str] = {}
    for board in boards:
        scores = board.scores_by(by) if by else board.scores
        timed = f" · timed by {METHODS[board.method]}" if board.method else ""
        console.print(_text(board.title + timed, "bold"))
        for sentence in conclusions(board, about):
            console.print(_text(sentence))
        for view, columns in views(board, scores).items():
            meanings.update(column.meaning for column in columns)
            for some in _fitting(columns, console.width):
                console.print(_table(view, some, scores, about, by))
        for score in scores:
            name = " · ".join(line.plain for line in _name(score, about, by))
            console.print(Text(f"{name}: {_coverage(score)}"))
        if len(board.methods) > 1:
            meanings["†"] = OTHER_METHOD
        console.print()
    console.print(Text(INTERVALS, "dim"))
    for term, meaning in meanings.items():
        console.print(Text(f"{term}: {meaning}", "dim"))


def _fitting(columns: Sequence[Column], width: int) -> list[list[Column]]:
    """As many to a table as the terminal takes. A classic figure stays beside ours."""
    tables: list[list[Column]] = []
    room = 0
    for column in columns:
        needed = max(_WIDTHS.get(column.kind, _WIDEST), 14 * column.solved_only)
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
        title = column.title + ("\nsolved only" if column.solved_only else "")
        table.add_column(title, justify="right", overflow="fold")
    for score in scores:
        cells = (_cell(column, score) for column in columns)
        table.add_row(Text("\n").join(_name(score, about, by)), *cells)
    return table


def _name(score: Score, about: dict[Entrant, str], by: Breakdown | None) -> list[Text]:
    part = "" if by is None else f"no {by}" if score.part is None else f"{by} {score.part}"
    notes = (_text(note, "dim") for note in (about[score.entrant], part) if note)
    return [_text(score.entrant.model), *notes]


def _cell(column: Column, score: Score) -> Text:
    if column.name not in score.figures:
        return Text(units.MISSING)
    below = "".join(f"\n{line}" for line in (column.interval(score), column.over(score)) if line)
    return Text.assemble(column.value(score), (below, "dim"))


def _coverage(score: Score) -> str:
    episodes = units.count(score.counted, "episode")
    problems = units.count(len(score.problems), "problem")
    return "; ".join([f"{episodes} on {problems}", *remarks(score)])


def _text(words: str, style: str = "") -> Text:
    return Text(" ".join(visible(words).split()), style)
