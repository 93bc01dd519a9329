"""Whether a kernel gives the same again: in a CUDA graph, and in a second backward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from kettle.records.guard import Case
from kettle.standalone.attributes import find
from kettle.standalone.trees import with_tensors
from kettle.worker.exporting.shapes import tensors_of
from kettle.worker.programs.backward import gradients_of

_TOLERANCE = 0.02  # atomic sums differ from run to run; a launch that is missing differs wholly


class Replay:
    """`names` gives the kernel's names of the original's weights."""

    def __init__(
        self, kernel: Callable[..., Any], case: Case, names: Mapping[str, str], inputs: list[Any]
    ) -> None:
        self._kernel, self._inputs = kernel, inputs
        self._pairs = list(zip(tensors_of(inputs), case.inputs, strict=True))
        found = [
            find(kernel, names[w.name]) for w in case.weights if w.gradient and w.name in names
        ]
        self._trained = [each.requires_grad_() for each in found if isinstance(each, nn.Parameter)]

    def repeats_backward(self) -> bool:
        """One that overwrites what it saved does not, and autograd cannot see that."""
        _, backward = self._forward()
        first = [each.clone() for each in backward()]
        try:
            return _agree(backward(), first)
        except (RuntimeError, AttributeError, TypeError):  # it has let go of what it saved
            return False

    def survives_a_graph(self) -> bool:
        """It is captured on zeros, so whatever ran then and is not replayed has a wrong result."""
        kernel = self._kernel
        own = [*kernel.parameters(), *kernel.buffers()] if isinstance(kernel, nn.Module) else []
        tensors = [*(t for t, _ in self._pairs), *(t for t in own if t.is_floating_point())]
        values = [tensor.detach().clone() for tensor in tensors]

        def fill(*, zeros: bool) -> None:
            for tensor, kept in zip(tensors, values, strict=True):
                where = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor.data[where] = 0 if zeros else kept[where]

        def step() -> list[torch.Tensor]:
            results, backward = self._forward()
            return results + backward()

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            expected = [each.clone() for each in step()]
            fill(zeros=True)
            with torch.cuda.graph(graph):
                actual = step()
            torch.cuda.synchronize()
            fill(zeros=False)
            graph.replay()
            return _agree(actual, expected)
        except RuntimeError:  # as when it waits for the device
            torch.cuda.set_stream(stream)
            return False

    def _forward(self) -> tuple[list[torch.Tensor], Callable[[], list[torch.Tensor]]]:
        """Its outputs and the inputs that it wrote, and what gives its gradients."""
        leaves = [t.detach().requires_grad_(e.gradient and not e.written) for t, e in self._pairs]
        sources = [*(leaf for leaf in leaves if leaf.requires_grad), *self._trained]
        with torch.set_grad_enabled(bool(sources)):
            outputs = tensors_of(self._kernel(*with_tensors(self._inputs, iter(leaves))))

        def backward() -> list[torch.Tensor]:
            if not (ends := [each for each in outputs if each.requires_grad]):
                return []
            upstream = [each.detach().cos() * 0.75 for each in ends]  # never 1, as a loss's is
            found = gradients_of(ends, sources, upstream, keep_graph=True)
            return [each for each in found if each is not None]

        written = [tensor for tensor, each in self._pairs if each.written]
        return [each.detach() for each in (*outputs, *written)], backward


def _agree(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    def agrees(*pair: torch.Tensor) -> bool:
        found, wanted = (each if each.is_complex() else each.double() for each in pair)
        scale = float(wanted.abs().nan_to_num(0, 0, 0).mean().nan_to_num())
        return torch.allclose(found, wanted, _TOLERANCE, _TOLERANCE * scale, equal_nan=True)

    return all(map(agrees, actual, expected))
