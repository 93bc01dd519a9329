"""From a live module and example inputs to a problem. Only this part of the client needs torch."""

import filecmp
import hashlib
import inspect
import keyword
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import parametrize

from kettle.authoring.capture import summary
from kettle.authoring.capture.code import Code
from kettle.authoring.capture.inputs import Inputs
from kettle.authoring.capture.saving import save
from kettle.authoring.rendering import render
from kettle.common.errors import UsageError


def capture(
    path: Path,
    module: object,
    args: object,
    kwargs: Mapping[str, object],
    fixed: Collection[str],
    readable: Sequence[Path],
) -> str:
    """Save the module beside `path`, and return the problem's source. The module is not called."""
    module = _usable(module)
    positional = _name_arguments(module, args, kwargs)
    examples = positional | dict(kwargs)
    if unknown := sorted(set(fixed) - set(examples)):
        raise UsageError(f"There is no input {unknown[0]!r} to fix, only {', '.join(examples)}.")
    inputs = Inputs()
    for name, example in examples.items():
        inputs.add(name, example, fixed=name in fixed)

    code = Code(readable)
    base = code.name_of(type(module))
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kettle-") as folder:
        draft = Path(folder, "saved.pt")
        save({"module": module, "examples": inputs.examples}, code, draft)
        with draft.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # Earlier runs refer to earlier weights, so each version has a name of its own.
        saved = path.with_name(f"{path.stem}-{digest[:8]}.pt")
        if not os.path.lexists(saved):
            draft.rename(saved)
        elif not (saved.is_file() and filecmp.cmp(draft, saved, shallow=False)):
            raise UsageError(f"{saved} exists, and does not hold these weights. Move it away.")
    return render(
        "captured.py.jinja",
        code=code,
        base=base,
        inputs=inputs,
        names=list(examples),
        call=[*positional, *(f"{name}={name}" for name in kwargs)],
        saved=saved.name,
        digest=digest,
        summary=summary.describe(module),
        imported_source=summary.imported_source(module, code),
        has_constants=bool(summary.constants(module)),
        has_plain_tensors=bool(summary.plain_tensors(module)),
    )


def _usable(module: object) -> nn.Module:
    module = getattr(module, "_orig_mod", module)  # under torch.compile
    if not isinstance(module, nn.Module):
        what = f"the class {module.__name__}" if isinstance(module, type) else type(module).__name__
        raise UsageError(f"The module must be an instance of torch.nn.Module, not {what}.")
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        raise UsageError("A scripted or traced module has no source. Give the original module.")
    for name, layer in module.named_modules():
        if parametrize.is_parametrized(layer):
            raise UsageError(
                f"{name or 'The module'} is parametrized, as by weight_norm. Fold that into its "
                "weights first, with torch.nn.utils.parametrize.remove_parametrizations."
            )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UsageError(f"The module's {name} has no values yet. Load them, or call it once.")
    return module


def _name_arguments(
    module: nn.Module, args: object, kwargs: Mapping[str, object]
) -> dict[str, object]:
    """The positional examples, by the names that `forward` has for them."""
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise UsageError(f"The example inputs must be a tuple, not a {type(args).__name__}.")
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"The example inputs do not fit forward{signature}: {error}.") from None
    if odd := [name for name in kwargs if not name.isidentifier() or keyword.iskeyword(name)]:
        raise UsageError(f"{odd[0]!r} cannot be the name of an argument.")
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"input_{index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=False))
