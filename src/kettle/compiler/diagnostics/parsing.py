"""The errors in the output of g++, nvcc and the linker, and nothing else of it."""

import re
from dataclasses import dataclass, field

from kettle.compiler.request import ANY_FILE

_PLACE = r"(?P<file>[^\s:()][^:()\n]*)(?::(?P<line>\d+)(?::\d+)?|\((?P<nvcc_line>\d+)\))"
_LOCATED = re.compile(
    rf"{_PLACE}: +(?P<level>(?:fatal |catastrophic )?error|note|warning)(?: #[\w-]+)?: (?P<text>.*)"
)
# The assembler's errors and GCC's own, whose level says whose they are.
_OTHER_LEVEL = re.compile(
    r"(:\d+: )(?:(?:Error|Fatal error): |(?=internal compiler error: |sorry, unimplemented: ))"
)
_NINJA_NOISE = re.compile(r"ninja:|FAILED:|Error building extension|\[\d+/\d+\] |.* -[co] |\s*$")
_TOOL_ERROR = re.compile(
    r"(?>\S*/)?(?>\S+-gnu-)?(?P<text>(?:nvcc|ptxas|nvlink|cicc)\b.*?\b(?:error|fatal) *:.*"
    r"|\S+: (?:fatal )?error: .*|ld(?:\.\w+)?: (?:cannot|unrecognized|\S+ relocation) .*"
    r"|error: .*)"
    r"|.*?(?P<link>(?:multiple definition of|undefined reference to) `.*?')"
)
_OWN_PLACE = re.compile(
    rf"(?:^|[ /])(?P<file>{ANY_FILE}):(?P<line>\d+)"
    rf'|at line (?P<nvcc_line>\d+) of "?(?:.*/)?(?P<nvcc_file>{ANY_FILE})'
)
_SUMMARY = re.compile(r"ld returned|assembly aborted|errors? detected in the comp")
_DETAIL = re.compile(r"\s+(?:argument|operand) types are: .*|\s+(?:function|variable) \".*")


@dataclass
class Diagnostic:
    message: str
    file: str | None = None  # as the build names it, such as cuda.cu
    line: int | None = None
    header: str | None = None  # where it is in a header that this line leads to
    notes: list[str] = field(default_factory=list)


def parse_diagnostics(output: str) -> list[Diagnostic]:
    found: list[Diagnostic] = []
    current: Diagnostic | None = None  # what the lines that follow belong to
    context: tuple[str, int] | None = None  # g++ says how it got into a header before the error
    for line in (line[:2000] for line in output.splitlines()):
        if located := _LOCATED.fullmatch(_OTHER_LEVEL.sub(_as_error, line, count=1)):
            if located["level"] == "note":
                if current and located["text"].startswith("suggested alternative"):
                    current.notes.append(located["text"])
                elif current and current.header and located["text"].startswith("in expansion of"):
                    user = _place(located, None)
                    if user.file:
                        current.file, current.line, current.header = user.file, user.line, None
                continue
            current = None
            if located["level"] != "warning":
                current = _place(located, context)
                found.append(current)
        elif (tool := _TOOL_ERROR.match(line)) and not _SUMMARY.search(line):
            current = None
            found.append(Diagnostic(" ".join((tool["text"] or tool["link"]).split())))
        elif own := _OWN_PLACE.search(line):
            context = own["file"] or own["nvcc_file"], int(own["line"] or own["nvcc_line"])
            if current and current.file is None and own["nvcc_file"]:
                current.file, current.line = context
        elif current and _DETAIL.fullmatch(line):
            current.notes.append(line.strip())
    return list({repr(diagnostic): diagnostic for diagnostic in found}.values())


def last_words(output: str) -> Diagnostic:
    """For a failure in whose output no error was found."""
    lines = [line.strip() for line in output.splitlines() if not _NINJA_NOISE.match(line)]
    status = re.search(r"FAILED: \[code=(\d+)\]", output)
    ended = f", with status {status[1]}" if status else ""
    return Diagnostic(f"the build stopped without naming an error{ended}", notes=lines[-3:])


def _as_error(level: re.Match[str]) -> str:
    return f"{level[1]}error: {'' if level[0] == level[1] else 'assembler: '}"


def _place(located: re.Match[str], context: tuple[str, int] | None) -> Diagnostic:
    file = located["file"].rsplit("/", 1)[-1]
    if re.fullmatch(ANY_FILE, file):
        return Diagnostic(located["text"], file, int(located["line"] or located["nvcc_line"]))
    if located["text"].startswith("assembler: "):  # at a line of a temporary file
        return Diagnostic(located["text"])
    if context and located["line"]:
        return Diagnostic(located["text"], *context, header=file)
    return Diagnostic(located["text"], header=file)


_UNKNOWN_NAME = [
    re.compile(pattern)
    for pattern in (
        r'identifier "(?P<name>\w+)" is undefined',
        r'namespace "(?P<scope>[\w:]+)" has no member (?:class )?"(?P<name>\w+)"',
        r'(?P<scope>the global scope) has no "(?P<name>\w+)"',
        r"'(?P<name>\w+)' is not a member of '(?P<scope>[\w:]+)'",
        r"'(?P<name>\w+)' in namespace '(?P<scope>[\w:]+)' does not name",
        r"'(?:(?P<scope>[\w:]*)::)?(?P<name>\w+)' (?:was not|has not been) declared",
        r"'(?P<name>\w+)' does not name a type",
        r"there are no arguments to '(?P<name>\w+)' that depend",
    )
]


def unknown_name(diagnostic: Diagnostic) -> tuple[str | None, str] | None:
    """The namespace, if one was given, and the name that the compiler did not know."""
    for pattern in _UNKNOWN_NAME:
        if found := pattern.match(diagnostic.message):
            return found.groupdict().get("scope"), found["name"]
    return None
