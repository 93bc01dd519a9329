import json
import sys
from dataclasses import dataclass

import pytest
from support.model_server import KEY
from support.sweeps import KEY_VARIABLE

from kettle.cli.app import main
from kettle.executor.opening import lending
from kettle.executor.pool import Pool


class SharedPool(Pool):
    """The session's judge, since a new one takes seconds to start."""

    def __init__(self, executor):
        self.executor = executor
        self.rename = None  # makes it another kind of device

    async def capacity(self):
        return {(await self.describe(None)).device.name: 2}

    async def describe(self, kind):
        machine = await self.executor.machine()
        device = machine.device.model_copy(update={"name": self.rename or machine.device.name})
        return machine.model_copy(update={"device": device})

    async def run(self, kind, job, progress):
        return await self.executor.submit(job, progress)

    async def _own(self):
        """Asked afresh, since a test may rename the device between two commands."""
        return await self.pinned()

    def close(self):
        """The judge is the session's."""


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `kettle` in this process."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["kettle", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        done = Done(stopped.value.code, *capsys.readouterr())
        assert done.status == status, done.err
        return done

    return run


@pytest.fixture
def pool(executor):
    with lending(SharedPool(executor)) as pool:
        yield pool


@pytest.fixture
def kettle(command, pool):
    """The same, with the session's judge."""
    return command
