import asyncio
import contextlib
import signal
import socket

import pytest
from dask.system import CPU_COUNT
from support import small_problems as problems
from support.cases import kernels, solution
from support.dask_cluster import Cluster, running, wait_for

from kettle.common.errors import MachineError
from kettle.executor.dask_pool import DaskPool
from kettle.executor.dask_worker import workers_on_host
from kettle.executor.opening import open_executor
from kettle.records.job import Job, Settings


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


def job_of(source):
    settings = Settings(timing=False)
    return Job(task="evaluate", problem=problems.leaky, solution=source, settings=settings)


ENDLESS = job_of("import time; time.sleep(600)")
CHECK = Job(task="check_problem", problem=problems.leaky)


async def started(pool, job):
    """The job's task, once a judge has reported progress on it."""
    heard, loop = asyncio.Event(), asyncio.get_running_loop()
    task = asyncio.create_task(pool.submit(job, lambda _: loop.call_soon_threadsafe(heard.set)))
    await asyncio.wait_for(heard.wait(), 240)
    return task


async def until_gone(processes):
    assert processes
    await asyncio.to_thread(wait_for, lambda: not any(map(running, processes)), 60)


def test_jobs_survive_a_killed_worker_and_a_cancelled_job_ends(tmp_path):
    slow = job_of(solution(honest) + "time.sleep(2)\n")

    async def scenario(pool, killed, survivor):
        assert list((await pool.capacity()).values()) == [2]
        running_jobs = await asyncio.gather(started(pool, slow), started(pool, slow))
        waiting = asyncio.create_task(pool.submit(job_of("raise SystemExit")))
        judges = killed.children(recursive=True)
        killed.kill()
        results = await asyncio.gather(*running_jobs, waiting)
        assert [result.verdict for result in results] == ["correct", "correct", "compile_error"]
        assert results[2].spent.queue_s > 0.5
        await until_gone(judges)

        endless = await started(pool, ENDLESS)
        judges = survivor.children(recursive=True)
        endless.cancel()
        await until_gone(judges)
        assert running(survivor)

    with Cluster(tmp_path) as cluster:
        workers = cluster.add_worker(), cluster.add_worker()
        cluster.wait_until_joined(*workers)
        with open_executor(scheduler=cluster.address) as pool:
            asyncio.run(scenario(pool, *workers))


@pytest.mark.filterwarnings("ignore:No worker")
@pytest.mark.slow
def test_a_leaving_worker_passes_its_job_on_and_a_job_that_kills_workers_is_a_machine_fault(
    tmp_path,
):
    async def scenario(pool, cluster):
        lines = []
        task = asyncio.create_task(pool.submit(ENDLESS, lines.append))
        first = cluster.add_worker()
        await asyncio.to_thread(wait_for, lambda: lines)
        judges = first.children(recursive=True)
        first.send_signal(signal.SIGINT)
        await until_gone([first, *judges])
        lines.clear()
        second = cluster.add_worker()
        await asyncio.to_thread(wait_for, lambda: lines or task.done())
        assert not task.done()
        second.kill()
        result = await task
        assert result.verdict == "harness_error"
        assert "2 workers died while they held this job" in result.message

    env = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1"}
    with Cluster(tmp_path, env=env) as cluster:
        with open_executor("cpu", scheduler=cluster.address) as pool:
            asyncio.run(scenario(pool, cluster))
        with contextlib.closing(DaskPool(cluster.address, "cpu", wait_s=0.1)) as pool:
            assert "none came in" in asyncio.run(pool.submit(CHECK)).failure.message


def test_unsuitable_workers_and_a_lost_scheduler_are_named(tmp_path):
    other_release = (
        "def dask_setup(worker): worker.startup_information['kettle-version'] = lambda _: '0.0.1'"
    )
    with Cluster(tmp_path) as cluster:
        plain = cluster.add_worker(preload=())
        old = cluster.add_worker(preload=("--preload", other_release))
        cluster.wait_until_joined(plain, old)
        with contextlib.closing(DaskPool(cluster.address, "cuda", answer_s=3)) as pool:
            with pytest.raises(MachineError, match=r"has a GPU.*kettle 0\.0\.1.*--preload kettle"):
                asyncio.run(pool.machine())
            cluster.scheduler.kill()
            wait_for(lambda: "scheduler at" in asyncio.run(pool.submit(CHECK)).failure.message)


@pytest.mark.parametrize(
    ("options", "count"),
    [("", 1), ("--nworkers 4", 4), ("--nworkers=-1", CPU_COUNT), ("--nworkers auto", CPU_COUNT)],
)
def test_a_worker_knows_how_many_share_its_host(options, count):
    assert workers_on_host(["worker", "tcp://127.0.0.1:1", *options.split()], threads=1) == count


def test_a_missing_scheduler_is_a_machine_fault():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(MachineError, match="Cannot connect to a Dask scheduler"):
            DaskPool(f"tcp://127.0.0.1:{unused.getsockname()[1]}", "auto", answer_s=0.3)
