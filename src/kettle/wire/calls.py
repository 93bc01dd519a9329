"""The parts of what a call yields, on one rank or on several."""

from collections.abc import Callable, Collection

import torch

from kettle.wire.tree import (
    GRADIENT,
    CallNode,
    ConstantNode,
    GradientsNode,
    MappingNode,
    SequenceNode,
    Tree,
    UpstreamNode,
    Values,
    tensor_nodes,
)


def is_output(path: str) -> bool:
    return not path[:1].isalpha()


def is_gradient(path: str) -> bool:
    return path.startswith(GRADIENT)


def is_effect(path: str) -> bool:
    return not (is_output(path) or is_gradient(path))


def name_at(path: str) -> str:
    """For a leaf of what a call yields: `output[0]`, `inputs[1]` or `self.norm.running_mean`."""
    return f"output{path}" if is_output(path) else path


def input_name(path: str) -> str:
    """For a leaf of a call's inputs, among which are its upstream gradients."""
    return path if path[:1].isalpha() else f"inputs{path}"


def upstream_of(inputs: Tree) -> UpstreamNode | None:
    """Of several ranks, the first one's."""
    if isinstance(inputs, MappingNode):
        return upstream_of(next(iter(inputs.items.values())))
    last = inputs.items[-1] if isinstance(inputs, SequenceNode) and inputs.items else None
    return last if isinstance(last, UpstreamNode) else None


def with_upstream(inputs: Tree, change: Callable[[UpstreamNode], UpstreamNode | None]) -> Tree:
    """The inputs with another backward pass, or none, on each rank."""
    if isinstance(inputs, MappingNode):
        ranks = {rank: with_upstream(tree, change) for rank, tree in inputs.items.items()}
        return inputs.model_copy(update={"items": ranks})
    if (upstream := upstream_of(inputs)) is None:
        return inputs
    assert isinstance(inputs, SequenceNode)
    return inputs.model_copy(
        update={"items": (*inputs.items[:-1], *filter(None, [change(upstream)]))}
    )


def _calls(tree: Tree) -> dict[str, CallNode]:
    """By path. Several ranks yield a mapping of calls."""
    parts = (
        {f"[{k!r}]": v for k, v in tree.items.items()}
        if isinstance(tree, MappingNode)
        else {"": tree}
    )
    return {path: part for path, part in parts.items() if isinstance(part, CallNode)}


def _change_calls(tree: Tree, change: Callable[[str, CallNode], Tree], path: str = "") -> Tree:
    if isinstance(tree, MappingNode) and not path:
        items = {key: _change_calls(item, change, f"[{key!r}]") for key, item in tree.items.items()}
        return tree.model_copy(update={"items": items})
    return change(path, tree) if isinstance(tree, CallNode) else tree


def returned_tree(tree: Tree) -> Tree:
    """Without the effects. In an arena, its tensors lie where they do in the whole tree."""
    return _change_calls(tree, lambda _, call: call.returned)


def returned_part(values: Values) -> Values:
    pairs = zip(tensor_nodes(values.tree), values.tensors, strict=True)
    return Values(returned_tree(values.tree), [t for path, t in pairs if not is_effect(path)])


def outputs_in(values: Values) -> list[torch.Tensor]:
    """Without the gradients and the effects."""
    pairs = zip(tensor_nodes(values.tree), values.tensors, strict=True)
    return [tensor for path, tensor in pairs if is_output(path)]


def missing_gradients(tree: Tree) -> set[str]:
    """Their paths."""
    return {
        f"{GRADIENT}{name}{path}"
        for path, call in _calls(tree).items()
        if isinstance(call.returned, GradientsNode)
        for name in call.returned.missing
    }


def effect_names(tree: Tree) -> Tree:
    """Which effects a call has, and nothing about its results."""
    nothing = ConstantNode(value=None)

    def names(_: str, call: CallNode) -> Tree:
        arguments, state = (
            dict.fromkeys(call.arguments, nothing),
            dict.fromkeys(call.state, nothing),
        )
        return CallNode.model_validate(
            {"returned": nothing, "arguments": arguments, "state": state}
        )

    return _change_calls(tree, names)


def without_state(tree: Tree, paths: Collection[str]) -> Tree:
    def drop(path: str, call: CallNode) -> Tree:
        kept = {
            name: item for name, item in call.state.items() if f"self{path}.{name}" not in paths
        }
        return call.model_copy(update={"state": kept})

    return _change_calls(tree, drop) if paths else tree


def optional_paths(tree: Tree) -> set[str]:
    paths = set()
    for path, call in _calls(tree).items():
        paths |= {f"self{path}.{name}" for name in call.optional_state}
        for position in call.arguments.keys() & set(call.optional_arguments):
            paths |= tensor_nodes(call.arguments[position], f"inputs{path}[{position}]").keys()
    return paths
