"""The cores and memory that kettle may use: the host's, within cgroups and a SLURM allocation."""

import os
from pathlib import Path
from typing import NamedTuple

from kettle.sandbox.mounts import OWN_PROCESS, read_mounts

# Not every cluster enforces an allocation with cgroups. Memory is in MiB, and 0 means all.
SLURM_VARIABLES = ("SLURM_CPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU")


class HostLimits(NamedTuple):
    cores: float
    memory_bytes: int


def host_limits(process: Path = OWN_PROCESS) -> HostLimits:
    cpus, node_mib, cpu_mib = (_number(os.environ.get(name, "")) for name in SLURM_VARIABLES)
    cores: list[float] = [len(os.sched_getaffinity(0)), cpus]
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memory.append((node_mib or cpu_mib * cpus) * 2**20)
    for group in _groups(process):
        memory += _numbers(group, "memory.max", "memory.limit_in_bytes")
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores.append(quota / period)
    return HostLimits(min(filter(None, cores)), min(filter(None, memory)))


def _groups(process: Path) -> list[Path]:
    """The folders of its cgroups, of version 1 or 2, and of all that enclose them."""
    try:
        lines, mounts = (process / "cgroup").read_text().splitlines(), read_mounts(process)
    except OSError:  # a kernel without cgroups
        return []
    folders = []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        first = controllers.partition(",")[0]
        for mount in mounts:
            holds_it = first in mount.options if mount.kind == "cgroup" else not first
            if (
                mount.kind.startswith("cgroup")
                and holds_it
                and Path(group).is_relative_to(mount.root)
            ):
                inner = Path(group).relative_to(mount.root)
                folders += [mount.point / step for step in (inner, *inner.parents)]
    return folders


def _numbers(group: Path, *names: str) -> list[int]:
    files = [group / name for name in names if os.access(group / name, os.R_OK)]
    return [_number(word) for file in files for word in file.read_text().split()]


def _number(word: str) -> int:
    """0 for no limit, which is written "max" or -1."""
    return int(word) if word.isdecimal() else 0
