"""Grading an episode's likeliest kernels again, so that a lucky timing does not pick the best."""

from kettle.agent.calls import ToolRunner
from kettle.records.reasons import is_machine_fault
from kettle.runs.candidate import Candidate

MAX_FINALISTS = 3


async def grade_finalists(tools: ToolRunner, passed: Candidate | None) -> list[Candidate]:
    """Those that may beat the submission that `passed`. A machine's fault ends the list."""
    graded = []
    for each in _finalists(tools, passed)[:MAX_FINALISTS]:
        tools.report(f"grading {each.kernel_id} again")
        graded.append(again := await tools.grade(each.solution, new_draws=True))
        is_untimed = again.is_correct and not again.speedup  # then none can be better
        if is_untimed or is_machine_fault(again.result):
            break
    return graded


def _finalists(tools: ToolRunner, passed: Candidate | None) -> list[Candidate]:
    """The fastest that were timed, then the best profiled, then the latest."""
    passing, bench = tools.log.passing(), tools.workbench()
    if passed:
        others = [each for each in passing if each.solution != passed.solution]
        return [each for each in others if (each.speedup or 0) > (passed.speedup or 0)]
    profiles = {each.solution: bench.profile_of(each.solution) for each in passing}
    times = {source: each.time_us for source, each in profiles.items() if each and each.time_us}
    least = min(times.values(), default=0)
    return sorted(
        passing,
        key=lambda each: (not each.speedup, not each.speedup and times.get(each.solution) != least),
    )
