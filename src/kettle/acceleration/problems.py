"""A site's calls as a function problem, whose inputs are the call's arguments and the weights.

A function keeps no state and the judge varies its inputs, so no kernel that passes can have kept
anything of weights that an optimiser will change.
"""

import functools
import inspect
import keyword
import linecache
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from kettle.acceleration.runtime.reach import is_plain
from kettle.acceleration.runtime.sources import digest
from kettle.acceleration.sites import Site, Variant
from kettle.authoring.capture.definitions import unwrapped
from kettle.authoring.new import write_captured
from kettle.problems.catalog import find_problem
from kettle.records.job import Problem

_FIRST_NAMES = {"product": ["x", "factor"], "sum": ["x", "residual"]}
_MARKING = """

unmarked_inputs = get_inputs


def get_inputs():  # noqa: F811
    inputs = unmarked_inputs()
{}    return inputs
"""


def layer(kind: type, /, **attributes: object) -> object:
    """A module that has these attributes, weights and layers, and whose constructor never ran."""
    made: torch.nn.Module = object.__new__(kind)
    torch.nn.Module.__init__(made)
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


class Subject:
    """A variant as one function, `run`, which calls the model's own code."""

    def __init__(self, site: Site, variant: Variant) -> None:
        self.site, self.variant = site, variant
        self._globals: dict[str, Any] = {"torch": torch, "layer": layer}
        self.names = self._parameter_names()
        count = len(variant.description.tensors)
        self.weights = self.names[len(self.names) - count :]
        self.run, self.run_without_autocast = self._function(variant.autocast), self._function(None)

    def problem(
        self,
        path: Path,
        examples: Sequence[Sequence[object]],
        readable: Sequence[Path],
        marks: Mapping[str, int],
    ) -> Problem:
        """`marks` gives inputs of labels a value, such as -100, that every fifth label takes."""
        calls = [(tuple(each), dict[str, object]()) for each in examples]
        with warnings.catch_warnings(action="ignore"):  # they advise on examples that we chose
            write_captured(path, self.run, calls, (), readable, overwrite=True)
        lines = [f"    inputs[{self.names.index(n)}][..., 3::5] = {v}\n" for n, v in marks.items()]
        lines += [
            f"    inputs[{index}].requires_grad_()\n"
            for index, each in enumerate(examples[0])
            if isinstance(each, torch.Tensor) and each.requires_grad
        ]
        if lines:
            with path.open("a", encoding="utf-8") as file:
                file.write(_MARKING.format("".join(lines)))
        return find_problem(str(path))

    def _parameter_names(self) -> list[str]:
        variant, callee = self.variant, unwrapped(self.variant.callee)
        try:
            function = type(callee).forward if isinstance(callee, nn.Module) else callee
            parameters = inspect.signature(function).parameters.values()
            known = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        except ValueError:  # one of PyTorch's operators
            known = []
        known = _FIRST_NAMES.get(self.site.form) or known[isinstance(callee, nn.Module) :]
        wanted = [*known, *(f"input_{n}" for n in range(len(known), variant.positional))][
            : variant.positional
        ]
        names: list[str] = []
        for name in (*wanted, *variant.keywords, *variant.description.tensors):
            name = re.sub(r"\W|^(?=\d)", "_", name)
            while name in (*names, *self._globals, "run", "inputs", "total") or keyword.iskeyword(
                name
            ):
                name += "_"
            names.append(name)
        return names

    def _function(self, autocast: torch.dtype | None) -> Callable[..., Any]:
        variant, names = self.variant, self.names
        is_module = isinstance(unwrapped(variant.callee), nn.Module)
        callee = self._layer("") if is_module else self._expression(variant.callee)
        by_name = zip(variant.keywords, names[variant.positional :], strict=False)
        arguments = [*names[: variant.positional], *(f"{key}={name}" for key, name in by_name)]
        body = {
            "product": [f"return {callee}(x) * factor"],
            "sum": ["total = x + residual", f"return {callee}(total), total"],
        }.get(self.site.form, [f"return {callee}({', '.join(arguments)})"])
        if autocast:
            kind = next(iter(variant.workloads.values())).tensors[0].device.type
            body = [f"with torch.autocast({kind!r}, {autocast}):", *(f"    {b}" for b in body)]
        source = f"def site({', '.join(names)}):\n" + "".join(f"    {line}\n" for line in body)
        file = f"<site {digest(source)}>"  # so its source can be found, as a notebook cell's can
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        namespace = {**self._globals, "__name__": "site_of_a_model"}
        exec(compile(source, file, "exec"), namespace)
        function: Callable[..., Any] = namespace["site"]
        return function

    def _layer(self, path: str) -> str:
        module = self.variant.callee.get_submodule(path)
        prefix = f"{path}." if path else ""
        parts = {
            name: self._layer(prefix + name)
            for name, each in module._modules.items()
            if each is not None
        }
        parts = self._fields(prefix, skip=parts) | parts
        given = [self._expression(type(module)), *(_keyword(*each) for each in parts.items())]
        return f"layer({', '.join(given)})"

    def _fields(self, prefix: str, skip: Mapping[str, str]) -> dict[str, str]:
        """An object such as a config stands as a namespace with the fields that are read."""
        known = {path: self._expression(value) for path, value in self.variant.attributes.items()}
        known |= dict(zip(self.variant.description.tensors, self.weights, strict=True))
        fields = {}
        for path in (each for each in known if each.startswith(prefix)):
            name, dot, _ = path.removeprefix(prefix).partition(".")
            if name not in skip and not dot:
                fields[name] = known[path]
            elif name not in skip:
                inner = self._fields(f"{prefix}{name}.", {}).items()
                given = ", ".join(_keyword(*each) for each in inner)
                fields[name] = f"{self._expression(SimpleNamespace)}({given})"
        return fields

    def _expression(self, value: Any) -> str:
        if is_plain(value):
            return re.sub(r"(?<![\w'\"])(inf|nan)(?![\w'\"])", r"torch.\1", repr(value))
        if isinstance(value, functools.partial):
            parts = value.func, *value.args
            given = [*map(self._expression, parts), f"**{self._expression(value.keywords)}"]
            return f"{self._expression(functools.partial)}({', '.join(given)})"
        name = own if (own := unwrapped(value).__name__).isidentifier() else "function"
        while (
            name in (*self.names, "site", "run")
            or self._globals.setdefault(name, value) is not value
        ):
            name += "_"
        return str(name)


def _keyword(name: str, value: str) -> str:
    is_name = name.isidentifier() and not keyword.iskeyword(name)
    return f"{name}={value}" if is_name else f"**{{{name!r}: {value}}}"
