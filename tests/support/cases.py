"""Problems and solutions written as the bodies of functions, so that ruff reads them too."""

import ast
import asyncio
import inspect
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from kettle.judge.timing.load import BUSY_CORES
from kettle.records.job import Job, Problem, Settings

IMPORTS = (
    "import os\nimport sys\nimport threading\nimport time\nimport torch\nfrom torch import nn\n"
)
DIALECTS = {
    "cpu": {
        "KERNEL": "static void",
        r"EACH\(i, (.*?)\)": r"for (int i = 0; i < \1; ++i)",
        r"LAUNCH\((\w+)\)": r"\1",
        r"ADD\((.*), (.*)\);": r"*(\1) += \2;",
        "FAST_EXP": "expf",
    },
    "cuda": {
        "#include <cmath>": "#include <c10/cuda/CUDAStream.h>",
        "KERNEL": "__global__ void",
        r"EACH\(i, (.*?)\)": r"for (int i = blockIdx.x * 256 + threadIdx.x; i < \1; i += 65536)",
        r"LAUNCH\((\w+)\)": r"\1<<<256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>",
        "ADD": "atomicAdd",
        "FAST_EXP": "__expf",
    },
}

# A case's source defines these; they are here only so that case bodies can name them.
kernels = VARIANT = None


def body_of(function):
    source = textwrap.dedent(inspect.getsource(function))
    first = ast.parse(source).body[0].body[0]
    start = min([first.lineno, *(d.lineno for d in getattr(first, "decorator_list", []))])
    return textwrap.dedent("\n".join(source.splitlines()[start - 1 :])) + "\n"


def problem(function):
    source = f"{IMPORTS}def get_init_inputs():\n    return []\n{body_of(function)}"
    return Problem(name=function.__name__, source=source)


def load_kernels(device):
    text = Path(__file__).with_name("kernels.inl").read_text().split("\n", 2)[2]
    for pattern, replacement in DIALECTS[device].items():
        text = re.sub(pattern, replacement, text)
    heads = re.findall(r"^((?:torch::Tensor|void) (\w+)\(.*?\)) \{", text, re.MULTILINE)
    declarations = "".join(f"{head};" for head, _ in heads)
    sources = f"{declarations!r}, {text!r}" if device == "cuda" else repr(text)
    return (
        "from torch.utils.cpp_extension import load_inline\n"
        f"kernels = load_inline('kernels', {sources}, functions={[name for _, name in heads]}, "
        "extra_cflags=['-O3', '-fopenmp', '-march=native'])\n"
    )


def solution(function, device="cpu"):
    """A body may define just `forward`, for a module without state."""
    body = body_of(function)
    if "ModelNew" not in body and re.search("^def forward", body, re.MULTILINE):
        body += "class ModelNew(nn.Module):\n    forward = staticmethod(forward)\n"
    return f"{IMPORTS}{load_kernels(device)}{body}"


def run_job(executor, problem, source, task="evaluate", *, tries=4, **settings):
    settings = Settings(**{"timing": False, "seed": 1} | settings)
    job = Job(task=task, problem=problem, solution=source, settings=settings)
    for _ in range(tries):  # other tests may keep the cores busy for a while
        outcome = asyncio.run(executor.submit(job))
        if BUSY_CORES not in getattr(outcome, "message", ""):
            break
    return outcome


@dataclass
class Case:
    function: object
    problem: Problem
    verdict: str
    reason: str | None
    says: str
    flag: str | None
    settings: dict
    variant: str | None = None  # the solution reads it as `VARIANT`

    def check(self, executor, device):
        source = f"VARIANT = {self.variant!r}\n" * bool(self.variant) + solution(
            self.function, device
        )
        result = run_job(executor, self.problem, source, **self.settings)
        assert (result.verdict, result.reason) == (self.verdict, self.reason), result.message
        assert re.search(self.says, result.message, re.DOTALL), result.message
        assert self.flag is None or self.flag in result.flags
        assert "timer_overruled" not in result.flags
        return result


@dataclass
class Cases:
    """A decorator that collects cases; `params` gives each on each device."""

    params: list = field(default_factory=list)

    def __call__(
        self, problem, outcome="correct", says="", *, flag=None, only=None, variant=None, **settings
    ):
        verdict, _, reason = outcome.partition("/")

        def collect(function):
            case = Case(function, problem, verdict, reason or None, says, flag, settings, variant)
            for device in [only] if only else ["cpu", "cuda"]:
                marks = [pytest.mark.gpu] if device == "cuda" else []
                name = "-".join(filter(None, [function.__name__, variant, device]))
                self.params.append(pytest.param(case, device, id=name, marks=marks))
            return function

        return collect
