"""What makes two modules, in different workers, start out the same."""

from dataclasses import dataclass

from kettle.wire import protocol
from kettle.wire.tree import Values, identical_values


@dataclass(frozen=True)
class Recipe:
    """All that it takes to construct either side's module the same way."""

    arguments: Values
    seed: int
    varied: protocol.VariedInit | None = None
    eval_mode: bool = False

    def constructs_like(self, other: "Recipe") -> bool:
        same = (self.seed, self.varied) == (other.seed, other.varied)
        return same and identical_values(self.arguments, other.arguments)
