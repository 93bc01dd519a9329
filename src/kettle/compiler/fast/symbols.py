"""Reads what `nm --demangle` lists."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

LIST_SYMBOLS = ["nm", "--demangle", "--extern-only"]
SYMBOLS_FILE = "symbols.txt"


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
