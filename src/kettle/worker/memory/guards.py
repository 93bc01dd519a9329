"""Bands of known bytes round a solution's tensors, and poison in those that it left unset.

A guarded tensor has a storage that is a slice of a larger allocation, so its offset, its alignment
and its storage's size are as usual. Timed calls allocate as they always would.
"""

import contextlib
import math
import random
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload

from kettle.wire.protocol import POISON_BYTE
from kettle.wire.replies import Overrun
from kettle.wire.tree import dtype_name
from kettle.worker.memory.filling import bytes_of, has_memory
from kettle.worker.tracing.operators import OperatorMode, computes, kind_of, name_of, tensors_in

# Small negative floats in any type. NaN would not do: a kernel that reads past its input would
# write the very same NaN past its output. For that reason they also differ from band to band.
_BAND_BYTES = range(0xBB, 0xC3)
_PAGE_BYTES, _LONGEST_BAND_BYTES = 2**12, 2**16
_ZEROS = ("zeros", "zeros_like", "new_zeros")
_FILLED = ("ones", "ones_like", "new_ones", "full", "full_like", "new_full", "clone", "_to_copy")
# What a call may spend on guards. A result that has values must be copied into its own.
_MOST_BLOCKS, _MOST_COMPUTED, _LARGEST_COPY_BYTES = 1024, 16, 2**28
_RELEASED_FROM_BYTES, _UNCACHED_FROM_BYTES = 2**18, 2**30


@dataclass(eq=False)
class _Block:
    before: torch.Tensor
    after: torch.Tensor
    byte: int
    storage: "weakref.ref[torch.UntypedStorage]"
    stream: torch.cuda.Stream | None  # on which it was allocated
    dtype: torch.dtype = torch.uint8
    shape: tuple[int, ...] = ()

    def keep_only_bands(self) -> None:
        """In its own stream's order: after they were filled, and before the memory is reused."""
        with contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            self.before, self.after = self.before.clone(), self.after.clone()

    def overruns(self, name: str) -> Iterator[Overrun]:
        for side, outwards in (("before", self.before.flip(0)), ("after", self.after)):
            if len(places := (outwards != self.byte).nonzero()):
                elements = int(places[-1]) // self.dtype.itemsize + 1
                yield Overrun.model_validate(
                    {
                        "tensor": name[:400],
                        "side": side,
                        "elements": elements,
                        "nbytes": elements * self.dtype.itemsize,
                        "at_least": elements * self.dtype.itemsize >= len(outwards),
                    }
                )


class Guards:
    def __init__(self, device: torch.device, ranks: int) -> None:
        self._device = device
        # Ranks share GPU memory by its allocation's first address.
        self._guards_start = device.type == "cpu" or ranks == 1
        self._random = random.Random(0)
        self._alive: weakref.WeakKeyDictionary[torch.UntypedStorage, _Block] = (
            weakref.WeakKeyDictionary()
        )
        self.forget_temporaries()

    def forget_temporaries(self) -> None:
        """Until now, they were held so that their bands could be looked at."""
        self._recent: list[_Block] = []
        self._large: list[_Block] = []
        self._computed = 0

    def allocate(self, nbytes: int) -> torch.Tensor:
        if not nbytes:  # it is about to be resized, which a slice cannot be
            return torch.empty(0, dtype=torch.uint8, device=self._device)
        band = min(math.ceil(nbytes / _PAGE_BYTES) * _PAGE_BYTES, _LONGEST_BAND_BYTES)
        start, byte = band * self._guards_start, self._random.choice(_BAND_BYTES)
        whole = torch.empty(start + nbytes + band, dtype=torch.uint8, device=self._device)
        storage = whole.untyped_storage()[start : start + nbytes]
        before, after = whole[:start].fill_(byte), whole[start + nbytes :].fill_(byte)
        stream = torch.cuda.current_stream(self._device) if whole.is_cuda else None
        self._alive[storage] = block = _Block(before, after, byte, weakref.ref(storage), stream)
        self._recent.append(block)
        if nbytes >= _RELEASED_FROM_BYTES:
            self._large.append(block)
        return whole.new_empty(0).set_(storage)

    def cover(self, tensor: torch.Tensor, fill: int | None = None) -> None:
        """Moves a tensor that has no views yet. Without `fill`, it keeps its values."""
        nbytes = tensor.untyped_storage().nbytes()
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        if fill is not None:
            tensor.set_(tensor.new_empty(0).untyped_storage())
            if nbytes >= _UNCACHED_FROM_BYTES:  # the device may have no room for both
                torch.cuda.empty_cache()
            memory = self.allocate(nbytes).fill_(fill)
        elif nbytes <= _LARGEST_COPY_BYTES:
            memory = self.allocate(nbytes).copy_(bytes_of(tensor))
        else:
            return
        tensor.set_(memory.untyped_storage(), *place)
        block = self._alive[memory.untyped_storage()]
        block.dtype, block.shape = tensor.dtype, tuple(tensor.shape)

    def settle(self, module: nn.Module, unplaced: Sequence[torch.UntypedStorage]) -> None:
        """Once it is moved or cast. A buffer that this gave new memory needs new bands."""
        earlier = set(unplaced)
        for buffer in module.buffers():
            if has_memory(buffer) and buffer.untyped_storage() not in earlier:
                self.cover(buffer)
        for parameter in filter(has_memory, module.parameters()):
            self._alive.pop(parameter.untyped_storage(), None)  # too many to look at in each call
        self.forget_temporaries()

    def before_operator(self, func: OpOverload, args: Sequence[Any]) -> None:
        for dropped in [block for block in self._large if block.storage() is None]:
            dropped.keep_only_bands()
            self._large.remove(dropped)
        name = name_of(func)
        if name not in ("record_stream", "resize", "resize_as"):
            return
        if (block := self._block_of(tensor := args[0])) is None:
            return
        if name == "record_stream":  # the allocator knows only the whole
            func(block.after, *args[1:])
            return
        wanted = math.prod(args[1]) if name == "resize" else args[1].numel()
        if (tensor.storage_offset() + wanted) * tensor.element_size() > len(bytes_of(tensor)):
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.set_(bytes_of(tensor).clone().untyped_storage(), *place)

    def after_operator(self, func: OpOverload, args: Sequence[Any], result: object) -> None:
        origin = _origin(func)
        if origin is None or not has_memory(result):
            return
        guarded = result.device == self._device and len(self._recent) < _MOST_BLOCKS
        if origin == "uninitialised":
            if guarded:
                self.cover(result, POISON_BYTE)
            else:
                bytes_of(result).fill_(POISON_BYTE)
            if result.is_cuda:  # the solution may write it from a stream of its own
                torch.cuda.current_stream().synchronize()
        elif guarded and origin == "zeros":
            self.cover(result, 0)
        elif guarded and (origin == "filled" or self._computed < _MOST_COMPUTED):
            self._computed += origin == "computed"  # a kernel may go on with it in place
            given = (t.untyped_storage() for t in tensors_in(args) if t.layout == torch.strided)
            if all(storage is not result.untyped_storage() for storage in given):
                self.cover(result)

    def overruns(self, names: Callable[[], Mapping[str, torch.Tensor]]) -> list[Overrun]:
        """Since the tensors were made. The device must have finished its work."""
        blocks = list(dict.fromkeys([*self._recent, *self._alive.values()]))
        bands: dict[int, list[torch.Tensor]] = defaultdict(list)
        for block in blocks:
            bands[block.byte] += block.before, block.after
        if not bands or _are_intact(bands):
            return []
        known: dict[_Block, str] = {}
        for name, tensor in names().items():
            if (named := self._block_of(tensor)) is not None and named not in known:
                known[named], named.dtype = name, tensor.dtype
        return [
            overrun
            for block in blocks
            for overrun in block.overruns(
                known.get(block, f"a {dtype_name(block.dtype)} workspace of shape {block.shape}")
            )
        ]

    def _block_of(self, tensor: torch.Tensor) -> _Block | None:
        return self._alive.get(tensor.untyped_storage()) if has_memory(tensor) else None


class Guarding(OperatorMode):
    """For a solution's import and its constructor. In a call, the watcher does the same."""

    def __init__(self, guards: Guards) -> None:
        super().__init__()
        self._guards = guards

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return func(*args, **kwargs)  # a fill would run again at each replay
        self._guards.before_operator(func, args)
        result = func(*args, **kwargs)
        self._guards.after_operator(func, args, result)
        return result

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or what a constructor warms up under `torch.compile` would stay uncompiled


def _are_intact(bands: Mapping[int, Sequence[torch.Tensor]]) -> bool:
    """By byte. It waits for the device once, and uses only kernels that are loaded already."""
    joined = torch.cat([band for group in bands.values() for band in group])
    wanted = torch.empty_like(joined)
    lengths = [sum(band.numel() for band in group) for group in bands.values()]
    for byte, place in zip(bands, wanted.split_with_sizes(lengths), strict=True):
        place.fill_(byte)
    return torch.equal(joined.view(torch.int64), wanted.view(torch.int64))


@cache
def _origin(operator: OpOverload) -> str | None:
    """Of the values in the new tensor that it returns, if it returns one."""
    if operator.namespace != "aten" or operator.is_view or operator._schema.is_mutable:
        return None
    if kind_of(operator) == "uninitialised":
        return "uninitialised"
    if name_of(operator) in (*_ZEROS, *_FILLED):
        return "zeros" if name_of(operator) in _ZEROS else "filled"
    return "computed" if computes(operator) else None
