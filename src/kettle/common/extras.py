"""kettle's optional parts, and the command that installs each."""

import shlex
import sys
from importlib import metadata

from packaging.requirements import Requirement

from kettle.common.errors import MachineError


def require_extra(extra: str, purpose: str) -> None:
    """Call it before importing the extra's packages. `purpose` starts the error's sentence."""
    if not has_extra(extra):
        raise MachineError(
            f"{purpose} needs kettle's extra `{extra}`. Install it with: {install_command(extra)}"
        )


def has_extra(extra: str) -> bool:
    return all(
        any(each.version in need.specifier for each in metadata.distributions(name=need.name))
        for need in _requirements(extra)
    )


def install_command(extra: str) -> str:
    """By the packages' own names, as the name `kettle` on PyPI is not this project's."""
    return pip_command(*(str(need).partition(";")[0] for need in _requirements(extra)))


def pip_command(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def _requirements(extra: str) -> list[Requirement]:
    needs = map(Requirement, metadata.requires("kettle") or ())
    return [need for need in needs if need.marker and need.marker.evaluate({"extra": extra})]
