"""The steps from a solution's source to its verdict, and the jobs on a problem alone."""

import time
from dataclasses import dataclass, field

from kettle.backends.table import BACKENDS
from kettle.judge.context import JobContext
from kettle.judge.correctness import own_work
from kettle.judge.correctness.checker import Checker, Scorecard, survey_reference
from kettle.judge.correctness.classic import run_classic
from kettle.judge.correctness.trials import Trials
from kettle.judge.draws import OWN_INPUTS
from kettle.judge.timing.baselines import load_baselines
from kettle.judge.timing.benchmark import Benchmark
from kettle.judge.timing.energy import measure_energy
from kettle.judge.timing.roofline import floor_of, measure_ceilings, try_measuring_ceilings
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.solution import Admitted, Solution, admit
from kettle.problems.source import communicates
from kettle.records.device import Environment
from kettle.records.job import Workload
from kettle.records.job_record import BLAMELESS, Build, Failure, JobFailed
from kettle.records.result import Energy, Launches, Memory, ProblemCheck, Result, Timing
from kettle.records.roofline import Roofline
from kettle.wire.protocol import Trace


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
        return Result(
            verdict=failure.verdict if failure else "correct",
            reason=failure.reason if failure else None,
            message=failure.message if failure else self._success(),
            flags=tuple(sorted(context.notes.flags)),
            backend=self._backend,
            classic_pass=classic.passed if classic else self.scorecard.classic_pass,
            classic=classic,
            accuracy=self.scorecard.accuracy(),
            inputs=tuple(self.scorecard.inputs),
            eval_mode=self.eval_mode,
            timing=self.timing,
            build=self.solution.build if self.solution else Build(),
            memory=self.memory,
            energy=self.energy,
            launches=self.launches,
            environment=Environment(
                **dict(context.host.machine),
                precision=context.settings.precision,
                sizes=context.settings.sizes,
                seed=context.seeds.secret,
                world_size=context.settings.world_size,
            ),
            seconds=time.monotonic() - start,
        )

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
        first, *others = context.workloads
        reference = Reference(context, first)
        solution = self.solution = Solution(context, self.admitted.source)

        def prepare() -> Checker:
            checker = survey_reference(context, reference, self.scorecard)
            reference.worker.shed_memory()
            return checker

        checker = solution.load_while(prepare)
        self.eval_mode = reference.recipe.eval_mode
        with context.workers.finishing_on_device():
            self._check(checker, solution, first)
            for workload in others:
                checker.reference.worker.close()
                checker = survey_reference(context, Reference(context, workload), self.scorecard)
                self._check(checker, solution, workload)
            if self.excused and not self.worked:
                raise self.excused
            solution.save_jit_builds()
            if self.timed:
                self._time(checker, solution)

    def _check(self, checker: Checker, solution: Solution, workload: Workload) -> None:
        trials, settings = Trials(checker, solution), checker.settings
        try:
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
        except JobFailed as failed:
            if len(settings.sizes) <= 1:
                raise
            message = f"At size {workload.name}: {failed}"
            raise JobFailed(failed.failure.verdict, failed.failure.reason, message) from failed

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

    def _time(self, checker: Checker, solution: Solution) -> None:
        context, reference, settings = self.context, checker.reference, checker.settings
        gpu = context.host.machine.device.gpu
        share = self.launches.own_time_share if self.launches else None
        others = load_baselines(context, reference)
        with context.workers.lock.held():
            base = reference.draw("the timed inputs", "timed")
            floor = floor_of(context.host, settings, base, checker.survey)
            measured = Benchmark(checker, base, solution, others, gpu).run(floor, share)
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
        return f"{passed}, and so did all {self.timing.solution.samples} timed calls."


def find_roofline(context: JobContext) -> Roofline:
    ceilings = measure_ceilings(context.host, context.workers, context.notes)
    reference = Reference(context, context.workloads[-1])
    with context.workers.finishing_on_device():
        reference.construct_first()
        draw = reference.draw(OWN_INPUTS, "first")
        floor = floor_of(context.host, context.settings, draw, reference.survey(draw))
    return Roofline(ceilings=ceilings, floor=floor)


def check_problem(context: JobContext) -> ProblemCheck:
    """Put the reference, in a second worker, through the trials that a solution faces."""
    failure = None
    try:
        for workload in context.workloads:
            with context.workers.finishing_on_device():
                checker = survey_reference(context, Reference(context, workload), Scorecard())
                trials = Trials(checker, Reference(context, workload))
                trials.run_first()
                trials.run_rest()
            context.workers.close_all()
    except JobFailed as failed:
        failure = failed.failure
        if failure.verdict in ("incorrect", "rejected"):
            message = f"The reference does not pass against itself: {failed}"
            failure = Failure(verdict="problem_error", reason="unrepeatable", message=message)
    return ProblemCheck(failure=failure, flags=tuple(sorted(context.notes.flags)))
