"""One workload's inputs, drawn as SOL-ExecBench or flashinfer-bench would."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from kettle.problems.formats.sol import Argument, Case, Definition, Input, axis_values, shape_of
from kettle.wire.tree import dtype_named

Shape = tuple[int, ...]

_WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")
_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between 0, 0.5, 1, 1.5, 2, 3, 4 and 6
_BINARY = r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked"


class Kind(NamedTuple):
    draw: Callable[[Shape], torch.Tensor]  # in float32
    fixed: bool = True  # its values have a structure that kettle's variations would break


def _uniform(low: float, high: float) -> Callable[[Shape], torch.Tensor]:
    return lambda shape: torch.rand(shape) * (high - low) + low


def _angles(shape: Shape) -> torch.Tensor:
    return torch.randn(shape).clamp(-math.pi, math.pi)


_SOFTMAX = Kind(lambda shape: torch.randn(shape).softmax(-1))
_DECAYS = {
    "A": Kind(_uniform(-1, -0.001)),
    "A_log": Kind(_uniform(-5, -1)),
    "A_cumsum": Kind(lambda shape: _uniform(-0.1, 0)(shape).cumsum(-1)),
    "g": Kind(_uniform(-5, 0)),
}


def kind_by_name(name: str, argument: Argument, shape: Shape) -> Kind | None:
    """The first of SOL-ExecBench's rules that fits. None: a plain normal distribution."""
    about = (argument.description or "").lower()

    def named(pattern: str) -> bool:
        return bool(re.fullmatch(pattern, name))

    # There these are ones and zeros, which a kernel that ignores them would pass.
    if named(r".*norm\d*_weight"):
        return Kind(lambda shape: 1 + torch.randn(shape) / 4, fixed=False)
    if named(r".*norm\d*_bias"):
        return Kind(lambda shape: torch.randn(shape) / 4, fixed=False)
    is_causal = named("(attention|causal)_mask") or (
        "attention mask" in about and "causal" in about
    )
    if is_causal and len(shape) > 1 and shape[-1] == shape[-2]:
        lowest = max(torch.finfo(dtype_of(argument)).min, torch.finfo(torch.float32).min)
        return Kind(lambda shape: torch.full(shape, lowest).triu(1))
    is_binary = name.endswith("_mask") and re.search(_BINARY, about)
    if is_binary or named("(x|text|aspect_ratio|drop|attention)_mask"):
        return Kind(lambda shape: torch.randint(2, shape))
    if named("(cos|sin)(_cached)?|rope_(cos|sin)"):
        wave = torch.cos if "cos" in name else torch.sin
        return Kind(lambda shape: wave(_angles(shape)))
    if named(r"(.*_)?(r?std|var)\d*|variance\d*|.*_variance"):
        return Kind(lambda shape: torch.randn(shape).abs() + 0.1)
    if name in _DECAYS:
        return _DECAYS[name]
    if named("(attn|attention|routing)_weights") or ("softmax" in about and "output" in about):
        return _SOFTMAX
    if len(shape) > 1 and named(r"(weight|.*_(weights?|projs?|weight_matrix))\d*"):
        return Kind(lambda shape: torch.randn(shape) / math.sqrt(shape[-1] or 1), fixed=False)
    return None


def dtype_of(argument: Argument) -> torch.dtype:
    return dtype_named("float4_e2m1fn_x2" if argument.dtype == "float4_e2m1" else argument.dtype)


def _plain(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.randint(2, shape, dtype=dtype)
    if not dtype.is_floating_point:
        bound = 128 if dtype == torch.int8 else 1024
        return torch.randint(-bound, bound, shape, dtype=dtype)
    if dtype.itemsize > 1:
        return torch.randn(shape, dtype=dtype)
    values = torch.randn(shape)
    if dtype != torch.float4_e2m1fn_x2:
        return values.clamp(-2, 2).to(dtype)
    codes = torch.bucketize(values.abs(), torch.tensor(_FP4_MIDPOINTS)) + 8 * (values < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(dtype)


class Inputs:
    def __init__(
        self,
        definition: Definition,
        case: Case,
        module: ModuleType,
        blobs: Mapping[str, str],
        device: torch.device,
        *,
        by_name: bool,
    ) -> None:
        self._definition, self._device = definition, device
        self._axes = axis_values(definition, case)
        self._given = {name: case.inputs.get(name, Input()) for name in definition.inputs}
        self._stored = {
            name: self._load(name, given, Path.home() / blobs[given.path])
            for name, given in self._given.items()
            if given.type == "safetensors"
        }
        self._kinds = {name: self._kind(name, by_name=by_name) for name in definition.inputs}
        self._custom: Callable[..., Mapping[str, Any]] | None = None
        if any(given.type == "custom" for given in self._given.values()):
            self._custom = getattr(module, str(definition.custom_inputs_entrypoint))

    @property
    def fixed(self) -> list[int]:
        """Nothing says which structure a custom input must keep."""
        return [
            position
            for position, (name, kind) in enumerate(self._kinds.items())
            if self._given[name].type == "custom" or (kind and kind.fixed)
        ]

    def draw(self) -> list[object]:
        given = self._given.items()
        known: dict[str, object] = {n: each.value for n, each in given if each.type == "scalar"}
        if self._custom:
            made = self._custom(self._axes | known, self._device)
            known |= {name: made[name] for name, each in given if each.type == "custom"}
        known |= self._stored
        return [known[name] if name in known else self._random(name) for name in self._given]

    def destinations(self) -> list[torch.Tensor]:
        def zeros(output: Argument) -> torch.Tensor:
            shape, dtype = shape_of(output, self._axes), dtype_of(output)
            packed = dtype == torch.float4_e2m1fn_x2  # nothing can fill that type
            return torch.zeros(shape, dtype=torch.uint8 if packed else dtype).view(dtype)

        return [zeros(output) for output in self._definition.outputs.values()]

    def _kind(self, name: str, *, by_name: bool) -> Kind | None:
        argument = self._definition.inputs[name]
        if argument.dtype not in _WIDE_FLOATS or argument.shape is None:
            return None
        if name == "probs" and self._definition.op_type == "sampling":
            return _SOFTMAX
        return kind_by_name(name, argument, shape_of(argument, self._axes)) if by_name else None

    def _random(self, name: str) -> object:
        argument, kind = self._definition.inputs[name], self._kinds[name]
        shape, dtype = shape_of(argument, self._axes), dtype_of(argument)
        tensor = kind.draw(shape).to(dtype) if kind else _plain(shape, dtype)
        return tensor.item() if argument.shape is None else tensor

    def _load(self, name: str, given: Input, path: Path) -> torch.Tensor:
        argument = self._definition.inputs[name]
        with safe_open(path, "pt") as file:
            if given.tensor_key not in set(file.keys()):
                raise ValueError(f"{given.path} has no tensor {given.tensor_key!r}")
            tensor: torch.Tensor = file.get_tensor(given.tensor_key).clone()
        wanted = dtype_of(argument), list(shape_of(argument, self._axes))
        if (found := (tensor.dtype, list(tensor.shape))) != wanted:
            raise ValueError(f"{given.path} has {name} as {found}, but it must be {wanted}")
        return tensor
