"""Rewrites `kernel<<<configuration>>>(arguments)` as nvcc does, for g++ to compile."""

from collections.abc import Sequence
from itertools import pairwise

from kettle.compiler.cxx.lexer import Token
from kettle.compiler.cxx.tokens import ANGLES, CLOSERS, OPENERS, closing, inserted, opening
from kettle.compiler.errors import NeedsStockBuild


def rewrite_launches(
    tokens: Sequence[Token], kernels: set[str], functions: set[str]
) -> list[Token]:
    """g++ takes a kernel for any other function, so their misuse is looked for here."""
    result = list(tokens)
    texts = [token.text for token in tokens]
    if ("<<", "<") in pairwise(texts):
        raise NeedsStockBuild("a launch with spaces inside its <<<")
    not_kernels = functions - kernels if "<<<" in texts else set()
    next_launch = len(result)
    # From the back, so that the indices of the launches still to come stay true.
    for start in reversed([index for index, text in enumerate(texts) if text == "<<<"]):
        end = _configuration_end(result, start)
        callee = _callee_start(result, start)
        last = closing(result, end + 1)
        if last >= len(result) or result[end + 1].text != "(":
            raise NeedsStockBuild("a launch whose arguments are not beside it")
        if last > next_launch:
            raise NeedsStockBuild("a launch among the arguments of another")
        next_launch = callee
        if result[callee].text in not_kernels:
            raise NeedsStockBuild(f"a launch of {result[callee].text}, which is not __global__")
        result[callee : last + 1] = [
            inserted("(__cudaPushCallConfiguration(", result[callee]),
            *result[start + 1 : end],
            inserted(") ? (void)0 :", result[end]),
            *result[callee:start],
            *result[end + 1 : last + 1],
            inserted(")", result[last]),
        ]
    return result


def plain_call(tokens: Sequence[Token], kernels: set[str]) -> str | None:
    """A kernel that is called with no launch configuration."""
    unclosed: list[int] = []
    angle = 0  # the `<` of the latest `>`
    for index, token in enumerate(tokens):
        if token.text == "(" and index:
            name = (angle if tokens[index - 1].text in (">", ">>") else index) - 1
            if name >= 0 and tokens[name].text in kernels:
                return tokens[name].text
        if token.text == "<" or token.text in OPENERS:
            unclosed.append(index)
        while token.text in CLOSERS and unclosed and tokens[unclosed.pop()].text == "<":
            pass  # that was a comparison
        for _ in range(-ANGLES.get(token.text, 0)):
            angle = unclosed.pop() if unclosed and tokens[unclosed[-1]].text == "<" else 0
    return None


def _configuration_end(tokens: Sequence[Token], start: int) -> int:
    for index in range(start, len(tokens) - 1):
        if tokens[index].text == ">>>" and tokens[index + 1].text == "(":
            return index
        if tokens[index].text == ";":
            break
    raise NeedsStockBuild("a launch whose arguments are not beside it")


def _callee_start(tokens: Sequence[Token], end: int) -> int:
    """Walks back over `space::name<arguments>`, `table[index]` or `(expression)`."""
    index = end - 1
    while index >= 0:
        text = tokens[index].text
        if text == ")":
            index = opening(tokens, index)
            if index >= 0:
                return index
        elif text == "]" or text in ANGLES:
            index = opening(tokens, index) - 1
        elif tokens[index].kind != "identifier":
            break
        elif index == 0 or tokens[index - 1].text not in ("::", "##", ".", "->"):
            return index
        elif index == 1 or not (
            tokens[index - 2].kind == "identifier" or tokens[index - 2].text in ANGLES
        ):
            return index - 1
        else:
            index -= 2
    raise NeedsStockBuild("a launch of something that is not a kernel's name")
