"""The command lines of the fast path. Their flags are the stock build's, in its order."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kettle.compiler.cxx import header_names
from kettle.compiler.fast.shared import HEADER, SharedParts, header_texts
from kettle.compiler.fast.symbols import LIST_SYMBOLS, SYMBOLS_FILE
from kettle.compiler.fast.units import Unit
from kettle.compiler.flags import Flags
from kettle.compiler.request import is_cuda
from kettle.compiler.steps import BuildStep, native, to_file

OBJECT = "part.o"
LIBRARY = "extension.so"
NAMES = "names.json"

# The guard of std::cyl_bessel_j and its kin, a sixth of what nvcc reads for every file.
_NO_SPECIAL_FUNCTIONS = "-D_GLIBCXX_BITS_SPECFUN_H"
_PLAIN_DIAGNOSTICS = ["-fdiagnostics-color=never", "-fno-diagnostics-show-caret", "-fmax-errors=20"]


@dataclass(frozen=True)
class Recipes:
    shared: SharedParts
    name: str
    with_cuda: bool
    flags: Flags

    def host(self, unit: Unit) -> BuildStep:
        """With its headers as text."""
        texts = header_texts(unit.precompiled) if unit.precompiled else {}
        return self._host(unit, Path(), texts)

    def quickest_host(self, unit: Unit) -> BuildStep:
        """With a precompiled header, which it may build first."""
        plain = self.host(unit)
        if not unit.precompiled or (self.shared.backlog and self.shared.steps.find(plain)):
            return plain
        if not (folder := self.shared.header(unit.precompiled, self._host_flags(unit))):
            return plain
        return replace(self._host(unit, folder, {}), readable=[folder], same_as=plain)

    def device(self, unit: Unit) -> BuildStep:
        argv = [*self._nvcc(self.flags.device), *self._name_macro(unit)]
        if self.shared.steps.toolchain.cuda_version >= 12080 and unit.is_half:
            argv.append("-static-global-template-stub=false")
        if unit.is_half and unit.is_plain_c:
            argv.append(_NO_SPECIAL_FUNCTIONS)
        support = ("stand_in.h", "bridge.h") * unit.uses_stand_in
        return BuildStep(
            programs=[
                [sys.executable, "-IS", "nvcc_overlapped.py", *argv, "-c", unit.file, "-o", OBJECT]
            ],
            products=[OBJECT],
            texts=native("nvcc_overlapped.py", *support) | {unit.file: unit.text()},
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

    def link(self, objects: Sequence[Path]) -> BuildStep:
        toolchain = self.shared.steps.toolchain
        names = ["c10", "torch_cpu", "torch", "torch_python"]
        names += ["c10_cuda", "torch_cuda"] if self.with_cuda else []
        stubs = self.shared.stubs(names)
        copies = {f"{index}.o": file for index, file in enumerate(objects)}
        argv = [*toolchain.compiler, *copies, "-shared", *self.flags.link, f"-L{stubs}"]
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

    def _host(self, unit: Unit, header_folder: Path, header: dict[str, str]) -> BuildStep:
        flags, is_half = self._host_flags(unit), is_cuda(unit.file)
        support = header | native("stand_in.h", "bridge.h", *["host.h"] * is_half)
        programs = [to_file([*LIST_SYMBOLS, OBJECT], SYMBOLS_FILE)] if is_half else []
        argv = [*self.shared.compiler(self.with_cuda), *self._name_macro(unit), *flags]
        if unit.precompiled:
            argv += ["-fopenmp", "-include", str(header_folder / HEADER)]
        if self.with_cuda and not unit.as_written:
            # Unoptimised, such a function happens to return; at the glue's level it may not.
            argv.append("-Werror=return-type")
        return BuildStep(
            programs=[[*argv, *_PLAIN_DIAGNOSTICS, "-c", "unit.cpp", "-o", OBJECT], *programs],
            products=[OBJECT, SYMBOLS_FILE] if programs else [OBJECT],
            texts=support | {"unit.cpp": unit.text()},
            essence=repr((support, unit.text(keep_lines="-g" in flags))),
        )

    def _host_flags(self, unit: Unit) -> list[str]:
        if not is_cuda(unit.file):
            return self.flags.as_given if unit.as_written else self.flags.main
        defaults = self.shared.steps.toolchain.nvcc_defaults
        return [*(flag for flag in defaults if flag.startswith("-D")), *self.flags.host]

    def _name_macro(self, unit: Unit) -> list[str]:
        used = "TORCH_EXTENSION_NAME" in unit.text()
        return [f"-DTORCH_EXTENSION_NAME={self.name}"] if used else []

    def _nvcc(self, flags: list[str]) -> list[str]:
        toolchain = self.shared.steps.toolchain
        argv = [*toolchain.nvcc, "-DTORCH_API_INCLUDE_EXTENSION_H"]
        argv += [*toolchain.include_flags(True), *toolchain.nvcc_defaults, "-Xcompiler=-fPIC"]
        has_standard = any(flag.startswith("-std=") for flag in flags)
        return [*argv, *flags] if has_standard else [*argv, *flags, toolchain.standard]
