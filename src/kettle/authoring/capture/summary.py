"""What a reader of the problem must know to write ModelNew, and the saved file hides."""

import functools
import inspect
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from kettle.authoring.capture.code import Code, is_plain_function
from kettle.authoring.capture.library import maths_of

_LONGEST_VALUE = 600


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


def imported_source(code: Code) -> str:
    """The maths of the layers and functions that the file imports, and would otherwise hide."""
    layers = (c for each in code.imported if isinstance(each, type) for c in each.__mro__)
    classes = [cls for cls in layers if issubclass(cls, nn.Module)]
    return maths_of([*classes, *filter(is_plain_function, code.imported)])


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
        if not torch.is_tensor(value) and not name.endswith("_is_hf_initialized")
    )


def _value(value: object) -> str:
    if inspect.isroutine(value):
        return value.__name__
    if isinstance(value, functools.partial):
        given = [*map(_value, (value.func, *value.args))]
        return f"partial({', '.join(given + [f'{k}={v!r}' for k, v in value.keywords.items()])})"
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
