"""Arithmetic that is coarser than the problem's."""

import ast
from collections.abc import Iterator

from kettle.backends.table import JITS
from kettle.common.syntax import last_name
from kettle.tools.static_check.program import Finding, ParsedProgram

_COARSE_TYPES = ("half", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_NATIVE_TF32 = (
    "tf32|tfloat32_t|CUBLAS_TF32_TENSOR_OP_MATH|CUBLAS_COMPUTE_32F_FAST_TF32"
    "|CUBLAS_COMPUTE_32F_FAST_16F|CUBLAS_COMPUTE_32F_FAST_16BF"
)


def half_precision(solution: ParsedProgram, problem: ParsedProgram) -> Iterator[Finding]:
    if problem.mentions(*_COARSE_TYPES, "autocast"):
        return
    for call in solution.calls("half", "bfloat16"):
        if isinstance(call.func, ast.Attribute) and not call.args:
            yield _finding(call.lineno, f".{call.func.attr}() drops to half precision")
    for call in solution.calls("to", "type"):
        for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
            if isinstance(argument, ast.Attribute) and argument.attr in _COARSE_TYPES:
                yield _finding(call.lineno, f"This converts to {argument.attr}")
    for call in solution.calls("autocast"):
        if _constants(call).get("enabled") is not False:
            yield _finding(call.lineno, "autocast drops to half precision")
    for source in solution.native_sources:
        for token in source.find("to", "(", "torch|at", "::", "kHalf|kFloat16|kBFloat16"):
            yield _finding(source.line_of(token), f"This converts to {token.text}")


def tf32(solution: ParsedProgram, problem: ParsedProgram) -> Iterator[Finding]:
    if problem.mentions(*_COARSE_TYPES, "autocast"):
        return
    for assignment in solution.nodes(ast.Assign):
        match last_name(assignment.targets[0]), assignment.value:
            case ("allow_tf32", ast.Constant(True)) | ("fp32_precision", ast.Constant("tf32")):
                yield _finding(assignment.lineno, "This turns TF32 on")
    for call in solution.calls("set_float32_matmul_precision"):
        match call.args:
            case [ast.Constant("high" | "medium")]:
                yield _finding(call.lineno, "This turns TF32 on")
    for jit in (jit for jit in JITS if jit.package in solution.packages):
        for call in solution.nodes(ast.Call):
            keywords = dict.fromkeys(keyword.arg for keyword in call.keywords) | _constants(call)
            if cause := jit.uses_tf32(solution.dotted(call.func), keywords):
                yield _finding(call.lineno, cause)
    for source in solution.native_sources:
        for token in source.find(_NATIVE_TF32):
            yield _finding(source.line_of(token), f"{token.text} multiplies with fewer digits")


def _constants(call: ast.Call) -> dict[str | None, object]:
    return {k.arg: k.value.value for k in call.keywords if isinstance(k.value, ast.Constant)}


def _finding(line: int, cause: str) -> Finding:
    message = f"{cause}. Outputs are held to the problem's own precision, which this may miss."
    return Finding(line, "warning", "lower_precision", message)
