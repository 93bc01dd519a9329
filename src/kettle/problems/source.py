"""Turning files and model replies into plain source text, and reading facts off it."""

import ast
import re
from collections.abc import Callable
from importlib.util import decode_source
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.common.syntax import try_parse
from kettle.common.text import plain_lines
from kettle.problems.formats.format import MODEL_NEW, RUN
from kettle.problems.replies import defines, find_answer
from kettle.records.job import Problem

# PEP 263: a comment on the first line, or on the second after a blank line or another comment.
_CODING_LINE = re.compile(r"\A((?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*)([-\w.]+)")
# Starts each file of a solution that has several, as `tail -v` would.
FILE_MARK = re.compile(r"^(?:# |// )?==> (.+) <==[ \t]*(?:\n|\Z)", re.MULTILINE)


def read_source(path: str | Path, limit_bytes: int) -> str:
    """A Python file's text as Python reads it, ready to be written out again as UTF-8."""
    # Line ends go first, as in Python's own parser; `decode_source` would drop a last CR.
    text = read_text(path, limit_bytes, lambda data: decode_source(re.sub(rb"\r\n?", b"\n", data)))
    return _normalise(text)


def read_text(
    path: str | Path,
    limit_bytes: int,
    decode: Callable[[bytes], str] = lambda data: plain_lines(data.decode("utf-8-sig")),
) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"Cannot read {str(path)!r}: {error}.") from error
    if len(data) > limit_bytes:
        raise UsageError(f"{path} is larger than the limit of {limit_bytes:,} bytes for a source.")
    try:
        text = decode(data)
        text.encode()  # a few codecs let lone surrogates through
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line}: the text is not valid {error.encoding}"
        raise UsageError(f"{path}, {cause}. Save it as UTF-8.") from error
    except (SyntaxError, LookupError, UnicodeError) as error:
        raise UsageError(f"Python cannot read {path}: {error}. Save it as UTF-8.") from error
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text


def clean_solution(text: str, entry_name: str | None = None) -> str:
    """The code in `text`. Reasoning, a Markdown fence and the prose around it become blank.

    Where the problem is not known yet, the text itself says which name to look for.
    """
    text = _normalise(text)
    entry_name = entry_name or (MODEL_NEW if defines(text, MODEL_NEW) else RUN)
    if not re.search("```|~~~|think>", text) or FILE_MARK.match(text.lstrip()) or try_parse(text):
        return text
    start, end, passages = find_answer(text, entry_name)
    blocks = [passage for passage in passages if passage.fenced]
    defining = [passage for passage in reversed(passages) if defines(passage.text, entry_name)]
    # Of several attempts in one reply, the last is the answer, even if it has a syntax error.
    answer = next((passage for passage in defining if passage.fenced), None)
    # The code may have lost its opening fence.
    answer = answer or next((passage for passage in defining if try_parse(passage.code)), None)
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


def declared_keys(source: str, name: str) -> list[str]:
    """Of the dict that a global is set to at the top level, whatever its values."""
    match _assigned(source, name):
        case ast.Dict(keys):
            constants = [key.value for key in keys if isinstance(key, ast.Constant)]
            return [key for key in constants if isinstance(key, str)]
        case ast.Call(ast.Name("dict"), [], keywords):
            return [keyword.arg for keyword in keywords if keyword.arg]
    return []


def _assigned(source: str, name: str) -> ast.expr | None:
    tree = try_parse(source) if name in source else None
    for statement in reversed(tree.body if tree else []):
        match statement:
            case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, value):
                if target == name:
                    return value
    return None


def _normalise(text: str) -> str:
    # The text is imported from a UTF-8 file later, where its old coding line would garble it.
    return _CODING_LINE.sub(r"\1utf-8", plain_lines(text))
