"""Importing a folder's files beside those of other folders."""

import contextlib
import hashlib
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path

import torch


def load(path: str | os.PathLike[str], **given: object) -> types.ModuleType:
    """Import a file under a name of its own, since every exported folder has the same names."""
    file = Path(path).resolve()
    name = f"_{file.stem}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(given, __file__=str(file))
    with as_in_the_judge():
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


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
