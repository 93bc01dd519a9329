"""Whether a kernel works in a CUDA graph. One that ignores the current stream is left out of it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from kettle.records.guard import Case
from kettle.standalone.attributes import find
from kettle.standalone.trees import with_tensors
from kettle.worker.exporting.shapes import tensors_of

_TOLERANCE = 0.02  # atomic sums differ from run to run; a launch that is missing differs wholly


def survives_a_graph(
    kernel: Callable[..., Any], case: Case, names: Mapping[str, str], inputs: list[Any]
) -> bool:
    """It is captured on zeros, so whatever ran then and is not replayed has a wrong result."""
    given = tensors_of(inputs)
    own = [*kernel.parameters(), *kernel.buffers()] if isinstance(kernel, nn.Module) else []
    trained = [find(kernel, names[w.name]) for w in case.weights if w.gradient and w.name in names]
    trained = [each.requires_grad_() for each in trained if isinstance(each, nn.Parameter)]
    tensors = [*given, *(each for each in own if each.is_floating_point())]
    values = [tensor.detach().clone() for tensor in tensors]

    def fill(*, zeros: bool) -> None:
        for tensor, kept in zip(tensors, values, strict=True):
            where = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor.data[where] = 0 if zeros else kept[where]

    def step() -> list[torch.Tensor]:
        pairs = list(zip(given, case.inputs, strict=True))
        leaves = [
            t.detach().requires_grad_(each.gradient and not each.written) for t, each in pairs
        ]
        sources = [*(leaf for leaf in leaves if leaf.requires_grad), *trained]
        with torch.set_grad_enabled(bool(sources)):
            outputs = tensors_of(kernel(*with_tensors(inputs, iter(leaves))))
        ends = [each for each in outputs if each.requires_grad]
        upstream = [each.detach().cos() for each in ends]
        found = torch.autograd.grad(ends, sources, upstream, allow_unused=True) if ends else ()
        written = [tensor for tensor, each in pairs if each.written]
        return [each.detach() for each in (*outputs, *written, *found) if each is not None]

    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    try:
        expected = [each.clone() for each in step()]
        fill(zeros=True)
        with torch.cuda.graph(graph):
            actual = step()
        torch.cuda.synchronize()
        fill(zeros=False)
        graph.replay()
        return all(map(_agrees, actual, expected))
    except RuntimeError:  # as when it waits for the device
        torch.cuda.set_stream(stream)
        return False


def _agrees(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    actual, expected = (t if t.is_complex() else t.double() for t in (actual, expected))
    scale = float(expected.abs().nan_to_num(0, 0, 0).mean().nan_to_num())
    return torch.allclose(actual, expected, _TOLERANCE, _TOLERANCE * scale, equal_nan=True)
