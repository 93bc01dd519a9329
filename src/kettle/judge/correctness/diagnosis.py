"""Saying what is wrong with an output, in a way that points at the bug."""

import math
from dataclasses import dataclass

import torch

from kettle.judge.correctness.compare import Errors, Expected
from kettle.wire.elements import bits
from kettle.wire.protocol import POISON_BYTE

_SAMPLES_PER_CHUNK = 1024
_SLIGHTLY_OFF = 0.03
_WIDESPREAD = 0.001  # rounding is everywhere; a few elements that are off have another cause


@dataclass(frozen=True)
class Mismatch:
    wrong_share: float
    text: str


@dataclass
class _Wrong:
    count: int = 0
    first_index: int = 0
    first_column: int = 2**62
    worst_index: int = 0
    worst_error: float = -1


def diagnose(
    expected: Expected, actual: torch.Tensor, sensitivity: torch.Tensor | None, errors: Errors
) -> Mismatch:
    shape = expected.target.shape
    columns = shape[-1] if shape else 1
    only_on_average = errors.worst <= expected.bounds.worst and not errors.non_finite
    wrong, offset = _Wrong(), 0
    given, wanted = [], []
    for piece in expected.pieces(actual, sensitivity):
        relative = torch.where(piece.distance == 0, 0, piece.distance / piece.size)
        relative.nan_to_num_(math.inf, math.inf)
        if only_on_average:
            places = (piece.distance > expected.bounds.rms * expected.scale).nonzero().flatten()
        else:
            places = (relative > expected.bounds.worst).nonzero().flatten()
        if len(places):
            wrong.first_index = wrong.first_index if wrong.count else offset + int(places[0])
            wrong.count += len(places)
            wrong.first_column = min(wrong.first_column, int(((places + offset) % columns).min()))
            if (error := float(relative.max())) > wrong.worst_error:
                wrong.worst_error, wrong.worst_index = error, offset + int(relative.argmax())
            sample = places[:: -(-len(places) // _SAMPLES_PER_CHUNK)]
            given.append(bits(piece.actual)[sample].view(piece.actual.dtype).cpu())
            wanted.append(piece.target[sample].double().cpu())
        offset += len(relative)

    total = expected.target.numel()
    flat_actual = torch.view_as_real(actual) if actual.is_complex() else actual
    got, want = (t.reshape(-1)[wrong.worst_index].item() for t in (flat_actual, expected.target))
    sentences = [
        f"{wrong.count:,} of {total:,} elements ({_percent(wrong.count / total)}) are wrong.",
        f"The worst is at {index_in(shape, wrong.worst_index)}: "
        f"got {_number(got)}, expected {_number(want)}.",
    ]
    if not expected.exact and math.isfinite(errors.rms) and not errors.non_finite:
        sentences.append(
            f"Relative error: RMS {errors.rms:.1e} (allowed {expected.bounds.rms:.1e}), "
            f"worst {errors.worst:.1e} (allowed {expected.bounds.worst:.1e})."
        )
    if given:
        sentences += _value_pattern(
            torch.cat(given), torch.cat(wanted), expected, errors, wrong.count / total
        )
    sentences += _place_pattern(wrong, shape)
    return Mismatch(wrong.count / total, " ".join(sentences))


def _value_pattern(
    raw: torch.Tensor, wanted: torch.Tensor, expected: Expected, errors: Errors, share: float
) -> list[str]:
    given = raw.double()
    if bool((raw.view(torch.uint8) == POISON_BYTE).all()):
        return ["The wrong elements were never written."]
    if not given.isfinite().any():
        return ["The wrong elements are NaN or infinite: look for an overflow or unset memory."]
    if not given.any():
        return ["The wrong elements are all zero."]
    if len(given) > 3:
        ratios, offsets = given / wanted, given - wanted
        ratio, offset = float(ratios.nanmedian()), float(offsets.nanmedian())
        if bool(((ratios - ratio).abs() <= 0.02 * min(abs(ratio - 1), abs(ratio))).all()):
            return [f"They are off by a constant factor of {ratio:.5g}."]
        if bool(((offsets - offset).abs() <= 0.02 * abs(offset)).all()):
            return [f"They are off by a constant {offset:+.5g}."]
    is_widespread = share > _WIDESPREAD and not errors.non_finite
    if not expected.exact and errors.worst < _SLIGHTLY_OFF and is_widespread:
        return [
            "They are only slightly off, as from lower precision inside, or from an approximation "
            "such as tanh for the exact GELU."
        ]
    return []


def _place_pattern(wrong: _Wrong, shape: torch.Size) -> list[str]:
    total = shape.numel()
    tail = total - wrong.first_index
    if wrong.first_index >= total / 2 and wrong.count >= tail / 2:
        return [f"Only the tail is wrong, from {index_in(shape, wrong.first_index)} on."]
    if len(shape) > 1 and shape[-1] / 2 <= wrong.first_column < shape[-1] and wrong.count > 3:
        return [f"Only the tail of each row is wrong, from column {wrong.first_column} on."]
    return []


def index_in(shape: torch.Size, flat: int) -> list[int]:
    index = []
    for extent in reversed(shape):
        flat, position = divmod(flat, extent)
        index.append(position)
    return index[::-1]


def _number(value: float) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _percent(share: float) -> str:
    return f"{100 * share:.3g} %"
