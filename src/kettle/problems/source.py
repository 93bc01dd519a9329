"""Turning files and model replies into plain source text, and reading facts off it."""

import ast
import codecs
import re
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.common.syntax import try_parse
from kettle.problems.replies import DEFINES_MODEL_NEW, find_answer
from kettle.records.job import Problem

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# PEP 263: a comment on the first line, or on the second after a blank line or another comment.
_CODING_LINE = re.compile(r"\A((?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*)([-\w.]+)")


def read_source(path: str | Path, limit_bytes: int) -> str:
    """A Python file's text with LF line ends, ready to be written out again as UTF-8."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"Cannot read {str(path)!r}: {error}.") from error
    if len(data) > limit_bytes:
        raise UsageError(f"{path} is larger than the limit of {limit_bytes:,} bytes for a source.")
    text = _decode(data, path)
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, so it is not Python source. Save it as UTF-8.")
    return _normalise(text)


def clean_solution(text: str) -> str:
    """The code in `text`. Reasoning, a Markdown fence and the prose around it become blank."""
    text = _normalise(text)
    if not re.search("```|~~~|think>", text) or try_parse(text):
        return text
    start, end, pieces = find_answer(text)
    blocks = [piece for piece in pieces if piece.fenced]
    defining = [piece for piece in reversed(pieces) if DEFINES_MODEL_NEW.search(piece.text)]
    # Of several attempts in one reply, the last is the answer, even if it has a syntax error.
    answer = next((piece for piece in defining if piece.fenced), None)
    # The code may have lost its opening fence.
    answer = answer or next((piece for piece in defining if try_parse(piece.code)), None)
    if not defining:
        answer = max(blocks, key=lambda block: len(block.text), default=None)
    start, code = (
        (answer.start, answer.code.rstrip() + "\n") if answer else (start, text[start:end])
    )
    return _normalise("\n" * text.count("\n", 0, start) + code)


def communicates(problem: Problem) -> bool:
    """Whether it imports `torch.distributed`."""
    tree = try_parse(problem.source)
    return any(
        f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".").startswith("torch.distributed.")
        for node in (ast.walk(tree) if tree else ())
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    )


def declared_value(source: str, name: str) -> object:
    """The literal that a global is set to at the top level; else None."""
    try:
        return ast.literal_eval(_assigned(source, name) or "None")
    except (ValueError, TypeError, RecursionError):
        return None


def _assigned(source: str, name: str) -> ast.expr | None:
    tree = try_parse(source) if name in source else None
    for statement in reversed(tree.body if tree else []):
        match statement:
            case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, value):
                if target == name:
                    return value
    return None


def _decode(data: bytes, path: str | Path) -> str:
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    declared = _CODING_LINE.match(_unix_lines(data.decode("latin-1")))
    encoding = marked or (declared[2] if declared else "utf-8")
    try:
        text = data.decode(encoding)
        text.encode()  # a few codecs let lone surrogates through
    except LookupError as error:
        raise UsageError(f"{path} declares the unknown encoding {encoding!r}.") from error
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UsageError(
            f"{path}, line {line}: the text is not valid {encoding}. Save the file as UTF-8."
        ) from error
    return text


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _normalise(text: str) -> str:
    # The text is imported from a UTF-8 file later, where its old coding line would garble it.
    return _CODING_LINE.sub(r"\1utf-8", _unix_lines(text.lstrip("\ufeff")))


def declared_keys(source: str, name: str) -> list[str]:
    """Of the dict that a global is set to at the top level, whatever its values."""
    match _assigned(source, name):
        case ast.Dict(keys):
            constants = [key.value for key in keys if isinstance(key, ast.Constant)]
            return [key for key in constants if isinstance(key, str)]
        case ast.Call(ast.Name("dict"), [], keywords):
            return [keyword.arg for keyword in keywords if keyword.arg]
    return []
