"""From a live module or function and example calls to a problem. This part needs torch."""

import filecmp
import hashlib
import os
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from kettle.authoring.capture import summary
from kettle.authoring.capture.calls import Call, name_examples
from kettle.authoring.capture.code import Code
from kettle.authoring.capture.definitions import unwrapped
from kettle.authoring.capture.function import add_function, is_function
from kettle.authoring.capture.inputs import Inputs
from kettle.authoring.capture.library import refuse_patched
from kettle.authoring.capture.saving import save
from kettle.authoring.rendering import render
from kettle.common.errors import UsageError


def capture(
    path: Path,
    subject: object,
    calls: Sequence[Call],
    fixed: Collection[str],
    readable: Sequence[Path],
) -> str:
    """Save what is no code beside `path`, and return the problem's source. Nothing is called."""
    try:
        return _capture(path, subject, calls, fixed, Code(readable, copies_libraries=True))
    except UsageError:  # a fault that is not the copy's shows again
        pass
    return _capture(path, subject, calls, fixed, Code(readable))


def _capture(
    path: Path, subject: object, calls: Sequence[Call], fixed: Collection[str], code: Code
) -> str:
    module = None if is_function(subject) else _usable(subject)
    target: Any = subject if module is None else module.forward
    positional, examples = name_examples(unwrapped(target) if module is None else target, calls)
    names = list(examples[0])
    if unknown := sorted(set(fixed) - set(names)):
        raise UsageError(f"There is no input {unknown[0]!r} to fix, only {', '.join(names)}.")
    if module is None:
        add_function(code, target)
        about: dict[str, object] = {"is_function": True}
    else:
        about = {"is_function": False, "base": code.name_of(type(module)), **_described(module)}
        for cls in dict.fromkeys(type(layer) for layer in module.modules()):
            if code.is_cut_down(cls):  # what is saved depends on what their code reads
                code.name_of(cls)
            elif code.import_path(cls):
                refuse_patched(cls)
    drawn: list[Inputs] = []
    for number, example in enumerate(examples, start=1):
        drawn.append(Inputs(code, f"example{number}: " if len(examples) > 1 else ""))
        for name in names:
            drawn[-1].add(name, example[name], fixed=name in fixed)
    kept = {name: values for each in drawn for name, values in each.examples.items()}

    code.check_copies()
    saved = digest = None
    if module is not None or kept or code.values:
        saved, digest = _save(path, {"module": module, "examples": kept}, code)
    return render(
        "captured.py.jinja",
        code=code,
        drawn=drawn,
        has_examples=bool(kept),
        names=names,
        call=[name if name in positional else f"{name}={name}" for name in names],
        saved=saved,
        digest=digest,
        imported_source=summary.imported_source(code),
        **about,
    )


def _described(module: nn.Module) -> dict[str, object]:
    return {
        "summary": summary.describe(module),
        "has_constants": bool(summary.constants(module)),
        "has_plain_tensors": bool(summary.plain_tensors(module)),
    }


def _save(path: Path, contents: dict[str, object], code: Code) -> tuple[str, str]:
    """Returns the file's name and its hash."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kettle-") as folder:
        draft = Path(folder, "saved.pt")
        save(contents, code, draft)
        code.check_copies()
        with draft.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # Earlier runs refer to earlier weights, so each version has a name of its own.
        saved = path.with_name(f"{path.stem}-{digest[:8]}.pt")
        if not os.path.lexists(saved):
            draft.rename(saved)
        elif not (saved.is_file() and filecmp.cmp(draft, saved, shallow=False)):
            raise UsageError(f"{saved} exists, and does not hold these weights. Move it away.")
    return saved.name, digest


def _usable(module: object) -> nn.Module:
    module = getattr(module, "_orig_mod", module)  # under torch.compile
    if not isinstance(module, nn.Module):
        what = f"the class {module.__name__}" if isinstance(module, type) else type(module).__name__
        raise UsageError(f"Give a Python function or an instance of torch.nn.Module, not {what}.")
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
