"""What a verdict is worth to a trainer."""

import math

from kettle.records.base import Record
from kettle.records.reasons import party_of
from kettle.records.result import Result

# The judge can resolve little of a tampered clock on the smallest kernels, so the gain is bounded.
_MOST_SPEEDUP = 100


class Reward(Record):
    """`total` is `correct + speed`. All three are None where the fault is not the solution's.

    Where other work spoilt the timing, only `correct` is known. Any number for its speed would
    either punish a fast kernel or pay a slow one.
    """

    total: float | None
    correct: float | None  # 1 or 0
    speed: float | None  # log2(1 + speedup): 1 for matching the reference
    result: Result | None  # None if there was no solution to grade


def reward_of(result: Result | None) -> Reward:
    """Every failure earns 0: credit for compiling or running would go to cheats first."""
    # A backend that the machine lacks earns 0 too, or a policy could choose it in place of failing.
    if result is not None and party_of(result.failure) in ("machine", "problem"):
        return Reward(total=None, correct=None, speed=None, result=result)
    if result is None or result.verdict != "correct":
        return Reward(total=0, correct=0, speed=0, result=result)
    speed = 0.0
    if "degenerate_problem" not in result.flags:
        if (speedup := result.speedup) is not None:
            speed = math.log2(1 + min(speedup, _MOST_SPEEDUP))
        elif result.lacks_quiet_timing:
            return Reward(total=None, correct=1, speed=None, result=result)
    return Reward(total=1 + speed, correct=1, speed=speed, result=result)
