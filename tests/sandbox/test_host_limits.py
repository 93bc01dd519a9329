"""Limits as Docker, Kubernetes and SLURM lay them out, in folders of our own."""

import os

import pytest

from kettle.records.job import Limits
from kettle.sandbox.host_limits import SLURM_VARIABLES, host_limits
from kettle.sandbox.policy import clean_environment
from kettle.sandbox.sandbox import memory_limit_bytes

MIB = 2**20
V2 = "30 25 0:26 {root} {folder} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 {root} {folder}/memory ro master:9 - cgroup cgroup rw,memory\n"
    "32 25 0:28 {root} {folder}/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
)


@pytest.fixture(autouse=True)
def outside_slurm(monkeypatch):
    for name in SLURM_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def limits_with(tmp_path, mounts, root, groups, files):
    folder = tmp_path / "c group"
    escaped = str(folder).replace(" ", r"\040")
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, folder=escaped))
    (tmp_path / "cgroup").write_text(groups)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return host_limits(tmp_path)


@pytest.mark.parametrize(
    ("mounts", "root", "groups", "files"),
    [
        (V2, "/", "0::/\n", {"memory.max": 4096, "cpu.max": "50000 100000"}),
        (
            V2,
            "/",
            "0::/slurm/job_7/step_0\n",
            {
                "slurm/cpu.max": "50000 100000",
                "slurm/job_7/memory.max": 4096,
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/step_0/cpu.max": "max 100000",
                "slurm/job_8/memory.max": 1,
            },
        ),
        (
            V1,
            "/docker/abc",
            "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n0::/docker/abc\n",
            {
                "memory/memory.limit_in_bytes": 4096,
                "cpu,cpuacct/cpu.cfs_quota_us": 50000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
        ),
        (
            V1 + V2,
            "/",
            "5:memory:/slurm/job_7/step_0\n4:cpu,cpuacct:/user\n0::/\n",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": 4096,
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": 9223372036854771712,
                "memory/user/memory.limit_in_bytes": 1,
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/user/cpu.cfs_quota_us": 50000,
                "cpu,cpuacct/user/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["container v2", "nested v2", "container v1", "nested v1"],
)
def test_the_tightest_enclosing_group_counts(tmp_path, mounts, root, groups, files):
    assert limits_with(tmp_path, mounts, root, groups, files) == (0.5, 4096)


def test_without_limits_it_is_the_whole_host(tmp_path):
    whole = len(os.sched_getaffinity(0)), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert host_limits(tmp_path) == whole
    assert limits_with(tmp_path, V2, "/", "0::/\n", {"cpu.max": "max 100000"}) == whole


@pytest.mark.parametrize("memory", ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"])
def test_a_slurm_allocation_reaches_the_judge_and_its_limits(monkeypatch, memory):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv(memory, "400")
    assert host_limits().memory_bytes == 400 * MIB and host_limits().cores <= 1
    assert memory_limit_bytes(Limits()) == 300 * MIB
    env = clean_environment()
    assert env[memory] == "400"
    assert len(os.sched_getaffinity(0)) == 1 or env["OMP_NUM_THREADS"] == "1"
