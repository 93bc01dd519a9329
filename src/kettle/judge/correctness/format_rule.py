"""Another benchmark's own pass rule, on the outputs of one call. It never decides a verdict."""

import math
from collections.abc import Sequence

import torch

from kettle.judge.correctness.open_answers import format_complaint
from kettle.judge.draws import Draw
from kettle.judge.workers.reference import Reference
from kettle.records.formats import PassRule, RuleCheck
from kettle.wire.calls import outputs_in
from kettle.wire.elements import bits, chunks
from kettle.wire.tree import Values, dtype_name

_SMALLEST_SIZE = 1e-8


def check_rule(
    reference: Reference, draw: Draw, expected: Values, actual: Values, *, ties_open: bool
) -> RuleCheck | None:
    """Of what both returned. With `ties_open`, the choice among equals is left to kettle."""
    if (rule := reference.workload.rule) is None:
        return None
    if rule.by_checker:
        return RuleCheck(passed=format_complaint(reference, draw, actual) is None)
    pairs = zip(outputs_in(expected), outputs_in(actual), strict=True)
    judged = [pair for pair in pairs if pair[0].is_floating_point() or not ties_open]
    return combined([compare(rule, *pair) for pair in judged])


def combined(checks: Sequence[RuleCheck]) -> RuleCheck:
    def largest(errors: list[float | None]) -> float | None:
        return max((error for error in errors if error is not None), default=None)

    return RuleCheck(
        passed=all(check.passed for check in checks),
        max_abs_error=largest([check.max_abs_error for check in checks]),
        max_rel_error=largest([check.max_rel_error for check in checks]),
        has_nan=any(check.has_nan for check in checks),
        has_inf=any(check.has_inf for check in checks),
    )


def compare(rule: PassRule, expected: torch.Tensor, actual: torch.Tensor) -> RuleCheck:
    atol, rtol = rule.by_dtype.get(dtype_name(expected.dtype), (rule.atol, rule.rtol))
    counted = missed = 0
    worst = worst_share = largest_wanted = largest_given = 0.0
    for wanted, given in (map(_as_real, pair) for pair in chunks(expected, actual)):
        if rule.allow_negative_inf:
            kept = ~(wanted.isneginf() & given.isneginf())
            wanted, given = wanted[kept], given[kept]
        if not wanted.numel():
            continue
        error = (given - wanted).abs()
        if not error.isfinite().all():
            has_nan = bool(wanted.isnan().any() or given.isnan().any())
            return RuleCheck(passed=False, has_nan=has_nan, has_inf=not has_nan)
        size = (wanted if rule.size_of == "reference" else given).abs()
        bound = (rtol * size).clamp_min(atol) if rule.either else atol + rtol * size
        floor = _SMALLEST_SIZE if rule.either else max(atol, _SMALLEST_SIZE)
        tops = [t.max() for t in (error, error / size.clamp_min(floor), wanted.abs(), given.abs())]
        so_far = worst, worst_share, largest_wanted, largest_given
        worst, worst_share, largest_wanted, largest_given = map(
            max, so_far, torch.stack(tops).tolist()
        )
        counted, missed = counted + error.numel(), missed + int((error > bound).sum())
    passed = (
        (not missed or 1 - missed / counted >= rule.matched_ratio)
        and (rule.error_cap is None or worst <= rule.error_cap)
        and not (rule.refuses_zeros and largest_wanted and not largest_given)
    )
    share = worst_share if math.isfinite(worst_share) else None
    return RuleCheck(passed=passed, max_abs_error=worst, max_rel_error=share)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor).float()
    if tensor.dtype == torch.float4_e2m1fn_x2:
        return bits(tensor).float()
    return tensor.float() if tensor.is_floating_point() else tensor.double()
