"""What all solutions share, built on first use: precompiled headers and the prebuilt binding."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.compiler.cxx import includes
from kettle.compiler.errors import BuildLimitError
from kettle.compiler.flags import header_flags
from kettle.compiler.steps import BuildStep, StepFailed, StepRunner, native

TIMEOUT_S = 600.0
HEADER = "precompiled.h"
ONCE = " (once)"  # ends each line of progress about a shared part

# Parts of torch/extension.h that are small, and that code leans on without including them.
_ALSO_PRECOMPILED = ("cmath", "math.h", "cfloat", "unistd.h")


@dataclass(frozen=True)
class SharedParts:
    steps: StepRunner
    progress: Callable[[str], None]
    indexed: set[tuple[bool, bool]]  # each `with_cuda` and `by_nvcc` that an earlier build indexed
    _announced: set[str] = field(default_factory=set)  # two units may wait for one header

    def compiler(self, with_cuda: bool) -> list[str]:
        toolchain = self.steps.toolchain
        return [
            *toolchain.compiler,
            "-DTORCH_API_INCLUDE_EXTENSION_H",
            *toolchain.include_flags(with_cuda),
            "-fPIC",
            toolchain.standard,
        ]

    def is_gcc(self) -> bool:
        check = "#if defined(__clang__) || !defined(__GNUC__)\nother\n#endif\n"
        argv = [*self.steps.toolchain.compiler, "-E", "-P", "check.cpp", "-o", "check.txt"]
        try:
            entry = self.once(BuildStep([argv], ["check.txt"], {"check.cpp": check}))
        except StepFailed as failure:
            raise MachineError(f"The C++ compiler does not work: {str(failure)[:300]}") from None
        return "other" not in (entry / "check.txt").read_text()

    def header(self, headers: Sequence[str], flags: list[str]) -> Path:
        """The folder of a precompiled header that suits these flags."""
        with_cuda = includes.CONTEXT in headers
        needed = [f for f in header_flags(flags) if f != self.steps.toolchain.standard]
        lines = includes.include_lines([*headers, *_ALSO_PRECOMPILED])
        if with_cuda:
            # cuBLAS brings in the half types, which read these macros.
            needed += [flag for flag in flags if flag[2:].startswith("__CUDA_NO_")]
            lines.insert(1, '#include "host.h"')
        compiler = self.steps.toolchain.compiler
        plugin = [*compiler, "-shared", "-fPIC", "instantiate.cpp", "-o", "instantiate.so"]
        argv = [*self.compiler(with_cuda), "-fopenmp", *needed, "-x", "c++-header", HEADER]
        texts = native("host.h") if with_cuda else {}
        texts[HEADER] = "\n".join([*lines, "#pragma kettle instantiate\n"])
        with_plugin_if_it_works = '"$@" -fplugin=./instantiate.so 2>/dev/null || exec "$@"'
        step = BuildStep(
            programs=[plugin, ["/bin/sh", "-c", with_plugin_if_it_works, "sh", *argv]],
            products=[*texts, f"{HEADER}.gch"],
            texts=texts | native("instantiate.cpp"),
        )
        shown = " ".join(flag for flag in needed if not flag.startswith("-D__"))
        return self.once(step, f"Precompiling {headers[-1]} for {shown or '-O0'}")

    def binding(self) -> Path:
        argv = [*self.compiler(False), "-O1", "-fvisibility=hidden", "-c", "binding.cpp"]
        step = BuildStep([argv], ["binding.o"], native("binding.cpp", "bridge.h"))
        return self.once(step, "Compiling the Python binding") / "binding.o"

    def stubs(self, libraries: Sequence[str]) -> Path:
        """Empty libraries under torch's names: the linker reads the real ones for half a second."""
        link = [*self.steps.toolchain.compiler, "-shared", "-nostdlib", "empty.cpp"]
        files = [f"lib{name}.so" for name in libraries]
        programs = [[*link, f"-Wl,-soname,{file}", "-o", file] for file in files]
        return self.once(BuildStep(programs, files, {"empty.cpp": ""}))

    def once(self, step: BuildStep, announcement: str | None = None) -> Path:
        key = self.steps.key(step)
        if entry := self.steps.cache.find(key):
            return entry
        if announcement and announcement not in self._announced:
            self._announced.add(announcement)
            self.progress(announcement + ONCE)
        with self.steps.cache.lock(key, TIMEOUT_S):
            try:
                return self.steps.make(step, time.monotonic() + TIMEOUT_S)
            except BuildLimitError as error:
                cause = f"The {error.limit} limit is too low to build what all solutions share."
                raise MachineError(cause) from error
