"""Whether the solution's own code did some of the work, and in which language."""

from collections.abc import Iterable, Mapping, Sequence

from kettle.backends.table import BACKENDS
from kettle.records.job_record import JobFailed
from kettle.wire.replies import LAYOUT_COPY, OperatorUse, Trace

Operators = Mapping[str, OperatorUse]


def check_own_work(trace: Trace, reference_operators: Operators, build_error: str | None) -> None:
    if not any(work.own for work in trace.work):
        message = (
            "The solution ran no code of its own: no kernel from an extension, nor in Triton or "
            "another language. PyTorch's operators and torch.compile's output do not count."
        )
        if build_error:
            message += f"\nA build failed, and the solution caught the error:\n{build_error}"
        raise JobFailed("rejected", "no_own_code", message)
    if reference_operators.keys() - {LAYOUT_COPY} and all(
        _is_kept(trace.operators.get(name), use) for name, use in reference_operators.items()
    ):
        message = (
            "The solution still calls each of the reference's operators as often as the reference "
            f"does ({_names(reference_operators)}), so its own code replaces none of them."
        )
        raise JobFailed("rejected", "nothing_replaced", message)


def check_strict(trace: Trace) -> None:
    if used := trace.operators.keys() - {LAYOUT_COPY}:
        message = (
            f"The solution calls {_names(used)}; the strict setting forbids PyTorch's operators, "
            "in any thread."
        )
        raise JobFailed("rejected", "library_forbidden", message)


def check_result_used(traces: Sequence[Trace], steady: Trace) -> None:
    """One call is enough: a kernel that works in place may leave some inputs as they are."""
    if not any(trace.result_used for trace in traces):
        own = _names(work.name[:80] for work in steady.work if work.own)
        message = (
            f"The solution runs {own}, but on none of the {len(traces)} draws did anything that it "
            f"wrote reach an output. PyTorch ({_names(steady.operators) or 'a copy'}) made all of "
            "the answer. Return your kernel's result, or compute the outputs from it."
        )
        raise JobFailed("rejected", "no_own_code", message)


def check_backend(trace: Trace, asked: str | None) -> None:
    if asked and (others := [n for n in BACKENDS if n in trace.backends and n != asked]):
        message = (
            f"The task asks for {BACKENDS[asked].language}, but the solution runs code in "
            f"{' and '.join(BACKENDS[name].language for name in others)}. "
            f"{BACKENDS[asked].instruction}"
        )
        raise JobFailed("rejected", "wrong_backend", message)


def has_nothing_to_do(trace: Trace) -> bool:
    """An empty input alone does not say so: it may be a cache that holds nothing yet."""
    idle = not any(use.elements for use in trace.operators.values())
    return trace.empty_input and (idle or trace.empty_outputs)


def own_time_share(trace: Trace) -> float | None:
    total_us = sum(work.time_us for work in trace.work)
    return sum(work.time_us for work in trace.work if work.own) / total_us if total_us else None


def _is_kept(ours: OperatorUse | None, theirs: OperatorUse) -> bool:
    # Summing a kernel's partial sums is one call too, but on a small part of the data.
    return ours is not None and ours.calls >= theirs.calls and 4 * ours.elements > theirs.elements


def _names(operators: Iterable[str]) -> str:
    return ", ".join(sorted(operators)[:12])
