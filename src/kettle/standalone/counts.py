"""How often the original ran in place of a kernel, and why."""

import dataclasses
from collections import Counter

_MOST_REASONS = 64


@dataclasses.dataclass
class Counts:
    """Calls that ran the kernel, calls that ran the original, and why those did."""

    kernel: int = 0
    original: int = 0
    reasons: Counter[str] = dataclasses.field(default_factory=Counter)

    def reset(self) -> None:
        self.kernel = self.original = 0
        self.reasons.clear()

    def note_original(self, reason: str) -> None:
        self.original += 1
        has_room = reason in self.reasons or len(self.reasons) < _MOST_REASONS
        self.reasons[reason if has_room else "of other reasons"] += 1
