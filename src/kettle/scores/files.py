"""Scores as JSON and as CSV."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from kettle.common.text import spreadsheet_text
from kettle.runs.run_file import Omission
from kettle.scores.boards import Board, Breakdown, Score
from kettle.scores.coverage import Coverage
from kettle.scores.figures import Figures
from kettle.scores.summary import Apart

FORMAT_VERSION = 1


def as_json(
    boards: Sequence[Board],
    by: Breakdown | None,
    runs: Iterable[Coverage],
    unreadable: Sequence[str],
) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "scores": _rows(boards, by),
        "runs": [
            {"run": run.run, "planned": run.planned, "not_started": run.not_started}
            | _left_out(run)
            for run in runs
        ],
        "unreadable": list(unreadable),
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def as_csv(boards: Sequence[Board], by: Breakdown | None) -> str:
    rows = [_flat(row) for row in _rows(boards, by)]
    names = dict.fromkeys(["format_version", *(name for row in rows for name in row)])
    text = io.StringIO()
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _rows(boards: Sequence[Board], by: Breakdown | None) -> list[dict[str, Any]]:
    """One for each timing method. `speedup_overall`, and what needs no timing, is in each."""
    return [
        _about(board, score, by) | {"method": method, "figures": _plain(_untimed(score) | timed)}
        for board in boards
        for score in (board.scores_by(by) if by else board.scores)
        for method, timed in score.timings.items()
    ]


def _untimed(score: Score) -> Figures:
    return {name: each for name, each in score.figures.items() if name not in score.speed_names}


def _left_out(run: Coverage) -> dict[str, int | None]:
    return {f"left_out_{why}": run.left_out_for(why) for why in get_args(Omission)}


def _about(board: Board, score: Score, by: Breakdown | None) -> dict[str, Any]:
    entrant = score.entrant
    return {
        "run": entrant.run,
        "model": entrant.model,
        "language_model": not entrant.stand_in,
        "tool_set": entrant.tool_set or None,
        "backend": entrant.backend,
        **board.conditions._asdict(),
        "size": board.conditions.size or None,
        **({by: score.part} if by else {}),
        "problems": len(score.problems),
        "degenerate_problems": score.degenerate,
        "episodes": score.counted,
        **{f"apart_{why}": score.apart[why] for why in get_args(Apart)},
        "total_cost_usd": score.total_cost_usd,
        "fallbacks": score.fallbacks,
        "untimed": score.untimed,
        "timing_disturbed": score.disturbed,
        "untimed_problems": score.untimed_problems,
        "not_started": score.not_started,
        "not_started_in_run": score.coverage.not_started,
        **_left_out(score.coverage),
    }


def _plain(figures: Figures) -> dict[str, dict[str, float | None]]:
    return {
        name: {
            "value": figure.value,
            "low": figure.interval[0] if figure.interval else None,
            "high": figure.interval[1] if figure.interval else None,
            "problems": figure.problems,
        }
        for name, figure in figures.items()
    }


def _flat(row: dict[str, Any]) -> dict[str, object]:
    cells: dict[str, object] = {"format_version": FORMAT_VERSION}
    for name, value in row.items():
        if name != "figures":
            cells[name] = spreadsheet_text(value) if isinstance(value, str) else value
    for name, figure in row["figures"].items():
        cells |= {name if key == "value" else f"{name}_{key}": n for key, n in figure.items()}
    return cells
