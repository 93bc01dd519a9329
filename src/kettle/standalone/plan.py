"""What is left to check and do in each call, once its tensors' kinds and shapes are right."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled
from torch._C import _len_torch_function_stack
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from .seals import KnownValues
from .tensors import (
    ALIGNMENT,
    PLAIN_TYPES,
    autocast_on,
    offsets_differ,
    sharing_differs,
    strides_at,
)
from .trees import Function, Json, parts_of, shaped, tensors_in, with_tensors

MOST_PLANS = 4096


class Plan:
    """For calls with tensors like these, whatever their addresses and values."""

    def __init__(
        self, guard: Json, case: Json, tensors: Sequence[Tensor], sizes: Mapping[str, int]
    ) -> None:
        self._guard, self._case, inputs = guard, case, case["inputs"]
        self._gpu: Any = tensors[0].device.index if tensors and tensors[0].is_cuda else None
        self._one_stream = self._gpu is not None and not guard["any_stream"]
        self._written = [i for i, each in enumerate(inputs + case["weights"]) if each["written"]]
        self._shares = bool(self._written) or any(each["shares"] is not None for each in inputs)
        self._fixed = [(index, each) for index, each in enumerate(inputs) if _is_held(each)]
        # The stride of an axis of size 1 means nothing, but a kernel may use it all the same.
        strides = [tuple(strides_at(each, sizes)) for each in inputs]
        same = all(t.stride() == each for t, each in zip(tensors, strides, strict=False))
        self._strides = None if same else strides
        self._autocast = autocast_on(guard["device"])
        self._trains = is_grad_enabled() and any(t.requires_grad for t in tensors)
        self.reads_tensors = self._shares or bool(self._fixed) or case["same_offsets"]
        self.has_checks = self._one_stream or self.reads_tensors

    def refusal(self, tensors: Sequence[Tensor], known: KnownValues) -> str | None:
        if self._one_stream and torch._C._cuda_getCurrentRawStream(self._gpu):
            return "the kernel was not verified in a CUDA graph, or off the default stream"
        if self._shares and (reason := sharing_differs(self._case, tensors)):
            return reason
        if self._case["same_offsets"] and (reason := offsets_differ(self._case, tensors)):
            return reason
        for index, wanted in self._fixed:
            if reason := known.input_differs(wanted, tensors[index]):
                return reason
        return None

    def wrapped(self, run: Function, weights: Sequence[Tensor], classes: Any) -> Function:
        """With only those steps around it that this call needs."""
        case, returns = self._case, self._case["returns"]
        if self._strides:
            run = partial(_restrided, run, self._strides)
        if self._written:
            pairs = zip(weights, case["weights"], strict=True)
            counters = [t for t, each in pairs if each["written"] and not each["kernel_name"]]
            run = partial(_noting_writes, run, self._written, weights, counters)
        if not case["returns_alike"]:
            run = partial(_then, run, lambda value: shaped(returns, value, classes))
        if self._trains:
            run = partial(_then, run, partial(_guard_backward, self._guard["backward_once"]))
        if self._autocast:
            run = partial(_without_autocast, run, self._guard["device"])
        has_others = self._gpu is not None and torch.cuda.device_count() > 1
        return partial(_on_gpu, run, self._gpu) if has_others else run

    def test_of_likeness(self, given: tuple[Any, ...], weights: Sequence[Tensor]) -> Any:
        """Whether a call is just like this one. Most are, and C++ tells that much sooner.

        It compares types, dtypes, devices, shapes, strides, requires_grad and dispatch keys,
        which also show whether autocast, a trace or a transform of torch.func is on.
        """
        are_tensors = [type(value) in PLAIN_TYPES for value in given]
        are_values = [not each for each in are_tensors]
        inputs, held = list(compress(given, are_tensors)), tuple(weights)
        values, types = list(compress(given, are_values)), list(map(type, given))
        is_shared = self._guard["weights"] == "shared"  # of the others, the kernel has copies
        are_read = (is_shared and not each["digest"] for each in self._case["weights"])
        read = tuple(compress(weights, are_read))
        if any(map(parts_of, values)) or any(t.data_ptr() % ALIGNMENT for t in (*inputs, *read)):
            return None
        sizes: Any = [list(tensor.shape) for tensor in (*inputs, *held)]
        strides: Any = [list(tensor.stride()) for tensor in (*inputs, *held)]
        guards = TensorGuards(
            *inputs, *held, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
        fits, count, trains, dtype = guards.check, len(given), is_grad_enabled(), torch.float32
        device, cast = self._guard["device"], self._autocast

        def is_like(given: tuple[Any, ...]) -> bool:
            if len(given) != count:
                return False
            if values:
                if list(map(type, given)) != types or list(compress(given, are_values)) != values:
                    return False
                given = tuple(compress(given, are_tensors))
            if (
                not fits(*(given + held))
                or is_grad_enabled() is not trains
                or (cast and autocast_on(device) is not cast)
                or get_default_dtype() is not dtype
                or forward_ad._current_level >= 0
                or _len_torch_function_stack()
            ):
                return False
            for tensor in given + read:  # noqa: SIM110 - a generator takes longer
                if tensor.data_ptr() % ALIGNMENT:
                    return False
            return True

        return is_like


def _is_held(wanted: Json) -> bool:
    return bool(wanted["digest"]) or wanted["without"] is not None


def _restrided(run: Function, strides: Sequence[Any], *args: Any) -> Any:
    pairs = zip(tensors_in(args), strides, strict=True)
    views = [t if t.stride() == each else t.as_strided(t.shape, each) for t, each in pairs]
    return run(*with_tensors(args, iter(views)))


def _noting_writes(
    run: Function, written: list[int], weights: Sequence[Tensor], counters: Any, *args: Any
) -> Any:
    """Autograd notices that a saved tensor was overwritten only by its version."""
    tensors = [*tensors_in(args), *weights]
    torch.autograd.graph.increment_version([tensors[index] for index in written])
    for counter in counters:  # a kernel need not keep `num_batches_tracked`
        counter.add_(1)
    return run(*args)


def _then(run: Function, step: Function, *args: Any) -> Any:
    return step(run(*args))


def _without_autocast(run: Function, device: str, *args: Any) -> Any:
    torch.set_autocast_enabled(device, False)
    try:
        return run(*args)
    finally:
        torch.set_autocast_enabled(device, True)


def _on_gpu(run: Function, index: Any, *args: Any) -> Any:
    if torch._C._cuda_getDevice() == index:
        return run(*args)
    with torch.cuda.device(index):  # kernels start on the current one, wherever their inputs are
        return run(*args)


def _guard_backward(only_once: bool, returned: Any) -> Any:
    """The original cannot take over once the kernel's forward pass has run."""
    passes = set()

    def before_backward(gradients: Sequence[Tensor | None]) -> None:
        if is_grad_enabled():
            raise RuntimeError(
                "This kernel has no second derivative: create_graph=True is refused."
            )
        passes.add(torch._C._current_graph_task_id())
        if only_once and len(passes) > 1:
            raise RuntimeError("This kernel uses up what it saves, so backward can run only once.")

    for tensor in [returned] if isinstance(returned, Tensor) else tensors_in([returned]):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(before_backward)
    return returned
