"""The files that the fast path compiles: the user's tokens behind a few lines of our own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kettle.compiler.cxx import includes
from kettle.compiler.cxx.lexer import Token
from kettle.compiler.cxx.tokens import identifiers, render
from kettle.compiler.errors import NeedsStockBuild
from kettle.compiler.flags import LATE_NDEBUG
from kettle.compiler.request import is_cuda, number_of

_BEYOND_THE_STAND_IN = re.compile(
    r"\b(?:py|pybind11) ?:: ?(?!(?:arg|module_?)\b)|namespace (?:py|pybind11) ?(?:::|;)"
    r"|\bnn ?::|:: ?nn\b|\b(?:optim|jit|nested) ?::|[.] ?(?:attr|def_submodule) ?\("
    r"|include ?[<\"]pybind11/(?!pybind11\.h|stl\.h)|PYBIND11_(?!MODULE)|include ?[<\"]torch/csrc/"
)
_BRINGS_PYBIND11 = re.compile(r"pybind11/|torch/(?:csrc/|(?:extension|torch|python)\.h)")
_C_HEADERS = ("cassert", "cfloat", "climits", "cstdint", "cstdio")
_PLAIN_HEADERS = {*_C_HEADERS, "cuda.h", "cuda_runtime.h", "cmath", "math.h", "float.h", "stdint.h"}
_STAND_IN = '#include "stand_in.h"'


@dataclass(frozen=True)
class Unit:
    file: str  # what diagnostics call it
    prelude: list[str]
    tokens: Sequence[Token]
    dropped: tuple[str, ...]  # the includes that it does without
    precompiled: tuple[str, ...] = ()  # the headers that come before the prelude
    uses_stand_in: bool = False
    is_half: bool = False  # its kernels are launched from another unit
    as_written: bool = False  # so that each of its errors is the stock build's too

    @property
    def is_plain_c(self) -> bool:
        """Whether neither it nor a header of its can lean on the C++ library."""
        headers = re.findall(r"#\s*include\s*[<\"](.*?)[>\"]", self.text())
        return "std" not in identifiers(self.tokens) and _PLAIN_HEADERS.issuperset(headers)

    @property
    def has_stand_in(self) -> bool:
        """Even where it binds nothing, its `py::module` is the stand-in's."""
        return _STAND_IN in self.prelude

    @property
    def reads_pybind11(self) -> bool:
        return any(map(_BRINGS_PYBIND11.match, includes.headers_of(self.tokens)))

    def text(self, keep_lines: bool = True) -> str:
        return "\n".join([*self.prelude, f'#line 1 "{self.file}"', render(self.tokens, keep_lines)])


def host_unit(file: str, tokens: Sequence[Token], flags: list[str]) -> Unit:
    """main.cpp, or the host half of cuda.cu."""
    headers, leading = includes.headers_of(tokens), set(includes.leading_headers(tokens))
    names = identifiers(tokens)
    prelude: list[str] = []
    dropped = [h for h in headers if is_cuda(file) and includes.is_device_only(h)]

    precompiled: tuple[str, ...] = ()
    if leading & {includes.TYPES, *includes.WHOLE_API}:
        precompiled = (includes.TYPES, *(leading & {includes.CONTEXT}))
        if "-fopenmp" not in flags:
            # The precompiled header is built with OpenMP, so that one serves either way.
            prelude.append("#undef _OPENMP")
            tokens = [t for t in tokens if not re.match(r"#\s*pragma\s+omp\b", t.text)]
            if "-fopenmp-simd" in flags or re.search(r"[\"(]\s*omp\b", render(tokens)):
                raise NeedsStockBuild("OpenMP pragmas without -fopenmp")
    if is_cuda(file):
        prelude.append('#include "host.h"')
        prelude += includes.include_lines(includes.called_for(includes.HALF_TYPES, names))
        prelude += includes.empty_namespaces(dropped)

    if LATE_NDEBUG in flags:
        prelude += ["#define NDEBUG 1", "#include <assert.h>"]
    return _without_extension_h(Unit(file, prelude, tokens, tuple(dropped), precompiled))


def unsplit_unit(file: str, tokens: Sequence[Token]) -> Unit:
    """A .cu file that nvcc reads with torch's types, but without the larger half of its headers."""
    prelude = includes.include_lines([includes.TYPES, *includes.LEANED_ON])
    unit = _without_extension_h(Unit(file, prelude, tokens, ()))
    if not unit.dropped:
        return Unit(file, [], tokens, (), as_written=True)
    lines = [line for line in unit.prelude if unit.uses_stand_in or line != _STAND_IN]
    return replace(unit, prelude=lines)


def _without_extension_h(unit: Unit) -> Unit:
    tokens, prelude, dropped = unit.tokens, list(unit.prelude), list(unit.dropped)
    headers, leading = includes.headers_of(tokens), set(includes.leading_headers(tokens))
    names = identifiers(tokens)
    beyond = _BEYOND_THE_STAND_IN.search(render(tokens, keep_lines=False))
    if leading & includes.WHOLE_API and not beyond:
        dropped += leading & includes.WHOLE_API
        prelude += includes.include_lines(includes.called_for(includes.EXTENSION_PARTS, names))
    stands_in = bool(leading & includes.EXTENSION) and not beyond
    if stands_in:
        dropped += [h for h in headers if h in includes.WHOLE_API | includes.INSIDE_EXTENSION]
        prelude += includes.include_lines(includes.called_for({r"Py[A-Z_]\w+": "Python.h"}, names))
        prelude.append(_STAND_IN)
    kept = [token for token in tokens if includes.header_of(token) not in dropped]
    binds = stands_in and "PYBIND11_MODULE" in names
    return replace(unit, prelude=prelude, tokens=kept, dropped=tuple(dropped), uses_stand_in=binds)


def device_unit(file: str, tokens: Sequence[Token], instances: Sequence[str], whole: bool) -> Unit:
    """The device half; or, `whole`, a file whose host code has no use for torch either."""
    headers = includes.headers_of(tokens)
    names = identifiers(tokens) | set(re.findall(r"\w+", " ".join(instances)))
    dropped = [h for h in headers if includes.is_host_only(h)]
    prelude: list[str] = []
    if dropped:
        if not set(dropped) & {includes.TYPES, "ATen/ATen.h", *includes.WHOLE_API}:
            raise NeedsStockBuild(f"{dropped[0]} without torch's main headers")
        wanted = [*_C_HEADERS, *includes.called_for(includes.FOR_KERNELS, names)]
        if "std" in names:
            wanted += includes.called_for(includes.STANDARD, names)
        prelude += includes.include_lines(wanted)
        prelude.append("namespace c10 {} namespace at { using namespace c10; }")
        prelude.append("namespace torch { using namespace at; }")
    if not whole and "std" not in names:
        dropped += filter(includes.is_slow_standard, headers)
    kept = [token for token in tokens if includes.header_of(token) not in dropped]
    if instances:
        # Taking an address instantiates a kernel just as launching it does.
        addresses = ", ".join(f"(void*){instance}" for instance in instances)
        text = f"void* kettle_instances{number_of(file)}[] = {{{addresses}}};"
        kept.append(Token("directive", text, -1, kept[-1].line + 1))
    return Unit(file, prelude, kept, tuple(dropped), is_half=not whole)
