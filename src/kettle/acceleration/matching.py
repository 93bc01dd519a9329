"""Which of kettle's kernels computes what a site does, going by the numbers that both give."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kettle.acceleration import formulas
from kettle.acceleration.problems import Subject
from kettle.acceleration.proposals import Proposal, Proposer
from kettle.acceleration.sites import Recorded, Workload
from kettle.problems.catalog import find_problem, shipped_solution

_BACKEND_OF = {"cuda": "triton", "cpu": "cpp"}
_SCREENING_ROWS = 4
# At the small scales, a norm's eps decides its result.
_SCALES = (1.0, 4.0, 1e-3, 1e-6)
_TOLERANCE = 2e-5  # in fp32, where the two forms of GELU differ by 2e-4
_MOST_ROWS, _MOST_STEPS = 2**17 + 1, 1000


@dataclass(frozen=True)
class Match:
    subject: Subject
    proposal: Proposal

    def solution(self, device: str) -> str | None:
        """None if kettle has this kernel only for other devices."""
        problem = find_problem(f"core/{self.proposal.problem}")
        if not (source := shipped_solution(problem, _BACKEND_OF[device])):
            return None
        kernel = source.partition("\nclass ModelNew")[0].rstrip()
        # The parameters may have the names of the kernel's own functions.
        function, _, rest = self.proposal.call.partition("(")
        run = f"def run({', '.join(self.subject.names)}):\n    return shipped_kernel({rest}\n"
        return f"{kernel}\n\n\nshipped_kernel = {function}\n\n\n{run}"

    def example(self, workload: Workload, most_rows: int, scale: float = 1.0) -> list[Any]:
        """Random values, with about `most_rows` along each axis of rows. Unequal sizes stay so."""
        device, proposal = workload.tensors[0].device, self.proposal
        source: dict[str, Any] = {
            "generator": torch.Generator(device).manual_seed(0),
            "device": device,
        }

        sizes = sorted({size for each in workload.tensors for size in each.shape})
        shortened = {size: min(size, most_rows + rank) for rank, size in enumerate(sizes)}

        def drawn(name: str, like: Any) -> Any:
            if not isinstance(like, Recorded):
                return like
            shape = [shortened[size] for size in like.shape]
            if proposal.varying and len(shape) == len(workload.tensors[0].shape):
                shape = [n if a in proposal.varying else like.shape[a] for a, n in enumerate(shape)]
            if name == proposal.labels:
                values = torch.randint(proposal.classes, shape, **source)
                values.view(-1)[0], values.view(-1)[-1] = 0, proposal.classes - 1
            elif name in proposal.weights:
                values = torch.randn(like.shape, **source)
                values = values * (like.shape[-1] ** -0.5 if len(like.shape) > 1 else 1)
            else:
                values = scale * torch.randn(*shape[:-1], like.shape[-1], **source)
            return like.like(values)

        return [drawn(*each) for each in zip(self.subject.names, workload.arguments, strict=True)]

    def is_alike_at_any_size(self) -> bool:
        """Whether the original takes the same steps with few rows as with very many.

        The judge tries only a few small sizes for such a site. One that scales long sequences, or
        whose steps cannot be seen without values, needs the judge to find its limits.
        """
        workload = next(iter(self.subject.variant.workloads.values()))
        rank, proposal = len(workload.tensors[0].shape), self.proposal

        def empty(name: str, like: Any, rows: int) -> Any:
            if not isinstance(like, Recorded):
                return like
            axes: Any = range(len(like.shape) - (name != proposal.labels))
            axes = proposal.varying if proposal.varying and len(like.shape) == rank else axes
            axes = () if name in proposal.weights else axes
            shape = [rows if axis in axes else size for axis, size in enumerate(like.shape)]
            return torch.empty(shape, dtype=like.dtype, device="meta")

        def steps(rows: int) -> list[object]:
            named = zip(self.subject.names, workload.arguments, strict=True)
            inputs, mode = [empty(name, like, rows) for name, like in named], _Steps()
            with torch.no_grad(), mode:
                self.subject.run_without_autocast(*inputs)
            return mode.steps

        row_axes = len(proposal.varying) or max(rank - 1, 1)
        try:
            return steps(3) == steps(min(_MOST_ROWS, 2 ** (40 // row_axes)))
        except Exception:  # noqa: BLE001 (the user's code may raise anything without values)
            return False


class _Steps(TorchDispatchMode):
    """The operators that run, with their numbers. Sizes come in lists, and are left out."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[object] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.steps) > _MOST_STEPS:
            raise RuntimeError("It loops over its rows.")
        numbers = [each for each in args if isinstance(each, int | float) and not func.is_view]
        self.steps.append((func, repr(numbers)))
        return func(*args, **(kwargs or {}))


def find_match(subject: Subject) -> Match | None:
    """Of those that agree in fp32, the one that rounds most like the original in its own types."""
    workload = next(iter(subject.variant.workloads.values()))
    matches = [Match(subject, proposal) for proposal in Proposer(subject)]
    if subject.site.form == "head":  # its original is ours too
        return next(iter(matches), None)
    in_fp32 = replace(workload, arguments=[_widened(each) for each in workload.arguments])
    with torch.no_grad():
        for scale in _SCALES:
            errors = [_error(m, subject.run_without_autocast, in_fp32, scale) for m in matches]
            matches = [m for m, error in zip(matches, errors, strict=True) if error < _TOLERANCE]
        return min(matches, key=lambda m: _error(m, subject.run, workload, 1.0), default=None)


def _widened(given: object) -> object:
    is_float = isinstance(given, Recorded) and given.dtype.is_floating_point
    return replace(given, dtype=torch.float32) if is_float else given  # type: ignore[type-var]


def _error(match: Match, original: Any, workload: Workload, scale: float) -> float:
    """The largest difference, relative to the largest value. Infinite if they do not compare."""
    inputs = match.example(workload, _SCREENING_ROWS, scale)
    named, call = dict(zip(match.subject.names, inputs, strict=True)), match.proposal.call
    for name, value in match.proposal.marks.items():
        named[name][..., 3::5] = value
    function, _, rest = call.partition("(")
    if original is not match.subject.run:
        rest = rest.replace(f"dtype={workload.outputs[0]}", "dtype=torch.float32")
    try:
        namespace = {"torch": torch, "_kernel": getattr(formulas, function)}
        found = tree_leaves(eval(f"_kernel({rest}", namespace, named))
        wanted = tree_leaves(original(*inputs))
        if [each.shape for each in found] != [each.shape for each in wanted]:
            return math.inf
    except Exception:  # noqa: BLE001 (the user's code may raise anything at another shape)
        return math.inf
    pairs = zip(found, wanted, strict=True)
    errors = [
        (a.float() - b.float()).abs().max() / b.abs().max().clamp(min=1e-30) for a, b in pairs
    ]
    return float(torch.stack(errors).max().nan_to_num(math.inf))
