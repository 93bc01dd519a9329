"""The backward pass as training uses it, beyond one dense upstream gradient."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from kettle.judge.draws import OWN_INPUTS, Draw
from kettle.judge.workers.ranks import join_trees, split_tree
from kettle.judge.workers.reference import Reference
from kettle.records.job_record import JobFailed
from kettle.wire.calls import missing_gradients, upstream_of, with_upstream
from kettle.wire.replies import Surveyed
from kettle.wire.tree import (
    GRADIENT,
    Layout,
    MappingNode,
    TensorNode,
    Tree,
    UpstreamNode,
    Values,
    dense_strides,
    tensor_nodes,
)

_MOST_TRIED_ALONE = 4
_SLICE_MARGIN = 8  # elements on each side of a row, which leave it aligned to 16 bytes
_UNPACKED = " Keep each parameter as a parameter, with the reference's name and shape."
_STRIDES = "Call .contiguous() on the upstream gradient, or use its strides."


def require_differentiable(draw: Draw) -> None:
    if (plan := upstream_of(draw.inputs.tree)) is None or plan.gradients:
        return
    why = "it has no trainable parameter, and no floating input outside FIXED_INPUTS"
    if plan.wanted:
        why = (
            f"no output has a gradient with respect to {', '.join(list(plan.wanted)[:6])}. Its "
            "outputs are integers, or are computed under no_grad or after a detach"
        )
    message = f"The problem cannot be differentiated: {why}."
    raise JobFailed("problem_error", "not_differentiable", message)


def explain_missing(wrong: str, yielded: Tree, draw: Draw) -> None:
    """Raises if the tensor that is wrong is a gradient that autograd never gave."""
    for path in missing_gradients(yielded):
        if wrong.startswith(f"{path} is wrong"):
            message = (
                f"{path} is missing on {draw.label}. Autograd does not see into a kernel: call it "
                "in a torch.autograd.Function whose backward returns this gradient, and look for "
                f"a detach, a no_grad or a requires_grad=False."
            )
            message += _UNPACKED * path.startswith(f"{GRADIENT}self.")
            raise JobFailed("incorrect", "missing_gradient", f"{message} {draw.suspect}".rstrip())


def forward_only(draw: Draw) -> Draw:
    """Without its upstream gradients."""
    if upstream_of(draw.inputs.tree) is None:
        return draw
    return _with_tree(draw, with_upstream(draw.inputs.tree, lambda _: None))


def replanned(draw: Draw, **changes: object) -> Draw:
    """With other values for some fields of its `UpstreamNode`."""
    tree = with_upstream(draw.inputs.tree, lambda plan: plan.model_copy(update=changes))
    return replace(draw, inputs=Values(tree, draw.inputs.tensors))


def without_gradients(draw: Draw) -> Draw:
    """It yields the same tree, with zeros for the gradients."""
    plan = upstream_of(draw.inputs.tree)
    assert plan is not None
    changed = replanned(draw, frozen=tuple(plan.wanted), way="no_grad")
    return replace(changed, label=f"{draw.label} under torch.no_grad()")


def other_uses(base: Draw, reference: Reference, survey: Surveyed) -> Iterator[Draw]:
    if (plan := upstream_of(base.inputs.tree)) is None:
        return
    yield from _other_layouts(base)
    for name in list(plan.gradients)[:_MOST_TRIED_ALONE] if len(plan.gradients) > 1 else ():
        yield _arriving_only_at(base, name)
    for trained in _trained_groups(tuple(plan.wanted)):
        frozen = tuple(name for name in plan.wanted if name not in trained)
        names = ", ".join(frozen[:3]) + " and more" * (len(frozen) > 3)
        label = f"a call with no gradient for {names}"
        suspect = "Each gradient must not depend on whether another is needed."
        yield replace(replanned(base, frozen=frozen), label=label, suspect=suspect)
    yield without_gradients(base)
    if survey.repeatable:  # or the second run of forward would save other values
        yield replace(
            replanned(base, way="checkpointed"),
            label="inputs under non-reentrant checkpointing",
            suspect="Forward runs again, and ctx.saved_tensors may be read only once.",
        )
    yield from _interleaved(base, forward_only(reference.draw(OWN_INPUTS, "second")))


def _other_layouts(base: Draw) -> Iterator[Draw]:
    ways = {
        "a sliced upstream gradient, as after torch.cat": _sliced,
        "a transposed upstream gradient": _transposed,
        "an upstream gradient with strides of 0, as after .sum()": _expanded,
    }
    for label, layout_of in ways.items():
        tree = with_upstream(base.inputs.tree, partial(_laid_out, layout_of))
        if tree != base.inputs.tree:
            yield replace(_with_tree(base, tree), label=label, suspect=_STRIDES)


def _laid_out(layout_of: Callable[[TensorNode], Layout | None], plan: UpstreamNode) -> UpstreamNode:
    gradients = {
        name: node.model_copy(update={"layout": layout_of(node)}) if node.numel > 1 else node
        for name, node in plan.gradients.items()
    }
    return plan.model_copy(update={"gradients": gradients})


def _sliced(node: TensorNode) -> Layout:
    *rows, width = node.shape
    if node.numel == width:  # a column of a matrix
        strides = tuple(2 * stride for stride in dense_strides(node.shape))
        return Layout(strides=strides, offset=0, storage_size=2 * width)
    wide = width + 2 * _SLICE_MARGIN
    return Layout(
        strides=dense_strides((*rows, wide)),
        offset=_SLICE_MARGIN,
        storage_size=node.numel // width * wide,
    )


def _transposed(node: TensorNode) -> Layout | None:
    if node.numel == max(node.shape):
        return None
    return Layout(strides=dense_strides(node.shape[::-1])[::-1], offset=0, storage_size=node.numel)


def _expanded(node: TensorNode) -> Layout:
    return Layout(strides=(0,) * len(node.shape), offset=0, storage_size=1)


def _arriving_only_at(base: Draw, name: str) -> Draw:
    def keep(plan: UpstreamNode) -> UpstreamNode:
        kept = {key: node for key, node in plan.gradients.items() if key == name}
        return plan.model_copy(update={"gradients": kept})

    draw = _with_tree(base, with_upstream(base.inputs.tree, keep))
    return replace(draw, label=f"a loss that uses only {name}")


def _trained_groups(wanted: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Each tensor is in some group, and frozen in another."""
    if len(wanted) <= _MOST_TRIED_ALONE:
        return [(name,) for name in wanted] if len(wanted) > 1 else []
    inputs = tuple(name for name in wanted if name.startswith("inputs"))
    groups = [inputs, wanted[len(inputs) :], wanted[::2], wanted[1::2]]
    return [group for group in groups if 0 < len(group) < len(wanted)]


def _interleaved(base: Draw, second: Draw) -> Iterator[Draw]:
    if second.inputs.tree != forward_only(base).inputs.tree:  # the problem's shapes are random
        return
    tree = base.inputs.tree
    ranks = split_tree(tree, len(tree.items) if isinstance(tree, MappingNode) else 1)
    joined, known = join_trees(list(map(_with_second_call, ranks))), tensor_nodes(tree)
    new = (path for path in tensor_nodes(joined) if path not in known)
    tensors = dict(zip(new, second.inputs.tensors, strict=True))
    yield replace(
        _with_tree(base, joined, tensors),
        label="the first of two forward calls that come before their backward passes",
        suspect="Keep what backward needs in ctx, not in the module or a global.",
    )


def _with_second_call(tree: Tree) -> Tree:
    nodes = tensor_nodes(with_upstream(tree, lambda _: None)).values()
    dense = tuple(node.model_copy(update={"layout": None}) for node in nodes)
    changes = {"way": "interleaved", "second": dense}
    return with_upstream(tree, lambda plan: plan.model_copy(update=changes))


def _with_tree(draw: Draw, tree: Tree, more: Mapping[str, torch.Tensor] = {}) -> Draw:
    known = dict(zip(tensor_nodes(draw.inputs.tree), draw.inputs.tensors, strict=True)) | dict(more)
    return replace(draw, inputs=Values(tree, [known[path] for path in tensor_nodes(tree)]))
