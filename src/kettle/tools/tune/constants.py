"""A solution's named constants: where they stand in its text, and that text with other values."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from kettle.common.syntax import last_name, parse
from kettle.problems.solutions import MANIFEST, is_extension, is_packed
from kettle.problems.source import FILE_MARK

Kind = Literal["python", "python_text", "cxx"]

_COMMENT = re.compile(r"//(?:[^\n\\]|\\[^n]|(?!))*+|/\*.*?(?:\*/|\Z)", re.DOTALL)
# The C++ is read as it stands in the file, where a line may also end in \n or with its string.
_DEFINE = re.compile(r"""\#[ \t]*define[ \t]++(\w++)[ \t]++([^\n\\"']++)(?!\\\n)""")
_CONSTEXPR = re.compile(r"(?<!if )\bconstexpr\b([^;\"'#]{1,400}+);")
_DECLARATOR = re.compile(r"(\w++)\s*+=\s*+((?:[^,()]|\((?:[^()]|\([^()]*+\)|(?!))*+\)|(?!))++)")
_FILLED_IN_BY_PYTHON = re.compile(r"[{$]|^%")
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Name, ast.operator, ast.unaryop, ast.Load)
_TRUTH = {
    "python": {"true": "True", "false": "False"},
    "cxx": {"true": "true", "false": "false"},
}
_LONGEST_TEXT = 24  # a longer string is source code, not a choice


@dataclass(frozen=True)
class Place:
    """Of one value, in characters of the whole file."""

    start: int
    end: int
    kind: Kind

    def spelling(self, value: str) -> str:
        if self.kind == "python_text":
            return f'"{value}"'
        return _TRUTH[self.kind].get(value.lower(), value)


class Constants:
    """What is assigned at the top level, or defined by `#define` or `constexpr` in C++."""

    def __init__(self, source: str) -> None:
        """Raises `SyntaxError`. Lines end in a line feed."""
        self._source = source
        self._lines = [line.encode() for line in source.split("\n")]
        self._line_starts = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
        self.places: dict[str, list[Place]] = {}
        found: list[tuple[str, Place]] = []
        for start, end, is_python in _files(source):
            if is_python:
                tree = parse("\n" * source.count("\n", 0, start) + source[start:end])
                found += [*self._in_python(tree), *self._in_strings(tree)]
            else:
                found += self._in_cxx(start, end)
        end = 0
        for name, place in sorted(found, key=lambda each: each[1].start):
            if place.start >= end:  # else it is in a macro's body
                self.places.setdefault(name, []).append(place)
                end = place.end

    def values_of(self, name: str) -> list[str]:
        """More than one, if its definitions differ."""
        texts = (self._source[place.start : place.end].strip("\"'") for place in self.places[name])
        return list({text.lower(): text for text in texts}.values())

    def lines_of(self, name: str) -> list[int]:
        return [self._source.count("\n", 0, place.start) + 1 for place in self.places[name]]

    def rewritten(self, values: Mapping[str, str]) -> str:
        changes = [(place, value) for name, value in values.items() for place in self.places[name]]
        parts, done = [], 0
        for place, value in sorted(changes, key=lambda each: each[0].start):
            parts += [self._source[done : place.start], place.spelling(value)]
            done = place.end
        return "".join([*parts, self._source[done:]])

    def _in_python(self, tree: ast.Module) -> Iterator[tuple[str, Place]]:
        for statement in tree.body:
            match statement:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    pairs = list(zip(targets, values, strict=False))
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    pairs = [(target, value)]
                case _:
                    continue
            for target, value in pairs:
                if isinstance(value, ast.Call) and last_name(value) == "constexpr" and value.args:
                    value = value.args[0]
                if isinstance(target, ast.Name) and (kind := _kind_of(value)):
                    yield target.id, Place(*self._span(value), kind)

    def _in_strings(self, tree: ast.Module) -> Iterator[tuple[str, Place]]:
        for node in _strings(tree):
            yield from self._in_cxx(*self._span(node))

    def _in_cxx(self, start: int, end: int) -> Iterator[tuple[str, Place]]:
        text = _COMMENT.sub(lambda comment: " " * len(comment[0]), self._source[start:end])
        for found in _definitions(text):
            value = found[2].rstrip()
            if value and not _FILLED_IN_BY_PYTHON.search(value):
                first = start + found.start(2)
                yield found[1], Place(first, first + len(value), "cxx")

    def _span(self, node: ast.expr) -> tuple[int, int]:
        assert node.end_lineno and node.end_col_offset is not None
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, column_bytes: int) -> int:
        before = self._lines[line - 1][:column_bytes]
        return self._line_starts[line - 1] + len(before.decode())


def _files(source: str) -> Iterator[tuple[int, int, bool]]:
    """Where each file of code starts and ends, and whether it is Python."""
    if not is_packed(source):
        yield 0, len(source), not is_extension(source)
        return
    marks = list(FILE_MARK.finditer(source))
    for mark, end in zip(marks, [*(each.start() for each in marks[1:]), len(source)], strict=True):
        if mark[1] != MANIFEST:
            yield mark.end(), end, mark[1].endswith(".py")


def _kind_of(value: ast.expr) -> Kind | None:
    if isinstance(value, ast.Constant) and isinstance(value.value, str):
        is_choice = len(value.value) <= _LONGEST_TEXT and re.fullmatch(r"[\w.]+", value.value)
        return "python_text" if is_choice else None
    for node in ast.walk(value):
        is_number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
        if not (is_number or isinstance(node, _ARITHMETIC)):
            return None
    return "python"


def _strings(tree: ast.AST) -> Iterator[ast.expr]:
    """Those long enough for a definition. An f-string counts as one."""
    waiting = [tree]
    while waiting:
        match node := waiting.pop():
            case ast.JoinedStr():
                yield node
            case ast.Constant(str(text)) if "define" in text or "constexpr" in text:
                yield node
            case _:
                waiting += ast.iter_child_nodes(node)


def _definitions(text: str) -> Iterator[re.Match[str]]:
    """Each has the name and the value as its groups."""
    yield from _DEFINE.finditer(text)
    for statement in _CONSTEXPR.finditer(text):
        head = statement[1].partition("=")[0]
        if not re.search(r"[(\[{]", head):  # neither a function nor an array
            yield from _DECLARATOR.finditer(text, *statement.span(1))
