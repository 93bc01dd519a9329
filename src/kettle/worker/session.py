"""One worker's state, and what it does for each request."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from kettle.records.job import Precision
from kettle.wire import protocol
from kettle.wire.protocol import LARGE_BYTES
from kettle.wire.tree import flatten, unflatten
from kettle.worker.caller import Caller, Model
from kettle.worker.clocks.ceilings import measure_ceilings
from kettle.worker.clocks.timers import clock_for
from kettle.worker.link import Link
from kettle.worker.programs import collectives, jit_files, weights
from kettle.worker.programs.extensions import Extensions
from kettle.worker.programs.loading import import_source, place, set_tf32
from kettle.worker.programs.popcorn import Popcorn
from kettle.worker.programs.random_init import randomized_init
from kettle.worker.ranks import join_group
from kettle.worker.reference.problem import LoadedProblem, seed_everything
from kettle.worker.tracing.watch import Watcher
from kettle.worker.warm_up import warm_up


class Session:
    _model_class: Callable[..., nn.Module]
    _model: nn.Module
    _callable: Model
    _problem: LoadedProblem
    _precision: Precision

    def __init__(self, link: Link, start: protocol.Start, rank: int) -> None:
        device = torch.device("cuda", rank) if start.device == "cuda" else torch.device("cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.zeros(1, device=device)  # makes the context
        meet = join_group(rank, start.world_size, device) if start.world_size else None
        torch.set_grad_enabled(False)
        collectives.install(device)
        self._link = link
        self._device = device
        self.clock = clock_for(device, meet, cupti=not start.wrapped)
        self._watcher = Watcher(self.clock, device)
        self._extensions = Extensions(link, self._watcher.own_calls)
        self._is_problem = False
        self._caller = Caller(link, device, self.clock, self._watcher)
        self._pairs: dict[str, str] = {}
        if not start.wrapped:
            warm_up(device, self._watcher)

    def handle(self, request: protocol.Request) -> protocol.Reply:
        if isinstance(
            request, protocol.Survey | protocol.ComputeTruth | protocol.ComputeSensitivity
        ):
            self.clock.rest()
        reply = self._dispatch(request) or protocol.Done()
        self.clock.synchronize()  # the judge reads the arena next
        if not isinstance(request, protocol.Call | protocol.MapArena):
            self.release_memory()
        return reply

    def release_memory(self) -> None:
        if self._device.type == "cuda" and torch.cuda.memory_reserved() >= 2 * LARGE_BYTES:
            torch.cuda.empty_cache()

    def _dispatch(self, request: protocol.Request) -> protocol.Reply | None:
        match request:
            case protocol.Call():
                if self._is_problem:
                    self._problem.before_call(self._model)
                return self._caller.call(self._callable, request)
            case protocol.DrawInputs():
                return self._problem.draw_inputs(request)
            case protocol.Load():
                self._load(request)
            case protocol.DrawArguments():
                return self._problem.draw_arguments(request.seed)
            case protocol.Construct():
                self._construct(request)
            case protocol.UseEvalMode():
                self._model.eval()
            case protocol.ExportState():
                state = flatten(weights.state_of(self._model))
                self._link.store(state)
                return protocol.Stored(tree=state.tree)
            case protocol.LoadState():
                return self._load_state(request)
            case protocol.ChangeParameters():
                changed = weights.change_parameters(self._model, request.seed)
                return protocol.Changed(parameters=changed)
            case protocol.Rewind():
                self._model = self._callable = self._problem.as_last_called(self._model)
            case protocol.Survey():
                return self._problem.survey(self._model, request.inputs)
            case protocol.ComputeTruth():
                return self._problem.compute_truth(self._model, request)
            case protocol.ComputeSensitivity():
                return self._problem.compute_sensitivity(self._model, request)
            case protocol.TimeLoop():
                return self._caller.time_loop(self._callable, request)
            case protocol.Repeat():
                return self._caller.repeat(self._callable, request)
            case protocol.Probe():
                self._caller.probe(self._callable, request)
            case protocol.MeasureCeilings():
                return protocol.Measured(ceilings=measure_ceilings(self.clock, self._device))
            case protocol.PackJitFiles():
                jit_files.pack()
            case protocol.Compile():
                self._compile(request)
        return None

    def _compile(self, request: protocol.Compile) -> None:
        """The judge lends the device to others while Inductor compiles, but not while it tunes."""
        arguments = unflatten(self._link.take(request.inputs, self._device))
        self.clock.synchronize()
        self._link.ask(protocol.JitStarted())  # importing the compiler takes seconds too
        jit_files.unpack()
        self._callable = torch.compile(self._model)
        hooks = torch._dynamo.callback
        hooks.on_compile_start(self._link.announcer(protocol.JitStarted()))
        hooks.on_compile_end(self._link.announcer(protocol.JitFinished()))
        self._callable(*arguments)

    def _load(self, request: protocol.Load) -> None:
        self._precision = request.precision
        if request.precision == "tf32" or not request.default_tf32:
            set_tf32(enabled=request.precision == "tf32")
        if request.role == "problem":
            self._problem = LoadedProblem(request, self._link, self._device)
            self._model_class, self._is_problem = self._problem.module.Model, True
            return
        jit_files.unpack()
        self._extensions.install(self._device)
        self._watcher.follow_graphs()
        seed_everything(0, self._device)
        module = import_source("solution", request.source, Popcorn(), needs=("ModelNew",))
        self._model_class = module.ModelNew

    def _construct(self, request: protocol.Construct) -> None:
        arguments = unflatten(self._link.take(request.arguments, self._device))
        seed_everything(request.seed, self._device)
        with contextlib.ExitStack() as stack:
            if request.randomize_init:
                stack.enter_context(randomized_init(request.seed))
            model = self._model_class(*arguments)
        if not isinstance(model, nn.Module):
            raise TypeError(f"{type(model).__name__} must be a subclass of torch.nn.Module")
        model = model.to(self._device)
        self._model = self._callable = model._apply(
            lambda tensor: place(tensor, self._device, self._precision)
        )

    def _load_state(self, request: protocol.LoadState) -> protocol.StateLoaded:
        theirs = unflatten(self._link.arena.view(request.state))
        if not request.again:
            self._pairs = weights.pair_up(theirs, self._model)
        differed = weights.load(self._model, theirs, self._pairs)
        learnt = (name for name, tensor in theirs.items() if tensor.is_floating_point())
        unmatched = tuple(name for name in learnt if name not in self._pairs)
        return protocol.StateLoaded(unmatched=unmatched, differed=differed)
