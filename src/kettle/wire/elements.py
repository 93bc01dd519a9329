"""Element-wise helpers that work on tensors of any size and type."""

from collections.abc import Iterator

import torch

SMALLEST_MASK_FILL = 9e3

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A GPU wants few, large launches; a CPU wants its temporaries to stay in cache.
_CHUNK_ELEMENTS = {"cuda": 2**25, "cpu": 2**18}


def chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching flat pieces of tensors of one shape, so that temporaries stay small."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    step = _CHUNK_ELEMENTS[flat[0].device.type]
    for start in range(0, flat[0].numel(), step):
        yield tuple(tensor[start : start + step] for tensor in flat)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, where a NaN equals itself."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().view(_INTEGERS_BY_SIZE[tensor.element_size()])


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(bits(first), bits(second.to(first.device)))


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether it holds only whole numbers, as masks, counts and indices do."""
    pieces = (spread_sample(tensor, 256), *(piece for (piece,) in chunks(tensor)))
    wide = (piece.float() if piece.element_size() == 1 else piece for piece in pieces)
    return all(torch.equal(piece, piece.round()) for piece in wide)


def noise_by_value(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Uniform in [0, 1) as float32, and a function of each value, so equal values get the same."""
    mixed = tensor.float().view(torch.int32) ^ (seed & 0x7FFFFFFF)
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        mixed *= multiplier
        mixed ^= mixed >> 15
    return mixed.bitwise_and_(0xFFFF).float().div_(0x10000)


def spread_sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """A view of about `count` evenly spread elements, the very last among them."""
    sample = tensor
    for axis in sorted(range(tensor.dim()), key=lambda axis: -tensor.shape[axis]):
        if sample.numel() <= count:
            break
        extent = tensor.shape[axis]
        step = min(-(-sample.numel() // count), extent)
        sample = sample[(slice(None),) * axis + (slice((extent - 1) % step, None, step),)]
    return sample
