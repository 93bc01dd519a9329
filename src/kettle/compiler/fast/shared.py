"""What all solutions share, built on first use: precompiled headers and the prebuilt binding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.compiler.cxx import includes
from kettle.compiler.fast.backlog import Backlog
from kettle.compiler.flags import USUAL, header_flags
from kettle.compiler.steps import BuildStep, StepFailed, StepRunner, native

HEADER = "precompiled.h"
ONCE = " (once)"  # ends each line of progress about a shared part


@dataclass(frozen=True)
class SharedParts:
    steps: StepRunner
    progress: Callable[[str], None]
    indexed: set[tuple[bool, bool]]  # each `with_cuda` and `by_nvcc` that an earlier build indexed
    backlog: Backlog | None  # None: wait for each header
    missed: list[BuildStep] = field(default_factory=list)  # the headers that it did without
    _announced: set[str] = field(default_factory=set)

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

    def header(self, headers: Sequence[str], flags: list[str]) -> Path | None:
        """The folder of a precompiled header that suits these flags; None to go without.

        Precompiling takes three times as long as reading the headers once.
        """
        step = self._precompiling(headers, flags)
        if entry := self.steps.find(step):
            return entry
        if self.backlog:
            smaller = self.steps.find(self._precompiling(headers[:1], flags))
            if smaller or not (self._needed(flags) in USUAL or self.backlog.was_cut_short(step)):
                self.missed.append(step)
                return smaller
        shown = " ".join(self._needed(flags)) or "-O0"
        return self.once(step, f"Precompiling {headers[-1]} for {shown}")

    def _needed(self, flags: list[str]) -> list[str]:
        return [flag for flag in header_flags(flags) if flag != self.steps.toolchain.standard]

    def _precompiling(self, headers: Sequence[str], flags: list[str]) -> BuildStep:
        with_cuda, needed = includes.CONTEXT in headers, self._needed(flags)
        if with_cuda:
            # cuBLAS brings in the half types, which read these macros.
            needed += [flag for flag in flags if flag[2:].startswith("__CUDA_NO_")]
        compiler = self.steps.toolchain.compiler
        plugin = [*compiler, "-shared", "-fPIC", "instantiate.cpp", "-o", "instantiate.so"]
        argv = [*self.compiler(with_cuda), "-fopenmp", *needed, "-x", "c++-header", HEADER]
        texts = header_texts(headers)
        texts[HEADER] += "#pragma kettle instantiate\n"
        with_plugin_if_it_works = '"$@" -fplugin=./instantiate.so 2>/dev/null || exec "$@"'
        return BuildStep(
            programs=[plugin, ["/bin/sh", "-c", with_plugin_if_it_works, "sh", *argv]],
            products=[*texts, f"{HEADER}.gch"],
            texts=texts | native("instantiate.cpp"),
        )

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
        if entry := self.steps.find(step):
            return entry
        if announcement:
            self.announce(announcement + ONCE)
        return self.steps.make_once(step)

    def announce(self, line: str) -> None:
        if line not in self._announced:  # two units may wait for one header
            self._announced.add(line)
            self.progress(line)


def header_texts(headers: Sequence[str]) -> dict[str, str]:
    lines = includes.include_lines([*headers, *includes.LEANED_ON])
    texts = {}
    if includes.CONTEXT in headers:
        lines.insert(1, '#include "host.h"')
        texts = native("host.h")
    return texts | {HEADER: "\n".join(lines) + "\n"}
