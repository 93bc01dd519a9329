"""Where judges can run, the environment that they get, and how many a host can keep busy."""

import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from kettle.common.errors import MachineError, UsageError

_GIB = 2**30
_MOST_GPUS = 16
# A judge builds on up to three cores, but spends part of its time waiting for the device.
_CORES_PER_JUDGE = 2.5
_CORES_PER_GPU_JUDGE = 2  # its trials do not run on them
_HOST_BYTES_PER_JUDGE = 6 * _GIB
# Its idle CUDA contexts take about 3 GiB; most of a GPU has to stay free for the problem.
_DEVICE_BYTES_PER_JUDGE = 12 * _GIB
# With more than this the device is never idle, and they only wait for its lock.
_MOST_ON_CPU, _MOST_PER_GPU = 6, 8


def require_supported_system(system: str = sys.platform, machine: str = platform.machine()) -> None:
    if system != "linux" or machine not in ("x86_64", "aarch64"):
        raise MachineError(
            f"Grading needs Linux (or WSL2) on x86-64 or arm64, and this is {system} on {machine}; "
            "`kettle report` works here."
        )


def select_device(device: str) -> tuple[str, dict[str, str]]:
    """The kind of device, and the environment in which it is `cuda:0`.

    The GPUs after it follow, for a job with several ranks.
    """
    if not (match := re.fullmatch(r"(auto|cpu|cuda)|cuda:([0-9]{1,3})", device)):
        raise UsageError(f"Unknown device {device!r}. Use cpu, cuda or cuda:N.")
    if device == "cpu":
        return "cpu", {"CUDA_VISIBLE_DEVICES": ""}
    index = int(match[2] or 0)
    # WSL2 has one device for all GPUs. CUDA ignores the numbers past its last.
    present = _MOST_GPUS if Path("/dev/dxg").exists() else len([*Path("/dev").glob("nvidia[0-9]*")])
    count = max(present, index + 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return match[1] or "cuda", {"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[index:])}


def readable_folders(given: Sequence[str | Path]) -> list[Path]:
    folders = [Path(folder).expanduser().resolve() for folder in given]
    for folder in folders:
        if not folder.exists():
            raise UsageError(f"{folder} does not exist, so workers cannot be given it to read.")
        if Path.home().resolve().is_relative_to(folder):
            raise UsageError(
                f"Solutions could then read all of {folder}. Name the folder of your package."
            )
    return folders


def judges_for(device_bytes: int | None, devices: int, cores: float, memory_bytes: int) -> int:
    """For one of a host's `devices`. The CPU has no memory of its own."""
    bounds = [
        cores / (_CORES_PER_JUDGE if device_bytes is None else _CORES_PER_GPU_JUDGE) / devices,
        memory_bytes / _HOST_BYTES_PER_JUDGE / devices,
        _MOST_ON_CPU if device_bytes is None else _MOST_PER_GPU,
    ]
    if device_bytes is None:
        return max(1, int(min(bounds)))
    # Two at least where the host allows, so that a small GPU does not idle through each build.
    return max(1, int(min(*bounds, max(2, device_bytes / _DEVICE_BYTES_PER_JUDGE))))
