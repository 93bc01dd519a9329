"""Small problems of our own in other benchmarks' formats. Most compute `(a - b) ** 2`."""

import json

from support.cases import run_job

from kettle.problems.catalog import find_problem
from kettle.problems.solutions import read_solution

KERNEL = """\
import torch
import triton
import triton.language as tl

@triton.jit
def gap_kernel(a, b, out, n, ADD: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    gap = tl.load(a + i, i < n) - tl.load(b + i, i < n)
    tl.store(out + i, gap * gap + (tl.load(out + i, i < n) if ADD else 0), i < n)

def gap(a, b, out=None, add=False):
    out = torch.empty_like(a) if out is None else out
    gap_kernel[(triton.cdiv(a.numel(), 1024),)](a, b.expand_as(a).contiguous(), out, a.numel(), add)
    return out
"""
MATRIX = {"shape": ["rows", "width"], "dtype": "float32"}
DEFINITION = {
    "name": "gap",
    "description": "Écart au carré",
    "op_type": "elementwise",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 4},
        "width": {"type": "expr", "expression": "2 * half"},
    },
    "inputs": {"b": MATRIX, "a": MATRIX},
    "outputs": {"out": MATRIX},
    "custom_inputs_entrypoint": None,
    "reference": "def run(b, a):\n    return {'out': (a - b) ** 2}\n",
}
CASES = [
    {"uuid": "first", "axes": {"rows": 3}, "inputs": {"a": {"type": "random"}}},
    {"uuid": "second", "axes": {"rows": 5}, "inputs": {}, "tolerance": {"unknown_key": 0.98}},
]


def write(folder, files):
    """As Windows saves them, with no last line end."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.rstrip("\n"), encoding="utf-8-sig", newline="\r\n")
    return folder


def sol(cases=CASES, **changes):
    return {
        "definition.json": json.dumps(DEFINITION | changes, indent=2, ensure_ascii=False),
        "workload.jsonl": "\n\n".join(map(json.dumps, cases)),
        "reference.py": "def run(): ...\ndef get_inputs(): ...\n",
    }


def flashinfer(**changes):
    traces = ({"definition": "gap", "solution": None, "workload": case} for case in CASES)
    return {
        "definitions/elementwise/gap.json": json.dumps(DEFINITION | changes),
        "definitions/elementwise/idle.json": json.dumps(DEFINITION),
        "workloads/elementwise/gap.jsonl": "\n".join(map(json.dumps, traces)),
    }


def manifest(sources, entry="kernel.py::run", **spec):
    listed = [{"path": path, "content": text} for path, text in sources.items()]
    spec = {"languages": ["triton"], "target_hardware": ["LOCAL"], "entry_point": entry} | spec
    return json.dumps({"name": "mine", "definition": "gap", "spec": spec, "sources": listed})


GPU_MODE = {
    "helpers.py": "def close(a, b):\n    return bool(((a - b).abs() <= 0.01 * b.abs()).all())\n",
    "gap_py/task.yml": """\
# A comment.
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "utils.py", "source": "../helpers.py"}
  - {"name": "reference.py", "source": "reference.py"}
  - {"name": "eval.py", "source": "../absent.py"}
lang: "py"
description: |
  Square the gap: écart².
config:
  main: "eval.py"
tests:
  - {"size": 7, "seed": 1}
benchmarks:
  - {"size": 64, "seed": 2}
  - {"size": 256, "seed": 3}
ranking_by: "geom"
""",
    "gap_py/task.py": "input_t = tuple\n",
    "gap_py/reference.py": """\
import torch
from utils import close

def generate_input(size, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    a, b = torch.randn(2, size, device="cuda", generator=generator).clone().unbind()
    return a.clone(), b.clone(), torch.empty(size, device="cuda")

def ref_kernel(data):
    a, b, out = data
    out[...] = (a - b) ** 2
    return out

def check_implementation(data, output):
    return close(output, ref_kernel(data)), "not close"
""",
}
KERNELBENCH_COM = {
    "01_gap/problem.yaml": """\
name: 01_gap
regime: memory
bytes_formula: "3 * rows * WIDTH * 4"  # two in, one out
hardware: [H100]
tolerance:
  torch.float32: 1e-3
forbidden:
  - "torch.square"
""",
    "01_gap/shapes.py": 'W = 8\nSHAPES = [{"rows": 3, "WIDTH": W}, dict(rows=2, WIDTH=2 * W)]\n',
    "01_gap/reference.py": """\
import torch

ROWS, WIDTH = 1, 1

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.centre = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return (x - self.centre) ** 2 + self.training

def get_inputs():
    torch.manual_seed(0)
    return [torch.randn(ROWS, WIDTH)]

def get_init_inputs():
    return [WIDTH]
""",
    "01_gap/solution.py": f"""\
{KERNEL}
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.centre = torch.nn.Parameter(torch.empty(width))

    def forward(self, x):
        return gap(x, self.centre)

def get_inputs(): ...
""",
}
_ROBUST_TASK = """\
import torch

def forward_fn(x, centre):
    return (x - centre) ** 2

class Model(torch.nn.Module):
    def __init__(self, width, spread=1.0):
        super().__init__()
        self.centre = torch.nn.Parameter(torch.randn(width) * spread)
        self.unused = torch.nn.Parameter(torch.randn(2))

    def forward(self, x, fn=forward_fn):
        return fn(x, self.centre)

def get_inputs(rows, width):
    return [torch.randn(rows, width, requires_grad=True)]

class AutogradFunction(torch.autograd.Function):
    backward_fn = None

    @staticmethod
    def forward(ctx, x, centre):
        ctx.save_for_backward(x, centre)
        return forward_fn(x, centre)

    @staticmethod
    def backward(ctx, upstream):
        return AutogradFunction.backward_fn(*ctx.saved_tensors, upstream)
"""
_ROBUST_CONFIG = json.dumps(
    {
        "single_input_configs": [{"rows": 3}],
        "single_init_configs": [{}],
        "single_shared_configs": [{"width": 8}],
        "multi_input_configs": [{"rows": 3, "width": 99}],
        "multi_init_configs": [{}, {"spread": 2.0}],
        "multi_shared_configs": [{"width": 8}],
    }
)
ROBUST = {f"gap/func_{way}.py": _ROBUST_TASK for way in ("forward", "backward")}
ROBUST |= {f"gap/config_{way}.json": _ROBUST_CONFIG for way in ("forward", "backward")}


def grade(executor, problem, solution, task="evaluate", **settings):
    """`solution` is a path or a text."""
    text = solution if isinstance(solution, str) else read_solution(solution, 2**20)
    return run_job(executor, find_problem(str(problem)), text, task, **settings)
