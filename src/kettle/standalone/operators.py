"""The kernel as `torch.library` operators, for `torch.compile` and `torch.export`."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .dispatch import Guarded
from .plan import MOST_PLANS
from .tensors import key_of, order_of
from .trees import Function, build, tensors_in
from .weights import Instance, with_weights

if TYPE_CHECKING:
    from .kernel import Kernel


class Operator:
    """From the inputs and weights to the outputs.

    Written tensors are copied, and returned after the outputs. The backward pass runs the forward
    pass again, since what a kernel saves for it is the kernel's own business.
    """

    def __init__(self, kernel: "Kernel") -> None:
        self._kernel, self._cases = kernel, kernel.guard["cases"]
        self._instances: dict[Any, Instance] = {}  # which all modules share here
        self._ready: set[Any] = set()  # those for which all that is kept has been allocated
        self._plans: dict[Any, Any] = {}
        self._originals: dict[int, tuple[Function, nn.Module | None, Any]] = {}
        define: Any = functools.partial(torch.library.custom_op, mutates_args=())
        name = f"kettle::{kernel.key}"
        forward = define(name, self._forward, schema="(Tensor[] tensors, int[] cases) -> Tensor[]")
        schema = "(Tensor[] tensors, int[] cases, Tensor[] upstream, bool[] wanted) -> Tensor[]"
        self._backward_operator = define(f"{name}_backward", self._backward, schema=schema)
        forward.register_fake(self._fake_forward)
        self._backward_operator.register_fake(self._fake_backward)
        forward.register_autograd(self._gradients, setup_context=self._save)
        self.forward: Function = getattr(torch.ops.kettle, kernel.key).default

    def _forward(self, tensors: list[Tensor], cases: list[int]) -> list[Tensor]:
        with torch.no_grad():
            results = self._call(tensors, cases, counted=True)
        return _laid_out(results, self._orders(tensors, cases), tensors)

    def _fake_forward(self, tensors: list[Tensor], cases: list[int]) -> list[Tensor]:
        with torch.no_grad():
            results = self._call(tensors, cases, original=True)
        pairs = zip(results, self._orders(tensors, cases), strict=True)
        return [_empty(result, order) for result, order in pairs]

    def _backward(
        self, tensors: list[Tensor], cases: list[int], upstream: list[Tensor], wanted: list[bool]
    ) -> list[Tensor]:
        with torch.inference_mode(False):  # which also turns autograd on, inside an operator
            leaves = [t.detach().requires_grad_(w) for t, w in zip(tensors, wanted, strict=True)]
            pairs = zip(self._call(leaves, cases), upstream, strict=True)
            used = [(result, gradient) for result, gradient in pairs if result.requires_grad]
            sources = list(compress(leaves, wanted))
            outputs, gradients = zip(*used, strict=True)
            found = torch.autograd.grad(outputs, sources, gradients, materialize_grads=True)
        return _laid_out(found, map(order_of, sources), [*tensors, *upstream])

    def _fake_backward(
        self, tensors: list[Tensor], cases: list[int], upstream: list[Tensor], wanted: list[bool]
    ) -> list[Tensor]:
        return [_empty(tensor, order_of(tensor)) for tensor in compress(tensors, wanted)]

    def _save(self, ctx: Any, inputs: Any, output: Any) -> None:
        tensors, ctx.cases = inputs
        ctx.wanted = [tensor.requires_grad for tensor in tensors]
        case = self._cases[ctx.cases[0]]
        pairs = zip(tensors, case["inputs"] + case["weights"], strict=True)
        ctx.save_for_backward(*[t.clone() if each["written"] else t for t, each in pairs])

    def _gradients(self, ctx: Any, upstream: list[Tensor]) -> Any:
        tensors = list(ctx.saved_tensors)
        found = iter(self._backward_operator(tensors, ctx.cases, upstream, ctx.wanted))
        gradients = [next(found) if wanted else None for wanted in ctx.wanted]
        return gradients, None

    def _orders(self, tensors: Sequence[Tensor], cases: list[int]) -> list[Any]:
        case = self._cases[cases[0]]
        pairs = zip(tensors, case["inputs"] + case["weights"], strict=True)
        return [*case["output_orders"], *(range(t.dim()) for t, each in pairs if each["written"])]

    def _call(
        self, tensors: list[Tensor], cases: list[int], counted: bool = False, original: bool = False
    ) -> list[Tensor]:
        case = self._cases[cases[0]]
        written = [each["written"] for each in case["inputs"] + case["weights"]]
        if counted:
            tensors = _in_new_memory(tensors, written)
        else:
            tensors = [t.clone() if w else t for t, w in zip(tensors, written, strict=True)]
        function, module, classes = self._original(cases[0])
        count = len(case["inputs"])
        args = build(["tuple", [], case["arguments"]], iter(tensors[:count]), classes)
        with self._kernel.lock:
            run = "" if original else self._select(tensors, cases, classes)
            if not isinstance(run, str):
                self._kernel.counts.kernel += counted
                returned = run(*args)
        if isinstance(run, str):
            if counted:
                self._kernel.note_fallback(run)
            first = [with_weights(module, case, tensors[count:])] if module is not None else []
            returned = function(*first, *args)
        return tensors_in([returned]) + list(compress(tensors, written))

    def _select(self, tensors: list[Tensor], cases: list[int], classes: Any) -> Function | str:
        key = (*cases, *key_of(tensors, self._kernel.guard["device"]))
        if key not in self._plans:
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            plans = [(i, self._kernel.plan(self._cases[i], tensors)) for i in cases]
            self._plans[key] = next((p for p in plans if not isinstance(p[1], str)), plans[0])
        index, plan = self._plans[key]
        if isinstance(plan, str):
            return plan
        case, kernel, place = self._cases[index], self._kernel, (index, tensors[0].device)
        weights = tensors[len(case["inputs"]) :]
        if place not in self._instances and self._original(index)[1] is not None:
            self._instances[place] = kernel.instance(case, tensors)
        instance = self._instances.get(place)

        def refusal() -> str | None:
            return kernel.refusal(plan, tensors) or (instance.take(weights) if instance else None)

        if place not in self._ready and not _outside_the_pool(refusal, tensors[0]):
            self._ready.add(place)
        if reason := refusal():
            return reason
        run = instance or kernel.entry
        wrapped: Function = plan.wrapped(run, weights, classes)
        return wrapped

    def _original(self, index: int) -> tuple[Function, nn.Module | None, Any]:
        """With the attributes as they were verified, whatever becomes of the module later."""
        if index not in self._originals:
            case = self._cases[index]
            user = self._kernel.original_for(case)
            module = user.module
            if module is not None:
                module = with_weights(module, case, [None] * len(case["weights"]))
            self._originals[index] = _by_name(user), module, user.classes
        return self._originals[index]


def _outside_the_pool(function: Function, tensor: Tensor) -> Any:
    """`reduce-overhead` reuses all memory that this thread takes, so what is kept needs another."""
    if not tensor.is_cuda or torch.cuda.is_current_stream_capturing():
        return function()
    torch.cuda.synchronize(tensor.device)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(function).result()
    torch.cuda.synchronize(tensor.device)
    return result


def _in_new_memory(tensors: list[Tensor], written: list[bool]) -> list[Tensor]:
    """Those that are written, with the views that share their memory and see the writes."""
    copies = {_memory(each): each.untyped_storage().clone() for each in compress(tensors, written)}

    def moved(tensor: Tensor) -> Tensor:
        storage: Any = copies.get(_memory(tensor))
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor if storage is None else tensor.new_empty(0).set_(storage, *layout)

    return list(map(moved, tensors)) if copies else tensors


def _by_name(user: Guarded) -> Function:
    """The original, taking the kernel's arguments in the kernel's order."""
    function, names, is_method = user.function, user.parameters, user.module is not None
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(names, user.positional))  # noqa: B905
    count = len(list(pairs))

    def call(*args: Any) -> Any:
        named = dict(zip(names[count:], args[is_method + count :], strict=True))
        return function(*args[: is_method + count], **named)

    return call


def _empty(like: Tensor, order: Iterable[int]) -> Tensor:
    return torch.empty_permuted(like.shape, list(order), dtype=like.dtype, device=like.device)


def _laid_out(
    results: Iterable[Tensor], orders: Iterable[Any], given: list[Tensor]
) -> list[Tensor]:
    """An operator's outputs have the strides that it declared, and memory of their own."""
    taken, outputs = set(map(_memory, given)), []
    for result, order in zip(results, orders, strict=True):
        is_dense = result.permute(list(order)).is_contiguous()
        if _memory(result) in taken or result.storage_offset() or not is_dense:
            result = _empty(result, order).copy_(result)
        taken.add(_memory(result))
        outputs.append(result.detach())
    return outputs


def _memory(tensor: Tensor) -> int:
    """Its address would break its seal."""
    identity: int = tensor.untyped_storage()._cdata
    return identity
