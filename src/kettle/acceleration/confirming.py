"""The judge grades a kernel against a site's own code, and finds out which shapes it may take."""

import asyncio
import hashlib
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kettle.acceleration.folder import Folder
from kettle.acceleration.matching import Match
from kettle.acceleration.problems import Subject
from kettle.acceleration.record import VerifiedVariant
from kettle.acceleration.runtime.sources import digest
from kettle.acceleration.sites import Recorded, Workload
from kettle.authoring.export.verification import Unfit, establish_guard
from kettle.common.errors import MachineError, UsageError
from kettle.common.event_loop import wait_for
from kettle.executor.base import Executor, Progress
from kettle.records.guard import Guard
from kettle.records.job import Problem, Settings

# kettle's own kernels are graded at the real widths, but on fewer rows: the truth needs several
# fp64 copies of each tensor, beside the user's model. The whole model's check has the real rows.
_MOST_ELEMENTS, _LEAST_ROWS = 2**21, 8


@dataclass(frozen=True)
class Claim:
    """That a solution computes what a variant does."""

    subject: Subject
    problem: Problem
    solution: str
    varying: tuple[tuple[str, int], ...] | None  # the inputs' axes to try at other sizes; or all
    is_ours: bool = False
    any_size: bool = False  # its own tests cover all sizes, and the original treats them alike

    @property
    def settings(self) -> Settings:
        return Settings(sizes=("all",), backward=self.subject.variant.needs_grad)


def claim_of(match: Match, solution: str, folder: Folder, readable: Sequence[Path]) -> Claim:
    subject, proposal = match.subject, match.proposal
    workloads = list(subject.variant.workloads.values())
    given = dict(zip(subject.names, workloads[0].arguments, strict=True))
    first = next(name for name in subject.names if isinstance(given[name], Recorded))
    axes = proposal.varying or range(len(given[first].shape) - 1)
    features = proposal.classes or given[first].elements // math.prod(
        given[first].shape[a] for a in axes
    )
    most_rows = max(_LEAST_ROWS, int((_MOST_ELEMENTS / features) ** (1 / max(len(axes), 1))))
    workloads += [_with_a_table_each(match, each) for each in workloads if proposal.tables]
    examples = [match.example(each, most_rows) for each in _representatives(workloads, axes)]
    problem = subject.problem(folder.problem_file(subject), examples, readable, proposal.marks)
    varying = tuple((first, axis) for axis in axes)
    return Claim(
        subject, problem, solution, varying, is_ours=True, any_size=match.is_alike_at_any_size()
    )


def _with_a_table_each(match: Match, workload: Workload) -> Workload:
    """Sequences share their positions in training, but not when a padded batch is generated."""
    batch, arguments = workload.tensors[0].shape[0], list(workload.arguments)
    for index in map(match.subject.names.index, match.proposal.tables):
        if len((table := arguments[index]).shape) == 3:
            _, length, width = table.shape
            layout = {"shape": (batch, length, width), "strides": (length * width, width, 1)}
            arguments[index] = replace(table, **layout)
    return replace(workload, arguments=arguments)


def _representatives(workloads: Sequence[Workload], varying: Collection[int]) -> list[Workload]:
    """The judge tries smaller sizes anyway, and what passes with gradients passes without."""
    needs = [
        any(each)
        for each in zip(*([t.requires_grad for t in w.tensors] for w in workloads), strict=True)
    ]
    chosen: list[Workload] = []
    for workload in sorted(workloads, key=lambda each: -sum(t.elements for t in each.tensors)):
        if not any(_is_part_of(workload, larger, varying) for larger in chosen):
            flags = iter(needs)
            arguments = [
                replace(each, requires_grad=next(flags)) if isinstance(each, Recorded) else each
                for each in workload.arguments
            ]
            chosen.append(replace(workload, arguments=arguments))
    return chosen


def _is_part_of(small: Workload, large: Workload, varying: Collection[int]) -> bool:
    """Whether shortening the first tensor's varying axes, and others like them, gives it."""
    firsts = enumerate(zip(large.tensors[0].shape, small.tensors[0].shape, strict=True))
    changes = {sizes for axis, sizes in firsts if axis in varying}
    for ours, theirs in zip(small.tensors, large.tensors, strict=True):
        axes = zip(
            theirs.shape, ours.shape, theirs.strides_at(ours.shape), ours.strides, strict=True
        )
        for old, new, stride, own_stride in axes:
            if (old != new and (old, new) not in changes) or (new > 1 and stride != own_stride):
                return False
        if ours.shape[-1] != theirs.shape[-1] and ours.dtype.is_floating_point:
            return False
    return True


def confirm(
    claims: Sequence[Claim], folder: Folder, executor: Executor, progress: Progress
) -> list[VerifiedVariant | str]:
    """For each, what was verified or why nothing was. Side by side, and alone if that fails."""
    machine = wait_for(executor.machine())
    terms = machine.device.name, machine.versions
    keys = [
        digest(c.problem.source, c.solution, repr((*terms, c.settings, c.varying, c.any_size)))
        for c in claims
    ]
    distinct = dict(zip(keys, claims, strict=True))  # two sites may well compute the same

    async def first_try(key: str) -> Guard | str | None:
        with suppress(MachineError):  # as when the judges together fill the GPU
            return await _guard(key, distinct[key], folder, executor, progress)
        return None

    async def all_of_them() -> dict[str, Guard | str]:
        found = await asyncio.gather(*map(first_try, distinct))
        return {
            key: guard or await _guard(key, distinct[key], folder, executor, progress)
            for key, guard in zip(distinct, found, strict=True)
        }

    guards = wait_for(all_of_them())
    return [
        guard if isinstance(guard := guards[key], str) else _verified(key, claim, guard, folder)
        for key, claim in zip(keys, claims, strict=True)
    ]


async def _guard(
    key: str, claim: Claim, folder: Folder, executor: Executor, progress: Progress
) -> Guard | str:
    if known := folder.known_guard(key):
        return known
    name = claim.subject.site.name
    progress(f"Grading a kernel for {name}")
    try:
        guard = await establish_guard(
            claim.problem,
            claim.solution,
            claim.settings,
            executor,
            lambda _: None,
            varying=claim.varying,
            any_size=claim.any_size,
        )
    except (Unfit, UsageError) as reason:
        return f"the judge did not confirm the kernel. {reason}"
    folder.keep_guard(key, guard)
    progress(f"The judge confirms the kernel for {name}")
    return guard


def _verified(key: str, claim: Claim, guard: Guard, folder: Folder) -> VerifiedVariant:
    variant = claim.subject.variant
    return VerifiedVariant(
        kernel=folder.add_kernel(
            claim.subject.site.name, key, claim.solution, claim.problem.source
        ),
        sha256=hashlib.sha256(claim.solution.encode()).hexdigest(),
        callee=vars(variant.description),
        positional=variant.positional,
        keywords=variant.keywords,
        autocast=str(variant.autocast).removeprefix("torch.") if variant.autocast else None,
        guard=guard.model_dump(mode="json"),
    )
