"""cuDNN's headers and library, from the package that torch's wheel brings and has loaded."""

import re
from collections.abc import Mapping
from pathlib import Path

from kettle.compiler.request import BuildRequest


def with_cudnn(request: BuildRequest, torch: Path, env: Mapping[str, str]) -> BuildRequest:
    """`torch` is its folder. CUDNN_HOME names another copy, which the toolchain then uses."""
    folder = torch.parent / "nvidia/cudnn"
    sources = (*request.cpp_sources, *request.cuda_sources)
    is_wanted = any(re.search(r'#[ \t]*include[ \t]*[<"]cudnn', source) for source in sources)
    if not is_wanted or "CUDNN_HOME" in env or not (found := [*folder.glob("lib/libcudnn.so.*")]):
        return request
    # The package has no libcudnn.so, which is what -lcudnn looks for.
    flags = [re.sub(r"-lcudnn\b", f"-l:{found[0].name}", flag) for flag in request.extra_ldflags]
    return request.model_copy(
        update={
            "extra_include_paths": (*request.extra_include_paths, str(folder / "include")),
            "extra_ldflags": (*flags, f"-L{folder / 'lib'}"),
        }
    )
