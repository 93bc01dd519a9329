"""Finding out what the reference changes, and which of those changes a solution must make too."""

import contextlib
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import nn

from kettle.wire.calls import outputs_in
from kettle.wire.elements import identical, spread_sample
from kettle.wire.tree import Tree, Values, argument_positions, flatten, leaves
from kettle.worker.layouts import without_repeats
from kettle.worker.link import Link
from kettle.worker.memory.filling import Filling
from kettle.worker.programs.effects import Effects, registered, version_of
from kettle.worker.programs.program import Program, seed_generators
from kettle.worker.reference.flow import UNINITIALISED, Flow

_SAMPLE_ELEMENTS = 2**16

Marks = dict[str, tuple[int, int]]


class Writes:
    """Keeps `effects` up to date with what the reference has been seen to do."""

    def __init__(
        self, effects: Effects, scratch: Iterable[int], link: Link, device: torch.device
    ) -> None:
        self._effects, self._link, self._device = effects, link, device
        self._scratch = set(scratch)
        self._ignored_state: set[str] = set()

    def survey(self, program: Program, tree: Tree) -> bool:
        """Returns whether uninitialised memory may reach what a call yields."""
        effects, spare = self._effects, program.copied()
        effects.arguments, effects.state = set(), set()
        if any(map(nn.parameter.is_lazy, (*spare.state.parameters(), *spare.state.buffers()))):
            self._returned(spare, tree)
            program = spare.copied()
        inputs = self._link.take(tree, self._device)
        versions, buffers = list(map(version_of, inputs.tensors)), dict(spare.state.named_buffers())
        call, flow = spare.bind(inputs), Flow(buffers)
        if wrong := self._scratch - set(range(len(call.args))):
            raise ValueError(
                f"SCRATCH_INPUTS has {wrong.pop()!r}, but the inputs' positions are 0 to "
                f"{len(call.args) - 1}"
            )
        before = list(map(_contents, call.args))
        seed_generators(0, self._device)
        with Filling(0), flow:
            returned = call()
        outputs = spare.collect(call, returned).tensors

        written = self._link.changed(inputs) | _bumped(inputs, versions)
        positions = argument_positions(tree)
        effects.arguments = {positions[index] for index in written} - self._scratch
        rearranged = {p for p, item in enumerate(call.args) if _contents(item) != before[p]}
        effects.arguments |= rearranged - self._scratch
        effects.optional_arguments = {positions[index] for index in written} - {
            positions[index]
            for index in written
            if not flow.only_activated(inputs.tensors[index], outputs)
        }
        yielded = [*outputs, *(inputs.tensors[index] for index in written)]
        self._survey_state(program.state, spare.state, flow, flow.sources_of(yielded))
        yielded += effects.state_of(spare.state).tensors
        leaves_unwritten = UNINITIALISED in flow.sources_of(yielded)
        samples = _sampled(outputs_in(spare.collect(call, returned)))
        del inputs, call, returned, outputs, yielded
        self._require_unread_state(program, tree, samples)
        return leaves_unwritten

    def marks(self, module: nn.Module) -> Marks:
        return {name: (id(t), version_of(t)) for name, t in module.named_buffers()}

    def learn(
        self,
        inputs: Values,
        versions: Sequence[int],
        changed: set[int],
        module: nn.Module,
        marks: Marks,
    ) -> set[int]:
        """Some writes happen only on some inputs. Returns the inputs that a solution may change."""
        effects, positions = self._effects, argument_positions(inputs.tree)
        written = changed | _bumped(inputs, versions)
        effects.arguments |= {positions[index] for index in written} - self._scratch
        moved = {name for name, mark in self.marks(module).items() if mark != marks.get(name)}
        if new := moved - self._ignored_state - effects.state:
            effects.state |= new & module.state_dict().keys()  # the others are caches of tables
            self._ignored_state |= new - effects.state
        return written | {i for i, position in enumerate(positions) if position in self._scratch}

    def _survey_state(
        self, before: nn.Module, after: nn.Module, flow: Flow, read: Collection[str]
    ) -> None:
        old, new = registered(before), registered(after)
        first_names = {name for name, _ in (*after.named_parameters(), *after.named_buffers())}
        changed = {
            name
            for name in first_names & new.keys()
            if name not in old or flow.writers(new[name]) or not _same(old[name], new[name])
        }
        persistent = after.state_dict().keys() if changed else ()
        # A table that the module builds when it first needs it, and does not save.
        self._ignored_state = {
            name
            for name in changed
            if name not in persistent and (name not in old or old[name].shape != new[name].shape)
        }
        self._ignored_state |= {n for n in changed if _is_only_cast(old.get(n), new[n], flow)}
        counters = {n for n in changed & old.keys() if flow.counts(old[n], new[n])}
        used = {*read, *flow.left_torch, *flow.sources_of(new[n] for n in changed - counters)}
        self._ignored_state |= counters - used
        self._effects.state = changed - self._ignored_state
        # Later outputs vouch for these, so a solution may keep them in a form of its own.
        read = {*read, *flow.left_torch, *counters, *(n for n, _ in after.named_parameters())}
        self._effects.optional_state = self._effects.state & read

    def _require_unread_state(
        self, program: Program, tree: Tree, samples: Sequence[torch.Tensor]
    ) -> None:
        """No later output vouches for a saved buffer that each call overwrites before it reads."""
        optional = self._effects.optional_state
        buffers = dict(program.state.named_buffers()) if optional else {}
        saved = program.state.state_dict().keys() if optional else ()
        names = {n for n in optional & buffers.keys() if buffers[n].is_floating_point()} & set(
            saved
        )
        if not names:
            return
        spare = program.copied()
        for name in names:
            buffer = without_repeats(spare.state.get_buffer(name))
            buffer.copy_(buffer.float() * 2 + 100)
        with contextlib.suppress(RuntimeError, IndexError, ValueError):  # then it did read them
            others = _sampled(self._returned(spare, tree))
            if len(others) == len(samples) and all(map(identical, samples, others)):
                optional -= names

    def _returned(self, program: Program, tree: Tree) -> Sequence[torch.Tensor]:
        call = program.bind(self._link.take(tree, self._device))
        seed_generators(0, self._device)
        with Filling(0):
            return outputs_in(program.collect(call, call()))


def _is_only_cast(old: torch.Tensor | None, new: torch.Tensor, flow: Flow) -> bool:
    """As by `self.mask = self.mask.to(x.dtype)`."""
    return old is not None and flow.writers(new) == {"_to_copy"} and _same(old.to(new), new)


def _same(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.layout != torch.strided or old.is_quantized or identical(old, new)


def _bumped(inputs: Values, versions: Sequence[int]) -> set[int]:
    return {i for i, tensor in enumerate(inputs.tensors) if version_of(tensor) != versions[i]}


def _contents(argument: object) -> object:
    """It changes when a list or dictionary gains, loses or swaps an item."""
    values = flatten(argument)
    return [path for path, _ in leaves(values.tree)], [t.data_ptr() for t in values.tensors]


def _sampled(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [spread_sample(tensor, _SAMPLE_ELEMENTS).clone() for tensor in tensors]
