"""Reads what `nm --demangle` lists, and finds the mistakes that show only there."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kettle.compiler.cxx.declarations import parse
from kettle.compiler.cxx.tokens import code_tokens
from kettle.compiler.diagnostics.parsing import Diagnostic
from kettle.compiler.request import is_cuda

LIST_SYMBOLS = ["nm", "--demangle", "--extern-only"]
SYMBOLS_FILE = "symbols.txt"
_POINTER_TO_CUDA_TYPE = re.compile(
    r"at::TensorBase::\w*data_ptr<(?:__half2?|__nv_\w+|(?:float|double|u?int)[24])\b"
)
_SUCH_A_POINTER_IN_SOURCE = r"data_ptr\s*<\s*(?:const )?(?:_*half|_*nv_|(?:float|double|u?int)[24])"


@dataclass(frozen=True)
class Symbol:
    text: str
    defined: bool

    @property
    def name(self) -> str:
        """Without its result type, namespaces, template arguments and parameters."""
        return re.split(r"::| ", re.split(r"[<(\[]", self.text)[0])[-1]


def read_symbols(entry: Path) -> list[Symbol]:
    text = (entry / SYMBOLS_FILE).read_text(errors="replace")
    found = re.findall(r"^[0-9a-f ]{16} (\w) (.+)$", text, re.MULTILINE)
    return [Symbol(symbol, kind not in "Uw") for kind, symbol in found]


def kernel_instances(symbols: list[Symbol], is_own: Callable[[str], bool]) -> list[str]:
    """Expressions for the addresses of the kernel templates that an object file launches."""
    instances = []
    for symbol in symbols:
        # Only a template's symbol spells out its result type.
        if not symbol.defined and symbol.text.startswith("void ") and is_own(symbol.name):
            depth = 0
            for index in range(len(symbol.text) - 1, 0, -1):
                depth += (symbol.text[index] == ")") - (symbol.text[index] == "(")
                if depth == 0:
                    kernel, parameters = symbol.text[len("void ") : index], symbol.text[index:]
                    instances.append(f"static_cast<void (*){parameters}>(&{kernel})")
                    break
    return instances


def unloadable(
    symbols: Sequence[Symbol], sources: Mapping[str, str], module_name: str | None
) -> list[Diagnostic]:
    """A shared library links with symbols undefined, and fails only when it is loaded."""
    texts = [text for file, text in sources.items() if not is_cuda(file)]
    declarations = [d for text in texts for d in parse(code_tokens(text))]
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
