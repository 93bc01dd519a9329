"""Whether the solution follows the reference's effects, state, layouts and extremes."""

import ast
import re
from collections.abc import Iterator

from kettle.common.syntax import last_name
from kettle.tools.static_check.program import Finding, ParsedProgram, names_given_by
from kettle.tools.static_check.reuse import input_names, scratch_positions, writes

_BATCH_NORMS = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d")
_VARIED_FILLS = ("ones", "zeros", "full", "rand", "randn")
_RESTRIDING = ("T", "mT", "t", "transpose", "permute", "expand", "as_strided", "chunk", "unbind")
_FOLLOWING_STRIDES = {"contiguous", "is_contiguous", "stride", "strides", "clone", "reshape"}
_MAXIMUM = re.compile(r"(?i).*max.*|m|mx|m_i|m_prev|best")
_SENTINELS = (1e3, 1e30)  # the lowest float is as good as -inf


def input_not_updated(solution: ParsedProgram, problem: ParsedProgram) -> Iterator[Finding]:
    forward, theirs = solution.method("forward"), input_names(problem)
    if forward is None or solution.is_dynamic:
        return
    written = {name for _, name in writes(problem)}
    used = {node.id for node in ast.walk(forward) if isinstance(node, ast.Name)}
    for position, (name, ours) in enumerate(zip(theirs, input_names(solution), strict=False)):
        if name in written and ours not in used and position not in scratch_positions(problem):
            message = f"The reference writes to {name}, and that is checked as an output is."
            yield Finding(forward.lineno, "warning", "input_not_updated", message)


def statistics_not_updated(solution: ParsedProgram, problem: ParsedProgram) -> Iterator[Finding]:
    forward = solution.method("forward")
    untracked = any(k.arg == "track_running_stats" for k in problem.nodes(ast.keyword))
    evaluating = problem.calls("eval") or problem.mentions("Dropout", "Dropout2d", "dropout")
    if forward is None or untracked or evaluating or not problem.calls(*_BATCH_NORMS):
        return
    holders = [solution.parent(layer) for layer in solution.calls(*_BATCH_NORMS)]
    if not all(isinstance(holder, ast.Assign) for holder in holders):  # such as a Sequential
        return
    names = [name for holder in holders if holder for name in names_given_by(holder)]
    words = {*solution.native_words, *(argument.arg for argument in solution.nodes(ast.arg))}
    updates = solution.mentions("momentum") or any("momentum" in word for word in words)
    if not (updates or solution.calls("batch_norm", *names)):
        message = (
            "The reference's BatchNorm is in training mode, so each call updates running_mean and "
            "running_var, and they are checked. Nothing here seems to update them."
        )
        yield Finding(forward.lineno, "warning", "statistics_not_updated", message)


def buffer_ignored(solution: ParsedProgram, problem: ParsedProgram) -> Iterator[Finding]:
    if solution.model is None or solution.is_dynamic or solution.mentions("getattr"):
        return
    for call in problem.calls("register_buffer"):
        match call.args:
            case [ast.Constant(str(name)), ast.Call(keywords=[]) as fill] if not call.keywords:
                varied = last_name(fill) in _VARIED_FILLS and problem.mentions(name)
                if varied and not solution.mentions(name):
                    message = (
                        f"The reference's buffer {name} is changed, as its parameters are. Keep "
                        "it, and read its values instead of assuming them."
                    )
                    yield Finding(solution.model.lineno, "warning", "buffer_ignored", message)


def assumes_dense(solution: ParsedProgram, problem: ParsedProgram) -> Iterator[Finding]:
    forward = solution.method("forward")
    if solution.mentions(*_FOLLOWING_STRIDES) or solution.native_words & _FOLLOWING_STRIDES:
        return
    drawing = problem.bindings.get("get_inputs", [])
    returns = (n for each in drawing for n in ast.walk(each) if isinstance(n, ast.Return))
    inputs = (item for node in returns for item in getattr(node.value, "elts", []))
    if forward and any(map(_is_strided, inputs)):
        message = (
            "get_inputs gives a view, which arrives with its strides. Read them, or call "
            "contiguous() first."
        )
        yield Finding(forward.lineno, "warning", "assumes_dense", message)


def finite_sentinel(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    message = "Inputs may go below the value that this maximum starts from. Start from -inf."
    for source in solution.native_sources:
        pattern = ("*", "=", "-", "*")
        for name, value in zip(source.find(*pattern, at=0), source.find(*pattern), strict=True):
            if _MAXIMUM.fullmatch(name.text) and _is_sentinel(value.text.rstrip("fF")):
                yield Finding(source.line_of(name), "warning", "finite_sentinel", message)
    for assignment in solution.nodes(ast.Assign):
        match assignment:
            case ast.Assign(
                [ast.Name(variable)],
                ast.UnaryOp(ast.USub(), ast.Constant(float(size)))
                | ast.Call(
                    ast.Attribute(_, "full"),
                    [_, ast.UnaryOp(ast.USub(), ast.Constant(float(size))), *_],
                ),
            ) if _MAXIMUM.fullmatch(variable) and _is_sentinel(size):
                yield Finding(assignment.lineno, "warning", "finite_sentinel", message)


def _is_sentinel(number: str | float) -> bool:
    try:
        return _SENTINELS[0] <= float(number) <= _SENTINELS[1]
    except ValueError:
        return False


def _is_strided(node: ast.expr) -> bool:
    match node:
        case ast.Subscript(_, ast.Tuple([_, *later])):
            return any(isinstance(s, ast.Slice) and (s.lower or s.upper or s.step) for s in later)
        case ast.Subscript(_, ast.Slice(step=step)):
            return step is not None
    return last_name(node) in _RESTRIDING and not isinstance(node, ast.Name)
