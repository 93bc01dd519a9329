"""Running the user's function on the model, in such a way that no run leaves a trace."""

import copy
import gc
import random
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kettle.acceleration.runtime.installing import uninstall
from kettle.common.errors import UsageError
from kettle.wire.elements import identical, spread_sample

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)
_SAMPLES = 1024
_NO_STEP = "`use` is run many times, so it must not change the weights."


@dataclass(frozen=True)
class Run:
    returned: object
    gradients: dict[str, torch.Tensor]
    time_us: float  # by the wall clock, until the device is idle
    peak_bytes: int | None  # of all tensors on the GPU


class Usage:
    """A model, and a function that does the user's real work with it."""

    def __init__(self, model: object, use: object) -> None:
        self.model = _usable(model)
        if not callable(use) or isinstance(use, nn.Module):
            raise UsageError("`use` must be a function that takes the model and runs it.")
        self._use: Callable[[nn.Module], object] = use
        self.device = _device_of(self.model)

    def run(self, changed: AbstractContextManager[object] | None = None) -> Run:
        """`changed` alters the model's modules for this run, and need not undo that."""
        is_gpu = self.device.type == "cuda"
        with _modules_kept(self.model), _weights_kept(self.model), _generators_kept(self.device):
            for module in self.model.modules():
                uninstall(module)
            with changed or nullcontext(), _without_collections():
                if is_gpu:
                    torch.cuda.synchronize(self.device)
                    torch.cuda.reset_peak_memory_stats(self.device)
                start = time.perf_counter()
                returned = self._use(self.model)
                if is_gpu:
                    torch.cuda.synchronize(self.device)
                time_us = (time.perf_counter() - start) * 1e6
                peak_bytes = torch.cuda.max_memory_allocated(self.device) if is_gpu else None
            grads = {n: p.grad for n, p in self.model.named_parameters() if p.grad is not None}
            return Run(returned, grads, time_us, peak_bytes)

    def run_first(self) -> None:
        """Also looks for writes that PyTorch does not count: through `.data`, or by a cast."""
        before = _samples(self.model)
        self.run()
        for name, now in _samples(self.model).items():
            if not identical(now, before[name]):
                raise UsageError(f"{_NO_STEP} It has written to {name}.")


def _samples(model: nn.Module) -> dict[str, torch.Tensor]:
    """Some elements of each plain weight."""
    return {
        name: spread_sample(each.detach(), _SAMPLES).clone()
        for name, each in model.named_parameters()
        if type(each) is nn.Parameter and each.layout == torch.strided and each.numel()
    }


def _usable(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for name, module in model.named_modules():
        if hasattr(module, "_orig_mod") or vars(module).get("_compiled_call_impl"):
            raise UsageError(
                f"{name or 'The model'} is compiled. Give the model as it was before "
                "torch.compile, and compile it after `apply`."
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise UsageError(f"{name or 'The model'} is scripted. Give the original module.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UsageError(f"The model's {name} has no values yet. Load them, or call it once.")
    return model


def _device_of(model: nn.Module) -> torch.device:
    devices = {each.device for each in model.parameters()} or {b.device for b in model.buffers()}
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise UsageError(f"The model must be on one device, and it is on {names}.")
    device = next(iter(devices), torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"The model is on {device}. kettle has kernels for cpu and cuda.")
    return device


@contextmanager
def _modules_kept(model: nn.Module) -> Iterator[None]:
    """Their attributes, modes, hooks and buffers."""
    attributes = [vars(module) for module in model.modules()]
    inner = [v for each in attributes for v in each.values() if type(v) in _CONTAINERS]
    kept: list[tuple[Any, Any]] = [(each, copy.copy(each)) for each in (*attributes, *inner)]
    plain = [v for each in attributes for v in each.values() if type(v) is torch.Tensor]
    buffers = [(buffer, buffer.detach().clone()) for buffer in (*model.buffers(), *plain)]
    try:
        yield
    finally:
        for live, contents in kept:
            if live or contents:
                live.clear()
                (live.extend if isinstance(live, list) else live.update)(contents)
        for buffer, values in buffers:
            if buffer.layout == torch.strided and not torch.equal(buffer, values):
                buffer.data = buffer.data.resize_(values.shape).copy_(values)


@contextmanager
def _weights_kept(model: nn.Module) -> Iterator[None]:
    """A copy of them may not fit in memory, so an optimiser is stopped before it steps."""
    kept = [(n, p, p.grad, p.requires_grad, _version(p)) for n, p in model.named_parameters()]
    ours = {id(parameter) for parameter in model.parameters()}

    def refuse(optimiser: torch.optim.Optimizer, *_: object) -> None:
        if any(id(each) in ours for group in optimiser.param_groups for each in group["params"]):
            raise UsageError(f"{_NO_STEP} Take the optimiser's step out of it.")

    for parameter in model.parameters():
        parameter.grad = None
    try:
        with register_optimizer_step_pre_hook(refuse):
            yield
    finally:
        for _, parameter, grad, requires_grad, _ in kept:
            parameter.grad = grad
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
    if changed := [name for name, parameter, *_, old in kept if _version(parameter) != old]:
        raise UsageError(f"{_NO_STEP} It has written to {changed[0]}.")


@contextmanager
def _without_collections() -> Iterator[None]:
    """Those that our own copies of the modules set off would fall into the time of `use`."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def _generators_kept(device: torch.device) -> Iterator[None]:
    """So every run also draws the same numbers, as for dropout."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
