"""The steps from a solution's source to its verdict."""

import time

from kettle.backends.backend import Backend
from kettle.judge.context import Context
from kettle.judge.correctness import rules
from kettle.judge.correctness.checker import Tally
from kettle.judge.correctness.classic import run_classic
from kettle.judge.correctness.trials import Trials
from kettle.judge.failure import JobFailed
from kettle.judge.timing.baselines import other_baselines
from kettle.judge.timing.benchmark import Benchmark
from kettle.judge.timing.energy import measure_energy
from kettle.judge.timing.roofline import try_measuring_ceilings
from kettle.judge.workers.opening import admit, load_while
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.solution import Solution
from kettle.problems.source import communicates
from kettle.records.device import Environment
from kettle.records.job import Workload
from kettle.records.job_record import BLAMELESS, Build, Failure
from kettle.records.result import Energy, Launches, Memory, Result, Timing


class Evaluation:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tally = Tally()
        self._source: str | None = None
        self._eval_mode = False
        self._backend: Backend | None = None
        self._solution: Solution | None = None
        self._timing: Timing | None = None
        self._memory: Memory | None = None
        self._energy: Energy | None = None
        self._launches: Launches | None = None

    def run(self) -> Result:
        context, start = self._context, time.monotonic()
        failure = classic = None
        try:
            self._grade()
        except JobFailed as failed:
            failure = failed.failure
        if context.settings.classic and self._source is not None and not _is_blameless(failure):
            context.close_workers()
            classic = run_classic(context, self._source, context.workloads[-1])
        return Result(
            verdict=failure.verdict if failure else "correct",
            reason=failure.reason if failure else None,
            message=failure.message if failure else self._success(),
            flags=tuple(sorted(context.flags)),
            backend=self._backend.name if self._backend else None,
            classic_pass=classic.passed if classic else self._tally.classic_pass,
            classic=classic,
            accuracy=self._tally.accuracy(),
            inputs=tuple(self._tally.inputs),
            eval_mode=self._eval_mode,
            timing=self._timing,
            build=self._solution.build if self._solution else Build(),
            memory=self._memory,
            energy=self._energy,
            launches=self._launches,
            environment=Environment(
                **dict(context.machine),
                precision=context.settings.precision,
                sizes=context.settings.sizes,
                seed=context.seeds.secret,
                world_size=context.settings.world_size,
            ),
            seconds=time.monotonic() - start,
        )

    def _grade(self) -> None:
        context = self._context
        self._source, self._backend = admit(context)
        if context.settings.world_size == 1 and communicates(context.job.problem):
            context.flags.add("single_rank")
        timed = context.settings.timing and "untimed_interpreter" not in context.flags
        if timed:
            try_measuring_ceilings(context)
        first, *others = context.workloads
        reference = Reference(context, first)
        solution = self._solution = Solution(context, self._source)

        def prepare() -> Trials:
            trials = Trials(context, reference, self._tally)
            reference.worker.shed_memory()
            return trials

        trials = load_while(context, solution, prepare)
        self._eval_mode = reference.model.eval_mode
        with context.finishing_on_device():
            self._check(trials, solution, first)
            for workload in others:
                reference.worker.close()
                reference = Reference(context, workload)
                trials = Trials(context, reference, self._tally)
                self._check(trials, solution, workload)
            solution.save_jit_builds()
            if timed:
                self._time(trials, reference, solution)

    def _check(self, trials: Trials, solution: Solution, workload: Workload) -> None:
        try:
            trials.set_up(solution)
            first, steady = trials.run_first(solution)
            clock = solution.worker.ready().clock
            if clock == "cuda_events":  # it cannot see into a graph's replay
                steady = steady.model_copy(update={"work": steady.work or first.work})
            rules.check_own_work(
                steady,
                trials.survey.operators,
                strict=self._context.settings.strict,
                build_error=solution.build_error,
            )
            share = rules.own_time_share(steady)
            count = sum(work.launches for work in steady.work) if clock == "cupti" else None
            self._launches = Launches(solution=count, reference=None, own_time_share=share)
            trials.run_rest(solution)
        except JobFailed as failed:
            if len(self._context.settings.sizes) <= 1:
                raise
            failure = failed.failure
            raise JobFailed(
                failure.verdict, failure.reason, f"At size {workload.name}: {failed}"
            ) from failed

    def _time(self, trials: Trials, reference: Reference, solution: Solution) -> None:
        context = self._context
        others = other_baselines(context, reference, context.workloads[-1])
        with context.lock.held():
            benchmark = Benchmark(context, trials, reference, solution, others)
            timing = benchmark.run()
            if context.settings.energy:
                self._energy = measure_energy(context, benchmark.base, solution, reference)
                context.flags.update(() if self._energy else ["energy_not_measured"])
        self._timing = timing
        ours, theirs = benchmark.solution, benchmark.reference
        peaks = ours.calls[0].peak_bytes, theirs.calls[0].peak_bytes
        if peaks[0] is not None and peaks[1] is not None:
            self._memory = Memory(solution_bytes=peaks[0], reference_bytes=peaks[1])
        assert self._launches is not None
        counts = {"solution": ours.last.launches, "reference": theirs.last.launches}
        self._launches = self._launches.model_copy(update=counts)

    def _success(self) -> str:
        passed = f"All {self._tally.trials_run} trials passed"
        if self._backend and "untimed_interpreter" in self._context.flags:
            return f"{passed} in {self._backend.language}'s interpreter, which is not timed."
        if self._timing is None:
            return f"{passed}."
        return f"{passed}, and so did all {self._timing.solution.samples} timed calls."


def _is_blameless(failure: Failure | None) -> bool:
    return failure is not None and failure.verdict in BLAMELESS
