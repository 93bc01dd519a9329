"""Importing a folder's files beside those of other folders."""

import contextlib
import hashlib
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS

_OPERATORS, _BUILDS = "_own_operators", "TORCH_EXTENSIONS_DIR"
_BUILD_S = 1800  # to wait for another process that builds the same


def load(path: str | os.PathLike[str], key: str = "", /, **given: object) -> types.ModuleType:
    """Import a file under a name of its own, since every exported folder has the same names.

    Pickles hold that name. With a `key` for the folder, it is the same wherever that lies.
    """
    file = Path(path).resolve()
    name = f"_{file.stem}_{hashlib.sha256(os.fsencode(key or file)).hexdigest()[:12]}"
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(given, __file__=str(file))
    text, earlier = file.read_bytes(), dict(OPDEFS)
    with as_in_the_judge(), _building_apart(text):
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    new = {name: each for name, each in OPDEFS.items() if earlier.get(name) is not each}
    vars(module)[_OPERATORS] = {n: op for n, op in new.items() if n.split(":")[0].encode() in text}
    return module


def operators_of(entry: object) -> dict[str, Any]:
    """The custom operators that were defined in its file."""
    return getattr(sys.modules.get(getattr(entry, "__module__", "")), _OPERATORS, {})


def operator_replaced(operators: dict[str, Any]) -> str | None:
    """PyTorch lets a later operator of the same name take over the calls of an earlier one."""
    lost = next((name for name, each in operators.items() if OPDEFS.get(name) is not each), None)
    return lost and f"other code has defined its operator {lost} anew"


@contextlib.contextmanager
def as_in_the_judge() -> Iterator[None]:
    """For code that makes tables. The caller's random numbers stay what they would have been."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    dtype = torch.get_default_dtype()
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch._C._DisableAutocast():
        torch.default_generator.manual_seed(0)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


@contextlib.contextmanager
def _building_apart(text: bytes) -> Iterator[None]:
    """PyTorch builds in a folder of the extension's name, and loads what another process made."""
    if b"cpp_extension" not in text:
        yield
        return
    from filelock import FileLock  # which torch requires
    from torch.utils.cpp_extension import get_default_build_root

    given = os.environ.get(_BUILDS)
    key = hashlib.sha256(f"{sys.version} {torch.__version__}".encode() + text).hexdigest()[:16]
    folder = Path(given or get_default_build_root(), f"kernel-{key}")
    folder.mkdir(parents=True, exist_ok=True)
    os.environ[_BUILDS] = str(folder)
    try:
        with FileLock(folder / "building", timeout=_BUILD_S):
            for stale in folder.glob("*/lock"):  # of a killed build; PyTorch would wait for ever
                stale.unlink()
            yield
    finally:
        del os.environ[_BUILDS]
        os.environ.update({_BUILDS: given} if given else {})
