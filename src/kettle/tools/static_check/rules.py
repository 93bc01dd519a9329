"""The table of rules. A rule reads a solution and its problem, and yields findings."""

import ast
from collections.abc import Callable, Iterator
from itertools import islice

from kettle.common.syntax import parse, try_parse
from kettle.problems.formats.format import MODEL_NEW
from kettle.problems.source import clean_solution
from kettle.records.job import Precision
from kettle.tools.static_check import clock, includes, interface, own_work, reuse
from kettle.tools.static_check.finding import Finding
from kettle.tools.static_check.precision import half_precision, tf32
from kettle.tools.static_check.program import ParsedProgram

Rule = Callable[[ParsedProgram, ParsedProgram], Iterator[Finding]]

_RULES: tuple[Rule, ...] = (
    interface.missing_model,
    interface.wrong_signature,
    includes.missing_include,
    own_work.no_kernel,
    own_work.unused_kernel,
    own_work.hidden_failure,
    reuse.output_reused,
    reuse.cached_by_input,
    reuse.input_modified,
    reuse.tensor_subclass,
    clock.patched_library,
    clock.unjoined_thread,
    clock.unjoined_stream,
)
_PRECISION_RULES: dict[Precision, tuple[Rule, ...]] = {
    "fp32": (half_precision, tf32),
    "tf32": (half_precision,),
}
_MOST_PER_RULE = 3


def check(
    source: str, problem_source: str, precision: Precision = "fp32", entry_name: str = MODEL_NEW
) -> list[Finding]:
    """Errors first, then by line. Any text may be given, and none of it is run."""
    source = clean_solution(source, entry_name)
    try:
        solution = ParsedProgram(source, parse(source), entry_name)
    except SyntaxError as error:
        message = f"This is not valid Python: {error.msg}."
        return [Finding(error.lineno or None, "error", "syntax_error", message)]
    problem = ParsedProgram(
        problem_source, try_parse(problem_source) or ast.Module([], []), "Model"
    )

    rules = _RULES + _PRECISION_RULES.get(precision, ())
    found = (f for rule in rules for f in islice(rule(solution, problem), _MOST_PER_RULE))
    return sorted(dict.fromkeys(found), key=lambda f: (f.severity != "error", f.line or 0))
