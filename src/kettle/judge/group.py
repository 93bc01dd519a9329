"""What the solutions of a group share: the secret behind their trials, and what follows from it."""

import secrets
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from kettle.judge.correctness.compare import Expected
from kettle.judge.draws import Draw
from kettle.judge.recipe import Recipe
from kettle.records.device import Machine
from kettle.records.job import Job
from kettle.wire.tree import Values

T = TypeVar("T")

_SHARE_OF_MEMORY = 0.1
_REPORT_EVERY_S, _TURN_TIMEOUT_S = 5, 3600


def new_secret() -> int:
    return secrets.randbits(53)  # as many as survive JSON in any language


class Budget:
    """Once it is spent, nothing more is kept: each solution goes through the trials in order."""

    def __init__(self, machine: Machine) -> None:
        self._total = machine.device.memory_bytes
        self._left = self._total * _SHARE_OF_MEMORY
        self._on_gpu = machine.device.kind == "cuda"

    def grants(self, nbytes: int) -> bool:
        if nbytes > self._left:
            return False
        if self._on_gpu and nbytes > 2**24 and torch.cuda.mem_get_info()[0] < self._total / 2:
            return False
        self._left -= nbytes
        return True


class Memo(Generic[T]):
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._items: dict[Hashable, T] = {}

    def find(self, key: Hashable) -> T | None:
        return self._items.get(key)

    def keep(self, key: Hashable, item: T, nbytes: int) -> bool:
        """Whether this is the item that `find` gives from now on."""
        if key in self._items or not self._budget.grants(nbytes):
            return False
        return self._items.setdefault(key, item) is item


class Answer(NamedTuple):
    """For one trial."""

    draw: Draw
    outputs: Values  # the reference's
    truth: Sequence[torch.Tensor]
    expected: list[Expected]


class Rehearsal(NamedTuple):
    recipe: Recipe
    flags: set[str]


class Group:
    """Evaluations of one problem, with the same settings, whose texts were all fixed beforehand."""

    def __init__(self, first: Job, machine: Machine) -> None:
        self._terms = _terms(first)
        self.secret = new_secret() if first.settings.seed is None else first.settings.seed
        self.leader = first
        self.rehearsed = threading.Event()  # the leader has warmed a reference's worker, or failed
        self.rehearsal: Rehearsal | None = None  # if the problem passed it
        self._queueing = threading.Lock()
        self._last_in_line: threading.Event | None = None
        budget = Budget(machine)
        self.draws: Memo[Draw] = Memo(budget)
        self.answers: Memo[Answer] = Memo(budget)
        self.samples_us: dict[Hashable, list[float]] = {}  # the latest of each trusted side
        self._sources: set[int] = set()

    def is_for(self, job: Job) -> bool:
        return _terms(job) == self._terms

    def wait_for_reference(self, progress: Callable[[str], None]) -> Callable[[], None]:
        """They use one worker in turn, since short calls differ by some per cent between workers.

        Returns what lets the next one go ahead.
        """
        done, deadline = threading.Event(), time.monotonic() + _TURN_TIMEOUT_S
        with self._queueing:
            ahead, self._last_in_line = self._last_in_line, done
        while ahead and not ahead.wait(_REPORT_EVERY_S) and time.monotonic() < deadline:
            progress("Waiting for the device")
        return done.set

    def admits(self, source: str) -> bool:
        """Each text once: its JIT cache could hold the answers from the first time."""
        is_new = hash(source) not in self._sources
        self._sources.add(hash(source))
        return is_new


def _terms(job: Job) -> Job:
    return job.model_copy(update={"solution": ""})
