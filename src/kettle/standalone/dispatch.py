"""What is called in place of the original, and chooses between it and the kernel."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from .attributes import find, module_differs, watch
from .plan import MOST_PLANS, Plan
from .tensors import key_of, kind_differs
from .trees import (
    MISSING,
    Function,
    Json,
    build,
    classes_of,
    constant,
    outline,
    positional_names,
    shown,
    tensors_in,
    text_of,
)
from .weights import Instance

if TYPE_CHECKING:
    from .kernel import Kernel

KERNELS: "weakref.WeakValueDictionary[str, Kernel]" = weakref.WeakValueDictionary()


class _Way(NamedTuple):
    """To the kernel, for calls of one kind. `is_like` and `refusal` take a call's arguments."""

    run: Function
    is_like: Function | None
    refusal: Function | None


class Guarded:
    """Called like the original. `function` is that, and takes `module` first if there is one."""

    def __init__(self, kernel: "Kernel", function: Function, module: nn.Module | None) -> None:
        self.kernel, self.function, self.module = kernel, function, module
        self.original = function if module is None else function.__get__(module)
        if module is not None and "forward" in vars(module):
            self.original = vars(module)["forward"]
        self._is_replaced = module is not None and "forward" in vars(module)
        self.__signature__ = inspect.signature(self.original)
        self.parameters: list[str] = kernel.guard["parameters"]
        count = len(self.parameters)
        self.positional = positional_names(function, count, is_method=module is not None)
        declared = inspect.signature(function).parameters.values()
        self._defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        self._plain_count = count if self.positional[:count] == self.parameters else -1
        # For each number of arguments by position, the names with which a call is in order.
        alike = (n for n in range(count + 1) if self.positional[:n] == self.parameters[:n])
        self._in_order = {n: tuple(self.parameters[n:]) for n in alike}
        self.classes = classes_of(kernel.guard, function)
        self._ways: dict[tuple[Any, ...], _Way | str] = {}
        self._recent: dict[Any, Any] = {}  # a way for each shape of the first input
        self._instances: dict[Any, Instance] = {}
        # What was found when the module was last looked at, which is only after it has changed.
        self._has_changed: Callable[[], bool] | None = None if module is None else lambda: True
        self._unfit: list[str | None] = [None] * len(kernel.guard["cases"])
        self._weights: tuple[Any, ...] = ()
        kernel.users.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a guard of its own, once it is whole."""
        return object.__new__, (Guarded,), (self.kernel, self.function, self.module)

    def __setstate__(self, state: tuple["Kernel", Function, nn.Module | None]) -> None:
        self.__init__(*state)  # type: ignore[misc]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self._arranged(args, kwargs) if kwargs or len(args) != self._plain_count else args
        if is_compiling() or _len_torch_dispatch_stack():  # both see only operators
            if (run := self._as_operator(given)) is not None:
                return run(*given)
        else:
            with self.kernel.lock:
                if (run := self._eagerly(given)) is not None:
                    return run(*given)
        return self.original(*args, **kwargs)

    def select(self, given: tuple[Any, ...]) -> Function | None:
        """What to call with the kernel's arguments; None where the original has to run."""
        is_traced = is_compiling() or _len_torch_dispatch_stack()
        return self._as_operator(given) if is_traced else self._eagerly(given)

    def _eagerly(self, given: tuple[Any, ...]) -> Function | None:
        run: Function
        try:
            run, is_like, refusal = self._recent[given[0].shape]
        except (LookupError, AttributeError, RuntimeError, TypeError):
            is_like = None
        if not (is_like and is_like(given)) or (self._has_changed and self._has_changed()):
            if isinstance(way := self._looked_up(given), str):
                self.kernel.note_fallback(way)
                return None
            run, _, refusal = way
        if refusal and (reason := refusal(given)):
            self.kernel.note_fallback(reason)
            return None
        self.kernel.counts.kernel += 1
        return run

    def _looked_up(self, given: tuple[Any, ...]) -> _Way | str:
        if reason := _why_unseen():
            return reason
        if self._has_changed and self._has_changed():
            self._look_at_module()
        try:
            key = key_of(given + self._weights, self.kernel.guard["device"])
        except RuntimeError:  # as for a sparse tensor
            return "an argument is not a plain tensor"
        if (way := self._ways.get(key)) is None:
            if len(self._ways) >= MOST_PLANS:
                self._ways, self._recent = {}, {}
            way = self._ways[key] = self._find_way(given)
        if not isinstance(way, str) and way.is_like and given and isinstance(given[0], Tensor):
            self._recent[given[0].shape] = tuple(way)  # which unpacks sooner
        return way

    def _look_at_module(self) -> None:
        module, cases = self.module, self.kernel.guard["cases"]
        assert module is not None
        self._ways, self._recent = {}, {}
        self._unfit = [module_differs(case, module) for case in cases]
        names = dict.fromkeys(each["name"] for case in cases for each in case["weights"])
        self._weights = tuple(find(module, name) for name in names)
        self._has_changed = watch(module, cases)

    def _find_way(self, given: tuple[Any, ...]) -> _Way | str:
        if reason := self._refusal(given):
            return reason
        reasons = []
        for index, case in enumerate(self.kernel.guard["cases"]):
            plan: Plan | str | None = self._unfit[index] or self._arguments_differ(case, given)
            plan = plan or self.kernel.plan(case, tensors_in(given) + self._weights_of(case))
            if not isinstance(plan, str):
                return self._way(index, plan, given)
            reasons.append(plan)
        return min(reasons, key=lambda reason: "verified only at size" in reason)

    def _way(self, index: int, plan: Plan, given: tuple[Any, ...]) -> _Way:
        kernel, case = self.kernel, self.kernel.guard["cases"][index]
        weights, take = self._weights_of(case), None
        run: Any = kernel.entry
        if self.module is not None:
            tensors = tensors_in(given) + weights
            key = index, tensors[0].device if tensors else None
            run = instance = self._instances.setdefault(key, kernel.instance(case, tensors))
            take = None if instance.is_live else instance.take
            if not instance.is_copied and not instance.take(weights):
                run = instance.forward  # which stays the same from now on

        def refusal(given: tuple[Any, ...]) -> str | None:
            if has_checks:
                tensors = tensors_in(given) + weights if plan.reads_tensors else []
                if reason := kernel.refusal(plan, tensors):
                    return reason
            return take(weights) if take else None

        has_checks = plan.has_checks or bool(kernel.own_operators)
        is_like = plan.test_of_likeness(given, weights)
        run = plan.wrapped(run, weights, self.classes)
        return _Way(run, is_like, refusal if take or has_checks else None)

    def _weights_of(self, case: Json) -> list[Tensor]:
        return [find(self.module, each["name"]) for each in case["weights"]]

    def _arranged(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """In the kernel's order. An argument that it does not take follows as a last dict."""
        if tuple(kwargs) == self._in_order.get(len(args)):
            return (*args, *kwargs.values())
        named = {**self._defaults, **kwargs}
        for name, value in zip(self.positional, args, strict=False):
            named[name] = MISSING if name in kwargs else value
        given = [named.pop(name, MISSING) for name in self.parameters]
        others = {"*": 0} if len(args) > len(self.positional) else {}
        for name, value in named.items():
            if not _is_default(value, self._defaults.get(name, MISSING)):
                others[name] = 0
        return (*given, others) if others else tuple(given)

    def _refusal(self, given: Sequence[Any]) -> str | None:
        if len(given) > len(self.parameters):
            return f"it was verified without the argument {next(iter(given[-1]))}"
        return "its forward was replaced" if self._is_replaced else None

    def _arguments_differ(self, case: Json, given: Sequence[Any]) -> str | None:
        for name, value, wanted in zip(self.parameters, given, case["arguments"], strict=True):
            found = outline(value, [])
            if found != wanted:
                if len(found) == len(wanted) == 3:
                    return f"{name} has other contents than were verified"
                return f"{name} is {shown(found)}, and was verified as {text_of(wanted)}"
        return None

    def _as_operator(self, given: Sequence[Any]) -> Function | None:
        """`torch.compile` traces this. The operator checks what depends on sizes and addresses."""
        kernel, tensors = self.kernel, tensors_in(given)
        if kernel.operator is None:
            return None
        reason = self._refusal(given) or (kernel.entry if isinstance(kernel.entry, str) else None)
        fitting: list[int] = []
        for index, case in enumerate(kernel.guard["cases"] if reason is None else ()):
            why = case["no_operator"] or self._arguments_differ(case, given)
            if not why and self.module is not None:
                why = module_differs(case, self.module)
            if not why:
                why = kind_differs(kernel.guard, case, tensors + self._weights_of(case))
            reason = reason or why
            fitting += [] if why else [index]
        if not fitting:
            _note_while_compiling(kernel.key, reason)
            return None
        return functools.partial(self._call_operator, fitting)

    def _call_operator(self, fitting: list[int], *given: Any) -> Any:
        assert self.kernel.operator is not None
        case = self.kernel.guard["cases"][fitting[0]]
        tensors = tensors_in(given) + self._weights_of(case)
        results = self.kernel.operator(tensors, fitting)
        count = len(case["output_orders"])
        wanted = case["inputs"] + case["weights"]
        written = [t for t, each in zip(tensors, wanted, strict=True) if each["written"]]
        for tensor, value in zip(written, results[count:], strict=True):
            tensor.copy_(value if tensor.requires_grad else value.detach())
        return build(case["returns"], iter(results[:count]), self.classes)


def _why_unseen() -> str | None:
    """What follows or changes PyTorch's operators would miss the kernel's work."""
    if torch._C._get_tracing_state() is not None or forward_ad._current_level >= 0:
        return "torch.jit.trace and forward-mode gradients cannot see into a kernel"
    if torch._C._are_functorch_transforms_active():
        return "vmap and the other transforms of torch.func cannot see into a kernel"
    if any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()):
        return "a TorchFunctionMode is on, which cannot see into a kernel"
    return None


def _is_default(value: Any, default: Any) -> bool:
    is_plain = type(value) is type(default) and type(value) in (int, float, str)
    return value is default or (is_plain and value == default)


@constant
def _note_while_compiling(key: str, reason: Any) -> None:
    KERNELS[key].note_fallback(reason)
