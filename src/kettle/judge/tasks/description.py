"""The describe job: each workload's inputs and floor, or what both sides tell `kettle export`."""

from collections.abc import Iterator

from kettle.judge.context import JobContext
from kettle.judge.correctness.gradients import forward_only, require_differentiable
from kettle.judge.draws import OWN_INPUTS, Draw
from kettle.judge.timing.roofline import floor_of, try_measuring_ceilings
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.solution import Solution, admit
from kettle.problems.formats.table import FORMATS
from kettle.records.description import DescribedWorkload, Description
from kettle.wire.tree import ConstantNode, TensorNode, Tree, leaves

_MOST_INPUTS = 24
_MAX_CHARS = 200


def describe(context: JobContext) -> Description:
    if context.job.solution:
        return _exchange(context)
    try_measuring_ceilings(context.host, context.workers, context.notes)
    described, workloads = [], context.workloads
    if FORMATS[context.job.problem.format].benchmark:  # dozens, whose values the task lists
        workloads = workloads[:: len(workloads) - 1 or 1]
    for workload in workloads:
        reference = Reference(context, workload)
        with context.workers.finishing_on_device():
            reference.construct_first()
            draw = reference.draw(OWN_INPUTS, "first")
            floor = floor_of(context.host, context.settings, draw, reference.survey(draw))
            require_differentiable(draw)
            inputs = [line[:_MAX_CHARS] for line in _inputs(draw)]
        context.workers.close_all()
        if (more := len(inputs) - _MOST_INPUTS) > 0:
            inputs[_MOST_INPUTS:] = [f"and {more} more"]
        described.append(DescribedWorkload(name=workload.name, inputs=tuple(inputs), floor=floor))
    return Description(workloads=tuple(described))


def _exchange(context: JobContext) -> Description:
    reference = Reference(context, context.workloads[-1])
    solution = Solution(context, admit(context.job, context.host.machine).source)

    def prepare() -> Draw:
        reference.construct_first()
        return reference.draw(OWN_INPUTS, "first")

    draw = solution.load_while(prepare)
    with context.workers.finishing_on_device():
        solution.construct(reference.recipe)
        answer = solution.call(draw, "plain").outputs
    return Description(exchange=(_first_text(draw.inputs.tree), _first_text(answer)))


def _first_text(tree: Tree) -> str:
    constants = (leaf.value for _, leaf in leaves(tree) if isinstance(leaf, ConstantNode))
    return str(next(constants, ""))


def _inputs(draw: Draw) -> Iterator[str]:
    for path, leaf in leaves(forward_only(draw).inputs.tree):
        if isinstance(leaf, TensorNode):
            layout = "contiguous"
            if placed := leaf.layout:
                layout = f"strides {list(placed.strides)}, offset {placed.offset}"
                layout += "" if placed.shared_with is None else ", in an earlier input's storage"
            yield f"inputs{path}: {leaf.dtype}{list(leaf.shape)}, {layout}"
        elif isinstance(leaf, ConstantNode):
            yield f"inputs{path}: {leaf.value!r}"
