"""The command lines of the fast path. Their flags are the stock build's, in its order."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kettle.compiler.cxx import header_names
from kettle.compiler.fast.shared import HEADER, SharedParts
from kettle.compiler.fast.symbols import LIST_SYMBOLS, SYMBOLS_FILE
from kettle.compiler.fast.units import Unit
from kettle.compiler.request import CUDA
from kettle.compiler.steps import BuildStep, native, to_file

OBJECT = "part.o"
LIBRARY = "extension.so"
NAMES = "names.json"

_PLAIN_DIAGNOSTICS = ["-fdiagnostics-color=never", "-fno-diagnostics-show-caret", "-fmax-errors=20"]


@dataclass(frozen=True)
class Recipes:
    shared: SharedParts
    name: str
    with_cuda: bool

    def host(self, unit: Unit, flags: list[str]) -> BuildStep:
        """Builds the precompiled header that the step needs, if it is not there yet."""
        support = native("stand_in.h", "bridge.h")
        programs = [to_file([*LIST_SYMBOLS, OBJECT], SYMBOLS_FILE)] if unit.file == CUDA else []
        if unit.file == CUDA:
            defaults = self.shared.steps.toolchain.nvcc_defaults
            flags = [*(flag for flag in defaults if flag.startswith("-D")), *flags]
            support |= native("host.h")
        argv = [*self.shared.compiler(self.with_cuda), *self._name_macro(unit), *flags]
        readable = []
        if unit.precompiled:
            readable = [self.shared.header(unit.precompiled, flags)]
            argv += ["-fopenmp", "-include", str(readable[0] / HEADER)]
        if self.with_cuda:
            # Unoptimised, such a function happens to return; at the glue's level it may not.
            argv.append("-Werror=return-type")
        return BuildStep(
            programs=[[*argv, *_PLAIN_DIAGNOSTICS, "-c", "unit.cpp", "-o", OBJECT], *programs],
            products=[OBJECT, SYMBOLS_FILE] if programs else [OBJECT],
            texts=support | {"unit.cpp": unit.text()},
            readable=readable,
            essence=repr((support, unit.text(keep_lines="-g" in flags))),
        )

    def device(self, unit: Unit, flags: list[str]) -> BuildStep:
        argv = [*self._nvcc(flags), *self._name_macro(unit)]
        if self.shared.steps.toolchain.cuda_version >= 12080:
            argv.append("-static-global-template-stub=false")
        return BuildStep(
            programs=[
                [sys.executable, "-IS", "nvcc_overlapped.py", *argv, "-c", CUDA, "-o", OBJECT]
            ],
            products=[OBJECT],
            texts=native("nvcc_overlapped.py") | {CUDA: unit.text()},
        )

    def names(self, header: str, by_nvcc: bool) -> BuildStep:
        """The names in a header as the stock build's nvcc sees it, or else its g++."""
        argv = [*self.shared.compiler(self.with_cuda), "-dD", "-P", "-x", "c++"]
        if by_nvcc:
            argv = [*self._nvcc([]), "-Xcompiler=-dD,-P"]
        script = Path(header_names.__file__).read_text(encoding="utf-8")
        return BuildStep(
            programs=[
                [*argv, "-E", "header.cu", "-o", "header.ii"],
                [sys.executable, "-IS", "scan.py", "header.ii", NAMES],
            ],
            products=[NAMES],
            texts={"header.cu": f"#include <{header}>\n", "scan.py": script},
        )

    def link(self, objects: Sequence[Path], flags: list[str]) -> BuildStep:
        toolchain = self.shared.steps.toolchain
        names = ["c10", "torch_cpu", "torch", "torch_python"]
        names += ["c10_cuda", "torch_cuda"] if self.with_cuda else []
        stubs = self.shared.stubs(names)
        copies = {f"{index}.o": file for index, file in enumerate(objects)}
        argv = [*toolchain.compiler, *copies, "-shared", *flags, f"-L{stubs}"]
        argv += [f"-L{toolchain.torch / 'lib'}", "-Wl,--push-state,--no-as-needed"]
        argv += [*(f"-l{name}" for name in names), "-Wl,--pop-state"]
        if self.with_cuda:
            argv += [f"-L{toolchain.cuda_libraries}", "-lcudart"]
        return BuildStep(
            programs=[[*argv, "-o", LIBRARY], to_file([*LIST_SYMBOLS, LIBRARY], SYMBOLS_FILE)],
            products=[LIBRARY, SYMBOLS_FILE],
            copies=copies,
            readable=[stubs],
        )

    def _name_macro(self, unit: Unit) -> list[str]:
        used = "TORCH_EXTENSION_NAME" in unit.text()
        return [f"-DTORCH_EXTENSION_NAME={self.name}"] if used else []

    def _nvcc(self, flags: list[str]) -> list[str]:
        toolchain = self.shared.steps.toolchain
        argv = [*toolchain.nvcc, "-DTORCH_API_INCLUDE_EXTENSION_H"]
        argv += [*toolchain.include_flags(True), *toolchain.nvcc_defaults, "-Xcompiler=-fPIC"]
        has_standard = any(flag.startswith("-std=") for flag in flags)
        return [*argv, *flags] if has_standard else [*argv, *flags, toolchain.standard]
