"""What the problem's own benchmark would say of a solution, beside kettle's verdict."""

from collections.abc import Sequence
from itertools import dropwhile

from kettle.judge.context import JobContext
from kettle.judge.correctness import rules
from kettle.judge.correctness.checker import Scorecard, survey_reference
from kettle.judge.correctness.format_rule import check_rule, combined
from kettle.judge.draws import OWN_INPUTS
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.solution import Solution
from kettle.problems.formats.format import Score
from kettle.problems.formats.table import FORMATS
from kettle.problems.solutions import solution_files
from kettle.problems.workloads import named_workloads
from kettle.records.formats import FormatVerdict, RuleCheck
from kettle.records.job import Workload
from kettle.records.job_record import BLAMELESS, Failure, JobFailed
from kettle.records.result import WorkloadResult
from kettle.wire.calls import returned_tree
from kettle.wire.tree import TensorNode, Tree, change_tensors

_TRIALS = 3
_FAILED = RuleCheck(passed=False)


def format_verdict(
    context: JobContext,
    source: str | None,
    scorecard: Scorecard,
    failure: Failure | None,
    rows: Sequence[WorkloadResult],
) -> FormatVerdict | None:
    """`source` is None if the solution was not admitted."""
    form = FORMATS[context.job.problem.format]
    if not form.benchmark or (failure and failure.verdict in BLAMELESS):
        return None
    if source is None:
        return FormatVerdict(benchmark=form.benchmark, passed=False)
    workloads, checks = context.workloads, dict(scorecard.format_checks)
    if (rule := workloads[0].rule) is None:
        return FormatVerdict(benchmark=form.benchmark, passed=None)
    text = files.entry_text if (files := solution_files(source, form)) else source
    passed: bool | None = all(check.passed for check in checks.values())
    if any(word in text for word in rule.forbidden):
        passed = False
    elif failure and failure.verdict in ("compile_error", "timeout"):
        passed = False if failure.verdict == "compile_error" or not passed else None
    elif failure and passed:
        done = {row.name for row in rows if row.verdict == "correct"}
        passed = _go_on(context, source, [w for w in workloads if w.name not in done], checks)
    score = _score(context, rows) if passed else None
    return FormatVerdict(
        benchmark=form.benchmark,
        passed=passed,
        workloads=checks,
        score=score.value if score else None,
        score_name=score.name if score else None,
    )


def _score(context: JobContext, rows: Sequence[WorkloadResult]) -> Score | None:
    """Only over all the workloads that the benchmark times."""
    problem, form = context.job.problem, FORMATS[context.job.problem.format]
    timings = {row.name: row.timing for row in rows if row.timing}
    names = [name for name, workload in named_workloads(problem).items() if workload.timed]
    if not (form.score and names and timings.keys() >= set(names)):
        return None
    return form.score(problem, {name: timings[name] for name in names})


def _go_on(
    context: JobContext, source: str, workloads: list[Workload], checks: dict[str, RuleCheck]
) -> bool | None:
    """In new workers, over the workloads that kettle did not finish. Adds to `checks`."""
    context.notes.progress("Going on under the benchmark's own rule")
    context.workers.close_all()
    try:
        reference, solution = Reference(context, workloads[0]), Solution(context, source)
        solution.load()
        with context.workers.finishing_on_device():
            for workload in workloads:
                if workload is not workloads[0]:
                    reference = reference.moved_to(workload)
                if (check := _trials(context, reference, solution)) is None:
                    return None
                checks[str(workload.name)] = check
                if not check.passed:
                    return False
    except JobFailed as failed:
        return None if failed.failure.verdict in BLAMELESS else False
    return True


def _trials(context: JobContext, reference: Reference, solution: Solution) -> RuleCheck | None:
    checker, checks = survey_reference(context, reference, Scorecard()), []
    rule = reference.workload.rule
    solution.construct(reference.recipe)
    if (state := reference.state()).tensors:
        solution.load_state(state)
    for trial in range(_TRIALS):
        draw, seed = reference.draw(OWN_INPUTS, "format", trial), checker.next_random_seed()
        whole = reference.call(draw, "plain", random_seed=seed).outputs
        expected = reference.worker.copy(returned_tree(whole))
        solution.make_room(whole)
        returned = returned_tree(solution.call(draw, "plain", random_seed=seed).outputs)
        trees = returned, expected.tree
        if rule and rule.broadcasts:
            trees = _without_leading_ones(returned), _without_leading_ones(expected.tree)
        try:
            rules.check_structure(*trees, draw.label)
        except JobFailed as failed:
            # Such an output cannot be read, and only some benchmarks mind its type.
            is_open = rule and rule.any_dtype and failed.failure.reason == "wrong_dtype"
            return None if is_open else _FAILED
        actual, ties_open = solution.worker.view(expected.tree), checker.survey.ordered_by_ties
        checks.append(check_rule(reference, draw, expected, actual, ties_open=ties_open) or _FAILED)
    return combined(checks)


def _without_leading_ones(tree: Tree) -> Tree:
    def shortened(node: TensorNode) -> TensorNode:
        return node.model_copy(update={"shape": tuple(dropwhile(lambda n: n == 1, node.shape))})

    return change_tensors(tree, shortened)
