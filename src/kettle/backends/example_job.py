"""A job that a sound machine always passes: a backend's own example."""

import secrets

from kettle.backends.backend import Backend
from kettle.records.job import Job, Problem, Settings, Task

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


def example_job(backend: Backend, task: Task, *, stock: bool = False) -> Job:
    """Renamed, so that the compilers really run; but a stock build is too slow to repeat."""
    name = "gap" if stock else f"gap_{secrets.token_hex(6)}"
    return Job(
        task=task,
        problem=Problem(name="gap", source=_PROBLEM),
        solution=backend.example.replace("gap", name),
        settings=Settings(timing=False, stock_build=stock),
    )
