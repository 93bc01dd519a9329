"""Finds a model's sites, and for one run sends every call of them through an observer."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn

from kettle.acceleration.runtime import rewriting
from kettle.acceleration.runtime.dispatch import ORIGINALS
from kettle.acceleration.runtime.installing import Sites, has_other_forward, install
from kettle.acceleration.runtime.sources import is_pytorchs
from kettle.acceleration.sites import Site
from kettle.authoring.capture.definitions import unwrapped

# Takes the site, the callee, its arguments and keywords, and a function that makes the call.
Observer = Callable[[Site, Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

_SHAPES = {"call": "{}", "product": "{}(x) * y", "sum": "{}(x + y)"}


class Probes:
    def __init__(self, model: nn.Module) -> None:
        self._modules = {id(module): module for module in model.modules()}
        self._own: dict[type, Site] = {}
        self._inner: dict[type, list[Site]] = {}
        self._forwards: dict[type, Callable[..., Any]] = {}
        self.foreign = {each for each in model.modules() if has_other_forward(each)}
        self.unread: dict[Site, str] = {}  # why the functions that it calls cannot be seen
        for module in model.modules():
            if (kind := type(module)) not in self._own:
                self._own[kind] = Site(kind.__name__, "module", kind)
                self._inner[kind], self._forwards[kind] = [], kind.forward
                try:
                    self._look_into(module)
                except rewriting.NotRewritable as reason:
                    self.unread[self._own[kind]] = str(reason)

    @property
    def sites(self) -> list[Site]:
        return [*self._own.values(), *(site for sites in self._inner.values() for site in sites)]

    @contextmanager
    def watching(self, observer: Observer) -> Iterator[None]:
        """For `Usage.run`, which puts the modules back."""
        for module in self._modules.values():
            sites, forward = Sites(), self._forwards[type(module)]
            for site in self._inner[type(module)]:
                setattr(sites, f"at_{site.spot}", functools.partial(self._at, observer, site))
            if has_other_forward(module):
                forward = _unbound(module.forward)
            install(module, _watched(forward, self._own[type(module)], observer), sites)
        # Compiled code would hide its calls.
        with torch.compiler.set_stance("force_eager"):
            yield

    def _look_into(self, module: nn.Module) -> None:
        kind = type(module)
        if is_pytorchs(kind.forward):
            return
        sites, taken = dict[int, Site](), set[object]()
        for number, spot in enumerate(rewriting.spots_of(kind.forward)):
            callee = rewriting.resolve(spot.callee, module)
            is_outside = spot.form == "call" and self._is_outside(callee)
            if not {spot.call, spot.node} & taken and (is_outside or _is_of_interest(spot, callee)):
                taken |= {spot.call, spot.node}
                sites[number] = Site("", spot.form, kind, number, spot.callee)
        if sites:
            self._forwards[kind] = rewriting.rewritten(kind.forward, sites)
        self._inner[kind] = [*sites.values()]

    def _is_outside(self, callee: object) -> bool:
        """Such as a loss that `forward` makes, or a function that a decorator made a module."""
        return isinstance(callee, nn.Module) and id(callee) not in self._modules

    def _at(self, observer: Observer, site: Site, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if site.form == "product":
            args, kwargs = (kwargs["x"], kwargs["factor"]), {}
        call = functools.partial(ORIGINALS[site.form], callee, *args, **kwargs)
        if site.form == "call":
            is_site = self._is_outside(callee) or _is_function(callee)
        else:
            is_site = all(isinstance(each, torch.Tensor) for each in args)
        if not is_site:
            return call()
        if not site.name:
            name = getattr(unwrapped(callee), "__name__", type(callee).__name__)
            site.name = f"{_SHAPES[site.form].format(name)} in {site.owner.__name__}"
        return observer(site, callee, args, kwargs, call)


def _is_of_interest(spot: rewriting.Spot, callee: object) -> bool:
    if spot.form == "call":  # a local name may turn out to be a function
        return _is_function(callee) or (callee is None and "." not in spot.callee)
    if not isinstance(callee, nn.Module):
        return spot.form == "product" and _is_function(callee)
    axes = {each.dim() for each in callee.parameters()}
    return not callee._modules and axes == ({1} if spot.form == "sum" else set())


def _is_function(callee: object) -> bool:
    """Of PyTorch's operators, only those that are layers in the form of functions."""
    if isinstance(callee, BuiltinFunctionType):
        return is_pytorchs(callee) and hasattr(nn.functional, callee.__name__)
    return isinstance(callee, FunctionType)


def _unbound(forward: Callable[..., Any]) -> Callable[..., Any]:
    def unbound(_module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    with suppress(ValueError):  # libraries read it to learn which inputs a model takes
        first = next(iter(inspect.signature(unbound).parameters.values()))
        rest = inspect.signature(forward).parameters.values()
        vars(unbound)["__signature__"] = inspect.Signature([first, *rest])
    return unbound


def _watched(forward: Callable[..., Any], site: Site, observer: Observer) -> Any:
    @functools.wraps(forward)
    def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return observer(site, module, args, kwargs, lambda: forward(module, *args, **kwargs))

    watched.__name__ = "forward"
    return watched
