"""Takes a solution's binaries apart with cuobjdump and nvdisasm, which run confined."""

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kettle.common.cache import NotAFileError, copy_out
from kettle.compiler.diagnostics.explain import without_paths
from kettle.compiler.steps import to_file
from kettle.judge.tasks.binaries import listings
from kettle.judge.tasks.binaries.machine_code import MachineCode, SolutionLines
from kettle.judge.tasks.nvidia_tools import NvidiaTool, Unavailable, read_left_file, require_program
from kettle.records.analysis import Launch
from kettle.sandbox.command import Command, Runner

_BUDGET_S = 60
_MOST_CUBINS = 4  # of one library, or of one kernel that a JIT compiled
_COPY = "binary"
_OUTPUT = "output.txt"


class Disassembler:
    """For one job. Raises `Unavailable` where a tool is missing or fails."""

    def __init__(
        self, run: Runner, make_scratch: Callable[[], Path], capability: tuple[int, int]
    ) -> None:
        self._run = run
        self._make_scratch = make_scratch
        self._capability = capability
        self._deadline = time.monotonic() + _BUDGET_S

    def of_library(self, library: Path, lines: SolutionLines) -> list[MachineCode]:
        """Its kernels, as this device runs them. Code that the driver compiles is not there."""
        folder = self._folder_with(library)
        try:
            self._output_of("cuobjdump", ["--extract-elf", "all", _COPY], folder)
        except Unavailable:
            if "does not contain device code" not in read_left_file(folder / _OUTPUT):
                raise
        if not (cubins := self._for_this_device(folder, "cubin")):
            return []
        self._output_of("cuobjdump", ["--extract-ptx", "all", _COPY], folder)
        ptx = "\n".join(map(read_left_file, self._for_this_device(folder, "ptx")))
        return [code for cubin in cubins for code in self._of_cubin(cubin, ptx, lines)]

    def of_jit(
        self, files: Sequence[Path], symbol: str, launch: Launch | None, lines: SolutionLines
    ) -> list[MachineCode]:
        """An autotuner leaves many kernels of one name: these are those that fit the launch."""
        found: list[MachineCode] = []
        for file in files:
            if file.suffix != ".cubin" or len(found) >= _MOST_CUBINS:
                continue
            # Only Triton names the file after its kernel.
            if file.stem != symbol and not _defines(read_left_file(file), symbol):
                continue
            ptx = read_left_file(file.with_suffix(".ptx"))
            threads = re.search(r"^\.reqntid (\d{1,4})", ptx, re.MULTILINE)
            if launch and threads and int(threads[1]) != launch.threads_per_block:
                continue
            cubin = self._folder_with(file) / _COPY
            used = self._resources(cubin).get(symbol)
            if used and (launch is None or used.registers == launch.registers):
                found += self._of_cubin(cubin, ptx, lines)
        return found

    def _of_cubin(self, cubin: Path, ptx: str, lines: SolutionLines) -> list[MachineCode]:
        resources = self._resources(cubin)
        options = ["--print-code", "--print-line-info-inline", f"./{cubin.name}"]
        sass = self._output_of("nvdisasm", options, cubin.parent)
        architecture, entries = listings.parse_architecture(sass), listings.parse_ptx(ptx)
        return [
            MachineCode(symbol, architecture, used, code, entries.get(symbol, ()), lines.find)
            for symbol, code in listings.parse_sass(sass).items()
            if (used := resources.get(symbol))
        ]

    def _resources(self, cubin: Path) -> dict[str, listings.Resources]:
        options = ["--dump-resource-usage", f"./{cubin.name}"]
        return listings.parse_resources(self._output_of("cuobjdump", options, cubin.parent))

    def _for_this_device(self, folder: Path, suffix: str) -> list[Path]:
        """The driver takes the newest that is not too new; machine code must be of its family."""
        major, minor = self._capability
        oldest = 10 * major if suffix == "cubin" else 0
        versions = {
            file: int(found[1])
            for file in sorted(folder.iterdir())
            if (found := re.search(rf"\.sm_(\d{{2,3}})[af]?\.{suffix}$", file.name))
            and oldest <= int(found[1]) <= 10 * major + minor
        }
        newest = max(versions.values(), default=0)
        return [file for file, version in versions.items() if version == newest][:_MOST_CUBINS]

    def _folder_with(self, binary: Path) -> Path:
        folder = self._make_scratch()
        try:
            copy_out(binary, folder / _COPY)
        except NotAFileError as error:
            raise Unavailable(f"{binary.name} is not a plain file") from error
        return folder

    def _output_of(self, name: NvidiaTool, options: list[str], folder: Path) -> str:
        program = require_program(name)
        argv = to_file([str(program), *options], f"{_OUTPUT} 2>&1")
        done = self._run(Command(argv, folder, self._deadline - time.monotonic(), [program]))
        output = read_left_file(folder / _OUTPUT)
        if done.limit:
            raise Unavailable(f"{name} passed its limit on {done.limit}")
        if done.status != 0:
            said = without_paths(" ".join(output[-200:].split()))
            raise Unavailable(f"{name} failed: {said}")
        return output


def _defines(cubin: str, symbol: str) -> bool:
    """CuPy's cache has files of that ending too, but they begin with a checksum."""
    return cubin.startswith("\x7fELF") and f".text.{symbol}\0" in cubin
