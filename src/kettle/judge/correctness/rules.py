"""The rules that a call must keep, whatever its values."""

from collections.abc import Mapping

from kettle.records.job_record import JobFailed
from kettle.wire.calls import input_name, is_gradient, name_at, upstream_of
from kettle.wire.replies import Called
from kettle.wire.tree import (
    ConstantNode,
    DtypeNode,
    Leaf,
    OpaqueNode,
    TensorNode,
    Tree,
    leaves,
    tensor_nodes,
)

_SHOWN_LEAVES = 6


def check_structure(actual: Tree, expected: Tree, draw: str) -> None:
    """After this passes, the solution's tree is known to describe the reference's tensors."""
    got, wanted = dict(leaves(actual)), dict(leaves(expected))
    for path, leaf in got.items():
        if isinstance(leaf, OpaqueNode) and leaf.node == "tensor_subclass":
            message = (
                f"{name_at(path[:80])} is a {leaf.type_name}, a subclass of Tensor, which could "
                "put its work off until later. Return a plain torch.Tensor."
            )
            raise JobFailed("rejected", "tensor_subclass", message)
    if list(got) != list(wanted):
        got, wanted = (
            {p: v for p, v in each.items() if not is_gradient(p)} for each in (got, wanted)
        )
        message = f"On {draw}, the solution returned {_outline(got)}; expected {_outline(wanted)}."
        raise JobFailed("incorrect", "wrong_structure", message)
    for path, leaf in got.items():
        if reason := _difference(leaf, wanted[path]):
            found, expected_leaf = _describe(leaf), _describe(wanted[path])
            message = f"On {draw}, {name_at(path)} is {found}; expected {expected_leaf}."
            raise JobFailed("incorrect", reason, message)


def check_side_effects(called: Called, reference: Called, inputs: Tree, draw: str) -> None:
    """What the reference does too is allowed."""
    if changed := set(called.changed_inputs) - set(reference.changed_inputs):
        name = input_name(dict(enumerate(tensor_nodes(inputs))).get(min(changed), ""))
        message = (
            f"On {draw}, the solution changed {name}, which the reference leaves alone. Write "
            "the result to a new tensor."
        )
        if upstream_of(inputs):
            message += " That holds in backward too: other operators may share this tensor."
        raise JobFailed("rejected", "inputs_changed", message)
    if set(called.reused_outputs) - set(reference.reused_outputs):
        message = (
            "The solution returned memory that it had returned before, so each call overwrites an "
            "earlier result. Allocate the output in every call (torch.empty is cheap), or clone it."
        )
        raise JobFailed("rejected", "output_reused", message)
    if called.finished_late:
        message = (
            "Work was still going on after the call returned. Before returning, make the current "
            "stream wait for every other stream that you used, and join every thread."
        )
        raise JobFailed("rejected", "output_not_ready", message)


def _difference(got: Leaf, wanted: Leaf) -> str | None:
    if not (isinstance(got, TensorNode) and isinstance(wanted, TensorNode)):
        return None if got == wanted else "wrong_structure"
    for field in ("shape", "dtype", "device"):
        if getattr(got, field) != getattr(wanted, field):
            return f"wrong_{field}"
    return None


def _describe(leaf: Leaf) -> str:
    match leaf:
        case TensorNode(device="python"):
            return f"a Python number ({leaf.dtype})"
        case TensorNode():
            return f"a {leaf.dtype} tensor of shape {leaf.shape} on {leaf.device}"
        case ConstantNode():
            return repr(leaf.value)[:80]
        case DtypeNode():
            return f"torch.{leaf.name}"
        case OpaqueNode():
            return f"a {leaf.type_name}"


def _outline(found: Mapping[str, Leaf]) -> str:
    shown = list(found.items())[:_SHOWN_LEAVES]
    parts = [f"{path[:80]}: {_describe(leaf)}" if path else _describe(leaf) for path, leaf in shown]
    return ", ".join(parts + ["..."] * (len(found) > len(shown))) or "nothing"
