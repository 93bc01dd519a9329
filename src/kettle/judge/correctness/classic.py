"""KernelBench's own protocol, so that results can be held against published ones."""

from statistics import fmean

import torch

from kettle.judge.context import JobContext
from kettle.judge.correctness import rules
from kettle.judge.draws import OWN_INPUTS, Draw
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.side import Side
from kettle.judge.workers.solution import Solution
from kettle.records.job import Precision
from kettle.records.job_record import BLAMELESS, JobFailed
from kettle.records.result import Classic
from kettle.wire.calls import outputs_in, returned_tree
from kettle.wire.elements import chunks
from kettle.wire.tree import Values

CLASSIC_TRIALS = 5
_TIMINGS = 100
_TOLERANCES = {"fp32": 1e-4, "tf32": 1e-4, "fp16": 1e-2, "bf16": 1e-2}


def all_close(expected: Values, actual: Values, precision: Precision) -> bool:
    tolerance = _TOLERANCES[precision]
    return all(
        torch.allclose(_comparable(wanted), _comparable(given), tolerance, tolerance)
        for pair in zip(outputs_in(expected), outputs_in(actual), strict=True)
        for wanted, given in chunks(*pair)
    )


def passes_allclose(
    reference: Reference, solution: Side, draw: Draw, seed: int | None, precision: Precision
) -> bool:
    whole = reference.call(draw, "plain", random_seed=seed).outputs
    expected = returned_tree(whole)  # KernelBench looks at no effects
    try:
        solution.make_room(whole)
        actual = returned_tree(solution.call(draw, "plain", random_seed=seed).outputs)
        rules.check_structure(actual, expected, draw.label)
    except JobFailed as failed:
        if failed.failure.verdict in BLAMELESS:
            raise
        return False
    return all_close(reference.worker.view(expected), solution.worker.view(expected), precision)


def run_classic(context: JobContext, source: str, *, timed: bool) -> Classic | None:
    """In new workers: one seed and no copied weights, default TF32 flags, no rules.

    None where the problem or the machine could not go through with it.
    """
    context.notes.progress("Running KernelBench's protocol")
    try:
        reference = Reference(context, context.workloads[-1], classic=True)
        solution = Solution(context, source)
        solution.load(classic=True)
        with context.workers.lock.held(), context.workers.finishing_on_device():
            return _measure(context, reference, solution, timed)
    except JobFailed as failed:
        return None if failed.failure.verdict in BLAMELESS else Classic(passed=False)


def _measure(context: JobContext, reference: Reference, solution: Solution, timed: bool) -> Classic:
    reference.construct_first()
    solution.construct(reference.recipe)
    for trial in range(CLASSIC_TRIALS):
        draw = reference.draw(OWN_INPUTS, "classic", trial)
        seed = context.seeds.derive("classic random", trial)
        if not passes_allclose(reference, solution, draw, seed, context.settings.precision):
            return Classic(passed=False)
    if not timed:
        return Classic(passed=True)
    solution_us = fmean(solution.time_loop(draw, _TIMINGS, classic=True))
    reference_us = fmean(reference.time_loop(draw, _TIMINGS, classic=True))
    return Classic(
        passed=True,
        solution_mean_us=solution_us,
        reference_mean_us=reference_us,
        speedup=reference_us / solution_us if solution_us else None,
    )


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() == 1 else tensor
