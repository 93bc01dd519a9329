"""Sweeps in processes of their own, which are killed, interrupted and starved of disk."""

import os
import random
import shutil
import signal
import subprocess
import threading

import pytest
from support.dask_cluster import Cluster, running, wait_for
from support.episodes import FIXED
from support.model_wire import call
from support.sweeps import (
    LINT,
    REFUSE,
    SUBMIT,
    SweepServer,
    Witness,
    endings,
    in_turn,
    on_small_disk,
    start_kettle,
    stop,
    write_sweep,
)

from kettle.runs.events_file import read_events
from kettle.runs.folder import RunFolder


def test_a_sweep_that_is_killed_loses_nothing(kettle, tmp_path):
    """benchmarks/sweep_kills.py does this at twenty moments."""
    moments, limit = random.Random(7), 0

    def script(model, problem, turn):
        wait_for(lambda: len(server.asked) <= limit or not running(process))
        return LINT if turn < 4 else SUBMIT if problem == 1 else REFUSE

    with SweepServer(script) as server:
        config = write_sweep(tmp_path, [server.entry("a")], 12, concurrency=3)
        witness = Witness(tmp_path / "run", server)
        for _ in range(2):
            limit = len(server.asked) + moments.randint(5, 15)
            process = start_kettle("sweep", config)
            wait_for(lambda n=limit, p=process: len(server.asked) >= n or not running(p))
            assert stop(process, signal.SIGKILL) > 0, process.stdout.read()
            witness.check()
        kettle("sweep", config)
        witness.check()
    assert len(endings(tmp_path / "run")) == 12


def test_ctrl_c_leaves_no_process_and_a_second_sweep_is_turned_away(command, tmp_path):
    hangs = call("submit_kernel", "import time\ntime.sleep(600)\nclass ModelNew: pass\n")
    release = threading.Event()

    def script(model, problem, turn):
        return hangs if problem == 1 else release.wait(300) and REFUSE

    with SweepServer(script) as server:
        config = write_sweep(tmp_path, [server.entry("a")], 3, concurrency=2)
        process = start_kettle("sweep", config)
        try:
            wait_for(lambda: len(server.asked) == 2 or not running(process))
            wait_for(lambda: len(read_events(RunFolder(tmp_path / "run").logs()[0])) == 2)
            assert f"in use by process {process.pid}" in command("sweep", config, status=2).err
        finally:
            started = stop(process, signal.SIGINT)
            release.set()
    assert started >= 2 and process.returncode == 130
    assert "Run the same command again" in (said := process.stdout.read())
    assert "Traceback" not in said
    assert [read_events(log)[-1].ending for log in RunFolder(tmp_path / "run").logs()] == [
        "interrupted"
    ] * 2


def test_a_full_disk_stops_a_sweep_and_loses_nothing(kettle, tmp_path):
    run = tmp_path / "run"
    small_disk = on_small_disk(run, 64)
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], check=False).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    with SweepServer(in_turn(LINT, LINT, REFUSE)) as server:
        config = write_sweep(tmp_path, [server.entry("a")], 12, concurrency=3)
        witness, process = Witness(run, server), start_kettle("sweep", config, through=small_disk)
        said = process.communicate(timeout=300)[0]
        assert process.returncode == 3 and "No space left" in said, said
        assert "Traceback" not in said and 0 < len(server.asked) < 36
        witness.check()
        kettle("sweep", config)
        witness.check()
    assert len(endings(run)) == 12


@pytest.mark.slow
def test_a_sweep_on_a_cluster_outlives_a_worker(command, tmp_path):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "cluster").mkdir()
    slow_to_load = call("submit_kernel", f"{FIXED}import time\ntime.sleep(1)\n")
    killed = []

    def kill_a_busy_worker(address, workers):
        with distributed.Client(address, set_as_default=False) as client:
            wait_for(lambda: server.asked)
            busy = wait_for(
                lambda: [worker for worker, keys in client.processing().items() if keys]
            )
            pid = client.run(os.getpid, workers=busy[:1])[busy[0]]
        killed.extend(worker for worker in workers if worker.pid == pid)
        killed[0].kill()

    with Cluster(tmp_path / "cluster") as cluster, SweepServer(in_turn(slow_to_load)) as server:
        workers = cluster.add_worker(), cluster.add_worker()
        cluster.wait_until_joined(*workers)
        keys = {"scheduler": cluster.address, "settings": {"timing": False}}
        config = write_sweep(tmp_path, [server.entry("a")], 3, **keys)
        killer = threading.Thread(target=kill_a_busy_worker, args=(cluster.address, workers))
        killer.start()
        done = command("sweep", config, "--json")
        killer.join(60)
    assert len(killed) == 1 and done.json["outcomes"] == {"correct": 3}
    assert len(endings(tmp_path / "run")) == len(server.asked) == 3
