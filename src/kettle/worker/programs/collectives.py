"""The module `kernelbench.distributed_collectives`, which PopcornBench's problems import."""

import os
import sys
from types import ModuleType

import torch
import torch.distributed as dist


def install(device: torch.device) -> None:
    """Make the module importable in this process alone, for problems that run on `device`."""

    def default_device() -> torch.device:
        return device

    def maybe_init_process_group() -> None:
        if is_distributed_run() and not _has_group():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    module = ModuleType("kernelbench.distributed_collectives")
    functions = default_device, is_distributed_run, maybe_init_process_group
    vars(module).update({f.__name__: f for f in (*functions, get_rank, get_world_size)})
    package = ModuleType("kernelbench")
    vars(package).update(__path__=[], distributed_collectives=module)
    sys.modules.update({package.__name__: package, module.__name__: module})


def is_distributed_run() -> bool:
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def get_rank() -> int:
    return dist.get_rank() if _has_group() else 0


def get_world_size() -> int:
    return dist.get_world_size() if _has_group() else 1


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
