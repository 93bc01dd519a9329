"""Mistakes that show before any compiler runs, or only after the linker has."""

import re
from collections.abc import Mapping, Sequence

from kettle.compiler.cxx.declarations import parse
from kettle.compiler.cxx.lexer import Token, directive_tokens
from kettle.compiler.cxx.tokens import code_tokens, unmatched_bracket
from kettle.compiler.diagnostics.parsing import Diagnostic
from kettle.compiler.errors import NeedsStockBuild
from kettle.compiler.fast.symbols import Symbol
from kettle.compiler.sources import CUDA, MAIN

_POINTER_TO_CUDA_TYPE = re.compile(
    r"at::TensorBase::\w*data_ptr<(?:__half2?|__nv_\w+|(?:float|double|u?int)[24])\b"
)
_SUCH_A_POINTER_IN_SOURCE = r"data_ptr\s*<\s*(?:const )?(?:_*half|_*nv_|(?:float|double|u?int)[24])"


def unmatched(tokens: Sequence[Token]) -> list[Diagnostic]:
    """An open quote or bracket in cuda.cu, which then cannot be split."""
    quotes = (t for t in tokens if t.kind in ("string", "char"))
    token = next((t for t in quotes if len(t.text) < 2 or t.text[-1] not in "\"'"), None)
    message = "missing closing quote"
    if token is None and (token := unmatched_bracket(tokens)):
        message = f'this "{token.text}" has no partner, or a bracket near it has none'
    if token is None:
        return []
    directives = [directive_tokens(t) for t in tokens if t.kind == "directive"]
    conditional = any(words and words[0].text.startswith("if") for words in directives)
    if conditional or any(map(unmatched_bracket, directives)):
        raise NeedsStockBuild("brackets that may match only after preprocessing")
    return [Diagnostic(message, CUDA, token.line)]


def unloadable(
    symbols: Sequence[Symbol], sources: Mapping[str, str], module_name: str | None
) -> list[Diagnostic]:
    """A shared library links with symbols undefined, and fails only when it is loaded."""
    declarations = parse(code_tokens(sources[MAIN]))
    prototypes = {n for d in declarations if d.kind == "function" and not d.body for n in d.names}
    defined = {symbol.name: symbol.text for symbol in symbols if symbol.defined}
    faults = []
    for symbol in (symbol for symbol in symbols if not symbol.defined):
        message = f"undefined symbol: {symbol.text}"
        if _POINTER_TO_CUDA_TYPE.search(symbol.text):
            faults.append(_locate(message, _SUCH_A_POINTER_IN_SOURCE, sources))
        elif symbol.name in prototypes and symbol.text.startswith(symbol.name):
            other = defined.get(symbol.name, "")
            if other.startswith(symbol.name):
                message += f"; the definition is of {other}"
            # With neither sign, it may be a function of some library.
            if other.startswith(symbol.name) or "at::Tensor" in symbol.text:
                faults.append(_locate(message, rf"\b{re.escape(symbol.name)}\b", sources))
    if module_name and f"PyInit_{module_name}" not in defined:
        message = "the module has no entry point under the extension's name"
        faults.append(_locate(message, "PYBIND11_MODULE", sources))
    return faults


def _locate(message: str, pattern: str, sources: Mapping[str, str]) -> Diagnostic:
    for file, source in sources.items():
        if found := re.search(pattern, source):
            return Diagnostic(message, file, source.count("\n", 0, found.start()) + 1)
    return Diagnostic(message)
