"""One worker's state, and what it does for each request."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from kettle.records.job import Precision
from kettle.wire import protocol, replies
from kettle.wire.arena import warm_allocator
from kettle.wire.protocol import LARGE_BYTES
from kettle.wire.tree import CallNode, flatten, unflatten
from kettle.worker.caller import Caller
from kettle.worker.clocks.batch import BatchRunner
from kettle.worker.clocks.ceilings import measure_ceilings
from kettle.worker.clocks.timers import EventClock, clock_for
from kettle.worker.formats.table import load_solution
from kettle.worker.link import Link
from kettle.worker.memory.filling import has_memory
from kettle.worker.memory.guards import Guarding, Guards
from kettle.worker.memory.holdings import poisoned_holdings
from kettle.worker.programs import collectives, jit, weights
from kettle.worker.programs.effects import Effects
from kettle.worker.programs.extensions import Extensions
from kettle.worker.programs.generated_code import read_generated_code
from kettle.worker.programs.inductor import DeviceTurns
from kettle.worker.programs.learnt import Learnt
from kettle.worker.programs.loading import set_tf32
from kettle.worker.programs.on_demand import DeviceOnDemand
from kettle.worker.programs.program import Program, program_of, seed_everything
from kettle.worker.programs.random_init import randomized_init
from kettle.worker.ranks import join_group
from kettle.worker.reference.problem import LoadedProblem
from kettle.worker.reference.unwritten import Unwritten
from kettle.worker.reference.writes import Writes
from kettle.worker.tracing.watch import CallWatcher
from kettle.worker.warming import warm_checks, warm_clock, warm_guards

_ON_ZEROED_MEMORY = (
    protocol.Construct
    | protocol.Place
    | protocol.Survey
    | protocol.ComputeTruth
    | protocol.ComputeSensitivity
)
# These come between timed calls, which should find the allocator as the last one left it.
_KEEPING_MEMORY = (
    protocol.Call | protocol.MapArena | protocol.AdoptState | protocol.ExportWrittenState
)
_MOST_RESTING_BYTES = 2**29


class WorkerSession:
    _entry: Callable[..., object]
    _program: Program
    _problem: LoadedProblem
    _learnt: Learnt
    _precision: Precision
    _unwritten: Unwritten

    def __init__(self, link: Link, start: protocol.Start, rank: int) -> None:
        device = torch.device("cuda", rank) if start.device == "cuda" else torch.device("cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.zeros(1, device=device)  # makes the context
        meet = join_group(rank, start.world_size, device) if start.world_size else None
        torch.set_grad_enabled(False)
        # A GPU's backward pass then runs in this thread, where it is watched as forward is.
        torch.autograd.set_multithreading_enabled(False)
        collectives.install(device)
        self._link = link
        self._device = device
        self.clock = clock_for(device, meet, cupti=not start.wrapped)
        self._guards = Guards(device, start.world_size or 1)
        self._guards_loading = not start.wrapped  # a sanitizer has its own, which these would fool
        self._watcher = CallWatcher(self.clock, device, self._guards)
        self._extensions = Extensions(link, self._watcher.own_calls)
        self._is_problem = False
        self._unplaced: object = None
        self._caller = Caller(link, device, self.clock, self._watcher, self._guards)
        self._batches = BatchRunner(link, device, self.clock, rank, meet)
        self._effects = Effects()
        self._writes: Writes | None = None  # once it is surveyed as the reference
        if not start.wrapped:
            if device.type == "cuda":
                warm_guards(device)
                warm_clock(device, self.clock)
                warm_allocator(device)
            warm_checks(device, self._watcher)

    def handle(self, request: protocol.Request) -> replies.WorkerReply:
        if isinstance(
            request, protocol.Survey | protocol.ComputeTruth | protocol.ComputeSensitivity
        ):
            self.clock.rest()
        zeroed = self._is_problem and isinstance(request, _ON_ZEROED_MEMORY)
        with self._unwritten.zeroed() if zeroed else nullcontext():
            reply = self._dispatch(request) or replies.Done()
        self.clock.synchronize()  # the judge reads the arena next
        if not isinstance(request, _KEEPING_MEMORY):
            self.release_memory()
        return reply

    def release_memory(self) -> None:
        if self._device.type == "cuda" and _reserved_bytes() >= 2 * LARGE_BYTES:
            torch.cuda.empty_cache()

    def _dispatch(self, request: protocol.Request) -> replies.WorkerReply | None:
        match request:
            case protocol.Call():
                if self._is_problem:
                    self._problem.before_call(self._program, request)
                if isinstance(request.effects, CallNode):
                    self._effects.follow(request.effects)
                return self._caller.call(self._program, request, self._writes)
            case protocol.ExportWrittenState():
                written = self._effects.state_of(self._program.state)
                return replies.InArena(tree=self._link.store(written))
            case protocol.AdoptState():
                theirs = self._link.arena.view(request.state)
                self._effects.adopt(self._program.state, theirs)
            case protocol.SurveyEffects():
                return self._survey_effects(request)
            case protocol.Rerun():
                spare = self._problem.as_last_called(self._program).copied()
                inputs = self._link.take(request.inputs, self._device)
                yielded = self._unwritten.rerun(spare, inputs, request, self._device)
                return replies.InArena(tree=self._link.store(yielded))
            case protocol.DrawInputs():
                return self._problem.draw_inputs(request, self._program)
            case protocol.Load():
                self._load(request)
            case protocol.DrawArguments():
                return self._problem.draw_arguments(request.seed)
            case protocol.Construct():
                self._construct(request)
            case protocol.Place():
                self._place()
            case protocol.UseEvalMode():
                self._program.state.eval()
            case protocol.ExportState():
                state = flatten(weights.state_of(self._program.state))
                return replies.InArena(tree=self._link.store(state))
            case protocol.LoadState():
                return self._load_state(request)
            case protocol.ChangeParameters():
                caches = self._effects.optional_state  # calls vary them, and a load may not reach
                return self._learnt.change(self._program.state, request.seed, caches)
            case protocol.EnlargeParameters():
                self._learnt.enlarge(self._program.state, request.share)
            case protocol.Rewind():
                self._program = self._problem.as_last_called(self._program)
            case protocol.Survey():
                return self._problem.survey(self._program, request.inputs)
            case protocol.ComputeTruth():
                return self._problem.compute_truth(self._program, request)
            case protocol.ComputeSensitivity():
                return self._problem.compute_sensitivity(self._program, request)
            case protocol.HoldAnswer():
                self._problem.hold_answer(request.outputs)
            case protocol.FollowChoices():
                with self._unwritten.zeroed():
                    self._program, chosen = self._problem.follow_choices(self._program, request)
                return chosen
            case protocol.RunCheck():
                return self._problem.run_check(self._program, request)
            case protocol.TimeLoop():
                return self._caller.time_loop(self._program, request)
            case protocol.TimeCalls():
                return self._caller.time_calls(self._program, request)
            case protocol.RunBatch():
                return self._batches.run(self._program, request)
            case protocol.Spin() if isinstance(self.clock, EventClock):
                return replies.Spun(slowdown=self.clock.slowdown())
            case protocol.Repeat():
                return self._caller.repeat(self._program, request)
            case protocol.Probe():
                self._caller.probe(self._program, request)
            case protocol.MeasureCeilings():
                return replies.Measured(ceilings=measure_ceilings(self.clock, self._device))
            case protocol.Rest():
                return self._rest(request)
            case protocol.PackJitFiles():
                jit.pack()
            case protocol.Compile():
                self._compile(request)
            case protocol.ReadGeneratedCode():
                inputs = self._link.take(request.inputs, self._device)
                return read_generated_code(self._program.bind(inputs))
        return None

    def _survey_effects(self, request: protocol.SurveyEffects) -> replies.EffectsFound:
        self.clock.rest()
        scratch = self._problem.parts.scratch_inputs
        self._writes = Writes(self._effects, scratch, self._link, self._device)
        reaches_outputs = self._writes.survey(self._program, request.inputs)
        return replies.EffectsFound(
            keeps_state=bool(self._effects.state),
            leaves_unwritten=reaches_outputs or bool(self._unwritten.blank_inputs),
        )

    def _rest(self, request: protocol.Rest) -> replies.Rested:
        self.clock.rest()
        self._caller = Caller(self._link, self._device, self.clock, self._watcher, self._guards)
        if request.unload:
            self._effects, self._writes, self._unplaced = Effects(), None, None
            for name in ("_entry", "_program", "_problem", "_learnt"):
                vars(self).pop(name, None)
            sys.modules.pop("problem", None)
        gc.collect()
        if self._device.type == "cpu":
            held = () if request.unload else self._program.state.state_dict().values()
            return replies.Rested(nbytes=sum(t.nbytes for t in held if has_memory(t)))
        if _reserved_bytes() > _MOST_RESTING_BYTES:
            torch.cuda.empty_cache()
        return replies.Rested(nbytes=_reserved_bytes())

    def _compile(self, request: protocol.Compile) -> None:
        def give_up_device() -> None:
            self.clock.synchronize()
            self._link.ask(replies.JitStarted())

        inputs = self._link.take(request.inputs, self._device)
        self.clock.rest()  # tracing would slow the launches that Inductor times
        turns = DeviceTurns(give_up_device, self._link.announcer(replies.JitFinished()))
        turns.enter(on_device=False)  # importing the compiler takes seconds too
        jit.unpack()
        self._program = self._program.compiled(request.mode)
        turns.follow_inductor()
        turns.leave()
        self._program.bind(inputs)()

    def _load(self, request: protocol.Load) -> None:
        self._precision = request.precision
        self._guards_loading &= request.role == "solution" and not request.classic
        if request.precision == "tf32" or not request.classic:
            set_tf32(enabled=request.precision == "tf32")
        if request.role == "problem":
            self._unwritten = Unwritten(request.source)
            with self._unwritten.zeroed():
                self._problem = LoadedProblem(request, self._link, self._device, self._unwritten)
            self._entry, self._is_problem = self._problem.parts.reference, True
            return
        jit.unpack()
        self._extensions.install(self._device)
        self._watcher.follow_solution()
        seed_everything(0, self._device)
        with self._guarding():
            entry = load_solution(request, self._device, self._watcher.own_calls)

        def construct(*arguments: object) -> object:
            with self._guarding():
                return entry(*arguments)

        self._entry = construct

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        with Guarding(self._guards) if self._guards_loading else nullcontext():
            yield
        self._guards.forget_temporaries()

    def _construct(self, request: protocol.Construct) -> None:
        def construct(seed: int) -> object:
            seed_everything(seed, self._device)
            with randomized_init(seed, request.varied) if request.varied else nullcontext():
                return self._entry(*arguments)

        turn = DeviceOnDemand(self._device, self._link.announcer(replies.DeviceWanted()))
        with turn if self._device.type == "cuda" else nullcontext():
            arguments = unflatten(self._link.take(request.arguments, self._device))
            self._learnt = Learnt(construct, request.seed, has_arguments=bool(arguments))
            self._unplaced = (
                self._learnt.construct() if self._is_problem else construct(request.seed)
            )

    def _place(self) -> None:
        constructed, self._unplaced = self._unplaced, None
        buffers = constructed.buffers() if isinstance(constructed, nn.Module) else ()
        unplaced = [buffer.untyped_storage() for buffer in buffers if has_memory(buffer)]
        self._program = program_of(constructed, self._device, self._precision, self._effects)
        self._effects.forget_partners()
        if self._guards_loading:
            self._guards.settle(self._program.state, unplaced)
            self._caller.left_unset = poisoned_holdings(self._program.state)

    def _load_state(self, request: protocol.LoadState) -> replies.StateLoaded:
        theirs = unflatten(self._link.arena.view(request.state))
        if not request.again:
            self._effects.pairs = weights.pair_up(theirs, self._program.state)
        differed = weights.load(self._program.state, theirs, self._effects.pairs)
        learnt = (name for name, tensor in theirs.items() if tensor.is_floating_point())
        unmatched = tuple(name for name in learnt if name not in self._effects.pairs)
        return replies.StateLoaded(unmatched=unmatched, differed=differed)


def _reserved_bytes() -> int:
    """Ten times as quick as `memory_reserved`, which shows in every request."""
    count: int = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"]
    return count
