"""Logits that are computed only if something other than the cross-entropy asks for them."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

# From x as rows, weight, targets, bias, ignore_index and softcap to the summed loss, or None.
Fused = Callable[[Tensor, Tensor, Tensor, Tensor | None, int, float | None], Tensor | None]

_LOSS = inspect.signature(functional.cross_entropy)
_NO_EXTRAS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}
_LOOKS = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__),
    *(Tensor.is_floating_point, torch.is_floating_point, Tensor.is_contiguous, Tensor.stride),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "layout")
    ),
}
_HOOKS = {Tensor.register_hook, Tensor.retain_grad}
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
_COPIES = {Tensor.contiguous, Tensor.float, Tensor.to}
_CAPPING = {  # cap * tanh(logits / cap)
    **dict.fromkeys((Tensor.div, Tensor.__truediv__, torch.div), "div"),
    **dict.fromkeys((Tensor.tanh, torch.tanh), "tanh"),
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul), "mul"),
}


def defer(linear: torch.nn.Linear, x: Tensor, fused: Fused, on_read: Callable[[], None]) -> Tensor:
    """Stands for `linear(x)`. It keeps copies, so it reads the same after an optimiser's step."""
    kind = x.device.type
    cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    operands = [
        each if each is None else each.to(cast or each.dtype, copy=True)
        for each in (x, linear.weight, linear.bias)
    ]
    family = _Family(operands, fused, on_read)
    shape = (*x.shape[:-1], len(linear.weight))
    twin = torch.empty(shape, dtype=cast or x.dtype, device="meta")
    return _Node(family, None, twin, lambda _: functional.linear(*operands), lambda x: x).stand_in(
        []
    )


class _Family:
    """One layer's logits, and what was made of them by reshaping, slicing, casting or capping."""

    def __init__(self, operands: list[Any], fused: Fused, on_read: Callable[[], None]) -> None:
        self.operands, self.fused, self.on_read = operands, fused, on_read
        self.nodes: WeakSet[_Node] = WeakSet()
        self.is_read = False

    def read(self) -> None:
        """All at once, since the reader may write to its tensor before a copy has been taken."""
        if not self.is_read:
            self.is_read = True
            self.on_read()
            kind = self.operands[0].device.type
            with torch.inference_mode(False), torch.autocast(kind, enabled=False):
                for node in list(self.nodes):
                    node.compute()


class _Node:
    def __init__(
        self,
        family: _Family,
        parent: "_Node | None",
        twin: Tensor,
        make: Callable[[Any], Tensor],
        rows: Callable[[Tensor], Tensor],
        steps: tuple[tuple[Any, ...], ...] = (),
    ) -> None:
        """`twin` has its shape and type, and `make` takes its parent's value. `rows` does to x what
        was done to the logits' rows, and `steps` says what was done to their values.
        """
        self.family, self.twin, self.rows, self._make = family, twin, rows, make
        self._parent, self.steps, self.with_grad = parent, steps, torch.is_grad_enabled()
        self._value: Tensor | None = None
        family.nodes.add(self)

    def stand_in(self, detours: list[Callable[[], None]]) -> Tensor:
        logits: Logits = _StandIn.apply(self, *self.family.operands)  # type: ignore[no-untyped-call]
        logits._detours = detours
        return logits

    def compute(self) -> Tensor:
        if self._value is None:
            with torch.set_grad_enabled(self.with_grad):
                self._value = self._make(self._parent and self._parent.compute())
        return self._value

    def read(self) -> Tensor:
        self.family.read()
        return self.compute()

    def again(self) -> Tensor:
        """With the hooks of the real one, whose graph the running backward may have freed."""
        real, given = self.read(), self._parent and self._parent.again()

        def retain(grad: Tensor) -> None:
            real.grad = grad.clone() if real.grad is None else real.grad + grad

        if (fresh := self._make(given)) is not given:
            for hook in (*(real._backward_hooks or {}).values(), *[retain] * real.retains_grad):
                fresh.register_hook(hook)
        return fresh

    def then(self, func: Any, args: Any, kwargs: Any) -> "_Node | None":
        """The result of a method that leaves each row as it is, widens its type or may cap it."""

        def make(value: Tensor) -> Tensor:
            return func(value, *args, **kwargs)  # type: ignore[no-any-return]

        if func in _CAPPING and not kwargs and all(type(each) in (int, float) for each in args):
            steps = *self.steps, (_CAPPING[func], *args)
            return _Node(self.family, self, torch.empty_like(self.twin), make, self.rows, steps)
        is_slice = func is Tensor.__getitem__ and _slices_rows(args[0], self.twin.dim())
        if not (is_slice or func in _RESHAPES or func in _COPIES):
            return None
        if func is Tensor.to and not all(type(a) is torch.dtype for a in (*args, *kwargs.values())):
            return None
        twin = func(self.twin, *args, **kwargs)
        types = (self.twin.dtype,) if func in _RESHAPES else (self.twin.dtype, torch.float32)
        narrows = twin.element_size() < self.twin.element_size()
        if twin.shape[-1:] != self.twin.shape[-1:] or twin.dtype not in types or narrows:
            return None

        def rows(x: Tensor) -> Tensor:
            x = self.rows(x)
            return x[args[0]] if is_slice else x.reshape(*twin.shape[:-1], x.shape[-1])

        return _Node(self.family, self, twin, make, rows, self.steps)

    def loss(self, given: dict[str, Any], detours: list[Callable[[], None]]) -> Tensor | None:
        x, weight, bias = self.family.operands
        targets, kind = given["target"], x.device.type
        cap = self.steps[0][-1] if self.steps else None
        if self.steps and not (self.steps == (("div", cap), ("tanh",), ("mul", cap)) and cap):
            return None
        if not (
            type(targets) is Tensor
            and self.twin.dim() == 2
            and (targets.dtype, targets.shape) == (torch.int64, self.twin.shape[:1])
            and all(given[key] is v or given[key] == v == 0 for key, v in _NO_EXTRAS.items())
            and given["reduction"] in ("mean", "sum")
            and self.with_grad == torch.is_grad_enabled()
        ):
            return None
        dtype = torch.float32 if torch.is_autocast_enabled(kind) else self.twin.dtype
        with torch.autocast(kind, enabled=False):
            options = given["ignore_index"], cap and abs(float(cap))
            total = self.family.fused(self.rows(x), weight, targets, bias, *options)
        if total is None:
            return None
        unfused: list[Any] = []
        detours.append(lambda: unfused.extend((self, given)))
        loss: Tensor = _Detour.apply(unfused, total, *self.family.operands)  # type: ignore[no-untyped-call]
        if given["reduction"] == "mean":  # so one kernel serves for both
            count = (targets != given["ignore_index"]).sum()
            loss = loss / count.clamp(min=1) + torch.where(count > 0, 0.0, torch.nan)
        return loss.to(dtype)

    def gradients(self, of: Tensor, grad: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        """For x, the weight and the bias, by way of the real logits."""
        wanted = list(itertools.compress(self.family.operands, needs))
        grads = iter(torch.autograd.grad(of, wanted, grad, retain_graph=True))
        return [next(grads) if is_needed else None for is_needed in needs]


def _slices_rows(index: object, axes: int) -> bool:
    parts = index if type(index) is tuple else (index,)
    if not all(type(part) is slice or part is ... for part in parts):
        return False
    bounds = [b for part in parts if part is not ... for b in (part.start, part.stop, part.step)]
    reaches_last = ... in parts or len(parts) >= axes
    keeps_last = not reaches_last or parts[-1] in (..., slice(None))
    return keeps_last and all(bound is None or type(bound) is int for bound in bounds)


class _StandIn(torch.autograd.Function):
    """Its backward runs only where a custom autograd function was given the stand-in itself."""

    @staticmethod
    def forward(ctx: Any, node: _Node, x: Tensor, *_: Any) -> Tensor:
        twin = node.twin
        logits: Any = Tensor._make_wrapper_subclass(
            Logits, twin.shape, twin.stride(), dtype=twin.dtype, device=x.device
        )
        ctx.node = logits._node = node
        ctx.set_materialize_grads(False)
        return logits  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        with torch.enable_grad():  # only the real one's graph knows of writes to it
            logits = real if (real := ctx.node.read())._version else ctx.node.again()
        return None, *ctx.node.gradients(logits, grad, ctx.needs_input_grad[1:])


class _Detour(torch.autograd.Function):
    """A fused loss. If its logits get a hook after all, its gradient has to pass through them."""

    @staticmethod
    def forward(ctx: Any, unfused: list[Any], total: Tensor, *_: Any) -> Tensor:
        ctx.unfused = unfused  # empty until then, so that the loss keeps no copy of the weight
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not ctx.unfused:
            return None, grad, None, None, None
        node, given = ctx.unfused
        with torch.enable_grad():
            options = given | {"input": node.again().float(), "reduction": "sum"}
            total = functional.cross_entropy(**options)
        return None, None, *node.gradients(total, grad, ctx.needs_input_grad[2:])


class Logits(Tensor):
    """Whatever it cannot put off, it does to the real logits, which it then computes and keeps."""

    _node: _Node
    _detours: list[Callable[[], None]]  # of its family's fused losses; there it would be a cycle

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        node = args[0]._node if args and type(args[0]) is cls else None
        while node and func in _HOOKS and args[0]._detours:
            args[0]._detours.pop()()
        if node and not node.family.is_read:
            if func in _LOOKS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if func is functional.cross_entropy:
                given = _LOSS.bind(None, *args[1:], **kwargs)
                given.apply_defaults()
                if (loss := node.loss(given.arguments, args[0]._detours)) is not None:
                    return loss
            elif node.with_grad == torch.is_grad_enabled() and (
                child := node.then(func, args[1:], kwargs)
            ):
                return child.stand_in(args[0]._detours)
        args, kwargs = tree_map_only(cls, lambda each: each._node.read(), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For operators that C++ calls."""
        args, kwargs = tree_map_only(cls, lambda each: each._node.read().detach(), (args, kwargs))
        return func(*args, **(kwargs or {}))
