"""Collects hardware counters: ncu around a fresh, confined worker."""

import re
from collections.abc import Sequence

from kettle.judge.tasks.nvidia_tools import (
    HOW_TO_PERMIT_COUNTERS,
    Unavailable,
    counters_restricted,
    read_left_file,
    require_program,
    why_a_tool_cannot_attach,
)
from kettle.judge.tasks.profile import counters
from kettle.judge.tasks.profile.counters import Reading, first_error, parse_readings
from kettle.judge.tasks.specimen import Probed
from kettle.records.device import Machine
from kettle.sandbox.command import Wrapper
from kettle.wire.replies import Work

_LOG = "ncu.csv"
_MOST_LAUNCHES = 4  # each is replayed many times
_LEAST_SHARE = 0.05
_REFUSED = f"the driver refuses them; {HOW_TO_PERMIT_COUNTERS}"
_ENVIRONMENT = {
    "NV_COMPUTE_PROFILER_LOCAL_CONNECTION_OVERRIDE": "uds",  # a worker has no loopback
    "NV_COMPUTE_PROFILER_DISABLE_STOCK_FILE_DEPLOYMENT": "1",
}


def worth_counting(works: Sequence[Work]) -> list[Work]:
    """The slowest kernel, and the next ones while all their launches fit.

    ncu takes launches in the order that they come, so a kernel with many would crowd out the rest.
    """
    kernels = sorted((w for w in works if w.shape and w.symbol), key=lambda work: -work.time_us)
    total_us = sum(work.time_us for work in kernels)
    chosen = kernels[:1]
    for work in kernels[1:]:
        fits = work.launches + sum(each.launches for each in chosen) <= _MOST_LAUNCHES
        if fits and work.time_us >= _LEAST_SHARE * total_us:
            chosen.append(work)
    return chosen


def wrapper_for(kernels: Sequence[Work], machine: Machine, capability: tuple[int, int]) -> Wrapper:
    program = require_program("ncu")
    if reason := why_a_tool_cannot_attach(machine.sandbox):
        raise Unavailable(reason)
    if counters_restricted():
        raise Unavailable(_REFUSED)
    names = "|".join(re.sub(r"\W", ".", work.symbol, flags=re.ASCII) for work in kernels)
    options = {
        "--target-processes": "application-only",
        "--config-file": "off",
        "--profile-from-start": "off",
        "--clock-control": "none",
        "--kernel-name-base": "mangled",
        "--kernel-name": f"regex:^({names})$",
        "--launch-count": str(min(sum(work.launches for work in kernels), _MOST_LAUNCHES)),
        "--section": counters.SECTION,
        "--metrics": ",".join(counters.metrics_for(capability)),
        "--apply-rules": "no",
        "--page": "raw",
        "--print-units": "base",
        "--print-kernel-base": "mangled",
        "--print-metric-instances": "details",
        "--log-file": _LOG,
    }
    argv = [str(program), "--csv", *(word for option in options.items() for word in option)]
    return Wrapper(argv, [program.parent], _ENVIRONMENT)


def readings_of(probed: Probed) -> dict[str, Reading]:
    """The longest counted launch of each kernel, by its symbol."""
    log = read_left_file(probed.scratch / _LOG)
    if readings := sorted(parse_readings(log), key=counters.duration_us):
        return {reading.symbol: reading for reading in readings}
    printed = f"{probed.output}\n{log}"
    if "ERR_NVGPUCTRPERM" in printed:
        raise Unavailable(_REFUSED)
    if probed.failure and probed.failure.verdict == "timeout":
        raise Unavailable("ncu did not finish in time; try a smaller size")
    cause = first_error(printed) or (
        probed.failure.message if probed.failure else "it saw no kernel"
    )
    raise Unavailable(f"ncu failed: {' '.join(cause.split())[:200]}")
