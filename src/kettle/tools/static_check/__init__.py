"""`static_check`: reads a solution without running it, and warns of what the judge will reject.

A rule reads a solution and its problem, and yields findings. The rules are in interface.py,
includes.py, own_work.py, reuse.py, whole_call.py, clock.py, compiling.py and precision.py; their
table is here. program.py, native.py and aliases.py index the Python, the C++ and the variables.
"""

import ast
import asyncio
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from kettle.common.errors import UsageError
from kettle.common.syntax import parse, try_parse
from kettle.problems.formats.format import MODEL_NEW
from kettle.problems.formats.table import FORMATS
from kettle.problems.replies import defines
from kettle.problems.solutions import solution_files
from kettle.problems.source import clean_solution
from kettle.records.job import Precision, Problem
from kettle.tools.arguments import KernelArguments
from kettle.tools.phrases import MAX_MESSAGE_CHARS, clip
from kettle.tools.static_check import clock, includes, interface, own_work, reuse, whole_call
from kettle.tools.static_check.compiling import compiled_each_call
from kettle.tools.static_check.precision import half_precision, tf32
from kettle.tools.static_check.program import Finding, ParsedProgram
from kettle.tools.workbench import ToolResult, Workbench

Rule = Callable[[ParsedProgram, ParsedProgram], Iterator[Finding]]

_RULES: tuple[Rule, ...] = (
    interface.missing_model,
    interface.wrong_signature,
    includes.missing_include,
    own_work.no_kernel,
    own_work.unused_kernel,
    own_work.unused_result,
    own_work.hidden_failure,
    reuse.output_reused,
    reuse.cached_by_input,
    reuse.input_modified,
    reuse.tensor_subclass,
    whole_call.input_not_updated,
    whole_call.statistics_not_updated,
    whole_call.buffer_ignored,
    whole_call.assumes_dense,
    whole_call.finite_sentinel,
    clock.patched_library,
    clock.unjoined_thread,
    clock.unjoined_stream,
    compiled_each_call,
)
_PRECISION_RULES: dict[Precision, tuple[Rule, ...]] = {
    "fp32": (half_precision, tf32),
    "tf32": (half_precision,),
}
_MOST_PER_RULE = 3
_MOST_SHOWN = 20


async def static_check(bench: Workbench, given: KernelArguments) -> ToolResult:
    backend = bench.grader.backend if bench.grader.backend_required else None
    findings = await asyncio.to_thread(
        check_solution, given.kernel_code, bench.problem, bench.settings.precision, backend
    )
    ok = all(finding.severity != "error" for finding in findings)
    return ToolResult(ok, describe_findings(findings))


def check_solution(
    source: str, problem: Problem, precision: Precision, backend: str | None = None
) -> list[Finding]:
    """Of any kind. The rules read one Python file, so of several only the syntax is checked."""
    form = FORMATS[problem.format]
    source, name = clean_solution(source, form.entry_name), form.entry_name
    try:
        solution = solution_files(source, form)
    except UsageError as error:
        return [Finding(None, "error", "no_model", str(error))]
    if solution:
        python = {path: text for path, text in solution.files.items() if path.endswith(".py")}
        if len(solution.files) > 1 or not python:
            return [f for path, text in python.items() for f in _syntax_errors(path, text)]
        source, name = solution.entry_text, solution.entry_name
    if not form.is_function and defines(source, MODEL_NEW):
        name = MODEL_NEW
    findings = check(source, problem.source, precision, name, backend)
    # There the source does not show the arguments, some of which may be buffers for results.
    unknown = ("wrong_signature", "input_modified") if form.benchmark and form.is_function else ()
    return [finding for finding in findings if finding.code not in unknown]


def _syntax_errors(path: str, source: str) -> Iterator[Finding]:
    try:
        parse(source)
    except SyntaxError as error:
        message = f"{path} is not valid Python: {error.msg}."
        yield Finding(error.lineno or None, "error", "syntax_error", message)


def check(
    source: str,
    problem_source: str,
    precision: Precision = "fp32",
    entry_name: str = MODEL_NEW,
    backend: str | None = None,
) -> list[Finding]:
    """Errors first, then by line. Any text may be given, and none of it is run."""
    source = clean_solution(source, entry_name)
    try:
        solution = ParsedProgram(source, parse(source), entry_name)
    except SyntaxError as error:
        message = f"This is not valid Python: {error.msg}."
        return [Finding(error.lineno or None, "error", "syntax_error", message)]
    tree = try_parse(problem_source) or ast.Module([], [])
    problem = ParsedProgram(problem_source, tree, entry_name if solution.is_function else "Model")

    rules = _RULES + _PRECISION_RULES.get(precision, ())
    found = [f for rule in rules for f in islice(rule(solution, problem), _MOST_PER_RULE)]
    found += own_work.wrong_backend(source, backend)
    return sorted(dict.fromkeys(found), key=lambda f: (f.severity != "error", f.line or 0))


def describe_findings(findings: Sequence[Finding]) -> str:
    if not findings:
        return "No findings. This check only advises: the verdict comes from running the code."
    lines = [
        ("" if finding.line is None else f"line {finding.line}: ")
        + f"{finding.severity} ({finding.code}): {clip(finding.message, MAX_MESSAGE_CHARS // 10)}"
        for finding in findings[:_MOST_SHOWN]
    ]
    if len(findings) > _MOST_SHOWN:
        lines.append(f"... and {len(findings) - _MOST_SHOWN} more")
    return "\n".join(lines)
