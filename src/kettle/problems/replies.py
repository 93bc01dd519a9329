"""Tells apart a reply's reasoning, prose and code, in linear time.

A fence or a reasoning tag is a mark, unless it stands in a comment or a string of the code.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kettle.common.syntax import try_parse
from kettle.problems.formats.format import MODEL_NEW

_LABEL = r"\w[\w+]*+[ \t\r]*+$"
# Alone on its line, or at the end of one. Compilers underline with ^~~~.
FENCE = re.compile(
    r"^[ \t]*+(?:`{3,}+|~{3,}+)[^`<\n]*+$"
    rf"|(?:(?<!`)`{{3,}}+|(?<![~^])~~~)[ \t\r]*+(?:{_LABEL}|$)",
    re.MULTILINE,
)

_CLOSING = re.compile(rf"[ \t]*+(?:`{{3,}}+|~{{3,}}+)(?!{_LABEL})", re.MULTILINE)
_STRING = r'"(?:\\.|[^"\\\n]|(?!))*+"'
_QUOTED = rf'(?<!`)`</?think>`(?!`)|<tool_call>(?:{_STRING}|[^"<\\`]|(?!))*+(?:</tool_call>|\Z)'
_MARK = re.compile(rf"{_QUOTED}|(?P<tag></?think>)|(?P<fence>{FENCE.pattern})", re.MULTILINE)
# Up to the first mark outside comments and closed strings. An apostrophe opens no string.
_CODE = re.compile(
    r'''(?:"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\'|\\[\\"']'''
    rf"|(?:#|//)(?:(?!</think>[^\n<]*?```{_LABEL})[^\n]|(?!))*+"
    rf"|{_STRING}|(?<!\w)[rbfRBF]{{0,2}}'(?:\\.|[^'\\\n]|(?!))*+'"
    rf"|(?!```|</?think>|{FENCE.pattern}).|(?!))*+",
    re.MULTILINE | re.DOTALL,
)
_MARGIN = re.compile(r"^[ \t]*+(?=[^#\s])", re.MULTILINE)
_MOST_PASSES = 8  # over the text, in looking past marks


class Passage(NamedTuple):
    start: int
    text: str
    fenced: bool
    tag: str  # the reasoning tag that follows it, if one does

    @property
    def code(self) -> str:
        return _dedent(self.text)


def defines(code: str, name: str) -> bool:
    """Matched on the text, so that code with a syntax error is still found."""
    python = rf"(?m)^[ \t]*+(?:(?:class|def)[ \t]+{name}\b|{name}[ \t]*=)"
    bound = rf'\.def\(\s*+"{name}"|_EXPORT_TYPED_FUNC\(\s*+{name}\b'  # in an extension
    return bool(re.search(python, code) or re.search(bound, code))


def split_thoughts(reply: str, entry_name: str = MODEL_NEW) -> tuple[str, str]:
    """What is inside <think>, and the rest. Either tag may be missing."""
    start, end, _ = find_answer(reply, entry_name)
    closed = reply[:start].removesuffix("</think>").replace("<think>", "", 1)
    return (closed + reply[end:].removeprefix("<think>")).strip(), reply[start:end]


def find_answer(reply: str, entry_name: str) -> tuple[int, int, list[Passage]]:
    """Where the part outside the reasoning starts and ends, and its passages."""
    start, end, passages = 0, None, []
    for passage in _passages(reply, entry_name):
        after = passage.start + len(passage.text)
        if end is None:
            passages.append(passage)
            end = after if passage.tag == "<think>" else None
        if passage.tag == "</think>":
            start, end, passages = after + len(passage.tag), None, []
    return start, len(reply) if end is None else end, passages


def _passages(text: str, entry_name: str) -> Iterator[Passage]:
    start, opening, allowance = 0, "", _MOST_PASSES * len(text)
    while True:
        end = mark.start() if (mark := _next_mark(text, start)) else len(text)
        if allowance > 0:
            end, read_to = _end_of_code(text, start, end, opening, entry_name)
            allowance -= read_to - start
        mark = (_CLOSING.match(text, end) if opening else None) or _next_mark(text, end)
        kind = mark.lastgroup if mark else None
        end = mark.start() if mark else len(text)
        yield Passage(
            start, text[start:end], bool(opening), mark[0] if mark and kind == "tag" else ""
        )
        if mark is None:
            return
        start, opening = mark.end(), mark[0] if kind == "fence" else ""


def _next_mark(text: str, start: int) -> re.Match[str] | None:
    return next((mark for mark in _MARK.finditer(text, start) if mark.lastgroup), None)


def _end_of_code(
    text: str, start: int, first_mark: int, opening: str, entry_name: str
) -> tuple[int, int]:
    """Where the passage at `start` ends, and how far the text was read to tell."""

    def code_until(limit: int) -> tuple[int, str]:
        code = found[0] if (found := _CODE.match(text, start, limit)) else ""
        return start + len(code), code

    far, code = code_until(len(text))
    if far <= first_mark:
        return far if opening else first_mark, first_mark
    # Prose has quotes and hashes too, and a draft may leave a string open, so the parser decides.
    if opening and not _CLOSING.match(text, far):  # its closing fence may end a comment
        code = text[start : max((f.start() for f in FENCE.finditer(text, start, far)), default=0)]
    if code and (opening or defines(code, entry_name)) and try_parse(_dedent(code)):
        return start + len(code), far
    # Broken code ends at the next fence. If that one opens a block, this was an abandoned draft.
    fence = FENCE.search(text, start)
    limit = fence.start() if fence else len(text)
    end, code = code_until(limit)
    is_code = opening.strip("`~ \t\r") or defines(code, entry_name)
    is_closed = fence is None or _CLOSING.match(text, limit)
    return end if is_code and is_closed else first_mark, max(far, limit)


def _dedent(code: str) -> str:
    """By the first statement's margin, which the lines of a long string may lack."""
    margin = found[0] if (found := _MARGIN.search(code)) else ""
    return "\n".join(line.removeprefix(margin) for line in code.split("\n"))
