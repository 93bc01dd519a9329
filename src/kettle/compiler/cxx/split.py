"""Splits a .cu file into a device half, for nvcc, and a host half, for g++.

Each half is its own code plus the declarations that this names, directly or not. Kernels are
defined in the device half and declared in the host half, where launches call nvcc's own stubs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from kettle.compiler.cxx import includes
from kettle.compiler.cxx.declarations import Declaration, parse
from kettle.compiler.cxx.edits import (
    directives_in,
    give_kernels_linkage,
    in_macros_too,
    strip_device_bodies,
    without_body,
)
from kettle.compiler.cxx.launches import plain_call, rewrite_launches
from kettle.compiler.cxx.lexer import Token, directive_tokens
from kettle.compiler.cxx.tokens import identifiers, inserted, words
from kettle.compiler.errors import NeedsStockBuild

_SPACES = frozenset(["__global__", "__device__", "__constant__", "__shared__"])
_CONSTANT = frozenset(["const", "constexpr"])
_DECLARES_NO_OBJECT = {"struct", "class", "union", "enum", "typedef", "using", "namespace"}
_INLINE = {"inline", "__inline__", "__forceinline__", "static", "constexpr", "template"}
_TORCH_NAME = re.compile(r"at|c10|torch|py|pybind11|(?:TORCH|AT|C10|PYBIND11)_\w+|Tensor")
_SEEN_ONLY_BY_NVCC = re.compile(r"__CUDACC\w*|__NVCC\w*|__CUDA_ARCH_LIST__|(?:TORCH|AT|C10)_\w+")
_MOST_EXPANDED_NAMES = 500_000  # in all: each use of a macro follows its whole chain


def needs_torch(tokens: Sequence[Token]) -> bool:
    """A file that does not can go to nvcc whole, less torch's main headers."""
    headers = set(filter(includes.is_host_only, includes.headers_of(tokens)))
    return _uses_torch(identifiers(tokens)) or bool(headers - includes.WHOLE_API - {includes.TYPES})


def _uses_torch(names: Iterable[str]) -> bool:
    return any(map(_TORCH_NAME.fullmatch, names))


class Split:
    def __init__(self, tokens: Sequence[Token], namespace: str = "anonymous") -> None:
        """`namespace` is the name that its anonymous ones get."""
        self._tokens = tokens
        self._expanded_names = 0
        self._all = parse(in_macros_too(tokens, lambda t: give_kernels_linkage(t, namespace)))
        self._declaring: defaultdict[str, list[Declaration]] = defaultdict(list)
        for d in self._all:
            for name in d.names:
                self._declaring[name].append(d)
        self._pastes = any(d.kind == "directive" and "##" in d.tokens[0].text for d in self._all)
        self._device = {id(d) for d in self._all if self._is_device_code(d)}
        functions = [d for d in self._all if d.kind == "function"]
        kernels = [d for d in functions if "__global__" in self._qualifiers(d)]
        self.kernels = {name for kernel in kernels for name in kernel.names}
        self._functions = {name for function in functions for name in function.names}
        self.has_templates = any(
            "template" in d.mentions and "__global__" in self._expanded(d.mentions)
            for d in self._all
        )
        self._refuse_what_cannot_be_split()
        self._on_host = self._choose_host()

    def device_half(self, instances: Sequence[str] = ()) -> list[Token]:
        """`instances` are the names in the template arguments that the host half launches with."""
        tokens: list[Token] = []
        needed = self._choose_device(instances)
        for d in self._all:
            if d.kind in ("directive", "frame"):
                tokens += d.tokens
            elif id(d) not in needed:
                tokens += directives_in(d.tokens)
            else:
                tokens += self._for_device(d)
                for name in self._shared_variables(d):
                    tokens.append(inserted(f"auto& kettle_symbol_{name} = {name};", d.tokens[-1]))
        return tokens

    def host_half(self) -> list[Token]:
        tokens: list[Token] = []
        for d in self._all:
            if id(d) not in self._on_host:
                tokens += directives_in(d.tokens) if d.kind != "directive" else []
                continue
            own, shared = self._for_host(d), self._shared_variables(d)
            # The runtime knows a device variable by the address of its twin in the device half.
            tokens += [inserted(f"kettle_type_{t.text}", t) if t.text in shared else t for t in own]
            for name in shared:
                twin = f"kettle_symbol_{name}"
                text = f"extern decltype(kettle_type_{name})& {twin}; static auto& {name} = {twin};"
                tokens.append(inserted(text, d.tokens[-1]))
        return in_macros_too(tokens, lambda t: rewrite_launches(t, self.kernels, self._functions))

    def bodies(self, on_device: bool) -> list[range]:
        """The lines of the functions that one half has exactly as they were written."""
        return [
            range(d.tokens[d.body].line, d.tokens[-1].line + 1)
            for d in self._all
            if d.body is not None and (id(d) in self._device) == on_device
        ]

    def defines(self, name: str) -> bool:
        """Whether the device half may define a symbol of this name."""
        names = {n for d in self._all if id(d) in self._device for n in d.names}
        # A macro can make a kernel's name out of pieces.
        pieces = {n for d in self._all if d.kind == "expansion" and self._pastes for n in d.names}
        return name in names or name.startswith("kettle_") or any(p in name for p in pieces)

    def dropped_names(self, half: Sequence[Token]) -> set[str]:
        """What the file declares and this half of it does not."""
        kept = set(half)
        return {name for d in self._all if d.tokens[0] not in kept for name in d.names}

    def _expanded(self, names: set[str]) -> set[str]:
        """With the names in the macros among them."""
        names, waiting = set(names), list(names)
        while waiting:
            for d in self._declaring.get(waiting.pop(), ()):
                if d.kind == "directive":
                    waiting += d.mentions - names
                    names |= d.mentions
                    self._expanded_names += len(d.mentions)
        if self._expanded_names > _MOST_EXPANDED_NAMES:
            raise NeedsStockBuild("very long chains of macros")
        return names

    def _qualifiers(self, d: Declaration) -> set[str]:
        return self._expanded(d.head)

    def _is_device_code(self, d: Declaration) -> bool:
        if d.kind in ("directive", "frame"):
            return False
        names = self._qualifiers(d) if d.kind == "function" else self._expanded(d.mentions)
        return bool(names & _SPACES)

    def _refuse_what_cannot_be_split(self) -> None:
        for token in self._tokens:
            if token.kind == "directive" and re.match(r"#\s*(?:el)?if", token.text):
                if seen := list(filter(_SEEN_ONLY_BY_NVCC.fullmatch, words(token))):
                    raise NeedsStockBuild(f"a condition on {seen[0]}")
            elif token.text == "__managed__":
                raise NeedsStockBuild("a __managed__ variable")
        host = [d for d in self._all if id(d) not in self._device]
        only_kernels = self.kernels - {n for d in host if d.kind == "function" for n in d.names}
        for d in host:
            if d.body and self._expanded(d.mentions) & _SPACES:
                raise NeedsStockBuild("device code inside a host function")
            if d.body or (d.kind == "directive" and "__global__" not in d.mentions):
                inside = d.tokens[d.body :] if d.body else directive_tokens(d.tokens[0])
                if kernel := plain_call(inside, only_kernels):
                    raise NeedsStockBuild(f"a call of the kernel {kernel} with no <<<...>>>")

    def _reach(
        self,
        roots: Iterable[Declaration],
        names: Iterable[str],
        form: Callable[[Declaration], Sequence[Token]],
    ) -> set[int]:
        """The roots and all that they name, each declaration counting in the given form."""
        reached: set[int] = set()
        seen = set(names)
        waiting = [*roots, *(d for name in seen for d in self._declaring.get(name, ()))]
        while waiting:
            if id(d := waiting.pop()) not in reached:
                reached.add(id(d))
                new = identifiers(form(d)) - seen
                seen |= new
                waiting += (other for name in new for other in self._declaring.get(name, ()))
        return reached

    def _choose_device(self, names: Sequence[str]) -> set[int]:
        roots = [
            d
            for d in self._all
            if id(d) in self._device
            or (d.kind in ("function", "other") and (not d.names or self._pastes))
        ]
        return self._reach(roots, names, self._for_device)

    def _choose_host(self) -> set[int]:
        """What neither half needs is the host's, so that its mistakes are still found."""
        on_device = self._choose_device(())
        last_include = max((t.start for t in self._tokens if includes.header_of(t)), default=0)

        def is_root(d: Declaration) -> bool:
            if self._pastes or id(d) not in on_device:
                return True
            if d.kind == "directive":  # a macro can change the headers that follow it
                return d.tokens[0].start < last_include
            return id(d) not in self._device and not (d.names and self._is_shared(d))

        conditions = identifiers(
            token
            for d in self._all
            for token in directives_in(d.tokens)
            if d.kind != "directive" and words(token)[:1] != ["define"]
        )
        return self._reach(filter(is_root, self._all), conditions, self._for_host)

    def _is_shared(self, d: Declaration) -> bool:
        """Whether both halves can hold this declaration, which is not device code, whole."""
        if _uses_torch(d.mentions) and not d.head & {"using", "typedef"}:
            return False
        if d.kind == "function":
            return "constexpr" in d.head
        return d.kind == "other" and bool(d.head & (_CONSTANT | _DECLARES_NO_OBJECT))

    def _for_device(self, d: Declaration) -> Sequence[Token]:
        if id(d) in self._device or d.kind == "directive":
            return d.tokens
        if self._is_shared(d):
            texts = [token.text for token in d.tokens]
            from_torch = texts[0] == "using" and "=" not in texts and _uses_torch(texts[1:3])
            keep = not from_torch or texts[1:4:2] == ["namespace", ";"]
            return d.tokens if keep and "Tensor" not in texts else directives_in(d.tokens)
        # With its prototype here, nvcc can say that a kernel calls a host function.
        if d.name and d.names and d.body and d.tokens[d.name - 1].text != "::":
            head = d.tokens[: d.body]
            if not _uses_torch(self._expanded(identifiers(head))) and not any(
                t.text == "::" for t in head
            ):
                return without_body(d.tokens, d.body)
        return directives_in(d.tokens)

    def _for_host(self, d: Declaration) -> Sequence[Token]:
        if d.kind == "directive":
            return in_macros_too(d.tokens, self._strip) if d.names else d.tokens
        if id(d) not in self._device:
            return d.tokens
        if d.kind == "function":
            qualifiers = self._qualifiers(d)
            instantiates = d.tokens[0].text == "template" and d.tokens[1].text != "<"
            is_member = d.name is not None and d.tokens[d.name - 1].text == "::"
            if instantiates or (is_member and "__host__" not in qualifiers):
                return directives_in(d.tokens)
            if "__host__" in qualifiers and not qualifiers & _INLINE and d.body:
                at = 2 if d.tokens[0].text == "extern" else 0  # the device half's copy wins
                return [*d.tokens[:at], inserted("inline", d.tokens[at]), *d.tokens[at:]]
        return self._strip(d.tokens)

    def _strip(self, tokens: Sequence[Token]) -> list[Token]:
        return strip_device_bodies(tokens, self._expanded)

    def _shared_variables(self, d: Declaration) -> list[str]:
        if d.kind != "other" or id(d) not in self._on_host or "constexpr" in d.head:
            return []
        return sorted(d.names) if self._qualifiers(d) & {"__device__", "__constant__"} else []
