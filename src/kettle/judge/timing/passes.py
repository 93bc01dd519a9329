"""How the time of a call with a backward pass divides between the two passes."""

import contextlib
from collections.abc import Sequence

from kettle.judge.correctness.gradients import replanned
from kettle.judge.draws import Draw
from kettle.judge.timing.series import Series, measurement_of
from kettle.records.job_record import JobFailed
from kettle.records.result import Times
from kettle.wire.calls import upstream_of

_FEWEST_PAIRS, _MOST_PAIRS, _PAIRS_US = 2, 5, 20_000


def forward_shares(sides: Sequence[Series], base: Draw) -> dict[Series, float]:
    """From calls that stop before backward. No score depends on them, so they are not checked."""
    if upstream_of(base.inputs.tree) is None:
        return {}
    # The same count on every side keeps modules with state in step.
    slowest_us = max(series.median_us for series in sides)
    pairs = min(max(int(_PAIRS_US / (slowest_us + 1)), _FEWEST_PAIRS), _MOST_PAIRS)
    draws, shares = [base, replanned(base, way="forward_only")] * pairs, {}
    for series in sides:
        with contextlib.suppress(JobFailed):
            times_us = [_time_us(series, draw) for draw in draws]
            whole_us, forward_us = min(times_us[::2]), min(times_us[1::2])
            shares[series] = forward_us / whole_us if forward_us < whole_us else 1
    return shares


def _time_us(series: Series, draw: Draw) -> float:
    called = series.side.call(draw, "timed", hold_s=series.hold_s, warm=series.warm)
    return measurement_of(called).time_us


def split(times: Times, share: float) -> Times:
    forward_us = share * times.median_us
    return times.model_copy(
        update={"forward_us": forward_us, "backward_us": times.median_us - forward_us}
    )
