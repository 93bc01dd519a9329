"""Tells a mistake in the user's code from an error that only the fast path could have caused."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from kettle.compiler.cxx.header_names import GLOBAL, Names
from kettle.compiler.cxx.lexer import Token, directive_tokens
from kettle.compiler.cxx.tokens import unmatched_bracket
from kettle.compiler.diagnostics.parsing import Diagnostic, unknown_name
from kettle.compiler.errors import NeedsStockBuild

_CERTAIN_ANYWHERE = re.compile(
    r"No such file or directory|unrecognized command.line option|C\+\+\d+ or later"
    r"|nvcc fatal : (?:Unknown option|Unsupported gpu|Value)|^ptxas (?!.*Unresolved extern)"
    r"|^assembler: no such instruction|cannot find -l|redefinition of .*PyInit_"
    r"|multiple definition of .(?:PyInit_|.*at::Tensor)"
)
_UNKNOWN_QUALIFIER = re.compile(r"must be a (?:class or )?namespace name|is not a namespace.name")
# What a dropped header or declaration, or the stand-in for pybind11, can cause without being named.
_SUSPECT = re.compile(
    r"kettle|KETTLE|pybind11|not a template|never defined|attribute error|return-type"
    r"|internal compiler error"
    r"|unresolved overloaded|deduction of 'auto'|^(?!.*wmma::).*incomplete"
    # torch converts its half types to CUDA's for nvcc alone, and overloads them in many headers.
    r"|^(?=.*\b(?:Half|BFloat16)\b(?! ?\*))(?=.*(?:'.*(?:__half|__nv_bfloat16)|no instance of))"
)
_SUSPECT_BESIDE_TORCH = re.compile(r"kettle|KETTLE|pybind11|incomplete|internal compiler error")
_SELF_CONTAINED = {"std", "nvcuda", "cooperative_groups", "cub", "thrust", "cute", "cutlass"}


@dataclass(frozen=True)
class UnitContext:
    """What one compiled unit lacks, beside the file that the stock build would have compiled."""

    source: str
    intact: Sequence[range] | None  # the lines that are as they were written; None for all
    dropped_names: set[str]
    header_names: Callable[[], Names]  # slow the first time
    has_torch: bool = False  # nvcc read the file whole, and all of torch's types

    def could_know(self, name: str, scope: str | None = None) -> bool:
        """Whether the stock build might have found the name, in this namespace if one is given."""
        if name in self.dropped_names:
            return True
        names = self.header_names()
        searched = [scope] if scope else re.findall(r"using\s+namespace\s+([\w:]+)", self.source)
        outermost = {namespace.split("::")[0] for namespace in searched}
        # Any other may be an alias, or take in further namespaces, as torch's do.
        scopes = [GLOBAL, *outermost] if outermost <= _SELF_CONTAINED else list(names)
        return any(name in names.get(scope, ()) for scope in scopes)


def certain_errors(diagnostics: list[Diagnostic], context: UnitContext | None) -> list[Diagnostic]:
    """Those that the stock build gives too, up to the first that is in doubt."""
    return list(takewhile(lambda diagnostic: _is_certain(diagnostic, context), diagnostics))


def unmatched(file: str, tokens: Sequence[Token]) -> list[Diagnostic]:
    """An open quote or bracket in a .cu file, which then cannot be split."""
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
    return [Diagnostic(message, file, token.line)]


def _is_certain(diagnostic: Diagnostic, context: UnitContext | None) -> bool:
    text = " ".join([diagnostic.message, *diagnostic.notes])
    if _CERTAIN_ANYWHERE.search(text):
        return True
    if context is None or diagnostic.line is None:
        return False
    line = "".join(context.source.split("\n")[diagnostic.line - 1 : diagnostic.line])
    if unknown := unknown_name(diagnostic):
        scope, name = unknown
        # In `c10::cuda::CUDAGuard` it is enough that nothing has the last name.
        member = re.search(rf"\b{name}::(\w+)", line) if scope in ("at", "c10", "torch") else None
        return not context.could_know(member[1] if member else name, scope)
    if _UNKNOWN_QUALIFIER.search(text):
        outermost = re.findall(r"(?<![\w:])(\w+)::|namespace (?:\w+ *= *)?(\w+) *;", line)
        qualifiers = {"".join(groups) for groups in outermost}
        return bool(qualifiers) and not any(context.could_know(q) for q in qualifiers)
    if context.has_torch:
        in_ours = diagnostic.header in ("stand_in.h", "bridge.h")
        return not (in_ours or _SUSPECT_BESIDE_TORCH.search(text))
    if _SUSPECT.search(text) or diagnostic.header:
        return False
    return context.intact is None or any(diagnostic.line in lines for lines in context.intact)
