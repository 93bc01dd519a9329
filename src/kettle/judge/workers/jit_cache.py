"""Keeps what Triton and Inductor compiled, for one problem, source and toolchain only.

The archive is written by confined code, so the judge never looks inside it.
"""

import contextlib
import shutil

from kettle.common.cache import NotAFileError, make_key
from kettle.judge.context import Context
from kettle.judge.workers.side import Side
from kettle.wire import protocol
from kettle.wire.protocol import ARCHIVE

# An evaluation compiles for more shapes than a single call does.
_FULLEST_FIRST = ("evaluate", "profile", "compile")


class JitCache:
    def __init__(self, context: Context, source: str | None) -> None:
        """`source` is the solution's, or None for the torch.compile baseline."""
        settings, machine = context.settings, context.machine
        owner = (context.job.problem, source, machine.device.name, machine.versions)
        self._cache = context.cache
        self._key = make_key("jit", *owner, settings.precision, settings.sizes)
        self._task = context.job.task
        # Under a chosen seed the inputs repeat, and a solution could keep its answers here.
        self._enabled = source is None or settings.seed is None

    def restore(self, side: Side) -> None:
        """Before the side loads its source."""
        for task in _FULLEST_FIRST if self._enabled else ():
            if entry := self._cache.find(make_key(self._key, task)):
                with contextlib.suppress(FileNotFoundError):  # cleared meanwhile
                    shutil.copyfile(entry / ARCHIVE, side.worker.scratch / ARCHIVE)
                return

    def save(self, side: Side) -> None:
        key = make_key(self._key, self._task)
        if self._enabled and not self._cache.find(key):
            side.ask(protocol.PackJitFiles(), protocol.Done, "while its builds were saved")
            with contextlib.suppress(NotAFileError):
                self._cache.publish(key, [side.worker.scratch / ARCHIVE])
