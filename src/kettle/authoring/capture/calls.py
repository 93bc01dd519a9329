"""Example calls, with each argument under its parameter's name."""

import inspect
import keyword
from collections.abc import Callable, Mapping, Sequence

import torch

from kettle.common.errors import UsageError

Call = tuple[object, Mapping[str, object]]  # its positional and its keyword arguments


def name_examples(
    target: Callable[..., object], calls: Sequence[Call]
) -> tuple[list[str], list[dict[str, object]]]:
    """The names that the first call passes by position, and each call's arguments by name."""
    named = [(_positional(target, args, kwargs), kwargs) for args, kwargs in calls]
    examples = [positional | dict(kwargs) for positional, kwargs in named]
    for number, example in enumerate(examples, start=1):
        if example.keys() != examples[0].keys():
            raise UsageError(
                f"Example {number} gives ({', '.join(example)}), but the first gives "
                f"({', '.join(examples[0])}). Every example must give the same arguments."
            )
    return list(named[0][0]), examples


def _positional(
    target: Callable[..., object], args: object, kwargs: Mapping[str, object]
) -> dict[str, object]:
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise UsageError(f"The example inputs must be a tuple, not a {type(args).__name__}.")
    signature = inspect.signature(target)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        name = getattr(target, "__name__", "forward")
        raise UsageError(f"The example inputs do not fit {name}{signature}: {error}.") from None
    if odd := [name for name in kwargs if not name.isidentifier() or keyword.iskeyword(name)]:
        raise UsageError(f"{odd[0]!r} cannot be the name of an argument.")
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=False))
