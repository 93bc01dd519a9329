"""Finds the line of a Python file on which a line of its embedded C++ was written."""

import ast
import difflib
import re
import warnings
from functools import cache
from itertools import accumulate

from kettle.common.text import plain_lines

_COMPARED_CHARS = 200  # difflib's time grows with the square of a line's length, or faster


class LineFinder:
    """Equal lines, such as a lone brace, are told apart by their neighbours."""

    def __init__(self, solution: str, source: str) -> None:
        self._wanted = [text.strip() for text in source.split("\n")]
        self._written = _string_lines(solution)
        self._patterns = {text: _pattern(text) for text, _ in self._written if "\0" in text}
        self.find = cache(self._find)

    def _find(self, line: int) -> int | None:
        wanted, written = self._wanted, self._written
        if not 1 <= line <= len(wanted):
            return None
        target = wanted[line - 1]

        def agreement(index: int) -> int:
            near = range(max(0, line - 21), min(len(wanted), line + 20))
            return sum(self._matches(index + other - (line - 1), wanted[other]) for other in near)

        candidates = [
            i
            for i, (text, _) in enumerate(written)
            if text.strip("\0") and self._matches(i, target)
        ]
        if not candidates:  # the text was changed after it was written, as by `replace` or `%`
            heads = [text[:_COMPARED_CHARS] for text, _ in written]
            close = difflib.get_close_matches(target[:_COMPARED_CHARS], set(heads), 1, 0.75)
            candidates = [i for i, head in enumerate(heads) if head in close]
        return written[max(candidates, key=agreement)][1] if candidates else None

    def _matches(self, index: int, text: str) -> bool:
        if not 0 <= index < len(self._written):
            return False
        written = self._written[index][0]
        pattern = self._patterns.get(written)
        return bool(pattern.fullmatch(text)) if pattern else written == text


def _pattern(text: str) -> re.Pattern[str]:
    # Atomic groups keep a line with many fields from backtracking without end.
    first, *rest = map(re.escape, text.split("\0"))
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""))


def _string_lines(solution: str) -> list[tuple[str, int]]:
    """Each line of each string with its line in the file. A NUL stands for an f-string's field."""
    solution = plain_lines(solution)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(solution)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    data = solution.encode()  # ast.get_source_segment would split it again for each string
    starts = [0, 0, *accumulate(len(line) + 1 for line in data.split(b"\n"))]
    lines: list[tuple[str, int]] = []
    nodes: list[ast.AST] = [tree]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.JoinedStr):
            parts = [str(v.value) if isinstance(v, ast.Constant) else "\0" for v in node.values]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            parts = [node.value]
        else:
            nodes += reversed(list(ast.iter_child_nodes(node)))
            continue
        texts = "".join(parts).split("\n")
        numbers = [node.lineno]
        if len(texts) > 1:
            end = starts[node.end_lineno or 0] + (node.end_col_offset or 0)
            literal = data[starts[node.lineno] + node.col_offset : end].decode()
            numbers = _line_numbers(literal, node.lineno)
        numbers += numbers[-1:] * len(texts)
        lines += zip((text.strip() for text in texts), numbers, strict=False)
    return lines


def _line_numbers(literal: str, line: int) -> list[int]:
    """The file's line for each line of the value of a literal, or of several side by side."""
    numbers: list[int | None] = [None]
    position = 0
    pieces = r'''#[^\n]*|(\w*)("""|\'\'\'|"|')((?:\\.|(?!\2)[^\\])*)\2'''
    for piece in re.finditer(pieces, literal, re.DOTALL):
        if piece[2] is None:
            continue
        raw = "r" in piece[1].lower()
        line += literal.count("\n", position, piece.start(3))
        for part in re.findall(r"\\.|[^\\\n]+|\n", piece[3], re.DOTALL):
            ends_value_line = part == "\n" or part == ("\\\n" if raw else "\\n")
            if numbers[-1] is None and (ends_value_line or part != "\\\n"):
                numbers[-1] = line
            line += part.count("\n")
            if ends_value_line:
                numbers.append(None)
        position = piece.end(3)
    return [number or line for number in numbers]
