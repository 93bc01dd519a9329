"""Whether the solution has a kernel of its own, and whether that kernel is what runs."""

import ast
from collections.abc import Iterator

from kettle.backends.table import BACKENDS, detect_backend
from kettle.common.syntax import last_name
from kettle.tools.static_check.aliases import Aliases
from kettle.tools.static_check.program import Finding, ParsedProgram, names_given_by
from kettle.tools.static_check.reuse import input_names, scratch_positions, writes

_OTHER_COMPILERS = {"cffi", "ctypes", "cuda", "cupy", "numba", "pycuda"}
_OTHER_BUILDERS = ("load_library", "_compile_kernel", "_create_jit_fn")
_KERNEL_DECORATORS = ("jit", "kernel", "prim_func")
# With these alone, a file cannot have a kernel that its text does not show.
_PLAIN_PACKAGES = {"__future__", "collections", "math", "numpy", "os", "time", "torch", "typing"}
_COMPILING_NAMES = ("compile", "script", "trace")
_BUILD_ERRORS = {"BaseException", "Exception", "ImportError", "OSError", "RuntimeError"}
_LAUNCHING_CALLS = ("cublas", "cudnn", "cufft", "cusparse", "cutlass", "cuLaunch", "cudaLaunch")


def no_kernel(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    if _kernels(solution) or _builds_otherwise(solution):
        return
    attributes = [a for a in solution.nodes(ast.Attribute) if a.attr in _COMPILING_NAMES]
    compiles = [
        node
        for node in [*attributes, *solution.nodes(ast.Name)]
        if solution.dotted(node) in ("torch.compile", "torch.jit.script", "torch.jit.trace")
    ]
    certain = solution.packages <= _PLAIN_PACKAGES and not solution.is_dynamic
    certain &= not solution.mentions("load_inline", "cpp_extension", "getattr")
    what = f"What {solution.dotted(compiles[0])} makes is not" if compiles else "Nothing here is"
    yield Finding(
        compiles[0].lineno if compiles else None,
        "error" if certain else "warning",
        "no_kernel",
        f"{what} a kernel of your own, and a solution that runs none is rejected. "
        "Write one with load_inline, or in Triton or another kernel language.",
    )


def unused_kernel(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    kernels, forward = _kernels(solution), solution.method("forward")
    # Registered operators are reached by ways that names do not show.
    hidden = solution.is_dynamic or solution.mentions("ops", "getattr")
    if kernels and forward and not hidden and forward not in solution.leading_to(kernels):
        yield Finding(
            forward.lineno,
            "warning",
            "unused_kernel",
            f"{forward.name} never uses the kernel of line {kernels[0].lineno}. "
            "A solution that runs none of its own code is rejected.",
        )
        return
    sources = solution.native_sources
    if any(word.startswith(_LAUNCHING_CALLS) for word in solution.native_words):
        return
    if _builds_otherwise(solution) or any(any(source.find("<<<")) for source in sources):
        return
    for source in sources:
        for token in source.find("__global__"):
            message = "No CUDA kernel is ever launched, so PyTorch would do all of the work."
            yield Finding(source.line_of(token), "warning", "unused_kernel", message)
            return


def unused_result(solution: ParsedProgram, problem: ParsedProgram) -> Iterator[Finding]:
    """An extension's result is dropped, and it was given nothing to write to."""
    forward = solution.method("forward")
    holders = filter(None, map(solution.parent, _builds(solution)))
    extensions = {name for holder in holders for name in names_given_by(holder)}
    inputs = [] if any(writes(problem)) or scratch_positions(problem) else input_names(solution)
    aliases = Aliases(forward)
    returned = (node.value for node in aliases.walk() if isinstance(node, ast.Return))
    if any(value and aliases.input_name(value) for value in returned):
        return  # the kernel may work in place
    for statement in ast.walk(forward) if forward else ():
        match statement:
            case ast.Expr(ast.Call() as call):
                pass
            case ast.Assign([ast.Name(name)], ast.Call() as call) if not solution.mentions(name):
                pass
            case _:
                continue
        given = (node for part in (*call.args, *call.keywords) for node in ast.walk(part))
        names = [node for node in given if isinstance(node, ast.Name)]
        only_read = all(node.id in inputs or solution.dotted(node) for node in names)
        if call.args and only_read and _receiver(call) in extensions:
            message = "This result is never used, so the call does not count as your own work."
            yield Finding(call.lineno, "warning", "unused_result", message)


def wrong_backend(source: str, asked: str | None) -> Iterator[Finding]:
    if asked and (used := detect_backend(source)) and used.name != asked:
        message = (
            f"This looks like {used.language}. The task asks for {BACKENDS[asked].language}, and "
            "a solution that runs code in another language is rejected."
        )
        yield Finding(None, "warning", "wrong_backend", message)


def hidden_failure(solution: ParsedProgram, _problem: ParsedProgram) -> Iterator[Finding]:
    builds = _builds(solution)
    # The extension goes by the name of the variable or the function that holds the build.
    functions = solution.nodes(ast.FunctionDef) if builds else []
    loaders = {n: f if f.name != "__init__" else None for f in functions for n in ast.walk(f)}
    holders = {loaders.get(build) or solution.parent(build) for build in builds}
    names = {name for holder in holders if holder for name in names_given_by(holder)}
    risky = {*builds, *(c for c in solution.nodes(ast.Call) if _receiver(c) in names)}

    def touches_extension(body: list[ast.stmt]) -> bool:
        return any(node in risky for statement in body for node in ast.walk(statement))

    for attempt in solution.nodes(ast.Try):
        for handler in attempt.handlers if touches_extension(attempt.body) else ():
            if _swallows(handler) and not touches_extension(handler.body):
                yield Finding(
                    handler.lineno,
                    "warning",
                    "hidden_failure",
                    "This hides a failure of your extension. Falling back to PyTorch is "
                    "rejected, so let the error through and you will see its cause.",
                )


def _builds(solution: ParsedProgram) -> list[ast.Call]:
    from_files = [c for c in solution.calls("load") if "cpp_extension" in solution.dotted(c.func)]
    return solution.calls("load_inline") + from_files


def _kernels(solution: ParsedProgram) -> list[ast.Call | ast.FunctionDef]:
    jitted = [
        function
        for function in solution.nodes(ast.FunctionDef)
        if any(last_name(decorator) in _KERNEL_DECORATORS for decorator in function.decorator_list)
    ]
    wrapped = [call for call in solution.calls("jit", "prim_func") if call.args]
    return [*_builds(solution), *jitted, *wrapped]


def _builds_otherwise(solution: ParsedProgram) -> bool:
    return bool(solution.packages & _OTHER_COMPILERS) or solution.mentions(*_OTHER_BUILDERS)


def _receiver(call: ast.Call) -> str:
    """`ext` for `ext()`, `ext.run()` and `self.ext.run()`."""
    return last_name(call.func.value if isinstance(call.func, ast.Attribute) else call.func)


def _swallows(handler: ast.ExceptHandler) -> bool:
    caught = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    broad = any(kind is None or last_name(kind) in _BUILD_ERRORS for kind in caught)
    return broad and not any(isinstance(node, ast.Raise) for node in ast.walk(handler))
