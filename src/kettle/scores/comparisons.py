"""Whether a leaderboard's top rows can be told apart, on the problems that they share."""

import math
from statistics import fmean

from kettle.common import units
from kettle.scores.boards import Board, Score
from kettle.scores.estimators import FEWEST_PROBLEMS, bounds
from kettle.scores.summary import Entrant


def conclusions(board: Board, notes: dict[Entrant, str]) -> list[str]:
    """The first row against the next ones, down to one that it is clearly ahead of."""
    models = [score.entrant.model for score in board.scores]

    def name(score: Score) -> str:
        model = score.entrant.model
        return f"{model} ({notes[score.entrant]})" if models.count(model) > 1 else model

    rows = [score for score in board.scores if score.gains] if board.method else []
    said = []
    for other in rows[1:]:
        differences = [
            gain - other.gains[problem]
            for problem, gain in rows[0].gains.items()
            if problem in other.gains
        ]
        sentence, is_last = _compare(name(rows[0]), name(other), differences)
        said.append(sentence)
        if is_last:
            break
    if board.is_uneven:
        said.append("The rows are averaged over different problems, so their order can mislead.")
    return said


def _compare(first: str, second: str, differences: list[float]) -> tuple[str, bool]:
    """A sentence, and whether it makes a comparison with lower rows needless."""
    shared = units.count(len(differences), "problem")
    if len(differences) < FEWEST_PROBLEMS:
        why = f"they share {shared}, and it takes {FEWEST_PROBLEMS}"
        return f"{first} and {second} cannot be told apart: {why}.", True
    low, high = bounds(differences)
    if high < 0:  # the first row owes its place to problems that the second did not run
        return _compare(second, first, [-each for each in differences])[0], False
    ratio = units.ratio(math.exp(fmean(differences)))
    interval = units.interval((math.exp(low), math.exp(high)))
    evidence = f"on the {shared} that they share, {first} is {ratio} as fast ({interval})"
    if low > 0:
        return f"{first} is ahead of {second}: {evidence}.", True
    return f"{first} and {second} cannot be told apart: {evidence}.", False
