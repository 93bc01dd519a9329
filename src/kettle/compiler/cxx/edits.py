"""The changes that the split makes to the code that it keeps."""

from collections.abc import Callable, Sequence

from kettle.compiler.cxx.declarations import scan
from kettle.compiler.cxx.lexer import Token, directive_tokens
from kettle.compiler.cxx.tokens import identifiers, inserted, with_words, words


def directives_in(tokens: Sequence[Token]) -> list[Token]:
    """What outlives dropped code: its macros, with the conditions around them."""
    return [t for t in tokens if t.kind == "directive" and words(t)[:1] != ["pragma"]]


def without_body(tokens: Sequence[Token], body: int) -> list[Token]:
    return [*tokens[:body], inserted(";", tokens[body - 1]), *directives_in(tokens[body:])]


def in_macros_too(
    tokens: Sequence[Token], edit: Callable[[Sequence[Token]], list[Token]]
) -> list[Token]:
    def edit_macro(token: Token) -> Token:
        inner = directive_tokens(token) if token.kind == "directive" else []
        if not inner or inner[0].text != "define":
            return token
        edited = [*inner[:2], *edit(inner[2:])]
        return token if edited == inner else with_words(token, edited)

    return edit([edit_macro(token) for token in tokens])


def give_kernels_linkage(tokens: Sequence[Token], namespace: str) -> list[Token]:
    """The host half must be able to link to every kernel."""
    result = []
    texts = [token.text for token in tokens]
    for index, token in enumerate(tokens):
        if token.text == "namespace" and texts[index + 1 : index + 2] == ["{"]:
            result += [inserted("inline", token), token, inserted(namespace, token)]
        elif not (
            token.text in ("static", "inline")
            and "__global__" in texts[max(0, index - 2) : index + 3]
        ):
            result.append(token)
    return result


def strip_device_bodies(
    tokens: Sequence[Token], expanded: Callable[[set[str]], set[str]]
) -> list[Token]:
    """Leaves prototypes of kernels and of __device__ functions, wherever they stand."""
    result: list[Token] = []
    start = index = 0
    while index < len(tokens):
        token = tokens[index]
        marks = expanded({token.text}) if token.kind == "identifier" else set()
        extent = scan(tokens, index) if marks & {"__global__", "__device__"} else None
        if extent is None or extent.name is None or extent.body is None or extent.name == index:
            result.append(token)
            index += 1
            start = index if token.text in (";", "{", "}") else start
            continue
        qualifiers = expanded(identifiers(tokens[start : extent.name]))
        own = tokens[index : extent.end]
        if qualifiers & {"__host__", "constexpr"}:
            result += own
        else:
            if "__global__" not in qualifiers:
                result.append(inserted("KETTLE_DEVICE_ONLY", token))
            result += without_body(own, extent.body - index)
        start = index = extent.end
    return result
