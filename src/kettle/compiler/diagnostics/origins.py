"""Which of a solution's files a line came from, in a text that several were put into."""

import re

_COMMENT = re.compile(r"//# kettle (\d{1,9}) ?(.*)")


def origin_comment(file: str | None, line: int) -> str:
    """Stands before that line of that file. None is the text of a `load_inline` call."""
    name = re.sub(r"[^\w.+-]", "_", file or "")
    return f"//# kettle {line} {name}"


def origin_of(source: str, line: int) -> tuple[str, int] | None:
    for distance, text in enumerate(reversed(source.split("\n")[: line - 1])):
        if found := _COMMENT.fullmatch(text):
            return (found[2], int(found[1]) + distance) if found[2] else None
    return None
