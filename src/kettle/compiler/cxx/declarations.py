"""Cuts a file into its top-level declarations, from brackets and a few keywords alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from kettle.compiler.cxx.lexer import Token
from kettle.compiler.cxx.tokens import ANGLES, OPENERS, closing, identifiers, opening, words

# Followed by brackets that are no parameter list.
_ATTRIBUTES = {
    *("__launch_bounds__", "__maxnreg__", "__cluster_dims__", "__align__", "__attribute__"),
    *("alignas", "decltype", "noexcept", "requires", "throw", "asm", "static_assert", "_Pragma"),
    *("C10_LAUNCH_BOUNDS_1", "C10_LAUNCH_BOUNDS_2"),
}
_TYPE_KEYWORDS = frozenset(["struct", "class", "union", "enum"])


@dataclass(frozen=True)
class TokenSpan:
    """Where the parts of one declaration are, as indices into the tokens that were scanned."""

    end: int  # one past its last token
    name: int | None = None  # of a function
    body: int | None = None  # of a function: its `{`, or the `:` of a constructor


@dataclass(frozen=True)
class Declaration:
    # A frame opens or closes a namespace or an `extern "C"` block; an expansion calls a macro.
    kind: Literal["directive", "frame", "function", "expansion", "other"]
    tokens: Sequence[Token]
    names: frozenset[str] = frozenset()  # what it declares; a few too many does no harm
    name: int | None = None
    body: int | None = None

    @cached_property
    def mentions(self) -> set[str]:
        return identifiers(self.tokens)

    @cached_property
    def head(self) -> set[str]:
        """The names outside of brackets and initialisers, such as its qualifiers."""
        outer = [self.tokens[index] for index in _outer(self.tokens, 0)]
        ends = [index for index, token in enumerate(outer) if token.text == "="]
        return identifiers(outer[: ends[0]] if ends else outer)


def scan(tokens: Sequence[Token], start: int) -> TokenSpan:
    """Reads the declaration that `start` is the beginning of, or one of the qualifiers of."""
    name = body = None
    assigns = False
    previous = start
    for index in _outer(tokens, start):
        text, before = tokens[index].text, tokens[index - 1] if index > start else None
        if text in (";", "}"):
            return TokenSpan(index + (text == ";"), name)
        if text == "operator" and not assigns:
            name = index
        elif text == "=" and name is None:
            assigns = True
        elif text == "(" and name is None and not assigns and before:
            named = opening(tokens, index - 1) - 1 if before.text in ANGLES else index - 1
            is_pointer = index + 1 < len(tokens) and tokens[index + 1].text in ("*", "&")
            is_name = named >= start and tokens[named].kind == "identifier"
            if is_name and tokens[named].text not in _ATTRIBUTES and not is_pointer:
                name = named
        elif text == ":" and name is not None and body is None:
            body = index
        # After a constructor's colon, a brace that follows a name starts a member's value.
        elif text == "{" and name is not None and (body is None or tokens[previous].text in "({"):
            end = min(closing(tokens, index) + 1, len(tokens))
            return TokenSpan(end, name, index if body is None else body)
        previous = index
    return TokenSpan(len(tokens), name)


def parse(tokens: Sequence[Token]) -> list[Declaration]:
    """Every token is in exactly one declaration. The brackets must match."""
    declarations = []
    whole_macros: set[str] = set()  # those that end a declaration, and so need no semicolon
    start = 0
    while start < len(tokens):
        first = tokens[start]
        if first.kind == "directive":
            parts = words(first)
            names = frozenset(parts[1:2] if parts[:1] == ["define"] else ())
            if parts[-1:] in ([";"], ["}"]) or (parts[-1:] == [")"] and whole_macros & set(parts)):
                whole_macros |= names
            declaration = Declaration("directive", [first], names)
        elif end := _frame_end(tokens, start):
            declaration = Declaration("frame", tokens[start:end])
        elif first.text in whole_macros:
            called = start + 1 < len(tokens) and tokens[start + 1].text == "("
            own = tokens[start : closing(tokens, start + 1) + 1 if called else start + 1]
            declaration = Declaration("expansion", own, frozenset(identifiers(own[1:])))
        else:
            extent = scan(tokens, start)
            own = tokens[start : extent.end]
            if extent.name is None:
                declaration = Declaration("other", own, frozenset(_declared(own)))
            else:
                names = frozenset([tokens[extent.name].text]) - {"operator"}
                body = None if extent.body is None else extent.body - start
                declaration = Declaration("function", own, names, extent.name - start, body)
        declarations.append(declaration)
        start += len(declaration.tokens)
    return declarations


def _outer(tokens: Sequence[Token], start: int) -> Iterator[int]:
    """Indices outside of brackets and template parameters. A bracket's opening counts."""
    index, angles = start, 0
    while index < len(tokens):
        text = tokens[index].text
        if angles or (text == "<" and index > start and tokens[index - 1].text == "template"):
            angles = max(0, angles + ANGLES.get(text, 0))
        elif tokens[index].kind != "directive":
            yield index
        index = closing(tokens, index) + 1 if text in OPENERS else index + 1


def _frame_end(tokens: Sequence[Token], start: int) -> int | None:
    texts = [token.text for token in tokens[start : start + 16]]
    if texts[0] == "}":
        return start + 1
    if texts[0] == "extern" and texts[2:3] == ["{"]:
        return start + 3
    if texts[0] == "namespace" or texts[:2] == ["inline", "namespace"]:
        stop = next((i for i, text in enumerate(texts) if text in ("{", "=", ";")), 0)
        return start + stop + 1 if texts[stop] == "{" else None
    return None


def _declared(tokens: Sequence[Token]) -> Iterator[str]:
    """The names of the variables, types, aliases and enumerators that are declared."""
    texts = [token.text for token in tokens] + [""]
    if texts[:2] == ["using", "namespace"] or texts[0] == "static_assert":
        return
    in_value = wants_tag = is_enum = False
    for index in _outer(tokens, 0):
        text = texts[index]
        in_value = text == "=" or (in_value and text != ",")
        if text in _TYPE_KEYWORDS:
            wants_tag, is_enum = True, is_enum or text == "enum"
        elif in_value or text in _ATTRIBUTES:
            continue
        elif text == "(" and texts[index + 1] in ("*", "&"):
            yield from identifiers(tokens[index : closing(tokens, index)])
        elif text == "{" and is_enum:
            inside = range(index + 1, closing(tokens, index))
            yield from (texts[i] for i in inside if texts[i - 1] in ("{", ","))
        elif tokens[index].kind == "identifier":
            if wants_tag or texts[index + 1] in ("=", ",", ";", "[", "{"):
                yield text
            wants_tag = False
