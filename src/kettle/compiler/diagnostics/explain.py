"""Writes a build's errors for the author of the solution."""

import re
from collections.abc import Mapping

from kettle.compiler.diagnostics.hints import argument_of, hint
from kettle.compiler.diagnostics.origins import origin_of
from kettle.compiler.diagnostics.parsing import Diagnostic
from kettle.compiler.diagnostics.source_lines import LineFinder

_MOST_ERRORS = 5
_MOST_NOTES = 3
_LONGEST_LINE = 400


def explain(diagnostics: list[Diagnostic], sources: Mapping[str, str], solution: str) -> str:
    # The first error on a line causes the others there.
    firsts: dict[object, Diagnostic] = {}
    for diagnostic in diagnostics:
        origin = origin_of(sources.get(diagnostic.file or "", ""), diagnostic.line or 1)
        place = origin or (diagnostic.file, diagnostic.line or diagnostic.message)
        firsts.setdefault(place, diagnostic)
    lines = []
    fixes: set[str] = set()
    for diagnostic in list(firsts.values())[:_MOST_ERRORS]:
        lines += _describe(diagnostic, sources, solution)
        if (fix := hint(diagnostic, sources)) and fix not in fixes:
            fixes.add(fix)
            lines.append(f"  Likely fix: {fix}")
    if len(firsts) > _MOST_ERRORS:
        lines.append(f"... and {len(firsts) - _MOST_ERRORS} more.")
    return "\n".join(map(_printable, lines))


def _describe(diagnostic: Diagnostic, sources: Mapping[str, str], solution: str) -> list[str]:
    message = without_paths(diagnostic.message)
    if diagnostic.header:
        message += f" (in {diagnostic.header})"
    notes = [f"  {without_paths(note)}" for note in diagnostic.notes[:_MOST_NOTES]]
    if diagnostic.file not in sources or diagnostic.file is None or diagnostic.line is None:
        return [message, *notes]
    source, argument = sources[diagnostic.file], argument_of(diagnostic.file)
    quoted = "".join(source.split("\n")[diagnostic.line - 1 : diagnostic.line]).strip()
    if origin := origin_of(source, diagnostic.line):
        place = "{}, line {}".format(*origin)
    elif line := LineFinder(solution, source).find(diagnostic.line):
        place = f"line {line} ({argument})"
    else:
        place = "the binding of `functions`" if quoted.startswith("m.def(") else argument
    return [f"{place}: error: {message}", *([f"    {quoted}"] if quoted else []), *notes]


def without_paths(text: str) -> str:
    return re.sub(r"(?<![\w>)])/(?:[^\s/'\"]+/)+|tmpxft_[\w-]+_", "", text)


def _printable(line: str) -> str:
    line = "".join(c if c.isprintable() else " " for c in line[: _LONGEST_LINE + 1])
    return line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + " ..."
