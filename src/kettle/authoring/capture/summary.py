"""What a reader of the problem must know to write ModelNew, and the saved file hides."""

import inspect
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FunctionType

import torch
from torch import nn

from kettle.authoring.capture.code import Code, is_plain_function
from kettle.authoring.capture.definitions import find_definition
from kettle.common.errors import UsageError

_LONGEST_VALUE = 600
_IMPORTED_SOURCE_CHARS = 30_000


def describe(module: nn.Module) -> str:
    sections = {
        "Its attributes:": _attributes(module),
        "Its state_dict. ModelNew needs these names, shapes and dtypes, and must read the values "
        "in\nforward: they are loaded after it is constructed.": _tensors(
            module.state_dict().items()
        ),
        "Its other tensors. The constructor gets them as a dict; keep those that you need with\n"
        "register_buffer(..., persistent=False).": _tensors(constants(module)),
    }
    parts = [f"The module, {_mode(module)}:\n\n{module!r}"]
    parts += ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join(parts)


def constants(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The tensors that no state_dict carries."""
    state, buffers = module.state_dict(), module.named_buffers(remove_duplicate=False)
    return [*((name, each) for name, each in buffers if name not in state), *plain_tensors(module)]


def plain_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Attributes that are neither parameters nor buffers."""
    return [
        (name, value) for name, value in _members(module.named_modules()) if torch.is_tensor(value)
    ]


def imported_source(module: nn.Module, code: Code) -> str:
    """The source of the layers that are imported, but not PyTorch's, and of their own helpers."""
    classes = (cls for layer in module.modules() for cls in type(layer).__mro__)
    waiting: list[type | FunctionType] = [
        cls
        for cls in dict.fromkeys(classes)
        if issubclass(cls, nn.Module) and code.import_path(cls)
    ]
    shown: list[str] = []
    for thing in waiting:
        package = thing.__module__.partition(".")[0]
        if package == "torch":
            continue
        try:
            definition = find_definition(thing)
        except UsageError:  # it runs all the same
            continue
        if sum(map(len, shown)) + len(definition.source) > _IMPORTED_SOURCE_CHARS:
            continue
        shown.append(definition.source)
        for name in dict.fromkeys(re.findall(r"\b\w+(?:\.\w+)?(?=\()", definition.source)):
            first, _, second = name.partition(".")
            used = definition.namespace.get(first)
            used = vars(used).get(second) if inspect.ismodule(used) else used
            if is_plain_function(used):
                helper = inspect.unwrap(used)  # type: ignore[arg-type]
                if helper.__module__.partition(".")[0] == package and helper not in waiting:
                    waiting.append(helper)
    return "\n\n".join(shown)


def _mode(module: nn.Module) -> str:
    evaluating = [name or "itself" for name, layer in module.named_modules() if not layer.training]
    if not evaluating:
        return "in training mode"
    if not any(layer.training for layer in module.modules()):
        return "in eval mode"
    return f"in training mode, except for {', '.join(evaluating)}"


def _members(layers: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, object]]:
    for path, layer in layers:
        for name, value in vars(layer).items():
            if name not in vars(nn.Module()):
                yield f"{path}.{name}".lstrip("."), value


def _attributes(module: nn.Module) -> list[str]:
    def shows_its_own(layer: nn.Module) -> bool:
        kind = type(layer)
        return kind.__module__.startswith("torch.") and kind.extra_repr is not nn.Module.extra_repr

    layers = [(path, layer) for path, layer in module.named_modules() if not shows_its_own(layer)]
    return _table(
        (name, f" = {_value(value)}")
        for name, value in _members(layers)
        if not torch.is_tensor(value)
    )


def _value(value: object) -> str:
    if inspect.isroutine(value):
        return value.__name__
    if type(value).__repr__ is object.__repr__:
        return f"{type(value).__name__}({reprlib.repr(getattr(value, '__dict__', ...))})"
    text = " ".join(repr(value).split())
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _tensors(tensors: Iterable[tuple[str, object]]) -> list[str]:
    return _table(
        (name, f": {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}")
        for name, tensor in tensors
        if isinstance(tensor, torch.Tensor)
    )


def _table(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Layers that differ only in their number share a line, as `layers.{0,1,2}.weight`."""
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name, text in rows:
        number = re.search(r"(?<![^.])\d+(?=\.)", name)
        start, end = number.span() if number else (0, 0)
        groups[name[:start], name[end:], text].append(name[start:end])
    return [
        f"{before}{numbers[0] if len(numbers) == 1 else '{' + ','.join(numbers) + '}'}{after}{text}"
        for (before, after, text), numbers in groups.items()
    ]
