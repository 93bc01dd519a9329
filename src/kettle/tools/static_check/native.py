"""C++ and CUDA held in Python strings."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kettle.compiler.cxx.lexer import Token, directive_tokens, tokenize


@dataclass(frozen=True)
class NativeSource:
    node: ast.expr
    text: str
    file_lines: list[str]

    @cached_property
    def tokens(self) -> list[Token]:
        """Without comments. A directive is followed by its own tokens, so macros are read too."""
        tokens = []
        for token in tokenize(self.text):
            if token.kind != "comment":
                tokens.append(token)
            if token.kind == "directive":
                tokens += directive_tokens(token)
        return tokens

    @cached_property
    def words(self) -> set[str]:
        return {token.text for token in self.tokens if token.kind == "identifier"}

    def find(self, *pattern: str, at: int = -1) -> Iterator[Token]:
        """Token `at` of each run that fits. `a|b` stands for either word, and `*` for any."""
        choices = [part.split("|") for part in pattern]
        tokens = self.tokens
        for start in range(len(tokens) - len(pattern) + 1):
            if choices[0] == ["*"] or tokens[start].text in choices[0]:
                run = tokens[start : start + len(pattern)]
                if all(c == ["*"] or t.text in c for c, t in zip(choices, run, strict=True)):
                    yield run[at]

    def line_of(self, token: Token) -> int:
        """The token's line in the Python file.

        Escapes and joined literals shift the string's own lines, so count the word's occurrences.
        """
        earlier = self.text.count(token.text, 0, token.start)
        for line in range(self.node.lineno, (self.node.end_lineno or self.node.lineno) + 1):
            earlier -= self.file_lines[line - 1].count(token.text)
            if earlier < 0:
                return line
        return self.node.lineno


def native_source(node: ast.Constant | ast.JoinedStr, lines: list[str]) -> NativeSource | None:
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    values = [part.value if isinstance(part, ast.Constant) else None for part in parts]
    text = "".join(value if isinstance(value, str) else "_" for value in values)
    if ";" in text or "#include" in text:
        return NativeSource(node, text, lines)
    return None
