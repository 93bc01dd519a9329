"""Jobs with no verdict on a solution: compile it, find a problem's floor, check a problem."""

from kettle.judge.context import Context
from kettle.judge.correctness.checker import Tally
from kettle.judge.correctness.trials import OWN_INPUTS, Trials
from kettle.judge.failure import JobFailed
from kettle.judge.tasks.subject import Subject
from kettle.judge.timing.roofline import floor_of, measure_ceilings
from kettle.judge.workers.reference import Reference
from kettle.records.job_record import Failure
from kettle.records.result import Compilation, ProblemCheck
from kettle.records.roofline import Roofline


def compile_solution(context: Context) -> Compilation:
    subject = Subject(context)
    try:
        with subject.opened():
            if subject.build_error:  # it caught the error, but the author wants to know
                raise JobFailed("compile_error", "build_failed", subject.build_error)
    except JobFailed as failed:
        return Compilation(failure=failed.failure, build=subject.build)
    return Compilation(build=subject.build)


def find_roofline(context: Context) -> Roofline:
    ceilings = measure_ceilings(context)
    reference = Reference(context, context.workloads[-1])
    with context.finishing_on_device():
        reference.construct_first()
        draw = reference.draw(OWN_INPUTS, "first")
        floor = floor_of(context, draw, reference.survey(draw))
    return Roofline(ceilings=ceilings, floor=floor)


def check_problem(context: Context) -> ProblemCheck:
    """Put the reference, in a second worker, through the trials that a solution faces."""
    failure = None
    try:
        for workload in context.workloads:
            with context.finishing_on_device():
                trials = Trials(context, Reference(context, workload), Tally())
                twin = Reference(context, workload)
                trials.set_up(twin)
                trials.run_first(twin)
                trials.run_rest(twin)
            context.close_workers()
    except JobFailed as failed:
        failure = failed.failure
        if failure.verdict in ("incorrect", "rejected"):
            message = f"The reference does not pass against itself: {failed}"
            failure = Failure(verdict="problem_error", reason="unrepeatable", message=message)
    return ProblemCheck(failure=failure, flags=tuple(sorted(context.flags)))
