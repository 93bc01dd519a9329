"""Several ranks as one: each tree is a mapping by rank, so all are judged in one pass."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kettle.wire import protocol, replies
from kettle.wire.calls import returned_tree
from kettle.wire.tree import MappingNode, Node, Tree, tensor_nodes

MessageT = TypeVar("MessageT", bound=protocol.Message)

_SEED_STRIDE = 0x9E3779B97F4A7C15


def join_trees(trees: Sequence[Tree]) -> Tree:
    if len(trees) == 1:
        return trees[0]
    return MappingNode(items={f"rank {rank}": tree for rank, tree in enumerate(trees)})


def split_tree(tree: Tree, ranks: int) -> list[Tree]:
    if ranks == 1:
        return [tree]
    assert isinstance(tree, MappingNode)
    return list(tree.items.values())


def split_request(request: MessageT, ranks: int) -> list[MessageT]:
    """Each rank's part. Ranks share shapes and the seed of their weights, but not inputs."""
    if ranks == 1:
        return [request]
    updates: list[dict[str, Any]] = [{} for _ in range(ranks)]
    for field, value in request:
        if isinstance(value, Node):
            for update, tree in zip(updates, split_tree(value, ranks), strict=True):
                update[field] = tree
    if isinstance(request, protocol.DrawInputs):
        for rank, update in enumerate(updates):
            update["seed"] = (request.seed + rank * _SEED_STRIDE) % 2**63
    if isinstance(request, protocol.TimeLoop):
        start = 0
        for update in updates:
            own = range(start, start := start + len(tensor_nodes(update["inputs"])))
            update["variable"] = tuple(i - own.start for i in request.variable if i in own)
    return [request.model_copy(update=update) for update in updates]


def join_replies(request: protocol.Request, answers: Sequence[MessageT]) -> MessageT:
    """What holds of all ranks together. A time is the slowest rank's."""
    first = answers[0]
    if len(answers) == 1:
        return first

    def each(field: str) -> list[Any]:
        return [getattr(reply, field) for reply in answers]

    fields = type(first).model_fields.keys() - {"reply"}
    joined = {field: _JOINS[field](each(field)) for field in fields & _JOINS.keys()}
    if isinstance(first, replies.Drawn):
        joined["fixed"] = _renumbered(each("fixed"), each("tree"))
    if isinstance(first, replies.Called):
        assert isinstance(request, protocol.Call)
        inputs = split_tree(request.inputs, len(answers))
        joined["changed_inputs"] = _renumbered(each("changed_inputs"), inputs)
        returned = [returned_tree(tree) for tree in each("outputs")]
        joined["reused_outputs"] = _renumbered(each("reused_outputs"), returned)
    assert joined.keys() == fields, "each field of a reply has a rule"
    return first.model_copy(update=joined)


def _renumbered(indices: Sequence[Sequence[int]], trees: Sequence[Tree]) -> tuple[int, ...]:
    """Indices into each rank's tensors, as indices into all of them."""
    starts = itertools.accumulate((len(tensor_nodes(tree)) for tree in trees), initial=0)
    return tuple(start + i for start, own in zip(starts, indices, strict=False) for i in own)


def _union(groups: Sequence[Sequence[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(itertools.chain(*groups)))


def _operators(
    tallies: Sequence[dict[str, replies.OperatorUse]],
) -> dict[str, replies.OperatorUse]:
    return {
        name: replies.OperatorUse.model_construct(
            calls=sum(tally[name].calls for tally in tallies if name in tally),
            elements=sum(tally[name].elements for tally in tallies if name in tally),
        )
        for name in _union([list(tally) for tally in tallies])
    }


def _overruns(found: Sequence[Sequence[replies.Overrun]]) -> tuple[replies.Overrun, ...]:
    return tuple(
        overrun.model_copy(update={"tensor": f"{overrun.tensor} on rank {rank}"})
        for rank, overruns in enumerate(found)
        for overrun in overruns
    )


def _traces(traces: Sequence[replies.Trace]) -> replies.Trace:
    work = tuple(work for trace in traces for work in trace.work)
    return replies.Trace(
        operators=_operators([trace.operators for trace in traces]),
        work=work,
        backends=_union([trace.backends for trace in traces]),
        result_used=any(trace.result_used for trace in traces),
        empty_input=all(trace.empty_input for trace in traces),
        empty_outputs=all(trace.empty_outputs for trace in traces),
    )


def _slowest(measurements: Sequence[replies.Measurement]) -> replies.Measurement:
    slowest = max(measurements, key=lambda measurement: measurement.time_us)
    held = all(measurement.held for measurement in measurements)
    host_us = max(measurement.host_us for measurement in measurements)
    return slowest.model_copy(update={"held": held, "host_us": host_us})


def _if_all(join: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda values: None if None in values else join(values)


_JOINS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("tree", "outputs"), join_trees),
    **dict.fromkeys(("unmatched", "float_types"), _union),
    **dict.fromkeys(("differed", "dropout", "random", "ordered_by_ties", "finished_late"), any),
    **dict.fromkeys(("keeps_state", "leaves_unwritten"), any),
    **dict.fromkeys(("parameters", "operations", "other_bytes", "buffer_bytes"), max),
    **dict.fromkeys(("least_bytes", "peak_bytes"), _if_all(max)),
    **dict.fromkeys(("repeatable", "evaluating"), all),
    **dict.fromkeys(("origins", "reaches"), lambda each: tuple(itertools.chain(*each))),
    "init": lambda each: protocol.VariedInit(
        buffers=_union([init.buffers for init in each]), copies=any(init.copies for init in each)
    ),
    **dict.fromkeys(("certain", "has_check"), all),
    "complaint": lambda complaints: next(filter(None, complaints), None),
    "left_unset": _union,
    "overruns": _overruns,
    "calls_us": lambda loops: max(loops, key=sum),
    **dict.fromkeys(("slowdown", "waited_us", "woke_s", "done_s"), max),
    "fitted": all,
    "orders": lambda each: tuple(itertools.chain(*each)),
    "operators": _operators,
    "trace": _if_all(_traces),
    "measurement": _if_all(_slowest),
}
