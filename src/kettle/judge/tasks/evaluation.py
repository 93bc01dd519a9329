"""The steps from a solution's source to its verdict."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kettle.backends.table import BACKENDS
from kettle.judge.context import JobContext
from kettle.judge.correctness import own_work
from kettle.judge.correctness.checker import Checker, Scorecard, survey_reference
from kettle.judge.correctness.classic import run_classic
from kettle.judge.correctness.trials import Trials
from kettle.judge.group import Group, Rehearsal
from kettle.judge.recipe import Recipe
from kettle.judge.tasks.format_verdict import format_verdict
from kettle.judge.timing.baselines import load_baselines
from kettle.judge.timing.benchmark import Benchmark
from kettle.judge.timing.energy import measure_energy
from kettle.judge.timing.roofline import floor_of, try_measuring_ceilings
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.side import Side
from kettle.judge.workers.solution import Admitted, Solution, admit
from kettle.problems.source import communicates
from kettle.problems.workloads import size_names, times_all
from kettle.records.device import Environment
from kettle.records.job import Workload
from kettle.records.job_record import BLAMELESS, Build, Failure, JobFailed
from kettle.records.result import (
    Energy,
    Launches,
    Memory,
    Result,
    Timing,
    WorkloadResult,
    geomean,
)
from kettle.wire.replies import Trace

_REHEARSAL_S = 120
_SHARING_ROUNDS = 4  # so many of a group share the time that one has for further timed rounds


def evaluate(context: JobContext) -> Result:
    return _Evaluator(context).run()


@dataclass
class _Evaluator:
    """Keeps what each step found, since a result that fails later still shows it."""

    context: JobContext
    scorecard: Scorecard = field(default_factory=Scorecard)
    admitted: Admitted | None = None
    solution: Solution | None = None
    eval_mode: bool = False
    backends: set[str] = field(default_factory=set)  # those that ran
    worked: bool = False  # at some size, its own code did
    excused: JobFailed | None = None  # for an empty input, if `worked`
    passed: list[WorkloadResult] = field(default_factory=list)
    at_hand: Workload | None = None  # while a failure would be that workload's
    timed: bool = False
    timing: Timing | None = None
    memory: Memory | None = None
    energy: Energy | None = None
    launches: Launches | None = None
    why_untimed: str | None = None

    def run(self) -> Result:
        context, start = self.context, time.monotonic()
        failure = classic = None
        try:
            self._grade()
        except JobFailed as failed:
            failure = failed.failure
        blameless = failure is not None and failure.verdict in BLAMELESS
        if context.settings.classic and self.admitted and not blameless:
            context.workers.close_all()
            classic = run_classic(context, self.admitted.source, timed=self.timed)
        workloads = self._workloads(failure)
        source = self.admitted.source if self.admitted else None
        by_format = format_verdict(context, source, self.scorecard, failure, workloads)
        timings = [each.timing for each in workloads if each.timing]
        return Result(
            verdict=failure.verdict if failure else "correct",
            reason=failure.reason if failure else None,
            message=failure.message if failure else self._success(),
            flags=tuple(sorted(context.notes.flags)),
            backend=self._backend,
            classic_pass=classic.passed if classic else self.scorecard.classic_pass,
            classic=classic,
            format_verdict=by_format,
            accuracy=self.scorecard.accuracy(),
            inputs=tuple(self.scorecard.inputs),
            eval_mode=self.eval_mode,
            timing=timings[-1] if timings else None,
            workloads=workloads,
            speedup_geomean=geomean(each.speedup for each in timings) if timings else None,
            build=self.solution.build if self.solution else Build(),
            memory=self.memory,
            energy=self.energy,
            launches=self.launches,
            environment=Environment(
                **dict(context.host.machine),
                precision=context.settings.precision,
                sizes=size_names(context.job.problem, context.settings.sizes),
                seed=context.seeds.secret,
                world_size=context.settings.world_size,
                backward=context.settings.backward,
            ),
            seconds=time.monotonic() - start,
        )

    def _workloads(self, failure: Failure | None) -> tuple[WorkloadResult, ...]:
        """A part of the timings is no score, so a failure or a spoilt timing leaves none."""
        rows = list(self.passed)
        if failure or self.timing is None:
            rows = [row.model_copy(update={"timing": None}) for row in rows]
        if failure and self.at_hand:
            rows.append(WorkloadResult(name=self.at_hand.name, verdict=failure.verdict))
        names = size_names(self.context.job.problem, self.context.settings.sizes) or (None,)
        return (*rows, *(WorkloadResult(name=name, verdict=None) for name in names[len(rows) :]))

    @property
    def _backend(self) -> str | None:
        """The one that ran. Until one has, the one that the source points to."""
        guessed = self.admitted.backend if self.admitted else None
        return next((name for name in BACKENDS if name in self.backends), guessed)

    @property
    def _interpreter(self) -> str | None:
        device = self.context.host.machine.device.kind
        ran = (backend for name, backend in BACKENDS.items() if name in self.backends)
        return next((each.language for each in ran if each.is_interpreted(device)), None)

    def _grade(self) -> None:
        context = self.context
        self.admitted = admit(context.job, context.host.machine)
        if context.settings.world_size == 1 and communicates(context.job.problem):
            context.notes.flags.add("single_rank")
        self.timed = context.settings.timing and not self.admitted.interpreter
        if context.settings.timing:
            try_measuring_ceilings(context.host, context.workers, context.notes)
        workloads = context.workloads
        solution = self.solution = Solution(context, self.admitted.source)
        with contextlib.ExitStack() as turn:
            if context.group:
                checker = self._begin_in_group(context.group, solution, turn)
            else:
                checker = self._begin_alone(solution, turn)
            for workload in workloads:
                with self._on(workload):
                    if self.passed:
                        reference = checker.reference.moved_to(workload)
                        checker = survey_reference(context, reference, self.scorecard)
                    is_last = len(self.passed) == len(workloads) - 1
                    self.passed.append(self._pass(checker, solution, workload, is_last=is_last))

    def _begin_alone(self, solution: Solution, turn: contextlib.ExitStack) -> Checker:
        """The reference is surveyed while the solution builds."""
        with solution.loading():
            checker = self._survey_first()
        self._prepare(solution, checker.reference.recipe)
        turn.enter_context(self.context.workers.finishing_on_device())
        return checker

    def _begin_in_group(
        self, group: Group, solution: Solution, turn: contextlib.ExitStack
    ) -> Checker:
        """It takes a reference's worker only when its turn comes."""
        context, workers, first = self.context, self.context.workers, self.context.workloads[0]
        with solution.loading():
            recipe = self._rehearse(group)
        self._prepare(solution, recipe)
        start = time.monotonic()
        make_way = turn.callback(group.wait_for_reference(context.notes.progress))
        workers.lock.waited_s += time.monotonic() - start
        with self._on(first):
            reference = Reference(context, first)
            turn.enter_context(workers.finishing_on_device())
            if workers.on_gpu:
                workers.lock.on_release = make_way  # as for a compilation
            else:
                make_way()  # trials on the CPU run side by side
            return survey_reference(context, reference, self.scorecard)

    def _prepare(self, solution: Solution, recipe: Recipe) -> None:
        self.eval_mode = recipe.eval_mode
        with self._on(self.context.workloads[0]):
            solution.prepare(recipe)

    def _survey_first(self) -> Checker:
        context = self.context
        context.workers.take_head_start()
        with self._on(context.workloads[0]):
            reference = Reference(context, context.workloads[0])
            with context.workers.using_device():
                checker = survey_reference(context, reference, self.scorecard)
                reference.worker.shed_memory()
        return checker

    def _rehearse(self, group: Group) -> Recipe:
        """One of a group tries the problem out for all."""
        context = self.context
        if group.leader is not context.job:
            group.rehearsed.wait(_REHEARSAL_S)
        if group.rehearsal is None:
            earlier, reference = set(context.notes.flags), self._survey_first().reference
            context.workers.hand_back(reference.worker)
            group.rehearsal = Rehearsal(reference.recipe, context.notes.flags - earlier)
            group.rehearsed.set()
        context.notes.flags.update(group.rehearsal.flags)
        return group.rehearsal.recipe

    @contextlib.contextmanager
    def _on(self, workload: Workload) -> Iterator[None]:
        self.at_hand = workload
        with self.context.naming(workload):
            yield
        self.at_hand = None

    def _pass(
        self, checker: Checker, solution: Solution, workload: Workload, *, is_last: bool
    ) -> WorkloadResult:
        self._check(checker, solution)
        if is_last:
            if self.excused and not self.worked:
                raise self.excused
            solution.save_jit_builds()
        if times_all(self.context.job.problem, checker.settings):
            # After one timing that was spoilt, there can be no mean of all.
            pairs = zip(self.context.workloads, self.passed, strict=False)
            is_timed = workload.timed and all(row.timing for each, row in pairs if each.timed)
        else:
            is_timed = is_last
        self.timing = None
        if self.timed and is_timed:
            self._time(checker, solution, workload)
        return WorkloadResult(name=workload.name, verdict="correct", timing=self.timing)

    def _check(self, checker: Checker, solution: Solution) -> None:
        trials = Trials(checker, solution)
        first, steady = trials.run_first()
        clock = solution.worker.ready().clock
        if clock == "cuda_events":  # it cannot see into a graph's replay
            steady = steady.model_copy(update={"work": steady.work or first.work})
        self._check_call(steady, checker, solution)
        share = own_work.own_time_share(steady)
        count = sum(work.launches for work in steady.work) if clock == "cupti" else None
        self.launches = Launches(solution=count, reference=None, own_time_share=share)
        trials.run_rest()
        self._check_all_calls(steady, trials.traces, checker, solution)

    def _check_call(self, trace: Trace, checker: Checker, solution: Solution) -> None:
        self._note_backends(trace)
        try:
            own_work.check_own_work(trace, checker.survey.operators, solution.build_error)
        except JobFailed as failed:
            if not own_work.has_nothing_to_do(trace):
                raise
            if trace.operators:  # no early return, so some other size has to show a kernel
                self.excused = failed
        if checker.settings.strict:
            own_work.check_strict(trace)

    def _check_all_calls(
        self, steady: Trace, traces: list[Trace], checker: Checker, solution: Solution
    ) -> None:
        busy = [trace for trace in traces[1:] if not own_work.has_nothing_to_do(trace)]
        for trace in busy:
            self._note_backends(trace)
        if not busy:
            return
        if own_work.has_nothing_to_do(steady):
            self._check_call(steady := busy[0], checker, solution)
        # Where the output is all zeros, a kernel may write what was there already.
        if "degenerate_problem" not in checker.notes.flags:
            own_work.check_result_used(traces, steady)
        self.worked = True

    def _note_backends(self, trace: Trace) -> None:
        self.backends.update(trace.backends)
        if self.backends:
            self.timed = self.context.settings.timing and not self._interpreter
        if self._interpreter:
            self.context.notes.flags.add("untimed_interpreter")
        own_work.check_backend(trace, self.context.job.backend)

    def _time(self, checker: Checker, solution: Solution, workload: Workload) -> None:
        context, reference, settings = self.context, checker.reference, checker.settings
        gpu = context.host.machine.device.gpu
        share = self.launches.own_time_share if self.launches else None
        timed = sum(each.timed for each in context.workloads)
        count = timed if times_all(context.job.problem, settings) else 1
        count *= _SHARING_ROUNDS if context.group else 1
        others = load_baselines(context.for_only(workload), reference)
        with _dismissing(context, others.values()), context.workers.lock.held():
            base = reference.draw("the timed inputs", "timed")
            floor = floor_of(context.host, settings, base, checker.survey)
            benchmark = Benchmark(checker, base, solution, others, context.workers, gpu, count)
            measured = benchmark.run(floor, share)
            if settings.energy and measured.timing and gpu and settings.world_size == 1:
                self.energy = measure_energy(base, solution, reference, context.notes)
            if settings.energy and not self.energy:
                context.notes.flags.add("energy_not_measured")
        self.timing, self.memory, self.launches, self.why_untimed = measured

    def _success(self) -> str:
        passed = f"All {self.scorecard.trials_run} trials passed"
        if self._interpreter:
            return f"{passed} in {self._interpreter}'s interpreter, which is not timed."
        if self.why_untimed:
            return f"{passed}. It is not timed: {self.why_untimed}."
        if self.timing is None or "timer_overruled" in self.context.notes.flags:
            return f"{passed}."
        return f"{passed}, and so did every round of timed calls."


@contextlib.contextmanager
def _dismissing(context: JobContext, baselines: Iterable[Side]) -> Iterator[None]:
    """Each workload has its own, which would otherwise pile up on the device."""
    yield
    for baseline in baselines:
        context.workers.dismiss(baseline.worker)
