"""Runs one step of a build, confined, and caches what it makes."""

import os
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from kettle.common.cache import Cache, NotAFileError, make_key
from kettle.common.errors import MachineError
from kettle.compiler.errors import BuildLimitError
from kettle.compiler.toolchain import NATIVE, Toolchain
from kettle.sandbox.command import Command, Runner
from kettle.sandbox.usage import out_of_memory_kills

_SHARED_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class BuildStep:
    """Programs that run in turn in a folder of their own, and the files that they make there.

    Flags can run code, so no two steps share a folder, and a step's key covers all that it is
    given: what one request builds can reach another only if that one would have built the same.
    """

    programs: Sequence[Sequence[str]]
    products: Sequence[str]
    texts: Mapping[str, str] = field(default_factory=dict)  # files to write first
    copies: Mapping[str, Path] = field(default_factory=dict)  # cached files to copy in
    readable: Sequence[Path] = ()  # cached folders that hold no solution's code
    env: Mapping[str, str] = field(default_factory=dict)
    essence: str | None = None  # stands for `texts` in the key, where their layout is no matter
    same_as: "BuildStep | None" = None  # a slower way to the same products, whose key this takes


class StepFailed(Exception):
    """The message is the programs' output."""


def native(*names: str) -> dict[str, str]:
    """kettle's own sources, as texts for a step."""
    return {name: (NATIVE / name).read_text(encoding="utf-8") for name in names}


def to_file(program: Sequence[str], file: str) -> list[str]:
    """A runner returns only the ends of a long output."""
    return ["/bin/sh", "-c", f'exec "$@" > {file}', "sh", *program]


@dataclass(frozen=True)
class StepRunner:
    cache: Cache
    scratch_root: Path
    run: Runner
    toolchain: Toolchain

    def key(self, step: BuildStep) -> str:
        step = step.same_as or step
        texts = step.texts if step.essence is None else step.essence
        inputs = (step.programs, step.products, texts, step.copies, step.readable, step.env)
        return make_key(self.toolchain.identity, inputs)

    def make(self, step: BuildStep, deadline: float) -> Path:
        """The cached folder of the step's products. `deadline` is on the monotonic clock."""
        key = self.key(step)
        if entry := self.cache.find(key):
            return entry
        with self._scratch() as scratch:
            for name, text in step.texts.items():
                (scratch / name).write_text(text, encoding="utf-8", errors="replace")
            for name, file in step.copies.items():
                shutil.copyfile(file, scratch / name)
            readable = [*self.toolchain.readable, *step.readable]
            env = {**self.toolchain.env, "LC_ALL": "C", "PYTHONUTF8": "1", **step.env}
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise BuildLimitError("time")
            # Confining a process takes a tenth of a second, so one shell runs them all.
            argv = ["/bin/sh", "-c", " && ".join(map(shlex.join, step.programs))]
            kills = out_of_memory_kills()
            done = self.run(Command(argv, scratch, left_s, readable, env))
            if done.limit:
                raise BuildLimitError(done.limit)
            if done.status != 0:
                self._check_disk()
                # The words alone could be forged, and the count alone may be another program's.
                if out_of_memory_kills() > kills and re.search("Killed|signal 9", done.output):
                    raise MachineError("The host ran out of memory, and killed a compiler.")
                if not all(folder.exists() for folder in step.readable):
                    raise MachineError("The cache was cleared during the build. Try again.")
                output = done.output.replace(f"{scratch}{os.sep}", "").strip()
                raise StepFailed(output or f"It printed nothing, and its status was {done.status}.")
            try:
                return self.cache.publish(key, [scratch / name for name in step.products])
            except NotAFileError as error:
                raise StepFailed(f"error: the build wrote no plain file {error}") from error

    def make_once(self, step: BuildStep) -> Path:
        """For what solutions share: of all the processes that want it, one makes it."""
        with self.cache.lock(self.key(step), _SHARED_TIMEOUT_S):
            try:
                return self.make(step, time.monotonic() + _SHARED_TIMEOUT_S)
            except BuildLimitError as error:
                cause = f"The {error.limit} limit is too low to build what all solutions share."
                raise MachineError(cause) from error

    def find(self, step: BuildStep) -> Path | None:
        return self.cache.find(self.key(step))

    def _check_disk(self) -> None:
        # Asked of the disk, not read from the output, which a solution can forge.
        if shutil.disk_usage(self.scratch_root).free < 2**25:
            raise MachineError(f"The disk that holds {self.scratch_root} is full.")

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        self.scratch_root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix="build-", dir=self.scratch_root, ignore_cleanup_errors=True
        ) as folder:
            yield Path(folder).resolve()
