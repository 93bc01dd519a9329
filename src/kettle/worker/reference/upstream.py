"""Drawing the upstream gradients, whose shapes only a call of the reference can tell."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch.nn.parameter import is_lazy

from kettle.wire.tree import (
    SequenceNode,
    TensorNode,
    UpstreamNode,
    Values,
    argument_positions,
    dtype_name,
    tensor_nodes,
)
from kettle.worker.layouts import lay_out, write
from kettle.worker.programs.backward import Tracked, named_outputs
from kettle.worker.programs.program import Program
from kettle.worker.reference.flow import Flow


class Upstreams:
    def __init__(self, device: torch.device, scratch: Iterable[int]) -> None:
        self._device, self._scratch = device, set(scratch)
        self._plans: dict[str, UpstreamNode] = {}  # by the inputs' tree

    def added_to(
        self, inputs: Values, frozen: Collection[int], program: Program, seed: int
    ) -> Values:
        assert isinstance(inputs.tree, SequenceNode)
        if (key := inputs.tree.model_dump_json()) not in self._plans:
            self._plans[key] = self._plan(self._copy_of(inputs), frozen, program.copied())
        plan = self._plans[key]
        generator = torch.Generator(self._device).manual_seed(seed + 1)
        drawn = [
            torch.randn(
                node.shape,
                generator=generator,
                dtype=node.torch_dtype if node.torch_dtype.itemsize > 1 else None,
                device=self._device,
            )
            for node in plan.gradients.values()
        ]
        tree = inputs.tree.model_copy(update={"items": (*inputs.tree.items, plan)})
        return Values(tree, [*inputs.tensors, *drawn])

    def _plan(self, inputs: Values, frozen: Collection[int], spare: Program) -> UpstreamNode:
        names = [f"inputs{path}" for path in tensor_nodes(inputs.tree)]
        given = enumerate(zip(names, inputs.tensors, strict=True))
        tracked = Tracked.of(inputs, [n for i, (n, t) in given if i not in frozen and _trains(t)])
        wanted = {name: tracked.named[name] for name in tracked.edges}
        versions = {name: tensor._version for name, tensor in tracked.named.items()}
        try:
            with torch.enable_grad(), (flow := Flow({})):
                outputs = named_outputs(spare.bind(tracked.values)())
        except Exception:  # noqa: BLE001 (the call that follows fails likewise, and is blamed)
            return UpstreamNode(gradients={}, wanted=self._differentiable(wanted))
        positions = zip(names, argument_positions(inputs.tree), strict=True)
        scratch = [name for name, position in positions if position in self._scratch]
        written = {n: t for n, t in tracked.named.items() if t._version != versions[n]}
        # What the caller reads afterwards is an output too.
        outputs |= {
            name: tensor
            for name, tensor in written.items()
            if name not in scratch and not flow.only_activated(tensor, outputs.values())
        }
        wanted |= {f"self.{name}": p for name, p in spare.state.named_parameters()}
        return UpstreamNode(
            gradients=self._differentiable(outputs),
            wanted=self._differentiable(wanted),
            overwritten=(*written, *scratch),
        )

    def _differentiable(self, named: Mapping[str, torch.Tensor]) -> dict[str, TensorNode]:
        return {
            name: TensorNode(dtype=dtype_name(t.dtype), shape=t.shape, device=self._device.type)
            for name, t in named.items()
            if t.requires_grad and not is_lazy(t)
        }

    def _copy_of(self, inputs: Values) -> Values:
        def allocate(nbytes: int) -> torch.Tensor:
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

        copies = lay_out(inputs.tree, allocate)
        for target, source in zip(copies, inputs.tensors, strict=True):
            write(target, source)
        return Values(inputs.tree, copies)


def _trains(tensor: torch.Tensor) -> bool:
    """Quantised codes do not."""
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
