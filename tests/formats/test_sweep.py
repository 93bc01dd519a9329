"""Other benchmarks' problems, from a sweep's file to a Dask worker, and out of the stored run."""

import os
import subprocess
import sys

import pytest
import tomli_w
from support import benchmarks
from support.benchmarks import KERNEL, write
from support.dask_cluster import Cluster
from support.model_server import Stream
from support.model_wire import Chat, Say
from support.sweeps import KEY_VARIABLE, SweepServer

from kettle.runs.folder import RunFolder

ANSWERS = {
    "SOL-ExecBench": f"{KERNEL}def run(b, a):\n    return gap(a, b)\n",
    "GPU MODE": f"{KERNEL}def custom_kernel(data):\n    return gap(*data)\n",
    "kernelbench.com": benchmarks.KERNELBENCH_COM["01_gap/solution.py"],
    "robust-kbench": f"{KERNEL}forward = gap\n",
}


class ByBenchmark(SweepServer):
    def next_step(self, path, body):
        prompt = body["messages"][0]["content"]
        code = next((code for name, code in ANSWERS.items() if name in prompt), "OK")
        return Stream(Chat.stream(Say(text=f"```python\n{code}```"), 1))


def verdicts(run):
    results = (log.events[-1].result for _, log in RunFolder(run).episodes())
    return {r.format_verdict.benchmark: (r.verdict, r.format_verdict.passed) for r in results}


@pytest.mark.slow
def test_a_sweep_on_a_cluster_is_graded_again_without_the_checkout(tmp_path):
    def kettle(*arguments):
        command = [sys.executable, "-m", "kettle", *arguments]
        env = os.environ | {KEY_VARIABLE: "dummy"}
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=500
        )
        assert done.returncode == 0, done.stdout + done.stderr

    files = {f"sol/{name}": text for name, text in benchmarks.sol().items()}
    files |= {name: text for name, text in benchmarks.ROBUST.items() if "forward" in name}
    checkout = write(tmp_path / "tasks", files | benchmarks.GPU_MODE | benchmarks.KERNELBENCH_COM)
    with Cluster(tmp_path) as cluster, ByBenchmark(None) as server:
        cluster.wait_until_joined(cluster.add_worker())
        config = {"out": "run", "device": "cpu", "scheduler": cluster.address}
        config |= {"backends": ["triton"], "tools": ["one_shot"], "problems": [{"path": "tasks"}]}
        (tmp_path / "sweep.toml").write_text(
            tomli_w.dumps(config | {"models": [server.entry("m")]})
        )
        kettle("sweep", "sweep.toml")
    assert verdicts(tmp_path / "run") == dict.fromkeys(ANSWERS, ("correct", True))
    checkout.rename(tmp_path / "gone")
    kettle("regrade", "run", "--out", "again", "--device", "cpu")
    assert verdicts(tmp_path / "again") == verdicts(tmp_path / "run")
