"""The table of tasks."""

from collections.abc import Callable

from kettle.judge.context import JobContext
from kettle.judge.tasks.binaries.disassembly import disassemble
from kettle.judge.tasks.compiled_reference import compile_reference
from kettle.judge.tasks.description import describe
from kettle.judge.tasks.evaluation import evaluate
from kettle.judge.tasks.problem_alone import check_problem, find_roofline
from kettle.judge.tasks.profile.profiler import profile
from kettle.judge.tasks.sanitize.sanitizer import sanitize
from kettle.judge.tasks.specimen import compile_solution, on_specimen
from kettle.records.job import Task
from kettle.records.result import Outcome

TASKS: dict[Task, Callable[[JobContext], Outcome]] = {
    "evaluate": evaluate,
    "check_problem": check_problem,
    "describe": describe,
    "compile_reference": compile_reference,
    "roofline": find_roofline,
    "compile": on_specimen(compile_solution),
    "profile": on_specimen(profile),
    "disassemble": on_specimen(disassemble),
    "sanitize": on_specimen(sanitize),
}
