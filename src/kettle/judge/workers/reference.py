"""The problem's side: its inputs, its outputs and their truth."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch

from kettle.common.errors import UsageError
from kettle.judge.context import TIMED, JobContext
from kettle.judge.draws import OWN_INPUTS, Draw
from kettle.judge.recipe import Recipe
from kettle.judge.workers.blame import blame_reference
from kettle.judge.workers.handle import Fault, ReplyT, WorkerHandle
from kettle.judge.workers.needs import (
    blob_names,
    check_runnable,
    data_files,
    model_advice,
    model_folders,
)
from kettle.judge.workers.side import Side
from kettle.problems.files import copy_file
from kettle.records.job import Workload
from kettle.records.job_record import JobFailed
from kettle.wire import protocol, replies
from kettle.wire.tree import Values, identical_values

# For each step of the reference. A short limit for solutions does not make a problem broken.
_LEAST_STEP_S = 120


class Reference(Side):
    recipe: Recipe

    def __init__(
        self,
        context: JobContext,
        workload: Workload,
        *,
        classic: bool = False,
        worker: WorkerHandle | None = None,
        loaded: bool = False,  # that worker has the workload already
    ) -> None:
        check_runnable(context.job, workload)
        self.workload = workload
        self._load = protocol.Load(
            role="problem",
            format=context.job.problem.format,
            source=workload.source,
            precision=context.settings.precision,
            size=workload.sizes_key,
            files=context.job.problem.files,
            blobs=blob_names(workload),
            models=model_folders(context.job.problem),
            classic=classic,
            backward=context.settings.backward and not classic,
        )
        role = workload.source, context.settings.precision, context.settings.backward
        is_kept_afterwards = worker is None and not classic
        kept = context.workers.take_kept(role) if is_kept_afterwards else None
        super().__init__(context, worker or kept)
        self.group = context.group
        self._size = workload.name
        self._change_seed: int | None = None
        self._surveyed = self.keeps_state = self.is_repeatable = False
        self.may_leave_unwritten = self.left_unwritten = False  # elements of what it yields
        self._step_s = max(context.settings.limits.run_s, _LEAST_STEP_S)
        if not loaded:
            with context.workers.stepping_aside():
                self._start()
                self._prepare_first()
        if is_kept_afterwards:
            context.workers.keep_afterwards(self.worker, role, unload=True)

    def blame(self, fault: Fault, doing: str, *, loading: bool) -> JobFailed:
        self._usable = fault.worker_usable
        failed = blame_reference(fault, doing, self._context.settings.limits)
        passed_limit = fault.ended is not None and fault.ended.limit is not None
        if passed_limit and self.worker.jobs and failed.failure.verdict == "problem_error":
            message = f"{failed} Earlier jobs in the same process count towards that limit."
            return JobFailed("harness_error", "machine_fault", message)  # tried again, in a new one
        if "ModuleNotFoundError" in str(failed):
            advice = "If that package is your own, name it with --readable, or readable= in Python."
            return JobFailed(failed.failure.verdict, failed.failure.reason, f"{failed}\n{advice}")
        return model_advice(self._context.job.problem, failed)

    def try_asking(
        self, request: protocol.Request, expected: type[ReplyT], doing: str
    ) -> ReplyT | None:
        """None where the problem's own code fails; the reference can then be asked again."""
        try:
            return self.ask(request, expected, doing)
        except JobFailed as failed:
            if failed.failure.verdict == "harness_error":  # a lack of memory is never `incorrect`
                raise
            self.recover()
            return None

    def recover(self) -> None:
        """After a failure that is not the end: a device-side assertion ruins a whole process."""
        if self._usable:
            return
        self.worker.close()
        self.worker = self._context.workers.take()
        with self._context.workers.stepping_aside():
            self._start()
            self.prepare(self.recipe)
        super().construct(self.recipe)
        if self._surveyed:  # the new worker must learn what a call yields
            self.survey(self.draw(OWN_INPUTS, "surveyed"))
        if self._change_seed is not None:
            self.change_parameters(self._change_seed)

    def moved_to(self, workload: Workload) -> "Reference":
        """In the same worker, which imports the problem anew. This side is of no use afterwards."""
        if workload.source == self._load.source and not self.worker.holds_much_memory:
            return Reference(self._context, workload, worker=self.worker)
        self.worker.close()
        return Reference(self._context, workload)

    def construct_first(self) -> None:
        self.construct(self.recipe)

    def construct(self, recipe: Recipe) -> None:
        self.recipe, self._change_seed = recipe, None
        super().construct(recipe)

    def use_eval_mode(self) -> None:
        self.recipe = replace(self.recipe, eval_mode=True)
        self.ask(protocol.UseEvalMode(), replies.Done, "in eval()")

    def draw(self, label: str, *key: object, nominal: bool = True) -> Draw:
        """In a group too the problem draws, since it may remember what it drew."""
        group, draw = self.group, self._draw(label, key, nominal=nominal)
        if not group or TIMED in key or self.may_leave_unwritten:
            return draw
        name = self._size, key, nominal
        if (known := group.draws.find(name)) and identical_values(known.inputs, draw.inputs):
            return known if known.label == label else replace(known, label=label)
        named = replace(draw, name=name)
        return named if group.draws.keep(name, named, draw.inputs.nbytes) else draw

    def _draw(self, label: str, key: tuple[object, ...], *, nominal: bool) -> Draw:
        seeds = self._context.seeds
        request = protocol.DrawInputs(
            seed=seeds.derive("values", self._size, *key),
            shape_seed=seeds.derive("shapes", self._size, *(() if nominal else key)),
            nominal=nominal,
        )
        drawn = self.ask(request, replies.Drawn, "in get_inputs")
        return Draw(
            label, self.worker.copy(drawn.tree), drawn.fixed, drawn.least_bytes, drawn.buffer_bytes
        )

    def survey(self, draw: Draw) -> replies.Surveyed:
        inputs, doing = self.give(draw), "on its own inputs"
        found = self.ask(protocol.SurveyEffects(inputs=inputs), replies.EffectsFound, doing)
        self.keeps_state, self.may_leave_unwritten = found.keeps_state, found.leaves_unwritten
        self._surveyed = True
        survey = self.ask(protocol.Survey(inputs=inputs), replies.Surveyed, doing)
        self.is_repeatable = survey.repeatable
        return survey

    def written_state(self) -> Values:
        """The tensors that its calls change; valid until the next request."""
        stored = self.ask(protocol.ExportWrittenState(), replies.InArena, "between calls")
        return self.worker.view(stored.tree)

    def rerun(self, draw: Draw, random_seed: int | None, *, poisoned: bool) -> Values | None:
        """What the last call yields if uninitialised memory holds poison, or else zeros."""
        request = protocol.Rerun(inputs=self.give(draw), random_seed=random_seed, poisoned=poisoned)
        stored = self.try_asking(request, replies.InArena, "with its uninitialised memory filled")
        if stored is None:
            return None
        return self.worker.copy(stored.tree)

    def state(self) -> Values:
        """Valid until the next request."""
        stored = self.ask(protocol.ExportState(), replies.InArena, "in state_dict")
        return self.worker.view(stored.tree)

    def change_parameters(self, seed: int) -> replies.Changed:
        self._change_seed = seed
        request = protocol.ChangeParameters(seed=seed)
        return self.ask(request, replies.Changed, "while its weights changed")

    def enlarge_parameters(self, share: float | None) -> None:
        self.ask(protocol.EnlargeParameters(share=share), replies.Done, "while its weights grew")

    def rewind(self) -> None:
        self.ask(protocol.Rewind(), replies.Done, "while a call was undone")

    def truth(
        self, draw: Draw, random_seed: int | None, *, of_last_call: bool = False
    ) -> Sequence[torch.Tensor] | None:
        """The outputs in fp64, or None where the reference cannot run so."""
        request = protocol.ComputeTruth(
            inputs=self.give(draw), random_seed=random_seed, of_last_call=of_last_call
        )
        if self.worker.holds_much_memory:
            torch.cuda.empty_cache()
        try:
            return self.worker.copy(self.ask(request, replies.InArena, "in fp64").tree).tensors
        except JobFailed as failed:
            if failed.failure.reason == "machine_fault":
                raise
            self.recover()
            return None

    def sensitivities(
        self, draw: Draw, random_seed: int | None, *, thorough: bool = False
    ) -> Sequence[torch.Tensor] | None:
        """How far each output element moves under other rounding; valid until the next request."""
        seed = self._context.seeds.derive("nudges")
        request = protocol.ComputeSensitivity(
            inputs=self.give(draw), random_seed=random_seed, seed=seed, thorough=thorough
        )
        stored = self.try_asking(request, replies.InArena, "while checking a mismatch")
        if stored is None:
            return None
        return self.worker.view(stored.tree).tensors

    def _start(self) -> None:
        """A worker that has imported the problem before does so again in no time."""
        if (earlier_files := self.worker.data_files) is not None:
            with contextlib.suppress(JobFailed, OSError):  # some files can be imported only once
                for name in earlier_files:
                    (self.worker.scratch / name).unlink()
                self._import()
                return
            self.worker.kill()
            self.worker = self._context.workers.take()
        self._import()

    def _prepare_first(self) -> None:
        seed = self._context.seeds.derive("weights")
        stored = self.ask(protocol.DrawArguments(seed=seed), replies.InArena, "in get_init_inputs")
        self.recipe = Recipe(self.worker.copy(stored.tree), seed)
        self.prepare(self.recipe)

    def _import(self) -> None:
        self.worker.serve, self._usable = self._serve, True
        context = self._context
        limit_bytes = context.settings.limits.scratch_bytes
        for name, digest in data_files(self.workload).items():
            try:
                copy_file(name, digest, context.host.cache_dir, self.worker.scratch, limit_bytes)
            except (UsageError, FileExistsError) as error:
                raise JobFailed("problem_error", "missing_file", str(error)) from error
        self.ask(self._load, replies.Done, "at import")
        self.worker.data_files = list(data_files(self.workload))

    def _serve(self, request: replies.WorkerReply) -> bool:
        if not isinstance(request, replies.RoomWanted):
            return super()._serve(request)
        self.worker.grant_room(request.nbytes)
        return True
