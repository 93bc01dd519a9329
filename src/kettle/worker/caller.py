"""Calling a program, and noting what it did to its inputs and earlier outputs."""

import bisect
import contextlib
from collections.abc import Callable, Generator, Iterable
from itertools import accumulate

import torch

from kettle.wire import protocol, replies
from kettle.wire.arena import SMALL_INPUT_BYTES, total_bytes
from kettle.wire.calls import input_name, name_at, returned_part
from kettle.wire.elements import identical, spread_sample
from kettle.wire.protocol import LARGE_BYTES
from kettle.wire.tree import Values, tensor_nodes
from kettle.worker.clocks import run_queue
from kettle.worker.clocks.placement import small_weights_moved, spacer
from kettle.worker.clocks.timers import Clock, call_time_us, classic_times_us
from kettle.worker.clocks.work import WorkItem, summarise
from kettle.worker.layouts import allocated_bytes, without_repeats, written_gaps
from kettle.worker.link import Link
from kettle.worker.memory.guards import Guards
from kettle.worker.memory.holdings import holdings
from kettle.worker.programs.effects import version_of
from kettle.worker.programs.program import Program, seed_generators
from kettle.worker.reference.writes import Writes
from kettle.worker.tracing.watch import CallWatcher

_KEPT_OUTPUT_BYTES = 2**26
_KEPT_CALLS = 64
_SAMPLE_ELEMENTS = 1024
_SAMPLED_EFFECTS = 16  # each costs a launch while the stream is held
_MOST_OVERRUNS = 8
_LOOP_BYTES = 2**28
_LOOP_BATCHES = 3
_LARGE_LOOP_CALLS, _LARGE_LOOP_SHARE = 8, 1 / 32  # of a GPU's memory
_PAGE_BYTES, _LEAST_BLOCK_BYTES = 4096, 512  # the latter is that of torch's CUDA allocator


class Caller:
    def __init__(
        self, link: Link, device: torch.device, clock: Clock, watcher: CallWatcher, guards: Guards
    ) -> None:
        self._link = link
        self._device = device
        self._clock = clock
        self._watcher = watcher
        self._guards = guards
        self.left_unset: tuple[str, ...] = ()
        self._inputs: Values | None = None
        # Held as a user would hold them, so that a later output in the same memory is a reuse.
        self._earlier_outputs: list[Values] = []
        self._spacers: list[torch.Tensor] = []

    def call(
        self, program: Program, request: protocol.Call, writes: Writes | None = None
    ) -> replies.Called:
        """With `writes`, the program is the reference, and this call may show more of them."""
        try:
            called, nbytes = self._call(program, request, writes)
        finally:
            self._guards.forget_temporaries()
        if nbytes >= LARGE_BYTES:
            self._inputs = None
            if request.how != "watched":
                self._earlier_outputs = []
            if request.how != "timed" or self._memory_is_short():
                torch.cuda.empty_cache()
        return called

    def time_loop(self, program: Program, request: protocol.TimeLoop) -> replies.Looped:
        self._inputs, self._earlier_outputs = None, []
        if request.classic:
            call = program.bind(self._link.take(request.inputs, self._device))
            return replies.Looped(calls_us=classic_times_us(self._clock, call, request.calls))
        input_bytes = allocated_bytes(request.inputs) + 1
        calls = min(request.calls, self._calls_that_fit(input_bytes))
        batches = range(_LOOP_BATCHES if request.calls > 1 else 1)
        times_us = [
            call_time_us(
                self._clock,
                (program.bind(self._scaled(request, b * calls + c)) for c in range(calls)),
            )
            for b in batches
        ]
        if calls * input_bytes > _KEPT_OUTPUT_BYTES and self._memory_is_short():
            torch.cuda.empty_cache()
        return replies.Looped(calls_us=tuple(times_us))

    def time_calls(self, program: Program, request: protocol.TimeCalls) -> replies.Sampled:
        with contextlib.closing(self._placed_anew(program, request)) as calls:
            return replies.Sampled(measurements=tuple(self._clock.time_each(calls, request.hold_s)))

    def _placed_anew(
        self, program: Program, request: protocol.TimeCalls
    ) -> Generator[Callable[[], object], None, None]:
        kept = []
        for step in range(request.first, request.first + request.calls):
            self._skip_a_page()
            if self._inputs and self._inputs.nbytes < SMALL_INPUT_BYTES:
                kept += [*self._inputs.tensors, spacer(step, self._device)]
            self._inputs = self._link.take(request.inputs, self._device)
            for tensor in self._inputs.tensors:
                without_repeats(tensor).mul_(1 - (step + 0.5) / 1024)
            with small_weights_moved(program.state) as moved:
                if moved:  # it may keep something by their addresses
                    program.bind(self._link.take(request.inputs, self._device))()
                yield program.bind(self._inputs)

    def repeat(self, program: Program, request: protocol.Repeat) -> replies.Looped:
        self._inputs, self._earlier_outputs = None, []
        call = program.bind(self._link.take(request.inputs, self._device))
        calls, total_us = 0, 0.0
        while total_us < request.seconds * 1e6:
            batch = calls // 4 + 1  # few waits for the device, and not far past the end
            total_us += call_time_us(self._clock, [call] * batch) * batch
            calls += batch
        return replies.Looped(calls_us=(total_us / calls,))

    def probe(self, program: Program, request: protocol.Probe) -> None:
        if request.warm:
            program.bind(self._link.take(request.inputs, self._device))()
        call = program.bind(self._link.take(request.inputs, self._device))
        self._clock.synchronize()
        on_gpu = self._device.type == "cuda"
        with torch.cuda.profiler.profile() if on_gpu else contextlib.nullcontext():
            call()
            self._clock.synchronize()

    def _call(
        self, program: Program, request: protocol.Call, writes: Writes | None
    ) -> tuple[replies.Called, int]:
        # Reading these would undo the warming.
        waits = run_queue.waits_ns() if request.warm else None
        self._warm_up(program, request)
        inputs = self._next_inputs(request)
        bound = program.bind(inputs)
        versions = [version_of(tensor) for tensor in inputs.tensors]
        marks = writes.marks(program.state) if writes else {}
        returned: list[object] = []
        outputs: list[Values] = []
        output_samples: list[torch.Tensor] = []

        def call() -> None:
            returned.append(bound())

        def sample_output() -> None:
            """Read a little of the output as the next operator would: at once, in stream order."""
            outputs.append(program.collect(bound, returned[0]))
            sampled = outputs[0].tensors[
                : len(returned_part(outputs[0]).tensors) + _SAMPLED_EFFECTS
            ]
            output_samples.extend(spread_sample(t, _SAMPLE_ELEMENTS).clone() for t in sampled)

        seed_generators(request.random_seed, self._device)
        allocated = self._start_counting_memory() if request.count_memory else None
        timed = trace = None
        if request.how == "timed":
            timed = self._clock.time(call, sample_output, request.hold_s, waits)
        else:
            if request.how == "plain":
                self._clock.rest()
            self._clock.synchronize()
            watching = self._watcher.watching(program.state, inputs.tensors)
            with watching if request.how == "watched" else contextlib.nullcontext():
                call()
            sample_output()
            self._clock.synchronize()
            trace = self._watcher.trace(outputs[0]) if request.how == "watched" else None
        peak_bytes = self._peak_above(allocated, output_samples)

        overruns = self._overruns(program, inputs, outputs[0]) if request.how == "watched" else []
        changed, yielded = self._link.changed(inputs), outputs[0]
        if writes:
            known = len(program.effects.arguments) + len(program.effects.state)
            changed = writes.learn(inputs, versions, changed, program.state, marks)
            if known < len(program.effects.arguments) + len(program.effects.state):
                yielded = program.collect(bound, returned[0])
        self._link.store(yielded)
        self._clock.synchronize()
        late = any(
            not identical(seen, spread_sample(tensor, _SAMPLE_ELEMENTS))
            for seen, tensor in zip(output_samples, outputs[0].tensors, strict=False)
        )
        measurement = timed.measurement if timed else None
        if timed and request.list_kernels:
            work = summarise(WorkItem.of(activity, own=False) for activity in timed.activities)
            measurement = timed.measurement.model_copy(update={"work": work})
        called = replies.Called(
            outputs=yielded.tree,
            changed_inputs=tuple(sorted(changed)),
            reused_outputs=self._note_reuse(
                returned_part(yielded), inputs, keep_all=request.how != "timed"
            ),
            finished_late=late or (timed is not None and timed.ran_past_return),
            overruns=tuple(overruns[:_MOST_OVERRUNS]),
            left_unset=self.left_unset,
            peak_bytes=peak_bytes,
            trace=trace,
            measurement=measurement,
        )
        return called, inputs.nbytes + returned_part(yielded).nbytes

    def _overruns(self, program: Program, inputs: Values, yielded: Values) -> list[replies.Overrun]:
        given = list(map(input_name, tensor_nodes(inputs.tree)))

        def names() -> dict[str, torch.Tensor]:
            paths = [*given, *map(name_at, tensor_nodes(yielded.tree))]
            named = dict(zip(paths, (*inputs.tensors, *yielded.tensors), strict=True))
            return named | holdings(program.state)

        return self._guards.overruns(names) + [
            replies.Overrun(
                tensor=given[index][:400],
                side="between",
                elements=count,
                nbytes=count * inputs.tensors[index].element_size(),
            )
            for index, count in written_gaps(inputs).items()
        ]

    def _warm_up(self, program: Program, request: protocol.Call) -> None:
        """A process that has just woken has cold caches, which would swamp a small CPU call."""
        if request.warm and self._inputs is not None:
            seed_generators(request.random_seed, self._device)
            saved = program.effects.saved(program.state)
            program.bind(self._inputs)()
            program.effects.restore(program.state, saved)

    def _next_inputs(self, request: protocol.Call) -> Values:
        last = self._inputs
        reusable = request.in_place and last is not None and last.tree == request.inputs
        if request.how == "timed" and self._device.type == "cuda" and not reusable:
            self._skip_a_page()
        # The last inputs are still held here, so new ones get new addresses.
        allocate = self._guards.allocate if request.how == "watched" else None
        into = last if reusable else None
        self._inputs = self._link.take(request.inputs, self._device, into, allocate=allocate)
        return self._inputs

    def _skip_a_page(self) -> None:
        """Some pages take 0.2 μs longer to read, so a small input must not stay in one.

        The smallest blocks fill the allocator's gaps, where the next input would otherwise go.
        """
        self._spacers += [
            torch.empty(_LEAST_BLOCK_BYTES, dtype=torch.uint8, device=self._device)
            for _ in range(_PAGE_BYTES // _LEAST_BLOCK_BYTES)
        ]

    def _calls_that_fit(self, input_bytes: int) -> int:
        """Each call of a loop has inputs of its own, and a short loop times mostly its ends."""
        calls = max(_LOOP_BYTES // input_bytes, 1)
        if self._device.type != "cuda":
            return calls
        room = total_bytes(self._device) * _LARGE_LOOP_SHARE
        return max(calls, min(int(room // input_bytes), _LARGE_LOOP_CALLS))

    def _scaled(self, request: protocol.TimeLoop, step: int) -> Values:
        """Inputs whose values differ for each step, so that no cache of results helps."""
        inputs = self._link.take(request.inputs, self._device)
        for index in request.variable:
            without_repeats(inputs.tensors[index]).mul_(1 - (step + 1) / 1024)
        return inputs

    def _note_reuse(self, outputs: Values, inputs: Values, *, keep_all: bool) -> tuple[int, ...]:
        in_earlier = _overlap_test(t for values in self._earlier_outputs for t in values.tensors)
        in_given = _overlap_test(inputs.tensors)
        reused = tuple(
            index
            for index, extent in enumerate(map(_extent, outputs.tensors))
            if in_earlier(*extent) and not in_given(*extent)
        )
        # A timed call should find the allocator as a steady loop leaves it.
        room = _KEPT_OUTPUT_BYTES // (outputs.nbytes + 1) if keep_all else 0
        self._earlier_outputs = [outputs, *self._earlier_outputs[: min(room, _KEPT_CALLS)]]
        return reused

    def _start_counting_memory(self) -> int | None:
        if self._device.type != "cuda":
            return None
        torch.cuda.reset_peak_memory_stats()
        return _memory_counter("current")

    def _peak_above(self, allocated: int | None, output_samples: list[torch.Tensor]) -> int | None:
        if allocated is None:
            return None
        peak = _memory_counter("peak")
        if peak == _memory_counter("current"):
            peak -= sum(tensor.nbytes for tensor in output_samples)
        return max(peak - allocated, 0)

    def _memory_is_short(self) -> bool:
        """Whether the other side, needing as much as this one, would not fit."""
        if self._device.type != "cuda":
            return False
        return torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved()


def _memory_counter(which: str) -> int:
    count: int = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"][which]
    return count


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.numel() == 0:
        return 0, 0
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap_test(tensors: Iterable[torch.Tensor]) -> Callable[[int, int], bool]:
    """An extent overlaps one of these if any that starts before its end reaches past its start."""
    extents = sorted(map(_extent, tensors))
    reach = [0, *accumulate((end for _, end in extents), max)]
    return lambda start, end: reach[bisect.bisect_left(extents, (end, 0))] > start
