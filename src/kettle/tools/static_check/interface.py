"""Whether the solution's class exists, and can be built and called as the reference is."""

import ast
import math
from collections.abc import Iterator

from kettle.common.syntax import last_name
from kettle.tools.static_check.program import Finding, ParsedProgram

_KEEPS_SIGNATURE = {"no_grad", "inference_mode"}

Range = tuple[int, float]  # the fewest and the most positional arguments


def missing_model(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    model, entry = solution.model, solution.model_name
    if solution.is_dynamic:
        return
    if entry not in solution.bindings:
        kind = "function" if solution.is_function else "nn.Module"
        message = f"The file defines no {entry}. Give the solution's {kind} that name."
        yield Finding(None, "error", "no_model", message)
    elif model and "Model" not in solution.bindings and _derives_from(model, "Model"):
        message = "The problem's Model is not visible in a solution. Derive from nn.Module."
        yield Finding(model.lineno, "error", "no_model", message)
    elif model and _is_plain(solution) and not {"forward", "__call__"} & solution.bindings.keys():
        yield Finding(model.lineno, "error", "no_forward", f"{entry} has no forward method.")


def wrong_signature(solution: ParsedProgram, problem: ParsedProgram) -> Iterator[Finding]:
    entry = solution.function or solution.model
    if not entry or solution.is_dynamic:
        return
    for name, supplier in (("__init__", "get_init_inputs"), ("forward", "get_inputs")):
        method, part = solution.method(name), "" if solution.is_function else f".{name}"
        takes = _takes(solution, name)
        given = _returned_count(problem, supplier) or _takes(problem, name)
        if takes and given and (takes[0] > given[1] or takes[1] < given[0]):
            yield Finding(
                (method or entry).lineno,
                "error",
                "wrong_signature",
                f"{solution.model_name}{part} takes {_spelled(takes)}, but {supplier}() gives "
                f"{_spelled(given)}. Give it the parameters of {problem.model_name}{part}.",
            )


def _derives_from(model: ast.ClassDef, name: str) -> bool:
    return any(isinstance(base, ast.Name) and base.id == name for base in model.bases)


def _is_plain(program: ParsedProgram) -> bool:
    """Whether the model inherits nothing but what nn.Module has."""
    model = program.model
    if not model or model.decorator_list or model.keywords:
        return False
    return [program.dotted(base) for base in model.bases] == ["torch.nn.Module"]


def _takes(program: ParsedProgram, name: str) -> Range | None:
    """None where the text does not settle it."""
    method = program.method(name)
    if program.is_function:
        return _range_of(method, skipped=0) if method else None
    bindings = program.bindings.get(name, [])
    if not _is_plain(program) or not all(isinstance(b, ast.FunctionDef) for b in bindings):
        return None
    if method is None:
        nowhere = not any(program.parent(binding) is not program.model for binding in bindings)
        return (0, 0) if name == "__init__" and nowhere else None
    if name == "forward" and "__call__" in program.bindings:
        return None
    return _range_of(method, skipped=1)  # self


def _range_of(method: ast.FunctionDef, skipped: int) -> Range | None:
    if any(last_name(decorator) not in _KEEPS_SIGNATURE for decorator in method.decorator_list):
        return None
    arguments = method.args
    named = len(arguments.posonlyargs) + len(arguments.args) - skipped
    return max(0, named - len(arguments.defaults)), math.inf if arguments.vararg else max(0, named)


def _returned_count(problem: ParsedProgram, function: str) -> Range | None:
    match problem.bindings.get(function):
        case [ast.FunctionDef() as definition]:
            returned = [node.value for node in ast.walk(definition) if isinstance(node, ast.Return)]
        case _:
            return None
    match returned:
        case [ast.List(items) | ast.Tuple(items)]:
            if not any(isinstance(item, ast.Starred) for item in items):
                return len(items), len(items)
    return None


def _spelled(count: Range) -> str:
    fewest, most = count
    if fewest == most:
        return "1 argument" if fewest == 1 else f"{fewest} arguments"
    return f"{fewest} or more arguments" if most == math.inf else f"{fewest} to {most} arguments"
