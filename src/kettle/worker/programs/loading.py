"""Importing a problem or a solution from a real file, and describing what it raises."""

import contextlib
import errno
import importlib.util
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType

import torch

from kettle.common.text import well_formed
from kettle.records.job import Precision
from kettle.wire.driver import DriverError
from kettle.wire.replies import Raised
from kettle.worker.programs.extensions import BuildFailed
from kettle.worker.programs.jit import explain_compile_error
from kettle.worker.programs.popcorn import Popcorn

_CAST_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# In the scratch folder, for a side that has several files.
PROBLEM_FOLDER, SOLUTION_FOLDER = "problem-files", "solution-files"
_CUDA_ADVICE = re.compile(
    r"^(CUDA kernel errors might be|For debugging consider|Compile with `TORCH_USE|Search for `cuda"
    r"|Exception raised from|frame #).*\n?",
    re.MULTILINE,
)
_MAX_TEXT = 4000


class MissingDefinition(Exception):
    pass


def allow_imports_from(folders: Iterable[Path]) -> None:
    """Each is a package or module, whose parent is out of reach, or a folder that holds some."""
    links = Path.home() / "packages"
    for folder in folders:
        if folder.is_file() or (folder / "__init__.py").exists():
            links.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (links / folder.name).symlink_to(folder)
            sys.path.append(str(links))
        else:
            sys.path.append(str(folder))


def lay_out(name: str, files: Mapping[str, str]) -> Path:
    """Write them to a folder from which they can be imported."""
    folder = Path.home() / name
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    return folder


def import_source(name: str, source: str, popcorn: Popcorn, needs: tuple[str, ...]) -> ModuleType:
    path = Path.home() / f"{name}.py"
    path.write_text(source, encoding="utf-8")
    linecache.checkcache(str(path))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["popcorn_pri"] = popcorn
    # From the text, so that neither a coding line nor stale bytecode can change it.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    for definition in needs:
        if not callable(vars(module).get(definition)):
            raise MissingDefinition(f"{path.name} does not define `{definition}`.")
    return module


def set_tf32(*, enabled: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = enabled
    torch.backends.cudnn.allow_tf32 = enabled


def working_type(precision: Precision) -> torch.dtype:
    return _CAST_TYPES.get(precision, torch.float32)


def place(tensor: torch.Tensor, device: torch.device, precision: Precision) -> torch.Tensor:
    """On the device, at the precision. Only float32 is ever cast."""
    return tensor.to(device, working_type(precision) if tensor.dtype == torch.float32 else None)


def describe(error: BaseException, *, device_usable: bool) -> Raised:
    """The error at the file's own lines, without kettle's or torch's frames."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if _is_given(frame.filename)
    ]
    places = [_place(frame.filename, frame.lineno, frame.line) for frame in frames]
    summary = "".join(traceback.format_exception_only(error)).strip()
    cause = "other"
    if isinstance(error, BuildFailed):
        cause, places, summary = "build", [], str(error)
    elif isinstance(error, DriverError):
        summary = str(error)
    elif isinstance(error, MissingDefinition):
        cause, summary = "missing_class", str(error)
    elif isinstance(error, SyntaxError):
        cause, summary = "syntax", f"{type(error).__name__}: {error.msg}"
        if error.filename and error.lineno:
            places.append(_place(error.filename, error.lineno, error.text))
    elif explained := explain_compile_error(error, path := Path.home() / "solution.py"):
        cause, (summary, number) = "build", explained
        if number and (line := linecache.getline(str(path), number)):
            places = list(dict.fromkeys([*places, _place(path.name, number, line)]))
    elif isinstance(error, MemoryError) or re.search("out of memory|can't allocate mem", summary):
        cause = "memory"
    elif isinstance(error, OSError) and error.errno == errno.ENOSPC:
        cause = "disk"
    elif isinstance(error, OSError) and error.errno == errno.EFBIG:
        cause = "large_file"
    summary = _CUDA_ADVICE.sub("", summary).replace(f"{Path.home()}/", "").strip()
    text = well_formed("\n".join([summary[:_MAX_TEXT], *places[-5:]]))
    return Raised.model_validate({"cause": cause, "text": text, "device_usable": device_usable})


def _is_given(file: str) -> bool:
    """Whether it is the problem's or the solution's own."""
    path, home = Path(file), Path.home()
    folders = (home / PROBLEM_FOLDER, home / SOLUTION_FOLDER)
    return path.parent == home or any(map(path.is_relative_to, folders))


def _place(file: str, number: int | None, line: str | None) -> str:
    return f"  at {Path(file).name[:200]}, line {number}: {(line or '').strip()[:200]}"
