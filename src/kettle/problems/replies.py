"""Tells apart a reply's reasoning, prose and code, in linear time.

A fence or a reasoning tag is a mark, unless it stands in a comment or a string of the code.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kettle.common.syntax import try_parse

_LABEL = r"\w[\w+]*+[ \t\r]*+$"
# Alone on its line, or at the end of one. Compilers underline with ^~~~.
FENCE = re.compile(
    r"^[ \t]*+(?:`{3,}+|~{3,}+)[^`<\n]*+$"
    rf"|(?:(?<!`)`{{3,}}+|(?<![~^])~~~)[ \t\r]*+(?:{_LABEL}|$)",
    re.MULTILINE,
)
DEFINES_MODEL_NEW = re.compile(r"^[ \t]*(?:class[ \t]+ModelNew\b|ModelNew[ \t]*=)", re.MULTILINE)

_CLOSING = re.compile(rf"[ \t]*+(?:`{{3,}}+|~{{3,}}+)(?!{_LABEL})", re.MULTILINE)
_STRING = r'"(?:\\.|[^"\\\n])*+"'
_QUOTED = rf'(?<!`)`</?think>`(?!`)|<tool_call>(?:{_STRING}|[^"<\\`])*+(?:</tool_call>|\Z)'
_MARK = re.compile(rf"{_QUOTED}|(?P<tag></?think>)|(?P<fence>{FENCE.pattern})", re.MULTILINE)
# Up to the first mark outside comments and closed strings. An apostrophe opens no string.
_CODE = re.compile(
    r'''(?:"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\'|\\[\\"']'''
    rf"|(?:#|//)(?:(?!</think>[^\n<]*?```{_LABEL})[^\n])*+"
    rf"|{_STRING}|(?<!\w)[rbfRBF]{{0,2}}'(?:\\.|[^'\\\n])*+'"
    rf"|(?!```|</?think>|{FENCE.pattern}).)*+",
    re.MULTILINE | re.DOTALL,
)
_MARGIN = re.compile(r"^[ \t]*+(?=[^#\s])", re.MULTILINE)
_MOST_PASSES = 8  # over the text, in looking past marks


class Piece(NamedTuple):
    start: int
    text: str
    fenced: bool
    tag: str  # the reasoning tag that follows it, if one does

    @property
    def code(self) -> str:
        return _dedent(self.text)


def split_thoughts(reply: str) -> tuple[str, str]:
    """What is inside <think>, and the rest. Either tag may be missing."""
    start, end, _ = find_answer(reply)
    closed = reply[:start].removesuffix("</think>").replace("<think>", "", 1)
    return (closed + reply[end:].removeprefix("<think>")).strip(), reply[start:end]


def find_answer(reply: str) -> tuple[int, int, list[Piece]]:
    """Where the part outside the reasoning starts and ends, and its pieces."""
    start, end, pieces = 0, None, []
    for piece in _pieces(reply):
        after = piece.start + len(piece.text)
        if end is None:
            pieces.append(piece)
            end = after if piece.tag == "<think>" else None
        if piece.tag == "</think>":
            start, end, pieces = after + len(piece.tag), None, []
    return start, len(reply) if end is None else end, pieces


def _pieces(text: str) -> Iterator[Piece]:
    start, opening, allowance = 0, "", _MOST_PASSES * len(text)
    while True:
        end = mark.start() if (mark := _next_mark(text, start)) else len(text)
        if allowance > 0:
            end, read_to = _end_of_code(text, start, end, opening)
            allowance -= read_to - start
        mark = (_CLOSING.match(text, end) if opening else None) or _next_mark(text, end)
        kind = mark.lastgroup if mark else None
        end = mark.start() if mark else len(text)
        yield Piece(
            start, text[start:end], bool(opening), mark[0] if mark and kind == "tag" else ""
        )
        if mark is None:
            return
        start, opening = mark.end(), mark[0] if kind == "fence" else ""


def _next_mark(text: str, start: int) -> re.Match[str] | None:
    return next((mark for mark in _MARK.finditer(text, start) if mark.lastgroup), None)


def _end_of_code(text: str, start: int, first_mark: int, opening: str) -> tuple[int, int]:
    """Where the piece at `start` ends, and how far the text was read to tell."""

    def code_until(limit: int) -> tuple[int, str]:
        code = found[0] if (found := _CODE.match(text, start, limit)) else ""
        return start + len(code), code

    far, code = code_until(len(text))
    if far <= first_mark:
        return far if opening else first_mark, first_mark
    # Prose has quotes and hashes too, and a draft may leave a string open, so the parser decides.
    if opening and not _CLOSING.match(text, far):  # its closing fence may end a comment
        code = text[start : max((f.start() for f in FENCE.finditer(text, start, far)), default=0)]
    if code and (opening or DEFINES_MODEL_NEW.search(code)) and try_parse(_dedent(code)):
        return start + len(code), far
    # Broken code ends at the next fence. If that one opens a block, this was an abandoned draft.
    fence = FENCE.search(text, start)
    limit = fence.start() if fence else len(text)
    end, code = code_until(limit)
    is_code = opening.strip("`~ \t\r") or DEFINES_MODEL_NEW.search(code)
    is_closed = fence is None or _CLOSING.match(text, limit)
    return end if is_code and is_closed else first_mark, max(far, limit)


def _dedent(code: str) -> str:
    """By the first statement's margin, which the lines of a long string may lack."""
    margin = found[0] if (found := _MARGIN.search(code)) else ""
    return "\n".join(line.removeprefix(margin) for line in code.split("\n"))
