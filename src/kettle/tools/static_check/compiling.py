"""Compilation that would be repeated in every call, where it takes far longer than the kernel."""

import ast
from collections.abc import Iterator

from kettle.tools.static_check.program import Finding, ParsedProgram

_COMPILERS = ("cutlass.cute.compile", "tilelang.compile", "torch.cuda._compile_kernel")
_CUTE_FUNCTION = "cutlass.cute.jit"
_CONDITIONAL = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Lambda, ast.FunctionDef)


def compiled_each_call(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    traced = {
        function.name
        for function in solution.nodes(ast.FunctionDef)
        if _CUTE_FUNCTION in map(solution.dotted, function.decorator_list)
    }
    for call in _always_called(solution.method("forward")):
        if (name := solution.dotted(call.func)) in _COMPILERS:
            message = f"{name} runs in every call. Keep its result, by the shapes that it is for."
        elif isinstance(call.func, ast.Name) and call.func.id in traced:
            message = (
                f"Calling {call.func.id} traces it again each time, which takes milliseconds. "
                "Keep the result of cute.compile, and call that."
            )
        else:
            continue
        yield Finding(call.lineno, "warning", "compiled_each_call", message)


def _always_called(function: ast.FunctionDef | None) -> Iterator[ast.Call]:
    for statement in function.body if function else ():
        pending: list[ast.AST] = [statement]
        while pending:
            if isinstance(node := pending.pop(), ast.Call):
                yield node
            if not isinstance(node, _CONDITIONAL):
                pending += ast.iter_child_nodes(node)
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return
