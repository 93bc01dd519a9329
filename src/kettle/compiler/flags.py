"""The user's flags, sorted out for each part of the split build."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from kettle.compiler.errors import NeedsStockBuild
from kettle.compiler.request import BuildRequest

# Host code beside CUDA only checks arguments and launches, so it all shares one level, and with it
# one precompiled header. Plain C++ is the thing being timed, and gets exactly what it asked for.
GLUE_LEVEL = "-O1"
# The header flags of all glue, and of the C++ that the prompt asks for.
USUAL = ([GLUE_LEVEL], ["-O3", "-march=native"])
# In glue, -DNDEBUG takes effect only after the precompiled header.
LATE_NDEBUG = "-DKETTLE_NDEBUG"

_TAKES_A_VALUE = {"-D", "-U", "-I"}
_CHANGES_THE_STAGES = re.compile(
    r"@|-(?:[ESMcox]|MM|include|imacros|flto|Wp,|Werror|pedantic-errors|fsyntax-only|specs|B)\b"
    r"|-D_GLIBCXX|-fno-(?:exceptions|rtti)|-fpack-struct|-fshort-|-fabi-|-fsanitize"
)
_NVCC_CHANGES_THE_STAGES = re.compile(
    r"--?(?:rdc|relocatable-device-code|dc|device-c|dlto|dlink|ccbin|compiler-bindir|include"
    r"|pre-include|optf|options-file|ptx|cubin|fatbin|E|x|o|Werror|define-macro|undefine-macro"
    r"|include-path|isystem)(?:=|$)"
)
# Flags that leave the compiler's reading of torch's headers as it is.
_NO_MATTER_TO_HEADERS = re.compile(
    r"-[IlLW]|-w$|-fopenmp$|-fPIC$|-fdiagnostics|-[DU](?:__CUDA_NO_|_USE_MATH|(?!_|NDEBUG))"
)
# What glue may do without. The compiler is free to ignore -ffast-math, and -O1 assumes no aliasing.
_ONLY_TUNES = re.compile(
    r"-O.*|-g|-m(?:arch|tune)=native|-m64|-pthread"
    r"|-f(?:unroll-loops|fast-math|no-math-errno|tree-vectorize|no-strict-aliasing)"
)


@dataclass(frozen=True)
class Flags:
    main: list[str]  # g++, for main.cpp
    host: list[str]  # g++, for the host half of cuda.cu
    device: list[str]  # nvcc
    link: list[str]
    as_given: list[str]  # g++, for a main.cpp that is compiled as the stock build would


def sort_flags(request: BuildRequest, capability: tuple[int, int] | None) -> Flags:
    includes = [f"-I{path.strip()}" for path in request.extra_include_paths if path.strip()]
    main = as_given = [*includes, *_words(request.extra_cflags)]
    device = [*includes, *_words(request.extra_cuda_cflags)] if request.cuda_sources else []
    host = _host_flags(device)
    refused = [flag for flag in main + host if _CHANGES_THE_STAGES.match(flag)]
    refused += filter(_NVCC_CHANGES_THE_STAGES.match, device)
    if refused:
        raise NeedsStockBuild(f"the flag {refused[0]}")
    if request.cuda_sources:
        main, host = _as_glue(main), _as_glue(host)
        device = [*line_flags(request), *device]
        if not any("arch" in flag for flag in request.extra_cuda_cflags):
            device = [*_arch_flags(arch_list(request, capability)), *device]
    return Flags(main, host, device, _words(request.extra_ldflags), as_given)


def line_flags(request: BuildRequest) -> list[str]:
    """Lines for the profiler and the sanitizer. Beside -G, which has them, nvcc would warn."""
    debugs = {"-G", "--device-debug"} & set(" ".join(request.extra_cuda_cflags).split())
    return [] if debugs or not request.cuda_sources else ["-lineinfo"]


def header_flags(flags: list[str]) -> list[str]:
    """The flags that a precompiled header must be built with. The fewer, the more it is shared."""
    levels = [flag for flag in flags if flag.startswith("-O")]
    level = [] if levels[-1:] == ["-O0"] else levels[-1:]
    return level + [f for f in flags if f not in levels and not _NO_MATTER_TO_HEADERS.match(f)]


def arch_list(request: BuildRequest, capability: tuple[int, int] | None) -> str:
    """TORCH_CUDA_ARCH_LIST, cut down to the device that is present where it names that one."""
    present = "{}.{}".format(*capability) if capability else ""
    asked = (request.arch_list or "").replace(";", " ").split()
    if asked in ([], ["native"]):
        return f"{present}+PTX" if present else ""
    return ";".join([arch for arch in asked if re.sub(r"a|\+PTX", "", arch) == present] or asked)


def _arch_flags(arches: str) -> list[str]:
    flags = []
    for arch in arches.split(";"):
        found = re.fullmatch(r"(\d+)\.(\da?)(\+PTX)?", arch)
        if not found:
            raise NeedsStockBuild(f"the architecture {arch!r}")
        number = found[1] + found[2]
        targets = ["compute", "sm"] if found[3] else ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={target}_{number}" for target in targets]
    return flags


def _words(flags: Iterable[str]) -> list[str]:
    """The stock build joins flags into a shell command, so one flag can be several, or none."""
    line = " ".join(flags)
    if re.search(r"[$`;|&<>()*?~#\n\0]", line):
        raise NeedsStockBuild("a flag that the shell would expand")
    try:
        given = iter(shlex.split(line))
    except ValueError as error:
        raise NeedsStockBuild("a flag with an open quote") from error
    return [word + next(given, "") if word in _TAKES_A_VALUE else word for word in given]


def _host_flags(nvcc_flags: list[str]) -> list[str]:
    """What nvcc would hand to the host compiler."""
    host = []
    words = iter(nvcc_flags)
    for word in words:
        name, _, value = word.partition("=")
        if name in ("-Xcompiler", "--compiler-options"):
            host += re.findall(r"[^,\s]+", value or next(words, ""))
        elif name in ("-std", "--std"):
            host.append(f"-std={value or next(words, '')}")
        elif name in ("-default-stream", "--default-stream"):
            if (value or next(words, "")) == "per-thread":
                host.append("-DCUDA_API_PER_THREAD_DEFAULT_STREAM=1")
        elif name in ("-Xptxas", "--ptxas-options", "-Xcudafe", "-Xlinker", "-Xfatbin"):
            value = value or next(words, "")
        elif word[:2] in _TAKES_A_VALUE:
            host += [word[:2] + item for item in word[2:].split(",")]
    return host


def _as_glue(flags: list[str]) -> list[str]:
    kept = (flag for flag in flags if not _ONLY_TUNES.fullmatch(flag))
    return [GLUE_LEVEL, *(LATE_NDEBUG if flag == "-DNDEBUG" else flag for flag in kept)]
