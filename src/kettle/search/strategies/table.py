"""The one table of strategies."""

from kettle.search.strategies.rounds import rounds
from kettle.search.strategies.strategy import Strategy

STRATEGIES: dict[str, Strategy] = {
    "rounds": rounds,
}
