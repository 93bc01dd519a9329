"""Puts a solution's own headers into the text that includes them, so that a build needs no files.

Comments say where each piece came from, and diagnostics/origins.py reads them.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kettle.common.text import plain_lines
from kettle.compiler.cxx.includes import header_of
from kettle.compiler.cxx.lexer import Token
from kettle.compiler.cxx.tokens import code_tokens, words
from kettle.compiler.diagnostics.origins import origin_comment

_MOST_CHARS = 2**21
_DEEPEST = 50


class CannotInline(Exception):
    """Only a preprocessor that sees the files can read this source."""


def inline_includes(text: str, file: Path | None, folders: Sequence[Path], root: Path) -> str:
    """`text` is that of `file`, if of any. Headers outside `root` are left to the compiler."""
    inliner = _Inliner(folders, root)
    flat = inliner.expand(text, file, conditional=False, depth=0)
    # A guard that nothing tests would only keep torch's headers from counting as the first.
    counts = Counter(re.findall(r"\w+", flat))
    unused = {f"#define {guard}" for guard in inliner.guards if counts[guard] == 1}
    return "\n".join("" if line in unused else line for line in flat.split("\n"))


def read_source(file: Path) -> str:
    if file.stat().st_size > _MOST_CHARS:
        raise CannotInline
    return plain_lines(file.read_text(encoding="utf-8-sig", errors="replace"))


class _Inliner:
    def __init__(self, folders: Sequence[Path], root: Path) -> None:
        self._folders, self._root = folders, root
        self._is_surely_in: dict[Path, bool] = {}  # of the guarded files so far
        self._open: set[Path] = set()
        self._chars = 0
        self.guards: set[str] = set()

    def expand(self, text: str, file: Path | None, *, conditional: bool, depth: int) -> str:
        self._chars += len(text) + 100
        if self._chars > _MOST_CHARS or depth > _DEEPEST:
            raise CannotInline
        tokens = code_tokens(text)
        once = [token for token in tokens if _words(token) == ["pragma", "once"]]
        guard = _guard(tokens)
        edits = dict.fromkeys(once, "")
        opening = closing = ""
        if file and (once or guard):
            if file in self._open or self._is_surely_in.get(file):
                return ""
            is_certain = not conditional and file not in self._is_surely_in
            self._is_surely_in[file] = not conditional
            self._open.add(file)
            name = _words(guard[0])[1] if guard else f"KETTLE_{[*self._is_surely_in].index(file)}"
            if guard and is_certain:
                self.guards.add(name)
                edits |= zip(guard, ["", f"#define {name}", ""], strict=True)
            elif not (guard or is_certain):
                opening, closing = f"#ifndef {name}\n#define {name}\n", "\n#endif"
        nesting = 0
        for token in (token for token in tokens if token.kind == "directive"):
            if token not in guard:
                nesting += _nesting_step(token)
            if header := self._find(token, file):
                inner = read_source(header)
                maybe = conditional or nesting > 0
                inner = self.expand(inner, header, conditional=maybe, depth=depth + 1)
                edits[token] = f"\n{inner}\n{origin_comment(self._name(file), token.line)}\n"
            elif _words(token)[:1] == ["include"] and not header_of(token) and file:
                raise CannotInline  # a macro names the header
        for token in sorted(edits, key=lambda token: -token.start):
            edited = edits[token] + "\n" * token.text.count("\n")
            text = text[: token.start] + edited + text[token.end :]
        if file is None:
            return text
        self._open.discard(file)
        return f"{opening}{origin_comment(self._name(file), 1)}\n{text}{closing}"

    def _find(self, token: Token, includer: Path | None) -> Path | None:
        if not (name := header_of(token)):
            return None
        beside = [includer.parent] if includer and f'"{name}"' in token.text else []
        # An absolute name needs no folder.
        paths = ((folder / name).resolve() for folder in (*beside, *self._folders, Path("/")))
        found = next(filter(Path.is_file, paths), None)
        return found if found and found.is_relative_to(self._root) else None

    def _name(self, file: Path | None) -> str | None:
        return file.name if file else None


def _words(token: Token) -> list[str]:
    return words(token) if token.kind == "directive" else []


def _nesting_step(token: Token) -> int:
    word = "".join(_words(token)[:1])
    return word.startswith("if") - (word == "endif")


def _guard(tokens: Sequence[Token]) -> list[Token]:
    """The `#ifndef`, `#define` and `#endif` that enclose all of a file."""
    tokens = [token for token in tokens if _words(token) != ["pragma", "once"]]
    match [_words(token) for token in tokens[:2]]:
        case [["ifndef", tested], ["define", defined]] if tested == defined:
            nesting = 0
            for token in tokens:
                nesting += _nesting_step(token)
                if nesting == 0:
                    return [*tokens[:2], token] if token is tokens[-1] else []
                if nesting == 1 and "".join(_words(token)[:1]).startswith("el"):
                    break
    return []
