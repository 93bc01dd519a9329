"""Gives one module a `forward` of its own, which deep copies keep and pickles leave out."""

import copy
from types import FunctionType, MethodType
from typing import Any

from torch import nn

SITES = "_kettle_sites"  # the attribute that a changed module has


class Sites:
    """What a rewritten `forward` calls. Copies of the model share it."""

    def __deepcopy__(self, memo: object) -> "Sites":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def install(module: nn.Module, forward: FunctionType, sites: Sites) -> None:
    setattr(forward, SITES, forward)
    vars(module)[SITES] = sites
    for name, method in {"forward": forward, **_COPYING}.items():
        vars(module)[name] = MethodType(method, module)


def uninstall(module: nn.Module) -> None:
    """If other code has since wrapped this `forward`, it may still call it, so the sites stay."""
    if is_changed(module):
        for name in ("forward", SITES, *_COPYING):
            del vars(module)[name]


def is_changed(module: nn.Module) -> bool:
    """The mark points back at its function, since `functools.wraps` would copy any other."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return getattr(function, SITES, 0) is function


def has_other_forward(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that is neither its class's nor this package's."""
    own = vars(module).get("forward")
    return not (
        own is None or getattr(own, "__func__", 0) is type(module).forward or is_changed(module)
    )


def _state(module: nn.Module) -> dict[str, Any]:
    ours = (*_COPYING, "forward", SITES) if is_changed(module) else _COPYING
    state: dict[str, Any] = type(module).__getstate__(module)
    return {name: value for name, value in state.items() if name not in ours}


def _deep_copy(module: nn.Module, memo: dict[int, Any]) -> Any:
    kind: Any = type(module)
    if hasattr(kind, "__deepcopy__"):
        return kind.__deepcopy__(module, memo)
    made = memo[id(module)] = kind.__new__(kind)
    made.__setstate__(copy.deepcopy(kind.__getstate__(module), memo))
    return made


def _replica(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` makes shallow copies, whose `forward` would still be the original's."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            vars(replica)[name] = MethodType(value.__func__, replica)
    return replica


# Python looks these up on the instance.
_COPYING: dict[str, Any] = {
    "__getstate__": _state,
    "__deepcopy__": _deep_copy,
    "_replicate_for_data_parallel": _replica,
}
