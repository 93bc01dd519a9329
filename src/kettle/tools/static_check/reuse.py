"""Whether each call computes a new, plain tensor and leaves its inputs alone."""

import ast
import re
from collections import Counter
from collections.abc import Iterator

from kettle.common.syntax import last_name
from kettle.compiler.cxx.lexer import Token
from kettle.tools.static_check.aliases import Aliases, inputs_of
from kettle.tools.static_check.native import NativeSource
from kettle.tools.static_check.program import Finding, ParsedProgram, names_given_by

_ALLOCATIONS = ("empty", "empty_like", "new_empty", "new_zeros", "zeros", "zeros_like")
_KEY_NAME = re.compile(r"key|sig|tag|fingerprint", re.IGNORECASE)
_HARMLESS_IN_PLACE = {"requires_grad_", "detach_"}


def output_reused(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    def finding(line: int, name: str) -> Finding:
        message = (
            f"{name} is kept between calls, so each call would overwrite the output of the one "
            "before, which is rejected. Allocate the output in each call, or return a clone."
        )
        return Finding(line, "warning", "output_reused", message)

    kept = _kept_buffers(solution)
    aliases = Aliases(solution.method("forward"))
    for node in aliases.walk():
        if isinstance(node, ast.Return) and node.value:
            values = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
            for origin in map(aliases.origin, values):
                if origin and not origin.is_input and origin.name in kept:
                    yield finding(node.lineno, origin.name)

    for source in solution.native_sources:
        for token in _returned_statics(source):
            yield finding(source.line_of(token), f"The static tensor {token.text}")


def cached_by_input(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    if solution.calls("CUDAGraph"):
        return  # a graph is tied to addresses, and still computes anew at each replay
    aliases = Aliases(solution.method("forward"))
    for node in aliases.walk():
        match node:
            case (
                ast.Call(ast.Attribute(value, "data_ptr"))
                | ast.Call(ast.Name("id" | "hash"), [value])
                | ast.Attribute(value, "_version")
            ):
                compared = [value] if _is_key(solution, node) else []
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]) | ast.Call(
                ast.Attribute(_, "equal"), [left, right]
            ):
                compared = [left, right] if _on_self(left) or _on_self(right) else []
            case _:
                continue
        for name in filter(None, map(aliases.input_name, compared)):
            yield Finding(
                node.lineno,
                "warning",
                "cached_by_input",
                f"This recognises the input {name} from an earlier call. Its values change, at "
                "the same address too, so compute the result in every call.",
            )


def input_modified(solution: ParsedProgram, problem: ParsedProgram) -> Iterator[Finding]:
    if any(writes(problem)) or any(k.arg == "inplace" for k in problem.nodes(ast.keyword)):
        return
    scratch = scratch_positions(problem)
    free = {name for position, name in enumerate(input_names(solution)) if position in scratch}
    for line, name in writes(solution):
        if name in free:
            continue
        message = (
            f"This writes to the input {name}, which the reference leaves alone. "
            "Write to a new tensor."
        )
        yield Finding(line, "warning", "input_modified", message)


def tensor_subclass(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    for definition in solution.nodes(ast.ClassDef):
        if any(solution.dotted(base) == "torch.Tensor" for base in definition.bases):
            message = "Outputs must be plain tensors. One of a subclass is rejected."
            yield Finding(definition.lineno, "warning", "tensor_subclass", message)


def input_names(program: ParsedProgram) -> list[str]:
    return [parameter.arg for parameter in inputs_of(program.method("forward"))]


def scratch_positions(problem: ParsedProgram) -> set[object]:
    statements = filter(None, map(problem.parent, problem.bindings.get("SCRATCH_INPUTS", [])))
    return {n.value for s in statements for n in ast.walk(s) if isinstance(n, ast.Constant)}


def _kept_buffers(solution: ParsedProgram) -> set[str]:
    """Names given to an allocation or a graph's result, unless each call gives them a new one."""
    holders = [solution.parent(call) for call in solution.calls(*_ALLOCATIONS)]
    for block in solution.nodes(ast.With):
        if any(last_name(item.context_expr) == "graph" for item in block.items):
            holders += block.body
    names = {name for holder in holders if holder for name in names_given_by(holder)}
    for holder in holders:
        match holder:
            case ast.Call(ast.Attribute(_, "register_buffer"), [ast.Constant(str(name)), *_]):
                names.add(name)
    forward = solution.method("forward")
    each_call = forward.body if forward else []
    renewed = [s for s in each_call if isinstance(s, ast.Assign) and _is_new(s)]
    return names - {name for statement in renewed for name in names_given_by(statement)}


def _returned_statics(source: NativeSource) -> list[Token]:
    # With a second declaration, the returned name may be another function's local.
    declarations = Counter(token.text for token in source.find("Tensor|auto", "*"))
    returned = {token.text for token in source.find("return", "*", ";", at=1)}
    statics = source.find("static", "torch|at", "::", "Tensor", "*", ";|=", at=4)
    return [t for t in statics if t.text in returned and declarations[t.text] == 1]


def _is_new(assignment: ast.Assign) -> bool:
    """False for `out = self.out` and for `self.out[:] = y`."""
    rebinds = not any(isinstance(target, ast.Subscript) for target in assignment.targets)
    return rebinds and not isinstance(assignment.value, ast.Attribute | ast.Subscript)


def _on_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and last_name(node.value) == "self"


def _is_key(solution: ParsedProgram, node: ast.AST) -> bool:
    """Whether the value is remembered or looked up, unlike an address that a kernel is given."""
    user = solution.parent(node)
    if isinstance(user, ast.Tuple):
        user = solution.parent(user)
    match user:
        case ast.Assign([target]):
            return _on_self(target) or bool(_KEY_NAME.search(last_name(target)))
        case ast.Compare(left, operators, others):
            looks_up = isinstance(operators[0], ast.In | ast.NotIn)
            return looks_up or any(map(_on_self, [left, *others]))
        case ast.Subscript() | ast.Call(ast.Attribute(_, "get" | "setdefault")):
            return True
    return False


def writes(program: ParsedProgram) -> Iterator[tuple[int, str]]:
    """The line and the input of each in-place operation in forward."""
    aliases = Aliases(program.method("forward"))
    for node in aliases.walk():
        match node:
            case ast.AugAssign(target) | ast.Subscript(target, _, ast.Store()):
                written = target
            case ast.keyword("out", target):
                written = target
            case ast.Call(_, [target, *_], keywords) if any(map(_says_in_place, keywords)):
                written = target
            case ast.Call(ast.Attribute(target, name), arguments) if _is_in_place(name):
                written = arguments[0] if arguments and program.dotted(target) else target
            case _:
                continue
        if name_written := aliases.input_name(written):
            yield node.lineno, name_written


def _says_in_place(keyword: ast.keyword) -> bool:
    return keyword.arg == "inplace" and getattr(keyword.value, "value", None) is True


def _is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith("_") and method not in _HARMLESS_IN_PLACE
