"""Where judges can run, and the environment that they get."""

import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from kettle.common.errors import MachineError, UsageError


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
    count = max(len([*Path("/dev").glob("nvidia[0-9]*")]), index + 1)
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
