"""One compiled kernel: what its instructions are, and the solution's line for each."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from kettle.compiler.diagnostics.source_lines import LineFinder
from kettle.compiler.request import BuildRequest, is_cuda, stock_sources
from kettle.judge.tasks.binaries.listings import Instruction, Resources, SourcePlace
from kettle.records.analysis import Excerpt, KernelCode

_EXCERPT_INSTRUCTIONS = 64
_LONGEST_INSTRUCTION = 100

# The first match names an opcode's kind.
_KINDS = {
    "tensor": r"\w*MMA",
    "global load": r"LDG|LD|LDGSTS|UTMALDG|UBLKCP",
    "global store": r"STG|ST|UTMASTG",
    "shared": r"LDS|STS|LDSM|STSM",
    "local": r"LDL|STL",
    "atomic": r"ATOM[GS]?|REDG?",
    "shuffle": r"SHFL|VOTEU?|MATCH|REDUX",
    "barrier": r"BAR|MEMBAR|WARPSYNC|SYNCS|DEPBAR|LDGDEPBAR|WARPGROUP",
    "branch": r"BRA|BRX|JMP|CALL|RET|EXIT|BSSY|BSYNC|BREAK",
    "special function": r"MUFU",
    "conversion": r"[FI]2[FI]P?|FRND",
    "fp64": r"D(?:ADD|MUL|FMA|SETP|MNMX)",
    "fp16": r"H(?:ADD|MUL|FMA|SET|SETP|MNMX)2\w*",
    "fp32": r"F(?:ADD|MUL|FMA|SETP?|SEL|MNMX|CHK)\w*",
    "integer": r"U?(?:I[A-Z]+3?|VI\w+|LEA|P?LOP3?|SH[FLR]|PRMT|SEL|POPC|FLO|SGXT|BMSK|BREV)",
}
_KIND_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS.items()}
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
_SOLUTION_FILE = "solution.py"  # as a worker names it
_LONGEST_QUOTE = 90
_SEARCH_BUDGET_S = 5  # a file of very many equal lines makes the search quadratic


@dataclass(frozen=True)
class MachineCode:
    symbol: str
    architecture: str
    resources: Resources
    sass: Sequence[Instruction]
    ptx: Sequence[Instruction]
    find_line: Callable[[Iterable[SourcePlace]], int | None]

    def has_length(self, instructions: int) -> bool:
        """With or without the padding at its end: a branch to itself, and then NOPs."""
        branch = max((at for at, i in enumerate(self.sass) if i.text != "NOP"), default=0)
        return instructions in (len(self.sass), branch)

    def lines_by_offset(self) -> dict[int, int]:
        return {i.offset: line for i in self.sass if (line := self.find_line(i.places))}

    def describe(self, name: str) -> KernelCode:
        code = [instruction for instruction in self.sass if instruction.mnemonic != ["NOP"]]
        opcodes = Counter(instruction.mnemonic[0] for instruction in code)
        mix = Counter(map(_kind, code))
        local_lines = Counter(self.find_line(i.places) for i in code if _kind(i) == "local")
        del local_lines[None]
        return KernelCode(
            name=name,
            architecture=self.architecture,
            registers=self.resources.registers,
            shared_bytes=self.resources.shared_bytes,
            local_bytes=self.resources.local_bytes,
            local_loads=opcodes["LDL"],
            local_stores=opcodes["STL"],
            local_line=max(local_lines, key=local_lines.__getitem__, default=None),
            tensor_instructions=mix["tensor"],
            mix=dict(mix.most_common()),
            load_widths=_widths(code, ("LDG", "LD", "LDGSTS")),
            store_widths=_widths(code, ("STG", "ST")),
        )

    def excerpt(self, name: str, listing: Literal["sass", "ptx"]) -> Excerpt | None:
        code = [i for i in (self.ptx if listing == "ptx" else self.sass) if i.text != "NOP"]
        if not code:
            return None
        part: Literal["whole", "main_loop", "start"] = "whole"
        if len(code) > _EXCERPT_INSTRUCTIONS:
            loop = _main_loop(code)
            part, code = ("main_loop", code[loop]) if loop else ("start", code)
        rows = []
        last_line = None
        for instruction in code[:_EXCERPT_INSTRUCTIONS]:
            rows += [f"{label}:"[:_LONGEST_INSTRUCTION] for label in instruction.labels[:1]]
            line = self.find_line(instruction.places)
            note = f"  // line {line}" if line and line != last_line else ""
            rows.append(f"  {instruction.text[:_LONGEST_INSTRUCTION]}{note}")
            last_line = line
        left_out = max(len(code) - _EXCERPT_INSTRUCTIONS, 0)
        text = "\n".join(rows)
        return Excerpt(kernel=name, listing=listing, part=part, text=text, left_out=left_out)


def _kind(instruction: Instruction) -> str:
    if "-RZ, RZ" in instruction.text or instruction.mnemonic[:2] == ["IMAD", "MOV"]:
        return "other"  # the compiler moves constants through idle arithmetic pipes
    opcode = instruction.mnemonic[0]
    return next((kind for kind, p in _KIND_PATTERNS.items() if p.fullmatch(opcode)), "other")


def _widths(code: Sequence[Instruction], opcodes: tuple[str, ...]) -> dict[int, int]:
    widths = Counter(
        next((_WIDTHS[modifier] for modifier in i.mnemonic if modifier in _WIDTHS), 4)
        for i in code
        if i.mnemonic[0] in opcodes
    )
    return dict(sorted(widths.items(), reverse=True))


def _main_loop(code: Sequence[Instruction]) -> slice | None:
    """The longest loop with no other inside it."""
    starts: dict[str, int] = {}
    loops: list[slice] = []
    for index, instruction in enumerate(code):
        starts |= dict.fromkeys(instruction.labels, index)
        if instruction.mnemonic[0].upper() != "BRA":
            continue
        start = starts.get(instruction.text.split()[-1].strip("()"), index)
        # A loop of a few instructions only waits, and does not count as one inside another.
        if index - start > 3 and not (loops and loops[-1].start >= start):
            loops.append(slice(start, index + 1))
    return max(loops, key=lambda loop: loop.stop - loop.start, default=None)


class SolutionLines:
    """Finds the solution's line for a place in one extension's code or, without one, Triton's."""

    def __init__(self, solution: str, extension: BuildRequest | None = None) -> None:
        self._texts = re.split(r"\r\n?|\n", solution)
        sources = stock_sources(extension) if extension else {}
        sources = {file: text for file, text in sources.items() if is_cuda(file)}
        self._cuda = "\n".join(sources.values())
        self._finders = {file: LineFinder(solution, text) for file, text in sources.items()}
        self._searched_s = 0.0

    def mentions(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self._cuda) is not None

    def find(self, places: Iterable[SourcePlace]) -> int | None:
        """The first of the places that the solution's author wrote."""
        for file, line in places:
            if file == _SOLUTION_FILE and 1 <= line <= len(self._texts):
                return line
            if file in self._finders and self._searched_s < _SEARCH_BUDGET_S:
                start = time.thread_time()
                found = self._finders[file].find(line)
                self._searched_s += time.thread_time() - start
                if found:
                    return found
        return None

    def quote(self, line: int) -> str:
        return " ".join("".join(self._texts[line - 1 : line]).split())[:_LONGEST_QUOTE]
