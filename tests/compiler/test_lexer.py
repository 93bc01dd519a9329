import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kettle.compiler.cxx.lexer import directive_tokens, tokenize


def pairs(text):
    return [(token.kind, token.text) for token in tokenize(text)]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("string", 'R"x(a )" // b\n)x"'),
        ("string", r'u8"a\"b"'),
        ("string", '"a\\\nb"'),
        ("char", r"'\''"),
        ("char", "L'\"'"),
        ("number", "1'000'000u"),
        ("number", "0x1.8p-3f"),
        ("number", ".5e+3"),
        ("comment", "// a \\\n b"),
        ("comment", "/* a\n#b */"),
        ("identifier", "thread\\\nIdx"),
        ("identifier", "größe"),
        ("punctuation", "<<<"),
        ("directive", "#define F(x) \\\n  { x /* a\n b */ ; }"),
        ("directive", '# include "a//b.h"'),
    ],
)
def test_one_token(kind, text):
    assert pairs(f" {text}\nnext") == [(kind, text), ("identifier", "next")]


def test_a_directive_starts_its_line_and_leaves_out_its_trailing_comment():
    assert pairs("/* a */ #pragma unroll // why\nx # y") == [
        ("comment", "/* a */"),
        ("directive", "#pragma unroll"),
        ("comment", "// why"),
        ("identifier", "x"),
        ("punctuation", "#"),
        ("identifier", "y"),
    ]


def test_an_open_quote_ends_with_its_line():
    assert pairs("#error don't\nx") == [("directive", "#error don't"), ("identifier", "x")]


def test_the_words_of_a_directive_keep_their_places():
    text = "x\n#define S(a) \\\n #a"
    words = directive_tokens(tokenize(text)[1])
    assert [word.text for word in words] == ["define", "S", "(", "a", ")", "#", "a"]
    assert (words[-1].start, words[-1].line) == (len(text) - 1, 3)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text(alphabet="aR1'\"\\\n\r /*#()<>.é\0", max_size=40))
def test_tokens_cover_any_text_in_order(text):
    position = 0
    for token in tokenize(text):
        assert token.start >= position
        assert not text[position : token.start].replace("\\", "").strip()
        assert token.text == text[token.start : token.end]
        assert token.line == text.count("\n", 0, token.start) + 1
        position = token.end
    assert not text[position:].replace("\\", "").strip()
