"""Precompiled headers that builds did without, and that are made in the background."""

import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from kettle.common.cache import make_key
from kettle.common.errors import MachineError
from kettle.compiler.steps import BuildStep, StepFailed, StepRunner

# Solutions choose their flags, so they must not be able to fill the host with compilers.
_MOST_AT_ONCE = 2


class Backlog:
    """Its threads end with the process, and so do the compilers that they wait for."""

    def __init__(self, steps: StepRunner) -> None:
        self._steps = steps
        self._lock = threading.Lock()
        self._missed: dict[str, BuildStep] = {}
        self._threads: dict[str, threading.Thread] = {}

    def add(self, steps: list[BuildStep]) -> None:
        """Those of one build. They wait for `start`, unless an earlier build missed them too."""
        with self._lock:
            for key, step in {self._steps.key(step): step for step in steps}.items():
                if self._missed.pop(key, None):
                    self._begin(key, step)
                else:
                    self._missed[key] = step

    def start(self) -> None:
        with self._lock:
            for key, step in self._missed.items():
                self._begin(key, step)
            self._missed.clear()

    def was_cut_short(self, step: BuildStep) -> bool:
        """As by the end of a short command. In the background it might then never be made."""
        cache, key = self._steps.cache, self._steps.key(step)
        with suppress(MachineError):  # somebody is at it
            if cache.find(_begun(key)):
                with cache.lock(key, 0):
                    return True
        return False

    def _begin(self, key: str, step: BuildStep) -> None:
        self._threads = {k: thread for k, thread in self._threads.items() if thread.is_alive()}
        if key in self._threads or len(self._threads) >= _MOST_AT_ONCE:
            return
        self._threads[key] = threading.Thread(target=self._make, args=[step], daemon=True)
        self._threads[key].start()
        with suppress(MachineError, OSError), tempfile.TemporaryDirectory() as folder:
            (mark := Path(folder, "begun")).touch()
            self._steps.cache.publish(_begun(key), [mark])

    def _make(self, step: BuildStep) -> None:
        with suppress(StepFailed, MachineError, OSError):  # a build that needs it will say why
            self._steps.make_once(step)


def _begun(key: str) -> str:
    return make_key("begun", key)
