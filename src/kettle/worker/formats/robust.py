"""Calling a robust-kbench task. Both sides are the task's own `Model`, around another function."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from kettle.problems.formats.format import Parts
from kettle.problems.formats.robust import CONFIG, cases_in
from kettle.wire import protocol
from kettle.worker.formats.adapter import Adapter, Constructor, Entry


def _model(task: ModuleType, init: Mapping[str, object]) -> Any:
    """Some configs give values to a `Model` that takes none, and has them in its code."""
    return task.Model(**init) if inspect.signature(task.Model).parameters else task.Model()


class Forward(nn.Module):
    def __init__(
        self, task: ModuleType, function: Callable[..., Any], init: Mapping[str, object]
    ) -> None:
        super().__init__()
        self.model, self.function = _model(task, init), function

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs, fn=self.function)


class Gradients(Forward):
    """Takes the upstream gradient last, and returns the gradient of each input and parameter."""

    def __init__(
        self,
        task: ModuleType,
        function: Callable[..., Any],
        init: Mapping[str, object],
        positions: list[int],
    ) -> None:
        super().__init__(task, function, init)
        self.positions = positions  # of the inputs that require a gradient

    def forward(self, *arguments: Any) -> Any:
        *inputs, upstream = arguments
        # The judge follows a call in its own thread.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for position in self.positions:
                inputs[position] = inputs[position].detach().requires_grad_()
            leaves = {f"inputs[{position}]": inputs[position] for position in self.positions}
            leaves |= {n: p for n, p in self.model.named_parameters() if p.requires_grad}
            output = super().forward(*inputs)
            found = torch.autograd.grad(output, list(leaves.values()), upstream, allow_unused=True)
        return dict(zip(leaves, found, strict=True))


def _forward_parts(task: ModuleType, request: protocol.Load, _device: torch.device) -> Parts:
    case = cases_in(request.files[CONFIG])[str(request.size)]
    draw = partial(task.get_inputs, **case.inputs)
    return Parts(partial(Forward, task, task.forward_fn), lambda: [case.init], draw)


def _backward_parts(task: ModuleType, request: protocol.Load, device: torch.device) -> Parts:
    case = cases_in(request.files[CONFIG])[str(request.size)]

    @cache
    def first_call() -> tuple[list[int], torch.Size, torch.dtype]:
        with torch.enable_grad():
            inputs = task.get_inputs(**case.inputs)
        positions = [i for i, each in enumerate(inputs) if getattr(each, "requires_grad", False)]
        placed = [each.to(device) if isinstance(each, torch.Tensor) else each for each in inputs]
        output = _model(task, case.init).to(device)(*placed)
        return positions, output.shape, output.dtype

    def draw() -> list[object]:
        _, shape, dtype = first_call()
        return [*task.get_inputs(**case.inputs), torch.randn(shape, dtype=dtype)]

    reference = partial(Gradients, task, task.forward_fn)
    return Parts(reference, lambda: [case.init, first_call()[0]], draw)


def _forward(entry: Entry, _device: torch.device) -> Constructor:
    return partial(Forward, importlib.import_module("func_forward"), entry.target)


def _backward(entry: Entry, _device: torch.device) -> Constructor:
    task = importlib.import_module("func_backward")
    task.AutogradFunction.backward_fn = staticmethod(entry.target)
    return partial(Gradients, task, task.AutogradFunction.apply)


FORWARD = Adapter(_forward_parts, _forward)
BACKWARD = Adapter(_backward_parts, _backward)
