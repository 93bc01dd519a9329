"""A solution, with the record of what it was verified on."""

import hashlib
import itertools
import json
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .attributes import module_differs
from .counts import Counts
from .dispatch import KERNELS, Guarded
from .loading import operator_replaced, operators_of
from .operators import Operator
from .plan import Plan
from .seals import KnownValues
from .tensors import kind_differs, machine_differs, memory_differs, sizes_of
from .trees import Function, Json
from .weights import Instance, construct


class Kernel:
    """`entry` is the solution's `ModelNew` or `run`, or a sentence that says why it cannot be used.

    `arguments` gives its constructor's for a size; by default they are a captured problem's.
    `original` makes the original for a size, for a saved program that has no module at hand.
    `identity` sets its operator's name apart from that of other code with the same guard.
    """

    def __init__(
        self,
        name: str,
        guard: Json,
        entry: Function | str,
        *,
        arguments: Callable[[str | None], Sequence[Any]] | None = None,
        original: Callable[[str | None], Guarded] | None = None,
        identity: str = "",
        operator: bool = True,
        quiet: bool = False,
    ) -> None:
        self.name, self.guard, self.entry, self.counts = name, guard, entry, Counts()
        self._arguments, self._make_original, self._has_warned = arguments, original, quiet
        self.users: weakref.WeakSet[Guarded] = weakref.WeakSet()
        self.known, self.own_operators = KnownValues(), operators_of(entry)
        self.lock = threading.RLock()  # a kernel may keep scratch memory, and was tried alone
        known = hashlib.sha256(json.dumps([identity, guard], sort_keys=True).encode()).hexdigest()
        stem = "{}_{}".format(re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII), known[:8])
        names = (stem + f"_{number}" * bool(number) for number in itertools.count())
        self.key = next(n for n in names if n not in KERNELS and not hasattr(torch.ops.kettle, n))
        KERNELS[self.key] = self
        self.operator = Operator(self).forward if operator else None

    def around(self, original: Any, forward: Function | None = None) -> Guarded:
        """To call in place of a function, or of a module's `forward`. Neither is changed."""
        if not isinstance(original, nn.Module):
            return Guarded(self, original, None)
        return Guarded(self, forward or type(original).forward, original)

    def assume_frozen_weights(self) -> None:
        """Stop comparing the weights with the kernel's copies of them in each call.

        No fused optimiser may then write to them, nor `torch._foreach_*` to their `.data`.
        """
        self.known.weights_are_frozen = True

    def note_fallback(self, reason: str) -> None:
        if (self.guard["world_size"] or 1) > 1:  # the other ranks may be inside the kernel
            raise RuntimeError(f"{self.name} cannot run its kernel, because {reason}.")
        self.counts.note_original(reason)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self.name} runs the original and not its kernel, because {reason}. "
                "This is said once; `counts` has every such call.",
                stacklevel=2,
            )

    def instance(self, case: Json, tensors: Sequence[Tensor]) -> Instance:
        """For the device of these."""
        entry: Any = self.entry
        device = tensors[0].device if tensors else torch.device(self.guard["device"])

        def make(weights: list[Tensor]) -> nn.Module:
            named = {each["name"]: t for each, t in zip(case["weights"], weights, strict=True)}
            constants = {name: named[name] for name in case["constants"]}
            given = (
                self._arguments(case["size"]) if self._arguments else [constants] * bool(constants)
            )
            with torch.cuda.device(device if device.type == "cuda" else -1):
                return construct(entry, given, self.guard, case, device)

        return Instance(make, self.guard, case, self.known)

    def plan(self, case: Json, tensors: Sequence[Tensor]) -> Plan | str:
        """What a call with tensors like these has to do, whatever their addresses and values."""
        if isinstance(self.entry, str):
            return self.entry
        sizes = kind_differs(self.guard, case, tensors) or sizes_of(case, tensors)
        if isinstance(sizes, str):
            return sizes
        if reason := memory_differs(case, tensors, sizes) or machine_differs(self.guard, tensors):
            return reason
        return Plan(self.guard, case, tensors, sizes)

    def refusal(self, plan: Plan, tensors: Sequence[Tensor]) -> str | None:
        """What may differ between two calls with the same plan."""
        replaced = operator_replaced(self.own_operators) if self.own_operators else None
        return replaced or plan.refusal(tensors, self.known)

    def original_for(self, case: Json) -> Guarded:
        users = (u for u in list(self.users) if not (u.module and module_differs(case, u.module)))
        if (found := next(users, None)) is None and self._make_original:
            found = self._make_original(case["size"])
        if found is None:
            raise RuntimeError(f"The operator of {self.name} needs a module like the verified one.")
        return found

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        return self
