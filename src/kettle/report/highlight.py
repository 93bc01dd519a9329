"""Colours for Python, and for the C++ inside its strings, in one pass of linear time.

A general lexer takes longer over one solution than the whole page may take.
"""

import html
import keyword
import re
from functools import lru_cache

_WORD = r"[A-Za-z_]\w*+"
_NUMBER = r"\d(?:[eE][-+]|[\w.]|(?!))*+"
# Whatever opens a token also matches without its end, so no text is scanned twice.
_QUOTED = r""""(?:[^"\\\n]|\\.|(?!))*+"?|'(?:[^'\\\n]|\\.|(?!))*+'?"""
_TRIPLE_QUOTED = r'""".*?(?:"""|\Z)' + r"|'''.*?(?:'''|\Z)"
_PYTHON = re.compile(
    rf"((?:def|class) {_WORD}|@?{_WORD}|{_NUMBER}|#[^\n]*|{_TRIPLE_QUOTED}|{_QUOTED})", re.DOTALL
)
_CPP = re.compile(rf"(#?{_WORD}|{_NUMBER}|//[^\n]*|/\*.*?(?:\*/|\Z)|{_QUOTED})", re.DOTALL)
_LOOKS_LIKE_CPP = re.compile(r"#include|__global__|__device__|(?:torch|at)::Tensor")

_PYTHON_BUILTINS = re.compile(
    "self|super|range|len|min|max|sum|int|float|bool|str|list|tuple|dict|isinstance|print"
)
_CPP_KEYWORDS = re.compile(
    r"#\w+|__(?:global|device|host|shared|constant|restrict|forceinline|launch_bounds)__|asm|break"
    "|case|class|const|constexpr|continue|default|do|else|enum|extern|false|for|if|inline|namespace"
    r"|nullptr|return|sizeof|static|struct|switch|template|true|typedef|typename|union|using|\w+_cast"
    "|volatile|while"
)
_CPP_TYPES = re.compile(
    r"auto|bool|void|signed|unsigned|u?(?:char|short|int|long|float|double)[234]?|(?:__)?half2?"
    r"|dim3|Tensor|\w+_t|(?:thread|block)Idx|(?:block|grid)Dim"
)


def highlighted_lines(text: str) -> list[str]:
    """HTML for each line. Escaping comes first, and leaves the quotes that end strings alone."""
    pieces = _PYTHON.split(html.escape(text, quote=False))
    pieces[1::2] = map(_python, pieces[1::2])
    return "".join(pieces).split("\n")


def _python(token: str) -> str:
    if token[0] in "\"'":
        return _string(token)
    if token[0] == "#":
        return _span("c", token)
    if token[0].isdigit():
        return _span("n", token)
    if token[0] == "@":
        return _span("f", token)
    word, space, name = token.partition(" ")
    if keyword.iskeyword(word):
        return _span("k", word) + space + _span("f", name)
    return _span("t", token) if _PYTHON_BUILTINS.fullmatch(token) else token


def _string(token: str) -> str:
    quotes = token[:3]
    if quotes not in ('"""', "'''") or not _LOOKS_LIKE_CPP.search(token):
        return _span("s", token)
    inside = token[3:].removesuffix(quotes)
    pieces = _CPP.split(inside)
    pieces[1::2] = map(_cpp, pieces[1::2])
    return _span("s", quotes) + "".join(pieces) + _span("s", token[3 + len(inside) :])


@lru_cache(maxsize=4096)
def _cpp(token: str) -> str:
    if token[0] in "\"'":
        return _span("s", token)
    if token[0] == "/":
        return _span("c", token)
    if token[0].isdigit():
        return _span("n", token)
    if _CPP_KEYWORDS.fullmatch(token):
        return _span("k", token)
    return _span("t", token) if _CPP_TYPES.fullmatch(token) else token


def _span(style: str, text: str) -> str:
    """Closed at each line end, so that a diff can take any line by itself."""
    lines = text.split("\n")
    return "\n".join(f'<span class="{style}">{line}</span>' if line else "" for line in lines)
