"""Times the memory-bound `core` solutions on a GPU: `large`, bf16, forward and backward together.

    python benchmarks/transformer_kernels.py --rivals FOLDER

Ours, eager PyTorch, autotuned torch.compile, a rival and a plain copy take turns in one process.
A time is the sum of a step's kernels, by CUPTI, after emptying the L2 cache. FOLDER holds other
people's solutions as NAME.py, which may overwrite their inputs. The targets are 85 % of the copy
rate, and at most 3 % behind the faster of autotuned torch.compile and the rival.
"""

import argparse
import functools
import importlib.util
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch.autograd import DeviceType

from kettle.problems.catalog import SUITE, find_problem, shipped_solution
from kettle.worker.programs.popcorn import Popcorn

# How often the two passes must move a tensor with all the axes of `large`. kettle's own floor is
# lower, since it reads each tensor once, although backward must read again what forward saved.
MOVES = {
    "rms_norm": 2 + 3,
    "rms_norm_residual": 4 + 4,
    "layer_norm": 2 + 3,
    "layer_norm_residual": 4 + 4,
    "swiglu_gate": 3 + 5,
    "geglu_gate": 3 + 5,
    "geglu_tanh_gate": 3 + 5,
    "rotary_embedding": 2 * (2 + 2),
    "rotary_query_key": 2 * (2 + 2) * (1 / 8 + 1 / 32),  # two halves; q and k each lack one axis
    "softmax": 2 + 3,
    "cross_entropy": 7 / 8 + 7 / 8 + 1,  # an eighth is padding, which is not read
}
COPIED_BYTES = 2**30
HEADER = """\
| problem | ours | of the copy rate | eager | autotuned | rival | targets |
|---|---|---|---|---|---|---|"""

Step = Callable[[], object]


def import_file(path: Path, **names: object) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    spec.loader.exec_module(module)
    return module


def models_of(name: str, problem: ModuleType, rivals: Path | None, scratch: Path) -> dict:
    ours = scratch / f"{name}.py"  # Triton reads a kernel's source from its file
    ours.write_text(shipped_solution(find_problem(f"core/{name}"), "triton"))
    kinds = {"ours": import_file(ours).ModelNew, "eager": problem.Model, "autotuned": problem.Model}
    if rivals and (file := rivals / f"{name}.py").exists():
        kinds["rival"] = import_file(file).ModelNew
    models = {
        side: kind(*problem.get_init_inputs()).to("cuda", torch.bfloat16)
        for side, kind in kinds.items()
    }
    torch.compiler.reset()
    models["autotuned"].compile(mode="max-autotune-no-cudagraphs", dynamic=False)
    return models


def training_steps(problem: ModuleType, models: dict) -> tuple[dict[str, Step], Step]:
    """A step of each model on the same tensors, and what gives those their first values again."""
    with torch.device("cuda"):
        inputs = [x.bfloat16() if x.is_floating_point() else x for x in problem.get_inputs()]
    fixed = getattr(problem, "FIXED_INPUTS", ())
    leaves = [
        x.requires_grad_() for i, x in enumerate(inputs) if x.is_floating_point() and i not in fixed
    ]
    outputs = models["eager"](*inputs)
    upstream = [torch.randn_like(x) for x in (outputs if isinstance(outputs, tuple) else [outputs])]
    saved = [(x.data, x.detach().clone()) for x in inputs + upstream]

    def step(model: torch.nn.Module) -> None:
        torch.autograd.grad(model(*inputs), [*leaves, *model.parameters()], upstream)

    steps = {side: functools.partial(step, model) for side, model in models.items()}
    return steps, lambda: [x.copy_(first) for x, first in saved]


def medians_us(steps: dict[str, Step], restore: Step, rounds: int) -> dict[str, float]:
    larger_than_l2 = torch.zeros(2**25, dtype=torch.int32, device="cuda")
    mark = functools.partial(torch.cuda._sleep, 1)  # launches a kernel of a name of its own
    for step in steps.values():  # compiles and tunes
        restore()
        step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for step in [*steps.values()] * rounds:
            restore()
            larger_than_l2.max()
            mark()
            step()
            mark()
        torch.cuda.synchronize()
    between_marks = [0.0]
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if "spin_kernel" in event.name:
            between_marks.append(0.0)
        elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            between_marks[-1] += event.time_range.elapsed_us()
    samples = between_marks[1::2]
    assert len(samples) == rounds * len(steps), "CUPTI lost some records"
    return {side: statistics.median(samples[i :: len(steps)]) for i, side in enumerate(steps)}


def row(name: str, elements: int, us: dict[str, float]) -> str:
    times = [f"{us[s]:,.0f}" if s in us else "–" for s in ("ours", "eager", "autotuned", "rival")]
    copy_us = us["copy"] * 2 * elements * MOVES[name] / (2 * COPIED_BYTES)
    best_us = min(us["autotuned"], us.get("rival", math.inf))
    met = copy_us >= 0.85 * us["ours"] and us["ours"] <= 1.03 * best_us
    share, outcome = f"{100 * copy_us / us['ours']:.0f} %", "met" if met else "**missed**"
    return f"| {' | '.join([f'`{name}`', times[0], share, *times[1:], outcome])} |"


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--problems", nargs="+", choices=MOVES, default=list(MOVES))
    parser.add_argument("--rivals", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    source, target = torch.randint(256, (2, COPIED_BYTES), dtype=torch.uint8, device="cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Times in μs.\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.problems:
            problem = import_file(SUITE / "core" / f"{name}.py", popcorn_pri=Popcorn())
            vars(problem).update(large := problem.SIZES["large"])
            models = models_of(name, problem, options.rivals, Path(scratch))
            steps, restore = training_steps(problem, models)
            steps["copy"] = lambda: target.copy_(source)
            print(row(name, math.prod(large.values()), medians_us(steps, restore, options.rounds)))


if __name__ == "__main__":
    main()
