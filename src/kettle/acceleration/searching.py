"""A language model writes kernels for what kettle's own leave."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kettle.acceleration.confirming import Claim
from kettle.acceleration.folder import Folder
from kettle.acceleration.problems import Subject
from kettle.acceleration.sites import Recorded, Site
from kettle.acceleration.survey import Hotspot
from kettle.agent.plan import Plan, make_plan, resolve
from kettle.agent.providers.table import open_model
from kettle.common.errors import UsageError
from kettle.common.event_loop import wait_for
from kettle.common.text import slug
from kettle.executor.base import Executor, Progress
from kettle.problems.catalog import find_problem
from kettle.records.job import Problem, Settings
from kettle.records.options import build, declared, refuse_unknown
from kettle.report.site import write_report
from kettle.runs.folder import REPORT_FOLDER
from kettle.search.options import Search
from kettle.search.run import run_problems, winners

LEAST_GAIN = 1.02
_MOST_SITES, _MOST_WORKLOADS = 4, 3
_FOR_THE_WHOLE_JOB = {"max_cost_usd": "max_total_cost_usd", "max_tokens": "max_total_tokens"}


@dataclass(frozen=True)
class Llm:
    plan: Plan
    search: Search
    announce: Progress  # is heard even by a user who asked for no progress

    @classmethod
    def checked(
        cls, spec: str, options: Mapping[str, Any], executor: Executor, announce: Progress
    ) -> "Llm":
        """Before any work, so that a missing key or price costs no time."""
        given = {**options, "model": spec}
        refuse_unknown(
            given,
            {
                k: v
                for k, v in (declared(Plan) | declared(Search)).items()
                if k not in declared(Settings)
            },
        )
        for name, total in _FOR_THE_WHOLE_JOB.items():
            given.setdefault(total, given.get(name))
        search = build(Search, {key: given.pop(key, None) for key in declared(Search)})
        plan = make_plan(given)
        wait_for(open_model(plan.model).aclose())
        resolve(plan, wait_for(executor.machine()), [], caps_cost=bool(search.max_total_cost_usd))
        return cls(plan, search, announce)


def worth_a_search(rows: Iterable[Hotspot], taken: Collection[Site]) -> list[Site]:
    """Those with the most to gain, none of which runs inside another."""
    chosen: list[Site] = []
    for row in sorted(rows, key=lambda each: -each.most_gain):
        site = row.site
        is_free = not any(site.overlaps(other) for other in (*taken, *chosen))
        is_library = site.is_one_operator and site.multiplies_matrices
        if row.most_gain >= LEAST_GAIN and site.variants and is_free and not is_library:
            chosen.append(site)
    return chosen[:_MOST_SITES]


def search(
    llm: Llm,
    sites: Sequence[Site],
    folder: Folder,
    executor: Executor,
    readable: Sequence[Path],
    progress: Progress,
) -> dict[Site, Claim | str]:
    """All problems are one run, so its caps hold for them together, also when it resumes."""
    outcomes: dict[Site, Claim | str] = {}
    problems: dict[str, tuple[Subject, Problem, Path]] = {}
    for site in sites:
        busiest = max(
            site.variants.values(), key=lambda v: sum(w.calls for w in v.workloads.values())
        )
        try:
            subject = Subject(site, busiest)
            path = folder.problem_file(subject, "searched")
            problem = _problem(subject, path, readable)
        except UsageError as reason:
            outcomes[site] = f"it cannot be made a problem. {reason}"
        else:
            problems[problem.name] = subject, problem, path
    if not problems:
        return outcomes
    llm.announce(
        _notice(llm, [(subject.site.name, path) for subject, _, path in problems.values()])
    )
    backward = any(subject.variant.needs_grad for subject, *_ in problems.values())
    plan = replace(llm.plan, settings=Settings(sizes=("all",), timed="all", backward=backward))
    posed, run = (
        [problem for _, problem, _ in problems.values()],
        folder.work / "runs" / slug(plan.model.spec),
    )
    endings = winners(
        wait_for(run_problems(executor, posed, plan, run, llm.search, progress=progress))
    )
    if endings:
        progress(f"The episodes are in {write_report([run], run / REPORT_FOLDER)}")
    for name, (subject, problem, _) in problems.items():
        ended = endings.get(name)
        if ended and ended.best:
            outcomes[subject.site] = Claim(subject, problem, ended.best.solution, _varying(subject))
        elif ended:
            outcomes[subject.site] = f"{plan.model.spec} wrote no correct kernel. {ended.message}"
        else:
            outcomes[subject.site] = "the budget ran out before its search"
    return outcomes


def _varying(subject: Subject) -> tuple[tuple[str, int], ...] | None:
    """A last axis that is as long as one of the weights' cannot change without them."""
    arguments = next(iter(subject.variant.workloads.values())).arguments
    shapes = {
        n: x.shape for n, x in zip(subject.names, arguments, strict=True) if isinstance(x, Recorded)
    }
    widths = {size for name in subject.weights for size in shapes.pop(name)}
    return (
        tuple(
            (name, axis)
            for name, shape in shapes.items()
            for axis, size in enumerate(shape)
            if axis < len(shape) - 1 or size not in widths
        )
        or None
    )


def _notice(llm: Llm, files: Sequence[tuple[str, Path]]) -> str:
    return "\n".join(
        [
            f"These files are about to be sent to {llm.plan.model.spec}. They hold your model's "
            "source, and its tensors' shapes and ranges:",
            *(f"  {path}  ({name})" for name, path in files),
            "Kernels that pass the judge will then run unconfined in this process.",
        ]
    )


def _problem(subject: Subject, path: Path, readable: Sequence[Path]) -> Problem:
    """An earlier start's is kept, since other random weights would give another text."""
    if path.is_file():
        return find_problem(str(path))
    marks: dict[str, int] = {}

    def example(name: str, like: Recorded) -> torch.Tensor:
        values = like.tensor().detach()
        if values.dtype == torch.int64 and len(ignored := values[values < 0].unique()) == 1:
            marks[name] = int(ignored)  # as -100 among labels, which no range describes
            values = values.clamp(min=0)
        elif values.is_floating_point() and values.numel() > 1 and values.min() == values.max():
            # Such as a norm's weights before training, which would be taken for constants.
            noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
            values = values + 0.1 * noise.to(values)
        return like.like(values)

    workloads = sorted(subject.variant.workloads.values(), key=lambda each: -each.calls)
    examples = [
        [
            tree_map_only(Recorded, lambda like, name=name: example(name, like), argument)  # type: ignore[misc]
            for name, argument in zip(subject.names, workload.arguments, strict=True)
        ]
        for workload in workloads[:_MOST_WORKLOADS]
    ]
    try:
        with torch.no_grad():
            subject.run(*examples[0])
    except Exception as error:  # as when it reads an attribute by a name that it computes
        raise UsageError(
            f"Apart from the model it fails: {type(error).__name__}: {error}"
        ) from error
    return subject.problem(path, examples, readable, marks)
