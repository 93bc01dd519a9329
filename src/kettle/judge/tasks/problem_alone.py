"""The jobs that need no solution."""

from kettle.judge.context import JobContext
from kettle.judge.correctness.checker import Scorecard, survey_reference
from kettle.judge.correctness.trials import Trials
from kettle.judge.draws import OWN_INPUTS
from kettle.judge.timing.roofline import floor_of, measure_ceilings
from kettle.judge.workers.reference import Reference
from kettle.records.job_record import Failure, JobFailed
from kettle.records.result import (
    ProblemCheck,
)
from kettle.records.roofline import Roofline


def find_roofline(context: JobContext) -> Roofline:
    ceilings = measure_ceilings(context.host, context.workers, context.notes)
    reference = Reference(context, context.workloads[-1])
    with context.workers.finishing_on_device():
        reference.construct_first()
        draw = reference.draw(OWN_INPUTS, "first")
        floor = floor_of(context.host, context.settings, draw, reference.survey(draw))
    return Roofline(ceilings=ceilings, floor=floor)


def check_problem(context: JobContext) -> ProblemCheck:
    """Put the reference, in a second worker, through the trials that a solution faces."""
    failure = None
    try:
        for workload in context.workloads:
            with context.naming(workload), context.workers.finishing_on_device():
                checker = survey_reference(context, Reference(context, workload), Scorecard())
                trials = Trials(checker, Reference(context, workload))
                trials.run_first()
                trials.run_rest()
            context.workers.close_all()
    except JobFailed as failed:
        failure = failed.failure
        if failure.verdict in ("incorrect", "rejected"):
            message = f"The reference does not pass against itself: {failed}"
            failure = Failure(verdict="problem_error", reason="unrepeatable", message=message)
    return ProblemCheck(failure=failure, flags=tuple(sorted(context.notes.flags)))
