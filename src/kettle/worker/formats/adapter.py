"""How a format's imported code becomes what a worker constructs and calls."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch

from kettle.problems.formats.format import Parts
from kettle.wire import protocol

Constructor = Callable[..., object]


class Entry(NamedTuple):
    """The class or the function that a solution defines."""

    target: Callable[..., Any]
    takes_destinations: bool | None = None  # None: the solution does not say


@dataclass(frozen=True)
class Adapter:
    # Both sides are constructed from the same arguments, anew for each workload.
    parts: Callable[[ModuleType, protocol.Load, torch.device], Parts]
    constructor: Callable[[Entry, torch.device], Constructor]
