"""A call that is forward and then backward, in the ways that training makes one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from kettle.wire.calls import upstream_of, with_upstream
from kettle.wire.tree import Values, WithGradients, flatten, tensor_nodes, unflatten
from kettle.worker.layouts import lay_out, write
from kettle.worker.programs.checkpointing import checkpointed
from kettle.worker.programs.effects import Effects

Named = dict[str, torch.Tensor]


def gradients_of(
    ends: Iterable[torch.Tensor],
    starts: Iterable[torch.Tensor | GradientEdge],
    upstream: Iterable[torch.Tensor],
    *,
    keep_graph: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    """As `torch.autograd.grad` with `allow_unused`, whose checks of its arguments import SymPy."""
    return torch.autograd.Variable._execution_engine.run_backward(
        tuple(ends), tuple(upstream), keep_graph, False, tuple(starts), True, accumulate_grad=False
    )


class _Activation(torch.autograd.Function):
    """The same memory as an earlier layer's result, which unlike a leaf may be overwritten."""

    @staticmethod
    def forward(_: object, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()


@dataclass(frozen=True)
class Tracked:
    """A call's arguments, some of which require a gradient."""

    values: Values
    named: Named
    edges: dict[str, GradientEdge]  # taken before forward can write to them

    @classmethod
    def of(cls, inputs: Values, wanted: Sequence[str]) -> "Tracked":
        aliases: dict[int, torch.Tensor] = {}  # modules ask `query is key`
        named, edges = {}, {}
        for path, tensor in zip(tensor_nodes(inputs.tree), inputs.tensors, strict=True):
            name = f"inputs{path}"
            if id(tensor) not in aliases:
                alias = tensor.detach()
                if name in wanted:
                    with torch.enable_grad():
                        alias = _Activation.apply(alias.requires_grad_())  # type: ignore[no-untyped-call]
                        edges[name] = get_gradient_edge(alias)
                aliases[id(tensor)] = alias
            named[name] = aliases[id(tensor)]
        return cls(Values(inputs.tree, list(named.values())), named, edges)


class TrainingStep:
    """All that can be done before the call is, since the call is timed."""

    def __init__(
        self, forward: Callable[..., object], module: nn.Module, effects: Effects, inputs: Values
    ) -> None:
        plan = upstream_of(inputs.tree)
        assert plan is not None
        self._forward, self._module, self._effects, self._plan = forward, module, effects, plan
        tree = with_upstream(inputs.tree, lambda _: None)
        count = len(inputs.tensors) - len(plan.gradients) - len(plan.second)
        self._inputs = Values(tree, inputs.tensors[:count])
        self._upstream = dict(zip(plan.gradients, inputs.tensors[count:], strict=False))
        self._active = [name for name in plan.wanted if name not in plan.frozen]
        self._tracked = Tracked.of(self._inputs, self._active)
        self.arguments = unflatten(self._tracked.values)
        ours = dict(module.named_parameters(remove_duplicate=False))
        theirs = (name.removeprefix("self.") for name in plan.wanted if name.startswith("self."))
        self._parameters = {
            f"self.{name}": ours[own]
            for name in theirs
            if (own := effects.pairs.get(name, name)) in ours
        }
        if plan.way == "interleaved":
            values = inputs.tensors[count + len(plan.gradients) :]
            self._second = Tracked.of(_laid_out_like(self._inputs, values), self._active)
        device = next((node.device for node in plan.wanted.values()), None)
        self._zero = torch.zeros(16, dtype=torch.uint8, device=device)
        self._is_spent = False

    def __call__(self, *arguments: object) -> object:
        way = self._plan.way
        if self._is_spent:
            self._tracked = Tracked.of(self._inputs, self._active)
            arguments = unflatten(self._tracked.values)
        self._is_spent = bool(self._plan.overwritten)  # they then have this call's history
        freezing = self._freezing() if self._plan.frozen else contextlib.nullcontext()
        with freezing, torch.set_grad_enabled(way != "no_grad"):
            output = self._checkpointed() if way == "checkpointed" else self._forward(*arguments)
            if way == "interleaved":
                second = self._forward(*unflatten(self._second.values))
            found = {} if way == "forward_only" else self._backward(output, self._tracked)
            if way == "interleaved":
                self._backward(second, self._second)
        if self._effects.state:
            cut_history(self._module)
        missing = tuple(name for name in self._plan.wanted if name not in found)
        gradients = {n: found[n] if n in found else self._zeros(n) for n in self._plan.wanted}
        return WithGradients(output, gradients, missing)

    def _backward(self, output: object, tracked: Tracked) -> Named:
        ends = tracked.named | named_outputs(output)
        reached = [name for name in self._upstream if name in ends and ends[name].requires_grad]
        trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        starts = tracked.edges | trained
        if not (reached and starts):
            return {}
        try:
            gradients = gradients_of(
                [ends[name] for name in reached],
                starts.values(),
                [_fitted(self._upstream[name], ends[name]) for name in reached],
            )
        except Exception as error:
            error.add_note("This was in the backward pass.")
            raise
        pairs = zip(starts, gradients, strict=True)
        return {name: g.to_dense() if g.is_sparse else g for name, g in pairs if g is not None}

    def _checkpointed(self) -> object:
        """What forward may overwrite is made inside the region, or it could not run again."""

        def region() -> object:
            named = self._tracked.named.items()
            given = [t.clone() if name in self._plan.overwritten else t for name, t in named]
            return self._forward(*unflatten(Values(self._inputs.tree, given)))

        return checkpointed(region, self._zero.device)

    @contextlib.contextmanager
    def _freezing(self) -> Iterator[None]:
        chosen = (p for name, p in self._parameters.items() if name in self._plan.frozen)
        frozen = [
            parameter.requires_grad_(False) for parameter in chosen if parameter.requires_grad
        ]
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)

    def _zeros(self, name: str) -> torch.Tensor:
        """Without a launch. A solution need not have a parameter that nothing uses."""
        node, like = (
            self._plan.wanted[name],
            self._parameters.get(name, self._tracked.named.get(name)),
        )
        return self._zero.view(node.torch_dtype if like is None else like.dtype)[0].expand(
            node.shape
        )


def named_outputs(output: object) -> Named:
    if isinstance(output, torch.Tensor):  # describing it takes 20 μs
        return {"output": output}
    if isinstance(output, tuple) and all(isinstance(item, torch.Tensor) for item in output):
        return {f"output[{index}]": item for index, item in enumerate(output)}
    values = flatten(output, outputs=True)
    return dict(zip(tensor_nodes(values.tree, "output"), values.tensors, strict=True))


def cut_history(module: nn.Module) -> None:
    """Of what a module keeps between calls, so that no gradient flows into an earlier call."""
    for part in module.modules():
        for held in (part._buffers, vars(part)):
            held.update(
                {
                    name: value.detach()
                    for name, value in held.items()
                    if isinstance(value, torch.Tensor) and value.grad_fn is not None
                }
            )


def _fitted(upstream: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """An output's shape may depend on the inputs' values, which the judge varies."""
    if upstream.shape == output.shape:
        return upstream.to(output.device)
    values = upstream.flatten() if upstream.numel() else upstream.new_ones(1)
    repeated = values.expand(-(-output.numel() // len(values)), -1).flatten()
    return repeated[: output.numel()].view(output.shape).to(output.device)


def _laid_out_like(inputs: Values, values: Sequence[torch.Tensor]) -> Values:
    nodes = tensor_nodes(inputs.tree).values()
    types: Mapping[torch.dtype, torch.dtype] = {
        node.torch_dtype: tensor.dtype for node, tensor in zip(nodes, values, strict=True)
    }
    tensors = lay_out(
        inputs.tree,
        lambda nbytes: values[0].new_empty(nbytes, dtype=torch.uint8),
        types.__getitem__,
    )
    for target, source in zip(tensors, values, strict=True):
        write(target, source)
    return Values(inputs.tree, tensors)
