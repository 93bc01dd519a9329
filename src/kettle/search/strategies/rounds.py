"""Rounds of episodes side by side. Each round starts from the best kernels so far."""

import math
from collections.abc import Sequence

from kettle.common.units import whole_share
from kettle.runs.candidate import Candidate
from kettle.runs.episode_log import EpisodeLog, best_kernels
from kettle.search.options import Search
from kettle.search.strategies.strategy import Next, Step

NEAR_THE_FLOOR = 0.95  # as a SOL score


def rounds(search: Search, logs: Sequence[EpisodeLog]) -> Next:
    finished = {(log.started.round, log.started.sample) for log in logs if log.is_finished}
    for number in range(1, search.rounds + 1):
        if left := [n for n in range(1, search.samples + 1) if (number, n) not in finished]:
            earlier = [log for log in logs if log.started.round < number]
            if why := _reason_to_stop(earlier, number - 1):
                return Next(early_stop=why)
            # Two samples for each, so that one unlucky episode does not waste a good kernel.
            starts = [*filter(_is_worth_a_start, best_kernels(earlier))][
                : math.ceil(search.samples / 2)
            ]
            return Next(
                [
                    Step(number, n, starts[(n - 1) % len(starts)] if starts else None, earlier)
                    for n in left
                ]
            )
    return Next()


def _is_worth_a_start(kernel: Candidate) -> bool:
    """Not if it is slower than what it started from, unless it is a port of that."""
    over, start = kernel.result.gain_over_start, kernel.started.start
    return not (over and over.speedup < 1 and start and not start.gpu)


def _reason_to_stop(logs: Sequence[EpisodeLog], latest: int) -> str | None:
    if any(log.ended and log.ended.ending == "problem_error" for log in logs):
        return "the problem itself fails"
    if not (kernels := best_kernels(logs)):
        return None
    if (gain := kernels[0].result.gain) is None:
        is_disturbed = "timing_disturbed" in kernels[0].result.flags
        return None if is_disturbed else "a kernel is correct, and nothing is timed"
    if (sol := min(each.sol or 0 for each in kernels[0].result.timings)) >= NEAR_THE_FLOOR:
        return f"the best kernel is at {whole_share(sol)} of the speed of light"
    before = best_kernels(log for log in logs if log.started.round < latest)
    is_new = all(each.solution != kernels[0].solution for each in before)
    if before and not (is_new and gain.speedup_ci[0] > (before[0].speedup or 0)):
        return f"round {latest} gained nothing"
    return None
