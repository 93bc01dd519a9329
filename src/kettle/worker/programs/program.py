"""A program: the reference or a solution, constructed and ready to be called."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy
import torch
from torch import nn

from kettle.problems.formats.format import Format
from kettle.records.job import Precision
from kettle.wire.calls import upstream_of
from kettle.wire.tree import Values, WithGradients, unflatten
from kettle.worker.programs.backward import TrainingStep, cut_history
from kettle.worker.programs.effects import Effects
from kettle.worker.programs.loading import place


class Program(Protocol):
    state: nn.Module  # holds its parameters and buffers
    effects: Effects  # one for each worker, whatever it constructs or copies

    def bind(self, inputs: Values) -> partial[object]:
        """One call, not yet made. It is timed, so it must add no Python frame of its own."""

    def collect(self, call: partial[object], returned: object) -> Values:
        """All that a call yields, as one tree."""

    def copied(self) -> "Program":
        """With a state of its own."""

    def compiled(self, mode: str) -> "Program":
        """Under `torch.compile`, with the same state."""


@dataclass
class ModuleForward:
    state: nn.Module
    forward: Callable[..., object]
    effects: Effects

    def bind(self, inputs: Values) -> partial[object]:
        if upstream_of(inputs.tree):
            step = TrainingStep(self.forward, self.state, self.effects, inputs)
            return partial(step, *step.arguments)
        return partial(self.forward, *unflatten(inputs))

    def collect(self, call: partial[object], returned: object) -> Values:
        if isinstance(returned, WithGradients):
            cut_history(self.state)
        return self.effects.collect(returned, call.args, self.state)

    def copied(self) -> Program:
        spare = _copy_of(self.state)
        return ModuleForward(spare, spare, self.effects)

    def compiled(self, mode: str) -> Program:
        return ModuleForward(self.state, torch.compile(self.state, mode=mode), self.effects)


class NoState(nn.Module):
    """What constructing a function gives, so that all which handles weights finds none."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.held = (function,)  # or a function that is a module would become a layer


class FunctionCall(ModuleForward):
    def copied(self) -> Program:
        return self

    def compiled(self, mode: str) -> Program:
        return FunctionCall(self.state, torch.compile(self.forward, mode=mode), self.effects)


def constructor_of(form: Format, entry: Callable[..., object]) -> Callable[..., object]:
    return partial(NoState, entry) if form.is_function else entry


def program_of(
    constructed: object, device: torch.device, precision: Precision, effects: Effects
) -> Program:
    if isinstance(constructed, NoState):
        return FunctionCall(constructed, constructed.held[0], effects)
    if not isinstance(constructed, nn.Module):
        raise TypeError(f"{type(constructed).__name__} must be a subclass of torch.nn.Module")
    model = constructed.to(device)._apply(lambda tensor: place(tensor, device, precision))
    return ModuleForward(model, model, effects)


def seed_generators(seed: int | None, device: torch.device) -> None:
    if seed is not None:
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)


def seed_everything(seed: int, device: torch.device) -> None:
    seed_generators(seed, device)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def _copy_of(model: nn.Module) -> nn.Module:
    try:
        spare = copy.deepcopy(model)
    except TypeError:  # it holds a process group, a Python module or a lock, which both can share
        held = (v for m in model.modules() for name, v in vars(m).items() if name != "_modules")
        spare = copy.deepcopy(model, {id(value): value for value in held if not _copies(value)})
    for module in spare.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return spare


def _copies(value: object) -> bool:
    try:
        copy.deepcopy(value)
    except TypeError:
        return False
    return True
