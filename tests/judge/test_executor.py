import asyncio
import os
import signal
import time
from pathlib import Path

import pytest
from support import small_problems as problems
from support.cases import run_job

from kettle.common.errors import MachineError, UsageError
from kettle.executor.host import require_supported_system, select_device
from kettle.executor.local import LocalExecutor
from kettle.records.job import Job

ENDLESS = Job(task="evaluate", problem=problems.leaky, solution="import time; time.sleep(600)")


def descendants(pid):
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    found = {child for child, parent in parents.items() if parent == pid}
    while more := {child for child, parent in parents.items() if parent in found} - found:
        found |= more
    return found


def started_since(before):
    """Without the spare workers that other tests' judges start after their last job."""
    ours = descendants(os.getpid())
    return ours.difference(before, *map(descendants, before))


def wait_until_gone(pids):
    def running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 20
    while left := list(filter(running, pids)):
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


async def start_endless_job(executor):
    loading = asyncio.Event()
    loop = asyncio.get_running_loop()
    job = asyncio.create_task(
        executor.submit(ENDLESS, lambda _: loop.call_soon_threadsafe(loading.set))
    )
    await asyncio.wait_for(loading.wait(), 120)
    return job


def test_cancelling_or_losing_a_judge_leaves_no_process_and_the_next_job_runs():
    before = descendants(os.getpid())

    async def scenario(executor):
        job = await start_endless_job(executor)
        assert (await asyncio.wait_for(executor.machine(), 1)).device.kind == "cpu"
        started = started_since(before)
        job.cancel()
        await asyncio.to_thread(wait_until_gone, started)

        job = await start_endless_job(executor)
        started = started_since(before)
        os.kill(min(started, key=lambda pid: -len(descendants(pid))), signal.SIGKILL)
        assert (await job).verdict == "harness_error"
        await asyncio.to_thread(wait_until_gone, started)

    with LocalExecutor(device="cpu") as executor:
        asyncio.run(scenario(executor))
        assert run_job(executor, problems.leaky, "", "check_problem").failure is None
        started = started_since(before)
    wait_until_gone(started)


@pytest.mark.parametrize("host", [("darwin", "arm64"), ("win32", "AMD64"), ("linux", "ppc64le")])
def test_other_systems_get_one_clear_line(host):
    with pytest.raises(MachineError, match=r"\AGrading needs Linux[^\n]*kettle report[^\n]*\Z"):
        require_supported_system(*host)


def test_a_device_number_counts_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    assert select_device("cuda:1") == ("cuda", {"CUDA_VISIBLE_DEVICES": "7"})
    assert select_device("auto") == ("auto", {"CUDA_VISIBLE_DEVICES": "4,7"})
    assert select_device("cuda:2") == ("cuda", {"CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(UsageError, match="cuda:N"):
        select_device("gpu")
