"""Reads compute-sanitizer's log. A solution can forge it."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from kettle.judge.tasks.binaries.listings import SourcePlace

_PREFIX = "========="
_LONGEST_LINE = 4000
_LONGEST_TEXT = 200
_HEAD = re.compile(
    r"(?:Potential invalid|Invalid|Uninitialized|Barrier error|Warpgroup|Malloc/Free error|Illegal"
    r"|Misaligned|Out-of-range|Stack overflow|Trace/breakpoint|Hardware exception|Deadlock)\b"
    r"|(?i:(?:error|warning): (?=race reported|\(warp level|potential \w+ hazard))"
)
_FRAME = re.compile(r"(?:\bat|Device Frame:) ?(\S.*?)[+:]0x[0-9a-f]+(?: in (.+?):(\d{1,9})\b)?")
# If a line's first "at" starts no frame, no later one does.
_FRAME_IN_LINE = re.compile(rf"(?>.*?(?=(?:\bat|Device Frame:) ?\S)){_FRAME.pattern}")
_RACE_ACCESS = re.compile(r"\b(\w+) access at")
_HAZARDS = re.compile(r"\[(\d{1,15}) hazards?\]")
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: ")
_TROUBLE = re.compile(r"(?:Internal Sanitizer Error|Error|Fatal): (?!Race|Potential|\(Warp)(.+)")


@dataclass(frozen=True)
class Report:
    message: str
    functions: tuple[str, ...]  # the innermost first
    accesses: tuple[tuple[SourcePlace, ...], ...]  # each with its callers; a race has several
    detail: str
    count: int


@dataclass(frozen=True)
class SanitizerLog:
    reports: tuple[Report, ...]
    has_summary: bool
    trouble: str | None  # the tool's own first complaint


def parse_log(text: str) -> SanitizerLog:
    lines = [
        line.removeprefix(_PREFIX)[:_LONGEST_LINE].rstrip()
        for line in text.split("\n")
        if line.startswith(_PREFIX)
    ]
    blocks: list[list[str]] = []
    for line in filter(None, lines):
        if line.startswith("   ") and blocks:
            blocks[-1].append(line.strip())
        else:
            blocks.append([line.strip()])
    troubles = [found[1] for block in blocks if (found := _TROUBLE.match(block[0]))]
    return SanitizerLog(
        reports=tuple(_report(block) for block in blocks if _is_report(block)),
        has_summary=any(_SUMMARY.match(block[0]) for block in blocks),
        trouble=troubles[0][:_LONGEST_TEXT] if troubles else None,
    )


def _is_report(block: list[str]) -> bool:
    """Whatever names a place in device code is one, even of a kind that is not known here."""
    return bool(_HEAD.match(block[0])) or any(map(_FRAME.match, block[1:]))


def _report(block: list[str]) -> Report:
    frames = [
        found
        for line in block
        if "Host Frame" not in line and (found := _FRAME_IN_LINE.match(line))
    ]
    functions = tuple(frame[1] for frame in frames)
    places = tuple((PurePosixPath(f[2]).name, int(f[3])) for f in frames if f[2])
    if "Race reported" in block[0]:
        kinds = [found[1].lower() for line in block if (found := _RACE_ACCESS.search(line))]
        others = " or ".join(dict.fromkeys(kinds[1:]))
        message = f"Race in shared memory between a {''.join(kinds[:1])} and a {others}"
        hazards = sum(map(int, _HAZARDS.findall(" ".join(block))))
        accesses = tuple((place,) for place in places)
        return Report(message[:_LONGEST_TEXT], functions, accesses, "", max(hazards, 1))
    detail = " ".join(line for line in block[1:] if line.startswith(("by ", "Ad", "Ac", "and ")))
    # Addresses differ from run to run, and tell the author nothing.
    detail = re.sub(r"(?: at| to)? 0x[0-9a-f]{9,}", "", detail)
    detail = re.sub(r" (Address|Access)", lambda found: f"; the {found[1].lower()}", detail)
    return Report(block[0][:_LONGEST_TEXT], functions, (places,), detail[:_LONGEST_TEXT], 1)
