"""CUTLASS's and CuTe's headers, from the package of kettle's extra `cutlass`."""

import importlib.util
import re
from pathlib import Path

from kettle.compiler.request import BuildRequest

FOLDERS = ("source/include", "source/tools/util/include")  # in the package


def is_included(source: str) -> bool:
    return bool(re.search(r'#[ \t]*include[ \t]*\\?[<"](?:cutlass|cute)/', source))


def include_folders() -> list[Path]:
    """None, where it is not installed."""
    spec = importlib.util.find_spec("cutlass_library")
    return [Path(spec.origin).parent / part for part in FOLDERS] if spec and spec.origin else []


def with_cutlass(request: BuildRequest) -> BuildRequest:
    """Its folders come last, so a copy that the solution names itself is the one that counts."""
    sources = (*request.cpp_sources, *request.cuda_sources)
    if not (any(map(is_included, sources)) and (folders := include_folders())):
        return request
    # An upgrade keeps the paths, and must not find the builds of the version before.
    stamp = f"-DKETTLE_CUTLASS={folders[0].stat().st_mtime_ns}"
    return request.model_copy(
        update={
            "extra_include_paths": (*request.extra_include_paths, *map(str, folders)),
            "extra_cflags": (*request.extra_cflags, stamp),
            "extra_cuda_cflags": (*request.extra_cuda_cflags, stamp),
        }
    )
