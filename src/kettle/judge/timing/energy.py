"""Energy for one call: the GPU's power during a loop of calls, times a call's share of the loop."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from kettle.judge import hardware
from kettle.judge.context import Notes
from kettle.judge.draws import Draw
from kettle.judge.workers.side import Side
from kettle.records.result import Energy

# NVML's counter moves about ten times a second, and power takes a moment to settle.
_LOOP_S = 1.5
_STEADY_S = 1.0
_POLL_S = 0.002

Tick = tuple[float, int]  # when the counter moved, and its millijoules


def measure_energy(draw: Draw, solution: Side, reference: Side, notes: Notes) -> Energy | None:
    """On one GPU. None without NVML's bindings, and on a GPU that does not count."""
    try:
        import pynvml
    except ImportError:
        return None
    notes.progress("Measuring energy")
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{hardware.gpu_identity(0)}")
        pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
    except pynvml.NVMLError as error:
        notes.progress(f"NVML gives no energy here: {error}")
        return None

    def millijoules(side: Side) -> float | None:
        with _following(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)) as ticks:
            call_us = side.repeat(draw, _LOOP_S)
            watts = steady_watts(ticks, until=time.monotonic())
        return None if watts is None else watts * call_us / 1000

    ours, theirs = millijoules(solution), millijoules(reference)
    if ours is None or theirs is None:
        return None
    return Energy(solution_mj=ours, reference_mj=theirs)


def steady_watts(ticks: list[Tick], until: float) -> float | None:
    """From one move of the counter to another, so that its coarseness does not show."""
    steady = [tick for tick in ticks if until - _STEADY_S <= tick[0] <= until]
    if len(steady) < 3:
        return None
    (start, before), (end, after) = steady[0], steady[-1]
    return (after - before) / (end - start) / 1000


@contextlib.contextmanager
def _following(read: Callable[[], int]) -> Iterator[list[Tick]]:
    ticks: list[Tick] = []
    done = threading.Event()

    def follow() -> None:
        last = read()
        while not done.wait(_POLL_S):
            if (now := read()) != last:
                ticks.append((time.monotonic(), last := now))

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield ticks
    finally:
        done.set()
        thread.join(_LOOP_S)
