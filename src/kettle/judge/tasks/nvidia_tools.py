"""Finding NVIDIA's tools, and reading the files that they leave. Nothing here imports torch."""

import importlib.util
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from kettle.records.job_record import Failure

NvidiaTool = Literal["ncu", "compute-sanitizer", "cuobjdump", "nvdisasm"]

HOW_TO_PERMIT_COUNTERS = (
    "load the driver with `options nvidia NVreg_RestrictProfilingToAdminUsers=0`; "
    "being root does not help, as solutions run confined"
)

_PACKAGES: dict[NvidiaTool, str] = {
    "ncu": "nsight-compute",
    "compute-sanitizer": "cuda-sanitizer-api",
    "cuobjdump": "cuda-cuobjdump",
    "nvdisasm": "cuda-nvdisasm",
}
# A program that needs its own libraries counts only where one of these stands beside it.
_NEIGHBOURS: dict[NvidiaTool, str] = {
    "ncu": "target",
    "compute-sanitizer": "libsanitizer-public.so",
}
_TOOLKIT_PLACES = ("bin/{}", "compute-sanitizer/{}", "nsight-compute*/{}", "lib/nsight-compute/{}")
_LONGEST_WRAPPER = 4096
_LARGEST_FILE_BYTES = 2**26


class Unavailable(Exception):
    """A tool is missing, is refused or failed. The text is a clause, with the remedy if any."""

    @property
    def failure(self) -> Failure:
        message = f"This cannot be done: {str(self).rstrip('.')}."
        return Failure(verdict="harness_error", reason="tool_unavailable", message=message)


def find_program(name: NvidiaTool) -> Path | None:
    """The program in its own folder, which is all that a sandbox needs to read to run it."""
    neighbour = _NEIGHBOURS.get(name, name)
    for candidate in _candidates(name):
        found = candidate.resolve()
        if found.is_file() and os.access(found, os.X_OK) and (found.parent / neighbour).exists():
            return found
    return None


def require_program(name: NvidiaTool) -> Path:
    if found := find_program(name):
        return found
    raise Unavailable(f"{name} was not found; {how_to_install(name)}")


def why_a_tool_cannot_attach(layers: Sequence[str]) -> str | None:
    """ncu and the sanitizer reach their target by a socket, which needs a network of its own."""
    if "namespaces" in layers or "seccomp" not in layers:
        return None
    return "on a host without user namespaces, workers may not use sockets; enable them"


def how_to_install(name: NvidiaTool) -> str:
    return f"install the CUDA toolkit's {_PACKAGES[name]}, and put {name} on PATH"


def counters_restricted() -> bool | None:
    """Whether the driver keeps counters for administrators; None where it does not say."""
    try:
        text = Path("/proc/driver/nvidia/params").read_text(errors="replace")
    except OSError:
        return None
    found = re.search(r"^RmProfilingAdminOnly: (\d)", text, re.MULTILINE)
    return found[1] == "1" if found else None


def read_left_file(file: Path) -> str:
    """Confined code may have left a link, a pipe or a flood there; those read as nothing."""
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return ""
    try:
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode) or facts.st_size > _LARGEST_FILE_BYTES:
            return ""
        return os.read(descriptor, facts.st_size).decode(errors="replace")
    finally:
        os.close(descriptor)


def _candidates(name: NvidiaTool) -> Iterator[Path]:
    on_path = [*_behind_wrapper(name), *_behind_wrapper("nvcc")]
    yield from (program for program in on_path if program.name == name)
    homes = [program.resolve().parent.parent for program in on_path]
    homes += [Path(os.environ[key]) for key in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(key)]
    for home in (*homes, Path("/usr/local/cuda")):
        for place in _TOOLKIT_PLACES:
            yield from sorted(home.glob(place.format(name)), reverse=True)
    yield from sorted(Path("/opt/nvidia/nsight-compute").glob(f"*/{name}"), reverse=True)
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        yield Path(triton.origin).parent / "backends/nvidia/bin" / name


def _behind_wrapper(name: str) -> list[Path]:
    """What a script of this name on PATH starts, and then the one on PATH itself."""
    found = shutil.which(name)
    if found is None:
        return []
    with Path(found).open("rb") as file:
        head = file.read(_LONGEST_WRAPPER).decode(errors="replace")
    targets = re.findall(rf"[\s\"'=](/[^\s\"']*/{name})\b", head) if head.startswith("#!") else []
    return [*map(Path, targets), Path(found)]
