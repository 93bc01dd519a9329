"""A small problem, attempts at it, and a way to play scripted episodes."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from support.model_server import ModelServer

from kettle.agent.plan import Plan
from kettle.records.events import Budget
from kettle.records.job import Problem
from kettle.records.result import Result
from kettle.runs.events_file import read_events
from kettle.runs.folder import RunFolder
from kettle.search.run import run_problems

PROBLEM = Problem(
    name="masked_sum",
    source="""\
import torch


class Model(torch.nn.Module):
    def forward(self, x, mask):
        return (x * mask).sum(dim=0)


def get_inputs():
    rows, width = popcorn_pri.jitter_int(4), popcorn_pri.jitter_int(20)
    return [torch.randn(rows, width), torch.rand(rows, width) < 0.7]


def get_init_inputs():
    return []
""",
)

# The flags are those of the shipped solutions, so that one precompiled header serves all.
FIXED = '''\
import torch
from torch.utils.cpp_extension import load_inline

CPP = r"""
torch::Tensor masked_sum(torch::Tensor x, torch::Tensor mask) {
  const int64_t rows = x.size(0), width = x.size(1);
  auto out = torch::empty({width}, x.options());
  const float* values = x.data_ptr<float>();
  const bool* keep = mask.data_ptr<bool>();
  float* sums = out.data_ptr<float>();
  for (int64_t j = 0; j < width; ++j) {
    float sum = 0;
    for (int64_t r = 0; r < rows; ++r) sum += keep[r * width + j] * values[r * width + j];
    sums[j] = sum;
  }
  return out;
}
"""
FLAGS = ["-O3", "-fopenmp", "-march=native"]
extension = load_inline("masked_sum", CPP, functions=["masked_sum"], extra_cflags=FLAGS)


class ModelNew(torch.nn.Module):
    def forward(self, x, mask):
        return extension.masked_sum(x.contiguous(), mask.contiguous())
'''
BROKEN = FIXED.replace("sums[j] = sum;", "sums[j] = total;")
WRONG = FIXED.replace("mask.contiguous()", "(~mask).contiguous()")
SLOW = FIXED.replace("        return ext", "        sum(range(200_000))\n        return ext")
BROKEN_LINE = BROKEN.splitlines().index("    sums[j] = total;") + 1
# The quickest way to a verdict, for tests that are not about the kernel.
UNFINISHED = "class ModelNew(\n"


class FlakyExecutor:
    """An executor on a machine that fails its first jobs."""

    def __init__(self, real, failures):
        self.machine, self._submit, self._failures = real.machine, real.submit, failures

    async def submit(self, job, progress=None):
        self._failures -= 1
        if self._failures < 0:
            return await self._submit(job, progress)
        return Result(verdict="harness_error", reason="disk_full", message="The disk is full.")


@dataclass
class Played:
    server: ModelServer
    folder: Path
    events: list

    @property
    def ended(self):
        return self.events[-1]

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def play(executor, folder, wire, script, *, problem=PROBLEM, budget=None, model=None, **plan):
    with ModelServer(wire, script) as server:
        plan = {"tools": "popcorn"} | plan  # with these, nothing is measured for the prompt
        plan = Plan(server.config(**model or {}), budget=Budget(**budget or {}), **plan)
        asyncio.run(run_problems(executor, [problem], plan, folder))
    return Played(server, folder, only_log(folder))


def only_log(folder):
    (log,) = RunFolder(folder).logs()
    return read_events(log)


def all_text(folder):
    return "\n".join(path.read_text() for path in folder.rglob("*") if path.is_file())
