"""The headers that `load_inline` does not add by itself."""

import ast
import re
from collections.abc import Iterator
from itertools import islice

from kettle.tools.static_check.native import NativeSource
from kettle.tools.static_check.program import Finding, ParsedProgram

# PyTorch's CUDA headers include one another, so nearly any of them may be enough.
_ANY = re.compile(r"(?:ATen|c10|torch)/(?:\w+/){0,3}(?:cuda|cudnn)/|THC/")
_WITH_STREAMS = re.compile(rf"(?:{_ANY.pattern})(?!CUDAException|CUDAMacros|CUDAMathCompat)")
# The header to suggest, the includes that may bring it in, and what it declares.
_HEADERS = (
    (
        "ATen/cuda/CUDAContext.h",
        _WITH_STREAMS,
        "getCurrentCUDAStream|getDefaultCUDAStream|getCurrentCUDABlasHandle",
    ),
    ("c10/cuda/CUDAGuard.h", _WITH_STREAMS, "CUDAGuard|OptionalCUDAGuard"),
    ("c10/cuda/CUDAException.h", _ANY, "C10_CUDA_CHECK|C10_CUDA_KERNEL_LAUNCH_CHECK"),
)
_MOST_SOURCES = 8  # each costs a pass over the file


def missing_include(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    sources = solution.native_sources
    # cpp_sources and cuda_sources are compiled apart, and each needs its own includes.
    units = {unit for call in solution.calls("load_inline") for unit in _units(call)}
    for header, enough, names in _HEADERS:
        bare = units - solution.leading_to(s.node for s in sources if _includes(s, enough))
        users = (source for source in sources if not source.words.isdisjoint(names.split("|")))
        for source in islice(users, _MOST_SOURCES):
            if bare & solution.leading_to([source.node]):
                token = next(source.find(names))
                message = (
                    f"{token.text} is not declared by <torch/extension.h>. "
                    f"Add #include <{header}> to this source."
                )
                yield Finding(source.line_of(token), "warning", "missing_include", message)


def _includes(source: NativeSource, header: re.Pattern[str]) -> bool:
    return any(token.kind == "directive" and header.search(token.text) for token in source.tokens)


def _units(call: ast.Call) -> list[ast.expr]:
    named = [k.value for k in call.keywords if k.arg in ("cpp_sources", "cuda_sources")]
    return call.args[1:3] + named
