"""Measuring what the device can do at best, with the clock that times solutions."""

import statistics
from collections.abc import Callable

import torch

from kettle.records.roofline import Ceilings
from kettle.wire.replies import Measurement
from kettle.worker.clocks.timers import Clock, EventClock
from kettle.worker.programs.loading import set_tf32

_REPEATS = 5
_LAUNCH_REPEATS = 21
_HOLD_S = 0.02
_STREAMED_BYTES = {"cuda": 2**30, "cpu": 2**28}  # far more than any cache holds
_L2_PASSES = 64
_MOST_BATCHES = 3
_WAITED_SHARE, _SHARED_SLOWDOWN = 0.05, 1.25


class _Sampler:
    """Times calls, and notices when other work leaves it too few undisturbed ones."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.disturbed = False

    def times_us(self, call: Callable[[], object], repeats: int) -> list[float]:
        def run() -> None:
            call()

        run()
        for _ in range(1 if self.disturbed else _MOST_BATCHES):
            batch = [self._clock.time(run, lambda: None, _HOLD_S) for _ in range(repeats)]
            measurements = [timed.measurement for timed in batch]
            if self._were_quiet(measurements):
                break
        else:
            self.disturbed = True
        return [measurement.time_us for measurement in measurements]

    def _were_quiet(self, measurements: list[Measurement]) -> bool:
        if isinstance(self._clock, EventClock):
            return self._clock.slowdown() < _SHARED_SLOWDOWN
        quiet = [each for each in measurements if each.waited_us <= _WAITED_SHARE * each.time_us]
        return 2 * len(quiet) > len(measurements)


def measure_ceilings(clock: Clock, device: torch.device) -> Ceilings:
    sampler = _Sampler(clock)
    return _measure(sampler, device).model_copy(update={"disturbed": sampler.disturbed})


def _measure(sampler: _Sampler, device: torch.device) -> Ceilings:
    def giga_per_s(amount: int, call: Callable[[], object]) -> float:
        return amount / min(sampler.times_us(call, _REPEATS)) / 1e3

    def product_tflops(side: int, dtype: torch.dtype, *, tf32: bool = False) -> float:
        set_tf32(enabled=tf32)
        left, right, out = torch.randn(3, side, side, dtype=dtype, device=device)
        return giga_per_s(2 * side**3, lambda: torch.mm(left, right, out=out)) / 1e3

    on_gpu = device.type == "cuda"
    nbytes = _STREAMED_BYTES[device.type]
    if on_gpu:
        nbytes = min(nbytes, torch.cuda.mem_get_info()[0] // 4)
    source, target = torch.rand(2, nbytes // 4, device=device)
    copy_gb_s = giga_per_s(2 * source.nbytes, lambda: target.copy_(source))
    one = target[:1].clone()
    common = Ceilings(
        dram_gb_s=max(copy_gb_s, giga_per_s(source.nbytes, source.sum)),
        copy_gb_s=copy_gb_s,
        fp32_tflops=product_tflops(4096 if on_gpu else 1024, torch.float32),
        launch_floor_us=statistics.median(sampler.times_us(lambda: one.fill_(1), _LAUNCH_REPEATS)),
    )
    if not on_gpu:
        return common
    # Rows that are all the same memory, which L2 holds and no one L1 does.
    rows = source[: torch.cuda.get_device_properties(device).L2_cache_size // 16]
    rows = rows.expand(_L2_PASSES, -1)
    return common.model_copy(
        update={
            "l2_gb_s": giga_per_s(rows.nbytes, lambda: rows.sum(dim=1)),
            "tf32_tflops": product_tflops(8192, torch.float32, tf32=True),
            "half_tflops": product_tflops(8192, torch.float16),
        }
    )
