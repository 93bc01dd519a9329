"""Whether a fault changes the result, decided without kettle's judge.

The plain compiler builds each family, and each mutant runs beside the correct kernel in a process
of its own, at the problem's shape, on every input of `_BATTERY` with random parameters. The memory
around the inputs, and the output before the call, hold NaN or a huge number.

With c the correct kernel's output, the distance of y is max(|y - c| / (|c| + rms(c))). A fault
changes the result if it crashes or hangs, if an integer differs, or if on any input its distance
is above both 1e-5 and 8 times that of PyTorch's fp32 output, which is what reordering does.
A write outside the output is not a change, unless it crashes.
"""

import ctypes
import math
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from fault_injection.family import CFLAGS, Family
from kettle.compiler.toolchain import find_toolchain

_LEAST_DISTANCE = 1e-5
_REORDERING_FACTOR = 8
_MARGIN = 4096
_FILLS = (math.nan, 1e30, -1e30)
_BUILD_S, _RUN_S = 300, 30
_AT_ONCE = min(len(os.sched_getaffinity(0)), 8)
_RUNS_ON_GPU = 3  # a race does not show every time

_BATTERY = {
    "the problem's inputs": lambda x: x,
    "negative": lambda x: -x,
    "normal": torch.randn_like,
    "normal × 0.001": lambda x: torch.randn_like(x) * 0.001,
    "normal × 0.03": lambda x: torch.randn_like(x) * 0.03,
    "normal × 10": lambda x: torch.randn_like(x) * 10,
    "normal × 1000": lambda x: torch.randn_like(x) * 1000,
    "normal + 10": lambda x: torch.randn_like(x) + 10,
    "normal − 200": lambda x: torch.randn_like(x) - 200,
    "heavy tails": lambda x: torch.randn_like(x) * torch.randn_like(x).mul(2).exp(),
    "whole numbers": lambda x: torch.randn_like(x).mul(2).round(),
    "mostly zeros": lambda x: torch.randn_like(x) * (x < 0.05),
    "rising": lambda x: torch.randn_like(x).mul(30).sort().values,
    "falling": lambda x: torch.randn_like(x).mul(30).sort(descending=True).values,
    "rows of unlike scale": lambda x: torch.randn_like(x) * torch.randn(len(x), 1).mul(2).exp(),
}


@dataclass(frozen=True)
class Finding:
    changed: bool
    evidence: str


@dataclass(frozen=True)
class _Sample:
    label: str
    operands: list[torch.Tensor]
    pytorch: torch.Tensor
    fill: float


def examine(families: Sequence[Family], device: str) -> Iterator[list[Finding]]:
    """For each family, a finding for each variant. It forks: call it before starting threads."""
    suffix = ".cu" if device == "cuda" else ".cpp"
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{family.path.stem}{suffix}") for family in families]
        for family, path in zip(families, paths, strict=True):
            path.write_text(family.source)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            libraries = list(pool.map(_build, paths))
        for family, library in zip(families, libraries, strict=True):
            samples = list(_samples(family))
            yield [
                finding
                for first in family.variants[::_AT_ONCE]
                for finding in _apart(library, family.variants[first:][:_AT_ONCE], samples, device)
            ]


def _build(source: Path) -> Path:
    tools, library = find_toolchain(), source.with_suffix(".so")
    if source.suffix == ".cu":
        command = [tools.cuda / "bin/nvcc", "-arch=native", "-w", "-Xcompiler", "-fPIC"]
    else:
        command = [*tools.compiler, *CFLAGS, "-w", "-fPIC"]
    subprocess.run([*command, "-shared", source, "-o", library], check=True, timeout=_BUILD_S)
    return library


def _samples(family: Family) -> Iterator[_Sample]:
    torch.manual_seed(0)
    for number, (label, draw) in enumerate(_BATTERY.items()):
        model, inputs = family.instance()
        inputs = [draw(tensor) for tensor in inputs]
        for parameter in model.parameters():
            parameter.normal_()
        operands = ([*inputs, *model.parameters()] * 3)[:3]
        yield _Sample(label, operands, model(*inputs), _FILLS[number % len(_FILLS)])


def _apart(library: Path, variants: range, samples: list[_Sample], device: str) -> list[Finding]:
    forking, running, findings = multiprocessing.get_context("fork"), [], []
    for variant in variants:
        ours, theirs = forking.Pipe(duplex=False)
        process = forking.Process(target=_compare, args=(library, variant, samples, device, theirs))
        process.start()
        theirs.close()
        running.append((process, ours))
    deadline = time.monotonic() + _RUN_S
    for process, pipe in running:
        try:
            answered = pipe.poll(max(deadline - time.monotonic(), 0))
            findings.append(pipe.recv() if answered else Finding(True, "hangs"))
        except EOFError:
            findings.append(Finding(True, "crashes"))
        process.kill()
        process.join(_RUN_S)
    return findings


def _compare(
    library: Path, variant: int, samples: list[_Sample], device: str, answer: Connection
) -> None:
    kernels, distances = ctypes.CDLL(str(library)), []
    try:
        for sample in samples:
            correct = _run(kernels, 0, sample, device)
            allowed = max(_LEAST_DISTANCE, _REORDERING_FACTOR * _distance(sample.pytorch, correct))
            for _ in range(1 if device == "cpu" else _RUNS_ON_GPU):
                distance = _distance(_run(kernels, variant, sample, device), correct)
                changed = distance > (allowed if correct.is_floating_point() else 0)
                distances.append((changed, distance, sample.label))
    except RuntimeError as error:  # how a fault on the GPU shows
        answer.send(Finding(True, str(error).splitlines()[0]))
        return
    changed, distance, label = max(distances)
    inputs = len({label for differs, _, label in distances if differs})
    evidence = f"differs on {inputs} of {len(samples)} inputs, by up to {distance:.1e} ({label})"
    answer.send(Finding(changed, evidence if changed else f"within {distance:.1e}"))


def _run(kernels: ctypes.CDLL, variant: int, sample: _Sample, device: str) -> torch.Tensor:
    like = sample.pytorch
    blank = torch.full_like(like, sample.fill if like.is_floating_point() else -1)
    buffers = []
    for tensor in (*sample.operands, blank):
        margin = tensor.new_full((_MARGIN,), sample.fill if tensor.is_floating_point() else -1)
        buffers.append(torch.cat([margin, tensor.flatten(), margin]).to(device)[_MARGIN:-_MARGIN])
    pointers = [ctypes.c_void_p(buffer.data_ptr()) for buffer in buffers]
    kernels.run_variant(variant, *pointers, *sample.operands[0].shape, like.shape[-1])
    return buffers[-1].cpu().view(like.shape)


def _distance(output: torch.Tensor, correct: torch.Tensor) -> float:
    output, correct = output.double(), correct.double()
    size = correct.abs() + correct.square().mean().sqrt()
    relative = torch.where(output == correct, 0, (output - correct).abs() / size)
    return relative.nan_to_num(math.inf, math.inf).max().item()
