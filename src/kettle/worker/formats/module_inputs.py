"""A tuple of inputs that holds modules, such as a cache, in a form that can cross to a worker."""

import importlib
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass
class _Module:
    defined_in: str
    name: str
    attributes: dict[str, Any]  # without those that every module has, unless they hold tensors


@dataclass
class _WithModules:
    items: tuple[object, ...]


def sent(data: object) -> object:
    if isinstance(data, tuple) and any(isinstance(item, nn.Module) for item in data):
        return _WithModules(tuple(map(_taken_apart, data)))
    return data


def received(data: object) -> object:
    """Each call gets new modules, so none sees what an earlier one counted."""
    return tuple(map(_put_together, data.items)) if type(data) is _WithModules else data


def _taken_apart(item: object) -> object:
    if not isinstance(item, nn.Module):
        return item
    usual = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers"}
    attributes = {name: value for name, value in vars(item).items() if name not in usual}
    attributes["_modules"] = {name: _taken_apart(child) for name, child in item._modules.items()}
    return _Module(type(item).__module__, type(item).__name__, attributes)


def _put_together(item: object) -> object:
    if not isinstance(item, _Module):
        return item
    module = object.__new__(getattr(importlib.import_module(item.defined_in), item.name))
    nn.Module.__init__(module)
    given = item.attributes
    children = {name: _put_together(child) for name, child in given["_modules"].items()}
    tensors = {name: dict(given[name]) for name in ("_parameters", "_buffers")}
    vars(module).update(given | tensors, _modules=children)
    return module
