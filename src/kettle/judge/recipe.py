"""What makes two modules, in different workers, start out the same."""

from dataclasses import dataclass

from kettle.wire import protocol
from kettle.wire.elements import identical
from kettle.wire.tree import Values


@dataclass(frozen=True)
class Recipe:
    """All that it takes to construct either side's module the same way."""

    arguments: Values
    seed: int
    varied: protocol.VariedInit | None = None
    eval_mode: bool = False

    def constructs_like(self, other: "Recipe") -> bool:
        ours, theirs = self.arguments, other.arguments
        same = (self.seed, self.varied, ours.tree) == (other.seed, other.varied, theirs.tree)
        return same and all(map(identical, ours.tensors, theirs.tensors))
