"""Editing source as a list of tokens, and writing it out again on the same lines."""

from collections.abc import Iterable, Sequence

from kettle.compiler.cxx.lexer import Token, directive_tokens, tokenize

OPENERS = {"(": ")", "[": "]", "{": "}"}
CLOSERS = {close: opening for opening, close in OPENERS.items()}
ANGLES = {"<": 1, ">": -1, ">>": -2, ">>>": -3}


def code_tokens(text: str) -> list[Token]:
    return [token for token in tokenize(text) if token.kind != "comment"]


def inserted(text: str, beside: Token) -> Token:
    """New text, on the line of a token that was written."""
    return Token("punctuation", text, -len(text) - 1, beside.line)


def render(tokens: Iterable[Token], keep_lines: bool = True) -> str:
    """Only tokens are written, so nothing that a key ignores can reach a compiler."""
    parts: list[str] = []
    line = 1
    previous: Token | None = None
    for token in tokens:
        own_line = previous is not None and "directive" in (token.kind, previous.kind)
        breaks = max(token.line - line if keep_lines else 0, own_line)
        touches = previous is None or previous.end == token.start
        parts += ["\n" * breaks or ("" if touches else " "), token.text]
        line += breaks + token.text.count("\n")
        previous = token
    return "".join(parts) + "\n"


def words(directive: Token) -> list[str]:
    return [token.text for token in directive_tokens(directive)]


def with_words(directive: Token, inner: Sequence[Token]) -> Token:
    """The directive, with these tokens after its `#`."""
    return directive._replace(text="#" + render(inner, keep_lines=False).rstrip("\n"))


def identifiers(tokens: Iterable[Token]) -> set[str]:
    """The names in the tokens, those in macros and conditions included."""
    names = set()
    for token in tokens:
        if token.kind == "identifier":
            names.add(token.text)
        elif token.kind == "directive" and words(token)[:1] != ["include"]:
            names |= identifiers(directive_tokens(token)[1:])
    return names


def closing(tokens: Sequence[Token], start: int) -> int:
    """The index of the bracket that closes the one at `start`; the length where none does."""
    depth = 0
    for index in range(start, len(tokens)):
        depth += (tokens[index].text in OPENERS) - (tokens[index].text in CLOSERS)
        if depth == 0:
            return index
    return len(tokens)


def opening(tokens: Sequence[Token], end: int) -> int:
    """The index of the bracket that opens the one at `end`, `<` included; -1 where none does."""
    angled = tokens[end].text in ANGLES
    depth = angles = 0
    for index in range(end, -1, -1):
        text = tokens[index].text
        depth += (text in CLOSERS) - (text in OPENERS)
        angles -= ANGLES.get(text, 0) if angled and depth == 0 else 0
        if depth == 0 and angles <= 0:
            return index
        if depth == 0 and text == ";":
            break
    return -1


def unmatched_bracket(tokens: Iterable[Token]) -> Token | None:
    stack: list[Token] = []
    for token in tokens:
        if token.text in OPENERS:
            stack.append(token)
        elif token.text in CLOSERS:
            if not stack:
                return token
            if OPENERS[(last := stack.pop()).text] != token.text:
                return token if last.text == "{" else last
    return stack[-1] if stack else None
