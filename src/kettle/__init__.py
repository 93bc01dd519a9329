"""kettle turns a PyTorch module into a faster kernel, and grades the result.

The names in `__all__` are the whole Python interface. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING

from kettle.common.errors import KettleError, MachineError

if TYPE_CHECKING:
    from kettle.api.acceleration import accelerate, apply, survey
    from kettle.api.functions import (
        Episode,
        evaluate,
        evaluate_async,
        evaluate_many,
        evaluate_many_async,
        export,
        new,
        optimize,
        optimize_async,
    )
    from kettle.records.result import Result
    from kettle.rl.environment import KernelEnv
    from kettle.rl.reward import Reward
    from kettle.rl.reward_function import RewardFunction

__all__ = [
    "Episode",
    "KernelEnv",
    "KettleError",
    "Result",
    "Reward",
    "RewardFunction",
    "accelerate",
    "apply",
    "evaluate",
    "evaluate_async",
    "evaluate_many",
    "evaluate_many_async",
    "export",
    "new",
    "optimize",
    "optimize_async",
    "survey",
]
_HOMES = {
    **dict.fromkeys(("survey", "accelerate", "apply"), "api.acceleration"),
    "Result": "records.result",
    "Reward": "rl.reward",
    "RewardFunction": "rl.reward_function",
    "KernelEnv": "rl.environment",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        # On first use, so that `kettle --help` and the judge's processes do not pay for it.
        if name not in __all__:
            raise AttributeError(f"module 'kettle' has no attribute {name!r}")
        try:
            return getattr(
                importlib.import_module(f"kettle.{_HOMES.get(name, 'api.functions')}"), name
            )
        except MachineError as error:
            return _unavailable(name, str(error))


def _unavailable(name: str, why: str) -> type:
    """A missing extra must not break `help(kettle)` or `from kettle import *`."""

    def refuse(*_: object, **__: object) -> None:
        raise MachineError(why)

    return type(name, (), {"__init__": refuse, "__doc__": why})
