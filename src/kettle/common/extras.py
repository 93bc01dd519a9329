"""kettle's optional parts, and the command that installs each."""

import importlib.util
import re
import shlex
import sys
from importlib import metadata
from typing import Literal

from kettle.common.errors import MachineError

Extra = Literal["cluster", "energy", "mcp", "rl", "serve", "triton"]

# For each extra of pyproject.toml, the modules that it brings and their requirements.
EXTRAS: dict[Extra, dict[str, str]] = {
    "cluster": {"distributed": "dask[distributed]>=2025.1"},
    "energy": {"pynvml": "nvidia-ml-py>=12"},
    "mcp": {"mcp": "mcp>=2.4"},
    "rl": {"gymnasium": "gymnasium>=1.0"},
    "serve": {"starlette": "starlette>=0.46", "uvicorn": "uvicorn>=0.34"},
    "triton": {"triton": "triton>=3.6"},
}


def require_extra(extra: Extra, purpose: str) -> None:
    """Call it before importing the extra's packages. `purpose` starts the error's sentence."""
    if not has_extra(extra):
        raise MachineError(
            f"{purpose} needs kettle's extra `{extra}`. Install it with: {install_command(extra)}"
        )


def has_extra(extra: Extra) -> bool:
    return all(_installed(module, requirement) for module, requirement in EXTRAS[extra].items())


def install_command(extra: Extra) -> str:
    """By the packages' own names, as the name `kettle` on PyPI is not this project's."""
    return pip_command(*EXTRAS[extra].values())


def pip_command(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _installed(module: str, requirement: str) -> bool:
    if importlib.util.find_spec(module) is None:
        return False
    name, oldest = requirement.split(">=")
    try:
        return release(metadata.version(name.partition("[")[0])) >= release(oldest)
    except metadata.PackageNotFoundError:  # a build under another name, such as pytorch-triton
        return True
