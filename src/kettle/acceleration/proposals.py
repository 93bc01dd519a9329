"""Every way in which one of kettle's kernels could take a call's arguments. Names play no part."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations, product
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from kettle.acceleration.formulas import ACTIVATIONS
from kettle.acceleration.problems import Subject
from kettle.acceleration.runtime.reach import Reach
from kettle.acceleration.sites import Recorded, Variant

_LARGEST_EPS = 0.01
_USUAL_IGNORE_INDEX = -100


@dataclass(frozen=True)
class Proposal:
    problem: str  # the built-in one whose solution holds the kernel
    call: str  # Python, in terms of the subject's parameters
    weights: tuple[str, ...] = ()  # inputs whose shapes never change
    labels: str | None = None  # the input that holds classes
    classes: int = 0
    marks: dict[str, int] = field(default_factory=dict)  # the value for labels that are ignored
    varying: tuple[int, ...] = ()  # axes of the first tensor; by default all but its last
    tables: tuple[str, ...] = ()  # inputs that a batch may share, or have one of for each sequence


class Proposer:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        workload = next(iter(subject.variant.workloads.values()))
        self._given = dict(zip(subject.names, workload.arguments, strict=True))
        self._tensors = {name: x for name, x in self._given.items() if isinstance(x, Recorded)}
        self._floats = {n: x.shape for n, x in self._tensors.items() if x.dtype.is_floating_point}
        self._outputs, self._is_nested = (
            workload.outputs,
            len(workload.tensors) > len(self._tensors),
        )
        self._dtype = f"dtype={workload.outputs[0]}"
        self._numbers = list(_numbers_in(subject.variant, workload.arguments))

    def __iter__(self) -> Iterator[Proposal]:
        if (
            self._is_nested
            or not self._floats
            or not all(0 not in s and s for s in self._floats.values())
        ):
            return
        if any("." in path for path in self._subject.variant.description.tensors):
            return  # the layer that has those weights is a site itself
        if self._subject.site.form == "head":
            yield self._head()
        elif len(self._floats) < len(self._tensors):
            yield from self._losses()
        else:
            yield from (*self._norms(), *self._pointwise(), *self._rotations())

    def _norms(self) -> Iterator[Proposal]:
        (x, shape), *rest = self._floats.items()
        vectors = tuple(name for name, other in rest if other == shape[-1:])
        residuals = [name for name, other in rest if name not in vectors and other == shape]
        if len(vectors) + len(residuals) < len(rest) or len(residuals) > 1:
            return
        end = f"residual={residuals[0]}, {self._dtype})" if residuals else f"{self._dtype})"
        end += "[0]" * (len(self._outputs) == len(residuals) == 1)
        written = [n for n in self._numbers if type(n) is float and 0 < n <= _LARGEST_EPS]
        defaults = (
            1e-5,
            torch.finfo(self._tensors[x].dtype).eps,
            torch.finfo(torch.float32).eps,
            0.0,
        )
        for eps in dict.fromkeys([*written, *defaults]):
            for offset, first in product((0.0, 1.0), (False, True)) if len(vectors) < 2 else ():
                options = f"{eps!r}, offset={offset}, round_first={first}, {end}"
                yield Proposal(
                    "rms_norm", f"rms_norm({x}, {(*vectors, None)[0]}, {options}", vectors
                )
            for weight, bias in (
                permutations([*vectors, None, None][:2]) if len(vectors) < 3 else ()
            ):
                call = f"layer_norm({x}, {weight}, {bias}, {eps!r}, {end}"
                yield Proposal("layer_norm", call, vectors)

    def _pointwise(self) -> Iterator[Proposal]:
        x, *rest = self._floats
        pairs = [f"{x}, {up}" for up in rest] + [f"{up}, {x}" for up in rest]
        if len(rest) > 1 or len(set(self._floats.values())) > 1:
            return
        if not rest:
            yield Proposal("softmax", f"softmax({x}, {self._dtype})")
            pairs = [f"*{x}.chunk(2, dim=-1)", f"*{x}.chunk(2, dim=-1)[::-1]"]
            pairs += [f"{x}, None"] * (not self._subject.site.is_one_operator)
        for pair, activation in product(pairs, ACTIVATIONS):
            yield Proposal("swiglu_gate", f"gated({pair}, {activation!r})")

    def _rotations(self) -> Iterator[Proposal]:
        turned = [name for name, shape in self._floats.items() if len(shape) == 4]
        tables = [name for name, shape in self._floats.items() if len(shape) in (2, 3)]
        if len(turned) in (1, 2) and len(tables) == 2 == len(self._floats) - len(turned):
            for cos, sin in permutations(tables):
                call = f"rotary({turned[0]}, {(*turned, None)[1]}, {cos}, {sin})"
                yield Proposal(
                    "rotary_embedding",
                    call + "[0]" * (len(turned) == 1),
                    varying=(0, 2),
                    tables=(cos, sin),
                )

    def _losses(self) -> Iterator[Proposal]:
        (logits, shape), *_ = self._floats.items()
        labels = next(name for name in self._tensors if name not in self._floats)
        given = self._tensors[labels]
        if len(self._tensors) > 2 or (given.dtype, given.shape) != (torch.int64, shape[:-1]):
            return
        whole = [n for n in self._numbers if type(n) is int and n < shape[-1]]
        for ignored in dict.fromkeys([_USUAL_IGNORE_INDEX, *whole]):
            following = f"torch.nn.functional.pad({labels}[..., 1:], (0, 1), value={ignored})"
            for targets, reduction in product((labels, following), ("mean", "sum", "none")):
                call = (
                    f"cross_entropy({logits}, {targets}, {ignored}, {reduction!r}, {self._dtype})"
                )
                yield Proposal("cross_entropy", call, (), labels, shape[-1], {labels: ignored})

    def _head(self) -> Proposal:
        options = f"ignore_index, 'sum', {self._dtype}, softcap=softcap"
        call = f"linear_cross_entropy(x, weight, targets, bias, {options})"
        marks, classes = {"targets": self._given["ignore_index"]}, self._floats["weight"][0]
        return Proposal("linear_cross_entropy", call, ("weight", "bias"), "targets", classes, marks)


def _numbers_in(variant: Variant, arguments: list[object]) -> Iterator[Any]:
    """Its plain arguments and attributes, and the numbers that are written in its code."""
    callee = variant.callee
    code = [*map(type, callee.modules())] if isinstance(callee, nn.Module) else [callee]
    for value in (*tree_leaves((arguments, variant.attributes)), *code):
        if isinstance(value, functools.partial):
            yield from (*value.args, *value.keywords.values())
            value = value.func
        yield from sorted(Reach(value).numbers) if callable(value) else [value]
