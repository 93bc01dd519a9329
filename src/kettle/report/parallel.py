"""Much work of one kind, spread over the machine's cores.

The processes start by exec, since `multiprocessing` would run the caller's script again. Each gets
one batch and ends with it, so none is left behind for long if the caller is killed.
"""

import math
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from kettle.common.errors import KettleError, MachineError

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# A process takes about as long to start as the smallest batch of pages takes to write.
SMALLEST_BATCH, _LARGEST_BATCH = 50, 600
_MOST_PROCESSES = 16
_DEADLINE_S = 3600


def spread(work: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processes = min(cores or 1, _MOST_PROCESSES, len(items) // SMALLEST_BATCH)
    if processes < 2:
        return list(map(work, items))
    rounds = math.ceil(len(items) / processes / _LARGEST_BATCH)
    size = math.ceil(len(items) / processes / rounds)
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    with ThreadPoolExecutor(processes) as threads:
        return [each for batch in threads.map(partial(_delegate, work), batches) for each in batch]


def _delegate(work: Callable[[Item], Answer], batch: Sequence[Item]) -> list[Answer]:
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((work, batch)),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            timeout=_DEADLINE_S,
        )
    except subprocess.TimeoutExpired:
        raise MachineError(f"The report was not written within {_DEADLINE_S} s.") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace") or f"status {done.returncode}"
        raise MachineError(f"A process failed while it wrote the report: {cause}")
    answers: list[Answer] | KettleError = pickle.loads(done.stdout)
    if isinstance(answers, KettleError):
        raise answers
    return answers


def _do_batch() -> object:
    work, batch = pickle.load(sys.stdin.buffer)
    try:
        return list(map(work, batch))
    except KettleError as error:
        return error


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(_do_batch()))
