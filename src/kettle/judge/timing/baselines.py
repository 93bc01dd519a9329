"""What is timed beside eager PyTorch. These are not judged, and one that fails is only flagged."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from kettle.common.cache import make_key
from kettle.common.errors import MachineError
from kettle.judge.context import JobContext, Notes
from kettle.judge.workers.handle import Fault, WorkerHandle
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.side import JitCache, Side
from kettle.judge.workers.solution import Solution
from kettle.problems.formats.table import FORMATS
from kettle.problems.source import clean_solution
from kettle.records.baselines import OTHER_BASELINES, OtherBaseline
from kettle.records.job_record import JobFailed
from kettle.wire import protocol, replies


def give_up_baseline(notes: Notes, row: OtherBaseline, why: str) -> None:
    notes.progress(f"Leaving out the {row.name} baseline: {why[:300]}")
    notes.flags.add(row.failed_flag)


def load_baselines(context: JobContext, reference: Reference) -> dict[OtherBaseline, Side]:
    sides: dict[OtherBaseline, Side] = {}
    for row in OTHER_BASELINES:
        try:
            if row.name in context.settings.baselines:
                sides[row] = _kept_or_compiled(context, reference, row)
            elif row.compile_mode is None and context.job.start is not None:
                sides[row] = _starting_kernel(context, reference, context.job.start)
        except (JobFailed, MachineError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            give_up_baseline(context.notes, row, str(error))
    return sides


class _Compiled(Reference):
    """The reference under torch.compile."""

    timed_out = False

    def compile(self, reference: Reference, row: OtherBaseline) -> None:
        assert row.compile_mode
        inputs = self.give(reference.draw("", "timed"))
        request = protocol.Compile(inputs=inputs, mode=row.compile_mode)
        usual_s, self._step_s = self._step_s, self._context.settings.limits.build_s
        try:
            with self._context.workers.lock.held():  # the CPU too, since tuning is timing
                self.ask(request, replies.Done, f"under {row.title}")
        except JobFailed as failed:
            self.timed_out = isinstance(failed.__cause__, Fault) and failed.__cause__.timed_out
            raise
        self._step_s = usual_s


def _kept_or_compiled(context: JobContext, reference: Reference, row: OtherBaseline) -> Side:
    """A compiled worker serves the problem's later jobs too, with their weights."""
    context, recipe, workers = _for_last_size(context), reference.recipe, context.workers
    builds, inputs = JitCache(context, row), reference.draw("", "timed").inputs.tree
    role = builds.key, recipe.eval_mode, repr(recipe.arguments.tree), repr(inputs)

    def kept() -> Side | None:
        if worker := workers.take_kept(role):
            with contextlib.suppress(JobFailed):
                side = _Compiled(context, context.workloads[-1], worker=worker, loaded=True)
                if not side.load_state(reference.state()).unmatched:
                    return side
            worker.kill()
        return None

    if not (side := kept()):
        with _one_at_a_time(context, builds):
            side = kept() or _compile(context, reference, row, builds)
    if reference.is_repeatable:  # or it would go on from its state at the end of this job
        workers.keep_afterwards(side.worker, role, unload=False)
    return side


def compile_baseline(context: JobContext, reference: Reference, row: OtherBaseline) -> Side:
    context = _for_last_size(context)
    with _one_at_a_time(context, builds := JitCache(context, row)):
        return _compile(context, reference, row, builds)


def _for_last_size(context: JobContext) -> JobContext:
    """Only that is compiled, so the sizes before it must not split the cache."""
    settings = context.settings.model_copy(update={"sizes": context.settings.sizes[-1:]})
    return replace(context, job=context.job.model_copy(update={"settings": settings}))


def _compile(
    context: JobContext, reference: Reference, row: OtherBaseline, builds: JitCache
) -> Side:
    cache, limit_s = context.host.cache, context.settings.limits.build_s
    too_slow = make_key(builds.key, "too slow for", limit_s)
    out_of_time = f"It takes over {limit_s:g} s to compile. --limit build_s=SECONDS gives it more."
    if cache.find(too_slow):
        raise MachineError(out_of_time)
    context.notes.progress(f"Compiling the baseline: {row.title}")
    with _closing_on_failure(worker := context.workers.take()):
        with context.workers.stepping_aside():
            _require_same_clock(worker, reference)
            compiled = _Compiled(context, context.workloads[-1], worker=worker)
            builds.restore(compiled)
        compiled.construct(reference.recipe)
        compiled.load_state(reference.state())
        try:
            compiled.compile(reference, row)
        except JobFailed as failed:
            if not compiled.timed_out:
                raise
            (note := context.workers.make_scratch() / "check.txt").write_text(out_of_time)
            cache.publish(too_slow, [note])
            raise MachineError(out_of_time) from failed
        builds.save(compiled)
    return compiled


@contextlib.contextmanager
def _one_at_a_time(context: JobContext, builds: JitCache) -> Iterator[None]:
    """Of evaluations that need the same new baseline, one compiles it while the others wait."""
    with contextlib.ExitStack() as turn:

        def take(timeout_s: float) -> bool:
            with contextlib.suppress(MachineError):
                turn.enter_context(context.host.cache.lock(builds.key, timeout_s))
                return True
            return False

        # Those of a group wait even for a cached one, and then use the same worker.
        if (context.group or not builds.find()) and not take(0):
            context.notes.progress("Waiting for another evaluation to compile the baseline")
            with context.workers.lock.released():  # even a large job: the other needs the device
                take(context.settings.limits.build_s)
                if builds.find() and not context.group:
                    turn.close()
        yield


@contextlib.contextmanager
def _closing_on_failure(worker: WorkerHandle) -> Iterator[None]:
    """It leaves its memory to the solution."""
    try:
        yield
    except Exception:
        worker.close()
        raise


def _require_same_clock(worker: WorkerHandle, reference: Reference) -> None:
    if worker.ready().clock != reference.worker.ready().clock:
        raise MachineError("Its worker has another clock than the reference's.")


def _starting_kernel(context: JobContext, reference: Reference, source: str) -> Side:
    context.notes.progress("Loading the starting kernel")
    entry_name = FORMATS[context.job.problem.format].entry_name
    kernel = Solution(context, clean_solution(source, entry_name))
    with context.workers.stepping_aside():
        _require_same_clock(kernel.worker, reference)
        kernel.load()
    kernel.construct(reference.recipe)
    kernel.load_state(reference.state())
    kernel.call(reference.draw("", "timed"), "plain")
    kernel.save_jit_builds()
    return kernel
