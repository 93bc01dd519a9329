"""What only the reference's worker does: draw inputs, survey the reference, compute the truth."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch._ops import OpOverload

from kettle.common.text import well_formed
from kettle.records.job import Precision
from kettle.wire import protocol, replies
from kettle.wire.calls import is_effect, missing_gradients, outputs_in
from kettle.wire.elements import bits, identical, spread_sample
from kettle.wire.protocol import LARGE_BYTES
from kettle.wire.tree import (
    TensorNode,
    Tree,
    Values,
    WithGradients,
    argument_positions,
    change_tensors,
    dtype_name,
    flatten,
    packed_bytes,
    tensor_nodes,
    unflatten,
)
from kettle.worker.formats.table import load_problem
from kettle.worker.layouts import overlapping, without_repeats
from kettle.worker.link import Link
from kettle.worker.programs.loading import place, working_type
from kettle.worker.programs.popcorn import Popcorn
from kettle.worker.programs.program import Program, seed_everything, seed_generators
from kettle.worker.reference.choices import ChoosingMode, Policy, leaves_a_choice
from kettle.worker.reference.flops import count_operations
from kettle.worker.reference.following import find_choices
from kettle.worker.reference.lineage import LineageMode
from kettle.worker.reference.truth import (
    Float64Mode,
    PerturbMode,
    limits_of,
    sensitivities_of,
    widen,
)
from kettle.worker.reference.unwritten import Unwritten
from kettle.worker.reference.upstream import Upstreams
from kettle.worker.tracing import operators
from kettle.worker.tracing.operators import OperatorMode

_SAMPLE = 2**16
_TF32_ROUNDING = 2**-10


class LoadedProblem:
    def __init__(
        self, request: protocol.Load, link: Link, device: torch.device, unwritten: Unwritten
    ) -> None:
        self._link, self._unwritten = link, unwritten
        self._device = device
        self._precision: Precision = request.precision
        self._popcorn = Popcorn()
        self._repeatable = True
        self._before_last_call: Program | None = None
        self._for_truth: Program | None = None
        self._state_before: dict[str, torch.Tensor] = {}
        self._answer: Values | None = None
        self._policy: Policy | None = None  # among ties, while the last call is judged
        self._draws_on_device = device.type != "cpu"
        seed_everything(0, device)  # tensors that the file draws at import are its constants
        self.parts = load_problem(request, self._popcorn, device)
        self._upstreams = Upstreams(device, self.parts.scratch_inputs) if request.backward else None

    def draw_arguments(self, seed: int) -> replies.InArena:
        seed_everything(seed, self._device)
        self._popcorn.begin_draw(seed, nominal=True)
        return replies.InArena(tree=self._store(_flattened(self.parts.draw_arguments() or [])))

    def draw_inputs(self, request: protocol.DrawInputs, program: Program) -> replies.Drawn:
        inputs = None
        if self._draws_on_device:
            try:
                with self._device:
                    inputs = self._draw(request)
            except (RuntimeError, TypeError):  # it mixes in CPU tensors or NumPy
                self._draws_on_device = False
        if inputs is None:
            inputs = self._draw(request)
        least_bytes = self.parts.least_bytes
        drawn, listed = _flattened(inputs), tuple(self.parts.fixed_inputs)
        tree = self._store(drawn)
        self._unwritten.poison_blanks(drawn.tensors, self._link.arena.view(tree).tensors)
        fixed = {i for i, position in enumerate(argument_positions(tree)) if position in listed}
        fixed = overlapping(tree, fixed).union(self._unwritten.blank_inputs)
        if self._upstreams:
            placed = self._link.take(tree, self._device)
            unmarked = {i for i, tensor in enumerate(drawn.tensors) if not tensor.requires_grad}
            frozen = fixed | unmarked if len(unmarked) < len(drawn.tensors) else fixed
            whole = self._upstreams.added_to(placed, frozen, program, request.seed)
            fixed.update(range(len(placed.tensors), len(whole.tensors)))
            tree, least_bytes = self._link.store(whole), None  # the problem's are forward's alone
        return replies.Drawn(
            tree=tree,
            fixed=tuple(sorted(fixed)),
            least_bytes=int(least_bytes(self._placed(drawn))) if least_bytes else None,
            buffer_bytes=self._buffer_bytes(drawn),
        )

    def _buffer_bytes(self, drawn: Values) -> int:
        scratch = set(self.parts.scratch_inputs)
        pairs = zip(argument_positions(drawn.tree), drawn.tensors, strict=True)
        return sum(t.nbytes for position, t in pairs if position in scratch and not bits(t).any())

    def survey(self, program: Program, tree: Tree) -> replies.Surveyed:
        if any(map(nn.parameter.is_lazy, program.state.parameters())):
            self._run(program, tree, 0)  # gives them their shapes and values
        spare, mode, self._policy = program.copied(), _SurveyMode(), None
        outputs = self._run(spare, tree, 0, mode)
        mode.note_reads(outputs.tensors)
        # Not the gradients, which a GPU's atomics make differ from run to run.
        first = [spread_sample(tensor, _SAMPLE).clone() for tensor in outputs_in(outputs)]
        other_bytes = _written_bytes(outputs) + sum(p.nbytes for p in program.state.parameters())
        del outputs
        lineage = LineageMode()
        outputs = self._run(spare, tree, 0, lineage)
        second = [spread_sample(tensor, _SAMPLE) for tensor in outputs_in(outputs)]
        self._repeatable = len(first) == len(second) and all(map(identical, first, second))
        if not self._repeatable and len(mode.float_types) > 1:  # its state carries them over
            outputs = self._run(spare, tree, 0, lineage)
        return replies.Surveyed(
            operators=mode.operators.uses(),
            float_types=tuple(mode.float_types),
            dropout=mode.dropout,
            random=mode.random,
            repeatable=self._repeatable,
            ordered_by_ties=mode.ordered_by_ties,
            has_check=self.parts.check is not None,
            evaluating=not any(module.training for module in program.state.modules()),
            operations=mode.operations,
            other_bytes=other_bytes,
            origins=lineage.origins(outputs.tensors),
            reaches=tuple(lineage.reaches),
        )

    def before_call(self, program: Program, request: protocol.Call) -> None:
        """A program with state is copied, so that a call can be repeated in fp64, or undone."""
        self._before_last_call = None if self._repeatable else program.copied()
        self._state_before = program.effects.saved(program.state) if self._repeatable else {}
        # One that seems repeatable may still keep a running peak in a plain attribute.
        wants_copy = self._repeatable and request.truth_may_follow
        self._for_truth = program.copied() if wants_copy else None
        self._policy = None

    def as_last_called(self, program: Program) -> Program:
        if self._state_before:  # copying a large module before every call would be slow
            program = program.copied()
            program.effects.restore(program.state, self._state_before)
        return program if self._before_last_call is None else self._before_last_call

    def compute_truth(self, program: Program, request: protocol.ComputeTruth) -> replies.InArena:
        inputs = self._link.take(request.inputs, self._device, retype=_wide_type)
        if request.of_last_call:
            program = self._for_truth or self.as_last_called(program)
        spare = program.copied()
        spare.state.double()
        seed_generators(request.random_seed, self._device)
        working = working_type(self._precision)
        self._policy = self._policy if request.of_last_call else None
        with limits_of(working), Float64Mode(working), self._choosing():
            call = spare.bind(inputs)
            outputs = spare.collect(call, call())
        del inputs, program, spare, call
        if outputs.nbytes >= LARGE_BYTES:  # rounding once, at the end, is far below any bound
            narrow = [t.float() if t.dtype == torch.float64 else t for t in outputs.tensors]
            outputs = Values(outputs.tree, narrow)
        return self._store_tensors(outputs.tensors)

    def compute_sensitivity(
        self, program: Program, request: protocol.ComputeSensitivity
    ) -> replies.InArena:
        def run(mode: OperatorMode | None) -> Values:
            spare = self.as_last_called(program).copied()
            return self._run(spare, request.inputs, request.random_seed, mode)

        moved = sensitivities_of(run, request.seed, self._precision, thorough=request.thorough)
        return self._store_tensors(moved)

    def hold_answer(self, tree: Tree) -> None:
        self._answer = self._link.take(tree, self._device)

    def follow_choices(
        self, program: Program, request: protocol.FollowChoices
    ) -> tuple[Program, replies.Chosen]:
        """Also gives the program to go on with, whose state may depend on the choices."""
        answer, before = self._take_answer(), self.as_last_called(program)

        def run(policy: Policy) -> tuple[Program, Values]:
            spare = before if before is program else before.copied()
            self._policy = policy
            return spare, self._run(spare, request.inputs, request.random_seed)

        rounding = torch.finfo(working_type(self._precision)).eps
        found = find_choices(
            lambda policy: run(policy)[1].tensors,
            answer.tensors,
            _TF32_ROUNDING if self._precision == "tf32" else rounding,
            in_step=dist.is_initialized() and dist.get_world_size() > 1,
            search=self._policy is not None,  # the last one that was found did not do
        )
        after, outputs = run(found.policy)
        return after, replies.Chosen(tree=self._link.store(outputs), certain=found.certain)

    def run_check(self, program: Program, request: protocol.RunCheck) -> replies.Checked:
        check = self.parts.format_check if request.by_format else self.parts.check
        assert check is not None
        if request.of_reference:
            spare = self.as_last_called(program).copied()
            self._answer = self._run(spare, request.inputs, request.random_seed)
        inputs = unflatten(self._link.take(request.inputs, self._device))
        complaint = check(inputs, _as_returned(self._take_answer()))
        if not isinstance(complaint, str | None):
            kind = type(complaint).__name__
            raise TypeError(f"check must return None or say what is wrong, but gave a {kind}")
        return replies.Checked(complaint=well_formed(complaint[:2000]) if complaint else None)

    def _take_answer(self) -> Values:
        answer, self._answer = self._answer, None
        assert answer is not None
        return answer

    def _choosing(self) -> contextlib.AbstractContextManager[object]:
        return ChoosingMode(self._policy) if self._policy else contextlib.nullcontext()

    def _run(
        self, program: Program, tree: Tree, seed: int | None, mode: OperatorMode | None = None
    ) -> Values:
        inputs = self._link.take(tree, self._device)
        if isinstance(mode, PerturbMode):
            for tensor in inputs.tensors:  # or cancellation in the first operator would not show
                mode.perturb(without_repeats(tensor))
        if isinstance(mode, LineageMode):
            mode.follow(inputs.tensors)
        seed_generators(seed, self._device)
        with mode or contextlib.nullcontext(), self._choosing():
            call = program.bind(inputs)
            return program.collect(call, call())

    def _draw(self, request: protocol.DrawInputs) -> Any:
        seed_everything(request.seed, self._device)
        self._popcorn.begin_draw(request.shape_seed, nominal=request.nominal)
        with self._unwritten.drawing(), torch.set_grad_enabled(self._upstreams is not None):
            return self.parts.draw_inputs()

    def _placed(self, values: Values) -> list[object]:
        placed = [place(tensor, self._device, self._precision) for tensor in values.tensors]
        return list(unflatten(Values(values.tree, placed)))

    def _store(self, values: Values) -> Tree:
        """The copy to the arena casts and moves them; doing so before would lose their layout."""

        def placed(node: TensorNode) -> TensorNode:
            cast = dtype_name(working_type(self._precision)) if node.dtype == "float32" else None
            return node.model_copy(
                update={"dtype": cast or node.dtype, "device": self._device.type}
            )

        return self._link.store(Values(change_tensors(values.tree, placed), values.tensors))

    def _store_tensors(self, tensors: Sequence[torch.Tensor]) -> replies.InArena:
        values = flatten(list(tensors))
        if packed_bytes(values.tree) >= LARGE_BYTES // 2:
            torch.cuda.empty_cache()  # the judge may need the room for a larger arena
        return replies.InArena(tree=self._link.store(values))


def _flattened(arguments: object) -> Values:
    if not isinstance(arguments, list | tuple):
        raise TypeError(f"the arguments must be a list, not {type(arguments).__name__}")
    values = flatten(list(arguments))
    unflatten(values)  # raises for what cannot cross
    return values


def _wide_type(dtype: torch.dtype) -> torch.dtype:
    wide: torch.dtype = widen(torch.empty(0, dtype=dtype)).dtype
    return wide


def _as_returned(outputs: Values) -> Any:
    """Plain numbers travel as tensors."""
    pairs = zip(tensor_nodes(outputs.tree).values(), outputs.tensors, strict=True)
    leaves: list[Any] = [t.item() if node.device == "python" else t for node, t in pairs]
    returned = unflatten(Values(outputs.tree, leaves))
    return returned.output if isinstance(returned, WithGradients) else returned


def _written_bytes(yielded: Values) -> int:
    missing, nodes = missing_gradients(yielded.tree), tensor_nodes(yielded.tree).items()
    return sum(node.nbytes for path, node in nodes if not is_effect(path) and path not in missing)


class _SurveyMode(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators = operators.OperatorTally()
        self.operations = 0
        self.float_types: set[str] = set()
        self.dropout = self.random = self.ordered_by_ties = False
        self._open_indices: WeakSet[torch.UntypedStorage] = WeakSet()

    def note_reads(self, tensors: Iterable[torch.Tensor]) -> None:
        """Equal values are the same whichever is chosen, so only the indices matter."""
        if self._open_indices and not self.ordered_by_ties:
            storages = (t.untyped_storage() for t in tensors if t.layout == torch.strided)
            self.ordered_by_ties = any(storage in self._open_indices for storage in storages)

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.operators.count(func, args)
        if operators.computes(func):
            self.operations += count_operations(func, args, kwargs, result)
        self.float_types.update(
            dtype_name(t.dtype) for t in operators.float_tensors([args, result])
        )
        dropout = operators.drops_out(func, args, kwargs)
        self.dropout |= dropout
        self.random |= dropout or operators.kind_of(func) == "random"
        self.note_reads(operators.tensors_in(args))
        if leaves_a_choice(func, args, kwargs):
            self._open_indices.add(result[1].untyped_storage())
            given = operators.named_arguments(func, args, kwargs)
            self.ordered_by_ties |= not given.get("sorted", True)
        return result
