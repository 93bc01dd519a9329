"""Reads what nvdisasm and cuobjdump print, and PTX. The solution decides all of that text."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

SourcePlace = tuple[str, int]  # a file's name, and a line in it

_SECTION = re.compile(r"\s*\.section\s+\.text\.([^\s,]+),")
_SASS_PLACE = re.compile(r'\s*//## File "([^"]*)", line (\d{1,9})\b')
_SASS_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]{4,8})\*/\s+(\S.*);")
_LABEL = re.compile(r"\s*([\w.$]+):\s*$")
_PTX_ENTRY = re.compile(r"(?:\.\w+\s+)?\.entry\s+([\w$]+)")
_PTX_PLACE = re.compile(r"(?:\.loc|inlined_at)\s+(\d{1,9})\s+(\d{1,9})\b")
_LONGEST_LINE = 20_000


@dataclass(frozen=True)
class Instruction:
    text: str
    places: tuple[SourcePlace, ...]  # where it was written, and then each call that inlined it
    labels: tuple[str, ...] = ()
    offset: int = 0

    @property
    def mnemonic(self) -> list[str]:
        """The opcode and its modifiers, such as LDG, E, 128."""
        words = [word for word in self.text.split()[:2] if not word.startswith("@")]
        return "".join(words[:1]).split(".")


@dataclass(frozen=True)
class Resources:
    registers: int
    shared_bytes: int
    local_bytes: int


def parse_sass(text: str) -> dict[str, list[Instruction]]:
    """From `nvdisasm --print-code --print-line-info-inline`, by symbol."""
    functions: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    places: tuple[SourcePlace, ...] = ()
    pending: list[SourcePlace] = []
    labels: list[str] = []
    for line in _lines(text):
        if found := _SASS_INSTRUCTION.match(line):
            places = tuple(pending) or places
            words = " ".join(found[2].replace("`", "").split())
            current.append(Instruction(words, places, tuple(labels), int(found[1], 16)))
            pending, labels = [], []
        elif found := _SASS_PLACE.match(line):
            pending.append((PurePosixPath(found[1]).name, int(found[2])))
        elif found := _SECTION.match(line):
            current = functions[found[1]] = []
            places = ()
        elif (found := _LABEL.match(line)) and found[1].startswith(".L"):
            labels.append(found[1])
    return functions


def parse_architecture(sass: str) -> str:
    found = re.search(r"\.target[ \t]+(sm_\d{2,3}[a-z]?)|EF_CUDA_SM(\d{2,3})", sass)
    return "" if found is None else found[1] or f"sm_{found[2]}"


def parse_resources(text: str) -> dict[str, Resources]:
    """From `cuobjdump --dump-resource-usage`, by symbol."""
    counts = r"REG:(\d{1,9}) STACK:(\d{1,9}|UNKNOWN) SHARED:(\d{1,9}) LOCAL:(\d{1,9})"
    return {
        symbol: Resources(int(registers), int(shared), int(local) + int(stack.strip("UNKOW") or 0))
        for symbol, registers, stack, shared, local in re.findall(
            rf"^ Function (\S+):\n +{counts}", text, re.MULTILINE
        )
    }


def parse_ptx(text: str) -> dict[str, list[Instruction]]:
    named = re.findall(r'^[ \t]*\.file[ \t]+(\d{1,9})[ \t]+"([^"\n]*)"', text, re.MULTILINE)
    files = {number: PurePosixPath(path).name for number, path in named}
    functions: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    places: tuple[SourcePlace, ...] = ()
    labels: list[str] = []
    for whole in _lines(text):
        line = whole.partition("//")[0].strip()
        if found := _PTX_ENTRY.match(line):
            current = functions[found[1]] = []
        elif ".func" in line.split()[:2]:
            current = []
        elif spots := _PTX_PLACE.findall(line):
            places = tuple((files.get(file, ""), int(number)) for file, number in spots)
        elif found := _LABEL.match(line):
            labels += [found[1]] if "BB" in found[1] else []
        elif line.endswith(";") and not line.startswith("."):
            current.append(Instruction(" ".join(line[:-1].split()), places, tuple(labels)))
            labels = []
    return functions


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if len(line) <= _LONGEST_LINE]
