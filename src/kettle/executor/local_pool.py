"""Runs jobs on all of this machine's GPUs, or else on its CPU."""

import asyncio
import itertools
import subprocess
import threading
import time
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.executor.base import Progress
from kettle.executor.gpus import Gpu, visible_gpus
from kettle.executor.host import judges_for, require_supported_system
from kettle.executor.local import LocalExecutor
from kettle.executor.pool import Pool
from kettle.records.device import Machine
from kettle.records.job import Job
from kettle.records.result import Outcome
from kettle.sandbox.host_limits import host_limits
from kettle.sandbox.policy import clean_environment


@dataclass(eq=False)
class _Lane:
    """One device, and the jobs on it."""

    device: str
    kind: str  # of the first lane, only until its judge has spoken
    judges: int
    span: int  # GPUs of its kind in a row from it on, which is what a job with ranks takes
    busy: int = 0
    executor: LocalExecutor | None = None  # started by the first job


class LocalPool(Pool):
    """A job waits here, and not at one device, so that it takes the first to have room."""

    def __init__(self, device: str, jobs: int | None = None, readable: Sequence[str | Path] = ()):
        require_supported_system()
        self._readable = readable
        self._lock = threading.RLock()
        self._closed = False
        self._all = _plan_lanes(device, jobs)
        self._lanes = list(self._all)  # those that work
        # A queue for each kind of device and number of ranks, with each turn's number of arrival.
        self._waiting = defaultdict[tuple[str, int], OrderedDict[Future[_Lane], int]](OrderedDict)
        self._arrivals = itertools.count()
        self._fault = ""
        self._executor(self._all[0])

    def close(self) -> None:
        with self._lock:
            self._closed, self._fault, self._lanes = True, "The executor is closed.", []
            self._hand_out()
        for lane in self._all:
            if lane.executor is not None:
                lane.executor.close()

    def devices(self, kind: str) -> int:
        """How many one job can have."""
        return max(lane.span for lane in self._lanes if lane.kind == kind)

    async def capacity(self) -> dict[str, int]:
        while lanes := self._lanes:
            if machine := await self._greet(lanes[0]):
                break
        else:
            raise MachineError(self._fault)
        with self._lock:
            lanes[0].kind = machine.device.name
            if machine.device.kind == "cpu":  # a CPU build of torch, whatever the driver sees
                self._lanes = lanes[:1]
            capacity: Counter[str] = Counter()
            for lane in self._lanes or lanes:
                capacity[lane.kind] += lane.judges
        return dict(capacity)

    async def describe(self, kind: str) -> Machine:
        await self.capacity()
        for lane in self._lanes:
            if lane.kind == kind and (machine := await self._greet(lane)):
                return machine
        raise self._lack(kind)

    async def run(self, kind: str, job: Job, progress: Progress | None) -> Outcome:
        start = time.monotonic()
        while True:
            lane = await self._take(kind, job.settings.world_size)
            try:
                if await self._greet(lane):
                    waited_s = time.monotonic() - start
                    outcome = await self._executor(lane).submit(job, progress)
                    return outcome.after_waiting(waited_s)
            finally:
                self._give_back(lane)

    def _executor(self, lane: _Lane) -> LocalExecutor:
        with self._lock:
            if self._closed:
                raise MachineError(self._fault)
            if lane.executor is None:
                lane.executor = LocalExecutor(lane.device, lane.judges, readable=self._readable)
            return lane.executor

    async def _greet(self, lane: _Lane) -> Machine | None:
        """A device whose judge cannot start is dropped: it would fail jobs as fast as they came."""
        try:
            return await self._executor(lane).machine()
        except MachineError as error:
            with self._lock:
                if lane in self._lanes:
                    self._lanes = [other for other in self._lanes if other is not lane]
                    self._fault = str(error)
                    self._hand_out()
                    if self._lanes:
                        warnings.warn(f"{lane.device} is left out. {error}", stacklevel=1)
            return None

    async def _take(self, kind: str, ranks: int) -> _Lane:
        turn: Future[_Lane] = Future()
        with self._lock:
            self._waiting[kind, ranks][turn] = next(self._arrivals)
            self._hand_out()
        try:
            return await asyncio.wrap_future(turn)  # the jobs ahead have deadlines
        except asyncio.CancelledError:
            with self._lock:
                self._waiting[kind, ranks].pop(turn, None)
                if not turn.cancel() and turn.exception() is None:  # its turn had just come
                    self._give_back(turn.result())
            raise

    def _give_back(self, lane: _Lane) -> None:
        with self._lock:
            lane.busy -= 1
            self._hand_out()

    def _hand_out(self) -> None:
        """In order of arrival, but a job that no free lane suits holds up no other kind."""
        while firsts := [
            (next(iter(queue.values())), need)
            for need, queue in self._waiting.items()
            if queue and (self._free(*need) or not self._suitable(*need))
        ]:
            _, (kind, ranks) = min(firsts)
            turn, _ = self._waiting[kind, ranks].popitem(last=False)
            if not turn.set_running_or_notify_cancel():
                continue
            if free := self._free(kind, ranks):
                lane = min(free, key=lambda lane: lane.busy)
                lane.busy += 1
                turn.set_result(lane)
            else:
                turn.set_exception(self._lack(kind))

    def _suitable(self, kind: str, ranks: int) -> list[_Lane]:
        """Groups of GPUs that do not overlap. Failing that, the judge says that it has too few."""
        alike = [lane for lane in self._lanes if lane.kind == kind]
        return [lane for lane in alike if lane.span % ranks == 0] or alike[:1]

    def _free(self, kind: str, ranks: int) -> list[_Lane]:
        return [lane for lane in self._suitable(kind, ranks) if lane.busy < lane.judges]

    def _lack(self, kind: str) -> MachineError:
        if not self._lanes:
            return MachineError(self._fault)
        others = ", ".join(sorted({lane.kind for lane in self._lanes}))
        return MachineError(f"This needs the device {kind}, and here are only: {others}.")


def _plan_lanes(device: str, jobs: int | None) -> list[_Lane]:
    gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(_gpus(device))}
    if device.startswith("cuda:"):
        gpus = {name: gpu for name, gpu in gpus.items() if name == device}
    names = list(gpus)[:jobs] or [device]
    lanes = []
    for index, name in enumerate(names):
        kind, device_bytes = gpus.get(name, (device, None))
        if jobs is None:
            judges = judges_for(device_bytes, len(names), *host_limits())
        else:
            judges = len(range(index, jobs, len(names)))
        row = itertools.takewhile(kind.__eq__, [gpu.name for gpu in gpus.values()][index:])
        # Under `auto` the first judge may still choose the CPU.
        lanes.append(_Lane(name if index else device, kind, judges, max(len([*row]), 1)))
    return lanes


def _gpus(device: str) -> list[Gpu]:
    try:
        return [] if device == "cpu" else visible_gpus(clean_environment())
    except subprocess.SubprocessError as error:
        message = f"The GPU driver does not answer. Try nvidia-smi, or --device cpu. {error}"
        raise MachineError(message) from error
