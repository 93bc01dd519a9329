import asyncio
import functools
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from kettle.common.cache import Cache
from kettle.executor.local import LocalExecutor
from kettle.records.job import Limits
from kettle.sandbox.sandbox import Sandbox

pytest_plugins = ["support.gpu"]

_CACHE = "cache é"
# Before torch is imported: its idle threads would spin on the cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Empty at the start, unless KETTLE_TEST_CACHE_DIR names one to keep between runs."""
    kept = os.environ.get("KETTLE_TEST_CACHE_DIR")
    base, is_worker = tmp_path_factory.getbasetemp(), "PYTEST_XDIST_WORKER" in os.environ
    folder = Path(kept).absolute() if kept else (base.parent if is_worker else base) / _CACHE
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KETTLE_CACHE_DIR", str(folder))
        yield folder


def pytest_sessionstart():
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionfinish(session):
    """Precompiled headers are large. Under xdist they are in the main process's folder."""
    Cache(session.config._tmp_path_factory.getbasetemp() / _CACHE).clear()


def _settle_for_any_ceilings(executor, cache_dir):
    """Tests disturb each other, and those of floors and flags need ceilings all the same."""
    if (machine := asyncio.run(executor.machine())).ceilings is None:
        from support import cases, small_problems

        from kettle.judge.timing.roofline import keep_ceilings

        measured = cases.run_job(executor, small_problems.leaky, "", "roofline").ceilings
        keep_ceilings(Cache(cache_dir), machine, measured.model_copy(update={"disturbed": False}))


@pytest.fixture(scope="session")
def executor(cache_dir):
    with LocalExecutor(device="cpu") as executor:
        _settle_for_any_ceilings(executor, cache_dir)
        yield executor


@pytest.fixture(scope="session")
def gpu_executor(cache_dir):
    with LocalExecutor(device="cuda") as executor:
        _settle_for_any_ceilings(executor, cache_dir)
        yield executor


@pytest.fixture(scope="session")
def runner(tmp_path_factory, cache_dir):
    """Runs a command confined, as the judge runs compilers."""
    sandbox = Sandbox("kettle.worker.main", tmp_path_factory.mktemp("scratch"), [cache_dir])
    yield functools.partial(sandbox.run, limits=Limits())
    sandbox.close()


@pytest.fixture
def executor_for_device(request, device):
    """For tests with a parameter `device`."""
    return request.getfixturevalue("gpu_executor" if device == "cuda" else "executor")


@pytest.fixture(scope="session")
def layers(executor):
    """The layers of confinement that this host has."""
    return asyncio.run(executor.machine()).sandbox
