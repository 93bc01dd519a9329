"""A job that a sound machine always passes: a backend's own example."""

import secrets

from kettle.backends.backend import Backend
from kettle.records.job import Job, Problem, Settings, Task

# An extension whose name starts so waits for all the precompiled headers that it could use.
WARMING = "kettle_warming"

_PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return (a - b) ** 2


def get_inputs():
    return [torch.randn(2048), torch.randn(2048)]


def get_init_inputs():
    return []
"""


def example_job(backend: Backend, task: Task, *, stock: bool = False, warms: bool = False) -> Job:
    """Renamed, so that the compilers really run; but a stock build is too slow to repeat."""
    name = WARMING if warms else "gap"
    name += "" if stock else f"_{secrets.token_hex(6)}"
    return Job(
        task=task,
        problem=Problem(name="gap", source=_PROBLEM),
        solution=backend.example.replace("gap", name),
        settings=Settings(timing=False, stock_build=stock),
    )


def warming_job(backend: Backend) -> Job:
    """Always the same source, so that it costs next to nothing once all is cached."""
    solution = backend.example.replace("gap", WARMING)
    return example_job(backend, "compile").model_copy(update={"solution": solution})
