"""Several GPUs are stood in for: the driver by a small library, and the judges by `Card`."""

import asyncio
import subprocess
from collections import Counter

import pytest
from support import small_problems as problems

from kettle.common.errors import MachineError, UsageError
from kettle.executor import local_pool
from kettle.executor.gpus import Gpu, visible_gpus
from kettle.executor.host import judges_for
from kettle.executor.opening import open_executor
from kettle.records.device import Device, Machine
from kettle.records.job import Job, Settings
from kettle.records.result import ProblemCheck

GIB = 2**30
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int cuInit(unsigned flags) { return *getenv("CUDA_VISIBLE_DEVICES") ? 0 : 100; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index + 5; return 0; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "GPU %d", device); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = (size_t)device << 30; return 0; }
"""  # noqa: E501


def job(world_size=1):
    settings = Settings(world_size=world_size)
    return Job(task="check_problem", problem=problems.leaky, settings=settings)


@pytest.fixture
def host(monkeypatch):
    """Call it with the GPUs' names. It returns the cards that get started, by device."""

    def with_gpus(*names, broken=(), cpu_torch=False):
        cards = {}

        class Card:
            def __init__(self, device, judges, readable):
                self.index = int(device.partition(":")[2] or 0)
                self.judges, self.busy, self.most, self.done = judges, 0, 0, 0
                cards[self.index] = self

            async def machine(self):
                if self.index in broken:
                    raise MachineError("It is in exclusive mode.")
                kind, name = ("cpu", "CPU") if cpu_torch else ("cuda", names[self.index])
                device = Device(kind=kind, name=name, memory_bytes=GIB)
                return Machine(device=device, versions={}, sandbox=())

            async def submit(self, job, progress):
                self.busy += 1
                self.most = max(self.most, self.busy)
                try:
                    await asyncio.sleep(0.01)
                finally:
                    self.busy -= 1
                self.done += 1
                return ProblemCheck(flags=(names[self.index],))

            def close(self):
                pass

        monkeypatch.setattr(local_pool, "LocalExecutor", Card)
        monkeypatch.setattr(local_pool, "visible_gpus", lambda _: [Gpu(n, GIB) for n in names])
        return cards

    return with_gpus


def run_all(executor, jobs):
    async def run():
        return await asyncio.gather(*map(executor.submit, jobs))

    return asyncio.run(run())


def test_the_driver_is_asked_under_the_judges_environment(tmp_path):
    command = ["g++", "-x", "c", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True, timeout=120)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "5,6"}
    assert visible_gpus(env) == [Gpu("GPU 5", 5 * GIB), Gpu("GPU 6", 6 * GIB)]
    assert visible_gpus(env | {"CUDA_VISIBLE_DEVICES": ""}) == []


@pytest.mark.gpu
def test_the_driver_and_the_judge_agree_on_a_gpu(gpu_executor):
    from kettle.sandbox.policy import clean_environment

    device = asyncio.run(gpu_executor.machine()).device
    assert visible_gpus(clean_environment())[0].name == device.name


def test_gpus_start_as_needed_and_share_the_jobs(host):
    cards = host("H", "H", "H")
    with open_executor(jobs=6) as pool:
        run_all(pool, [job()])
        run_all(pool, [job()])
        assert list(cards) == [0]
        outcomes = run_all(pool, [job()] * 18)
    assert [(card.judges, card.most) for card in cards.values()] == [(2, 2)] * 3
    assert outcomes[-1].spent.queue_s >= 0.02


def test_a_numbered_device_is_the_only_one(host):
    cards = host("H", "A", "H")
    with open_executor("cuda:1", jobs=3) as pool:
        run_all(pool, [job()] * 6)
        assert (list(cards), asyncio.run(pool.capacity())) == ([1], {"A": 3})


def test_an_executor_keeps_to_one_kind(host):
    host("A", "H", "H")
    with open_executor(jobs=3) as pool:
        assert {outcome.flags for outcome in run_all(pool, [job()] * 6)} == {("H",)}
        named = asyncio.run(pool.pinned("A"))
        assert {outcome.flags for outcome in run_all(named, [job()] * 6)} == {("A",)}
        drawn = [asyncio.run(pool.pinned()) for _ in range(60)]
        assert {asyncio.run(executor.machine()).device.name for executor in drawn} == {"A", "H"}
        with pytest.raises(MachineError, match="needs the device B, and here are only: A, H"):
            asyncio.run(pool.pinned("B"))


def test_ranks_get_whole_rows_of_one_kind(host):
    cards = host("A", "H", "H", "H", "H")
    with open_executor(jobs=5) as pool:
        run_all(pool, [job(world_size=2)] * 4)
        assert {index for index, card in cards.items() if card.done} == {1, 3}
        assert pool.devices("H") == 4


def test_jobs_with_and_without_ranks_wait_in_one_line(host):
    host("H")
    ended = []

    async def run(pool, index):
        await pool.submit(job(world_size=1 + index % 3))
        ended.append(index)

    async def all_of_them(pool):
        await asyncio.gather(*(run(pool, index) for index in range(9)))

    with open_executor(jobs=1) as pool:
        asyncio.run(all_of_them(pool))
    assert ended == list(range(9))


def test_a_gpu_that_cannot_start_fails_no_job(host):
    host("H", "H", "H", broken=(0, 2))
    with open_executor(jobs=3) as pool, pytest.warns(UserWarning, match="left out.*exclusive"):
        assert Counter(outcome.failure for outcome in run_all(pool, [job()] * 6)) == {None: 6}
    host("H", broken=(0,))
    with open_executor() as pool:
        assert "exclusive mode" in run_all(pool, [job()])[0].failure.message


def test_a_cpu_build_of_torch_leaves_the_gpus_alone(host):
    cards = host("H", "H", cpu_torch=True)
    with open_executor(jobs=2) as pool:
        run_all(pool, [job()] * 4)
        assert (list(cards), list(asyncio.run(pool.capacity()))) == ([0], ["CPU"])


def test_a_job_cancelled_at_any_moment_gives_its_place_back(host):
    host("H")

    async def scenario(pool):
        for steps in range(12):
            tasks = [asyncio.create_task(pool.submit(job())) for _ in range(3)]
            for task in tasks:
                for _ in range(steps):
                    await asyncio.sleep(0)
                task.cancel()
            await asyncio.wait(tasks)
        return await asyncio.wait_for(pool.submit(job()), 30)

    with open_executor(jobs=1) as pool:
        assert asyncio.run(scenario(pool)).failure is None


@pytest.mark.parametrize(
    ("device_gib", "devices", "cores", "memory_gib", "judges"),
    [
        (140, 1, 16, 128, 8),
        (80, 1, 16, 128, 6),
        (80, 8, 64, 1024, 4),
        (80, 1, 2, 64, 1),
        (None, 1, 64, 128, 6),
        (8, 1, 16, 64, 2),
        (80, 1, 64, 16, 2),
        (None, 1, 2, 4, 1),
    ],
)
def test_judges_suit_the_host(device_gib, devices, cores, memory_gib, judges):
    assert judges_for(device_gib and device_gib * GIB, devices, cores, memory_gib * GIB) == judges


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"jobs": 0}, "from 1 to"),
        ({"device": "gpu"}, "Unknown device"),
        ({"scheduler": ""}, "tcp://HOST:PORT"),
        ({"scheduler": "http://127.0.0.1:1"}, "tcp://HOST:PORT"),
        ({"scheduler": "127.0.0.1:70000"}, "tcp://HOST:PORT"),
        ({"scheduler": "127.0.0.1:1", "device": "cuda:1"}, "cpu or cuda"),
        ({"scheduler": "127.0.0.1:1", "jobs": 2}, "its own number"),
        ({"scheduler": "127.0.0.1:1", "readable": ["."]}, "Install the packages"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(monkeypatch, arguments, says):
    monkeypatch.setattr("kettle.executor.opening.require_extra", lambda *_: pytest.fail("went on"))
    with pytest.raises(UsageError, match=says), open_executor(**arguments):
        pass
