"""Making a solution's outputs and effects comparable to the reference's, and explaining a miss."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from kettle.judge.correctness import rules
from kettle.judge.correctness.checker import WrongOutput
from kettle.judge.correctness.gradients import explain_missing
from kettle.judge.draws import Draw
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.side import Side
from kettle.records.job_record import JobFailed
from kettle.wire.calls import input_name, is_effect, optional_paths, upstream_of, without_state
from kettle.wire.elements import bits
from kettle.wire.replies import Called
from kettle.wire.tree import GRADIENT, Tree, Values, dense_strides, leaves, tensor_nodes

# For each tensor that a call yields, the elements that are not compared, if there are any.
Masks = Sequence[torch.Tensor | None]

_STATISTICS = ("running_mean", "running_var")
_BATCH_NORM = (
    "The reference's BatchNorm is in training mode, so every call updates running_mean and "
    "running_var (the latter with the unbiased variance). A solution that folds the layer or "
    "drops its statistics is wrong, though KernelBench, which compares only outputs, passes it."
)
_MOST_LAYOUTS = 4
_MOSTLY = 0.5
_UNSET_SYMPTOMS = ("never written", "NaN", "got nan", "off by a constant -")


def align_state(reference: Reference, solution: Side) -> None:
    """Both start each call from the same state, so only that call's rounding is judged."""
    if reference.keeps_state:
        solution.adopt_state(reference.written_state())


def find_unwritten(
    reference: Reference, draw: Draw, seed: int | None, outputs: Values
) -> tuple[Values, Masks]:
    """The last call's yield without its garbage, and where that was: at the mercy of a fill."""
    poisoned = reference.rerun(draw, seed, poisoned=True)
    if poisoned is None or poisoned.tree != outputs.tree:
        return outputs, ()
    if all(_can_be_nan(t) and not t.isnan().any() for t in poisoned.tensors):
        return outputs, ()
    zeroed = reference.rerun(draw, seed, poisoned=False)
    if zeroed is None or zeroed.tree != outputs.tree:
        return outputs, ()
    masks = list(map(_differing, poisoned.tensors, zeroed.tensors))
    reference.left_unwritten |= any(mask is not None for mask in masks)
    return zeroed, masks


def comparable(
    solution: Side, called: Called, outputs: Values, draw: Draw, masks: Masks = ()
) -> Values:
    """The solution's yield in the reference's tree. What it need not match is the reference's."""
    optional, untouched = optional_paths(outputs.tree), _untouched(called, draw)
    got, wanted = dict(leaves(called.outputs)), dict(leaves(outputs.tree))
    absent = {path for path in wanted.keys() - got.keys() if path.startswith("self")}
    if lacking := absent - optional:
        raise _no_partner(min(lacking), draw)
    kept = without_state(outputs.tree, absent)
    rules.check_structure(called.outputs, kept, draw.label)
    given = dict(zip(tensor_nodes(kept), solution.worker.view(kept).tensors, strict=True))
    for path in optional & untouched:
        given.pop(path, None)
    theirs = zip(tensor_nodes(outputs.tree), outputs.tensors, strict=True)
    # Copies, since the reference's may lie in its arena, which the next request overwrites.
    tensors = [given[path] if path in given else tensor.clone() for path, tensor in theirs]
    return masked(Values(outputs.tree, tensors), outputs, masks)


def masked(actual: Values, outputs: Values, masks: Masks) -> Values:
    """`actual` may be only a part of the tree."""
    if not masks:
        return actual
    fills = dict(
        zip(tensor_nodes(outputs.tree), zip(masks, outputs.tensors, strict=True), strict=True)
    )
    pairs = zip(tensor_nodes(actual.tree), actual.tensors, strict=True)
    return Values(actual.tree, [_filled(tensor, *fills[path]) for path, tensor in pairs])


def telling(tree: Tree) -> list[int]:
    """The tensors to judge a problem by.

    Statistics that vary do not redeem a constant output, but an input's gradient does.
    """
    paths, optional = list(tensor_nodes(tree)), optional_paths(tree)
    others = ("self", f"{GRADIENT}self")
    chosen = [i for i, p in enumerate(paths) if not p.startswith(others) and p not in optional]
    return chosen or list(range(len(paths)))


@contextlib.contextmanager
def explaining(called: Called, wanted: Tree, draw: Draw) -> Iterator[None]:
    """Adds the likely cause where it lies in an effect, in unset memory or in a layout."""
    try:
        yield
    except WrongOutput as wrong:
        explain_missing(str(wrong), called.outputs, draw)
        effects = filter(is_effect, tensor_nodes(wanted))
        path = next((path for path in effects if str(wrong).startswith(f"{path} ")), None)
        causes = [_cause(path, called, wanted, draw)] if path else []
        is_an_output = str(wrong).startswith("output")
        if is_an_output and wrong.wrong_share > _MOSTLY and upstream_of(draw.inputs.tree):
            causes.append("Outputs are read after backward, which must not overwrite them.")
        if called.left_unset and any(words in str(wrong) for words in _UNSET_SYMPTOMS):
            causes.append(
                f"{', '.join(called.left_unset)} came from torch.empty, so it started full of NaN "
                "or -1. If a kernel reads it before writing it, use torch.zeros."
            )
        if causes := causes + list(_unusual_layouts(draw))[:_MOST_LAYOUTS]:
            raise WrongOutput(" ".join([str(wrong), *causes]), wrong.wrong_share) from wrong
        raise


def _cause(path: str, called: Called, wanted: Tree, draw: Draw) -> str:
    if path.endswith(_STATISTICS):
        return _BATCH_NORM
    if path.startswith("self"):
        return "The reference updates this tensor in forward, so the solution must do the same."
    if path in optional_paths(wanted):
        return (
            "Only an in-place activation or dropout of the reference writes to this input. Leave "
            "it as it was, or write the same values."
        )
    return (
        f"The reference writes to this input, and the solution "
        f"{'left it as it was' if path in _untouched(called, draw) else 'wrote other values'}. "
        "The caller reads it after the call, unless the problem lists it in SCRATCH_INPUTS."
    )


def _no_partner(path: str, draw: Draw) -> JobFailed:
    message = (
        f"On {draw.label}, the reference updates {path}, and ModelNew has no such tensor. Register "
        "a buffer with that name and shape, and update it in forward."
    )
    message += f" {_BATCH_NORM}" if path.endswith(_STATISTICS) else ""
    return JobFailed("incorrect", "wrong_structure", message)


def _unusual_layouts(draw: Draw) -> Iterator[str]:
    for path, node in tensor_nodes(draw.inputs.tree).items():
        if node.layout is None:
            continue
        strides, dense = node.layout.strides, dense_strides(node.shape)
        if any(n > 1 and a != b for n, a, b in zip(node.shape, strides, dense, strict=True)):
            yield f"{input_name(path)} is not contiguous: its strides are {strides}."
        if node.layout.shared_with is not None:
            yield f"inputs{path} shares its storage with an earlier input."


def _untouched(called: Called, draw: Draw) -> set[str]:
    paths, changed = enumerate(tensor_nodes(draw.inputs.tree)), set(called.changed_inputs)
    return {f"inputs{path}" for index, path in paths if index not in changed}


def _can_be_nan(tensor: torch.Tensor) -> bool:
    """Whether its type has one that every device can test for."""
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1)


def _differing(poisoned: torch.Tensor, zeroed: torch.Tensor) -> torch.Tensor | None:
    if _can_be_nan(poisoned):
        mask = poisoned.isnan() & ~zeroed.isnan()  # atomics may differ in other ways
        nonzero = zeroed != 0 if zeroed.is_complex() else bits(zeroed) != 0
    else:
        mask, nonzero = bits(poisoned) != bits(zeroed), bits(zeroed) != 0
    if mask.all():  # a reference that adds to `torch.empty` counts on zeros, and did write
        mask &= ~nonzero
    return mask if mask.any() else None


def _filled(actual: torch.Tensor, mask: torch.Tensor | None, fill: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return actual
    if actual.is_complex():
        return torch.where(mask, fill, actual)
    return torch.where(mask, bits(fill), bits(actual)).view(actual.dtype)
