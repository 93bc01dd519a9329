"""How many calls go into a batch that the judge times, and whether one fits at all."""

import statistics as stats
from functools import cached_property

import torch

from kettle.judge.timing.load import Delayed
from kettle.judge.timing.rounds import Rounds
from kettle.judge.timing.series import Series
from kettle.judge.timing.stopwatch import Lap
from kettle.sandbox.host_limits import host_limits
from kettle.wire.tree import packed_bytes, tensor_nodes

# On the CPU, a further try has twice the calls, over which its cold start is spread. After a delay
# it has half, which fit between two interruptions.
_FIRST_CALLS, _LEAST_GROWTH, _MOST_GROWTH = 16, 0.5, 4
_BATCH_US = 2000
_BATCH_BYTES = {"cuda": 2**30, "cpu": 2**23}
_LARGE_BYTES = 2**26
# Of a call's bytes: for a single call, for each of several, and with all that a job holds besides.
_LEAST_COPIES, _COPIES, _ALL_COPIES = 3, 8, 16
_QUEUED_LAUNCHES = 400  # a launch queue takes about 1,000
_STATEFUL_CALLS = 4  # rounding adds up in a module's state


class NoBatch(Exception):
    """This problem or machine allows none, whatever the solution does."""


class BatchSizes:
    def __init__(self, rounds: Rounds, device: torch.device) -> None:
        self._checker, self._reference, self._device = rounds.checker, rounds.reference, device
        self._workers = rounds.reference.side.worker, rounds.solution.side.worker
        trees = rounds.base.inputs.tree, self._reference.calls[-1].outputs
        self._call_bytes = sum(map(packed_bytes, trees)) + 1
        self._tensors = sum(len(tensor_nodes(tree)) for tree in trees)
        self._peak_bytes = self._reference.calls[0].peak_bytes or 0
        self._growth = {False: 1.0, True: 1.0}  # by `queued`
        self._most = {False: _QUEUED_LAUNCHES, True: _QUEUED_LAUNCHES}

    @property
    def is_large(self) -> bool:
        return self._call_bytes > _LARGE_BYTES

    @property
    def is_huge(self) -> bool:
        return self._call_bytes > _BATCH_BYTES["cuda"]

    def calls(self, series: Series, *, queued: bool) -> int:
        growth, kind = self._growth[queued], self._device.type
        launches = (series.last.launches or 10) if queued else 0
        limits = [
            self._that_fit,
            self._most[queued],
            growth * _FIRST_CALLS,
            growth * _BATCH_US // self.rough_us(series) + 1,
            growth * _BATCH_BYTES[kind] // self._call_bytes,
            _QUEUED_LAUNCHES // (launches + self._tensors + 1),
        ]
        if self._checker.reference.keeps_state and not self._checker.survey.repeatable:
            limits.append(_STATEFUL_CALLS)
        return max(int(min(limits)), 1)

    def learn(self, lap: Lap | None, calls: int, *, queued: bool) -> None:
        """From the solution's batch, or from the lack of a right one."""
        if lap is None:  # it may return the same memory each time, or its state may drift
            self._most[queued] = 1
            return
        growth = self._growth[queued] * (0.5 if lap.delay_us else 2)
        most = _MOST_GROWTH if self._device.type == "cpu" else 1
        self._growth[queued] = min(max(growth, _LEAST_GROWTH), most)
        if queued and not lap.all_queued:
            self._most[queued] = calls // 4

    def rough_us(self, series: Series) -> float:
        """A call's time, whatever its worker says."""
        handling_us = 2 * stats.median(self._reference.round_trips_us)
        return max(series.median_us, min(series.round_trips_us) - handling_us, 1)

    def lack_of_memory(self) -> Exception:
        """A solution could take the memory, so only a large problem goes without a batch."""
        if self._device.type == "cuda":
            needed_bytes = _ALL_COPIES * self._call_bytes + 4 * self._peak_bytes
            if needed_bytes < torch.cuda.mem_get_info()[1]:
                return Delayed("too little of the GPU's memory was free to check its time")
        return NoBatch("the inputs and outputs are too large")

    @cached_property
    def _that_fit(self) -> int:
        """Asked once, since the arenas keep the room that the first batch takes."""
        if self._device.type == "cpu":
            free = (
                host_limits().memory_bytes * _LEAST_COPIES // _ALL_COPIES
                if self.is_large
                else 2**30
            )
        elif self._checker.settings.world_size > 1:
            raise NoBatch("there are several GPUs")
        elif not all(w.gate and w.arena_device == self._device for w in self._workers):
            raise NoBatch("this driver cannot share device memory")
        else:
            free = torch.cuda.mem_get_info()[0] - self._peak_bytes
            if self.is_large and free < _ALL_COPIES * max(self._call_bytes, _BATCH_BYTES["cuda"]):
                torch.cuda.empty_cache()
                free = torch.cuda.mem_get_info()[0] - self._peak_bytes
        if free < _LEAST_COPIES * self._call_bytes:
            raise self.lack_of_memory()
        return free // (_COPIES * self._call_bytes)
