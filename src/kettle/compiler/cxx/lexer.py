"""Tokens of C++ and CUDA text, before preprocessing. Any text has tokens; nothing is an error."""

import re
from typing import Literal, NamedTuple, cast

Kind = Literal["comment", "string", "char", "number", "identifier", "punctuation", "directive"]


class Token(NamedTuple):
    kind: Kind
    text: str  # as written, line continuations included
    start: int  # offset into the text
    line: int  # from 1

    @property
    def end(self) -> int:
        return self.start + len(self.text)


_SPLICE = r"(?:\\[ \t]*\r?\n)"
_BLOCK_COMMENT = r"/\*.*?(?:\*/|\Z)"
_LINE_COMMENT = rf"//(?:{_SPLICE}|[^\n]|(?!))*+"
_ENCODING = r"(?:u8|[uUL])?"
# As in the compilers, a quote that is not closed ends with its line.
_STRING = rf'{_ENCODING}"(?:{_SPLICE}|\\[^\n]|[^"\n]|(?!))*+"?'
_CHAR = rf"{_ENCODING}'(?:{_SPLICE}|\\[^\n]|[^'\n]|(?!))*+'?"
_RAW_STRING = rf'{_ENCODING}R"(?P<fence>[^\s()\\]{{0,16}})\(.*?(?:\)(?P=fence)"|\Z)'

_TOKEN = re.compile(
    rf"""(?P<space>(?:[^\S\n]|{_SPLICE}|(?!))++)
      | (?P<newline>\n)
      | (?P<comment>{_BLOCK_COMMENT}|{_LINE_COMMENT})
      | (?P<string>{_RAW_STRING}|{_STRING})
      | (?P<char>{_CHAR})
      | (?P<number>\.?\d(?:[eEpP][+-]|'\w|[\w.]|(?!))*+)
      | (?P<identifier>[\w$](?:{_SPLICE}*[\w$]|(?!))*+)
      | (?P<punctuation><<<|>>>|<=>|<<=|>>=|->\*|\.\.\.|::|->|\+\+|--|<<|>>|&&|\|\||\#\#
            |[-+*/%&|^!=<>]=|.)""",
    re.VERBOSE | re.DOTALL,
)


def tokenize(text: str) -> list[Token]:
    """All tokens in order. A directive is one token, up to its last word that is no comment."""
    tokens: list[Token] = []
    line_start = 0  # index of the first token on this logical line

    def close_line() -> None:
        code = [i for i in range(line_start, len(tokens)) if tokens[i].kind != "comment"]
        if code and tokens[code[0]].text == "#":
            first, last = tokens[code[0]], tokens[code[-1]]
            directive = Token("directive", text[first.start : last.end], first.start, first.line)
            tokens[code[0] : code[-1] + 1] = [directive]

    line = 1
    for match in _TOKEN.finditer(text):
        if match.lastgroup == "newline":
            close_line()
            line_start = len(tokens)
        elif match.lastgroup != "space":
            tokens.append(Token(cast(Kind, match.lastgroup), match.group(), match.start(), line))
        line += match.group().count("\n")
    close_line()
    return tokens


def directive_tokens(directive: Token) -> list[Token]:
    """The tokens after a directive's `#`, comments aside, placed as in the whole text."""
    # The `;` stands in for the `#`, so that the line is not read as a directive again.
    inner = tokenize(";" + directive.text[1:])[1:]
    return [
        token._replace(start=token.start + directive.start, line=token.line + directive.line - 1)
        for token in inner
        if token.kind != "comment"
    ]
