"""How an episode came out, in a word and in a sentence."""

from dataclasses import dataclass
from typing import Literal

from kettle.common import units
from kettle.records.events import RESUMABLE, Ending, EpisodeEnded
from kettle.records.job_record import BLAMELESS, FailedVerdict, TimingMethod
from kettle.records.result import Result

# Only the first two say anything about the model.
Standing = Literal["correct", "failed", "blameless", "unfinished"]

SIGNS: dict[Standing, str] = {"correct": "✓", "failed": "✕", "blameless": "!", "unfinished": "…"}
METHODS: dict[TimingMethod, str] = {
    "cupti_held": "device time (CUPTI, stream held)",
    "cupti_unheld": "device time (CUPTI, stream not held)",
    "cuda_events": "CUDA events",
    "wall_clock": "wall clock",
}
_FAILURES: dict[FailedVerdict, str] = {
    "incorrect": "the kernel gave a wrong answer",
    "rejected": "the kernel broke a rule",
    "compile_error": "the kernel did not build or load",
    "runtime_error": "the kernel failed while it ran",
    "timeout": "the kernel ran out of time",
    "problem_error": "the problem itself is at fault",
    "harness_error": "kettle or the machine failed",
}
_ENDINGS: dict[Ending, tuple[Standing, str]] = {
    "submitted": ("blameless", "a kernel was submitted, but the log holds no result for it"),
    "out_of_turns": ("failed", "the model used all of its turns"),
    "out_of_tool_calls": ("failed", "the model used all of its tool calls"),
    "out_of_time": ("failed", "the episode ran out of time"),
    "out_of_context": ("failed", "the model's context filled up"),
    "out_of_tokens": ("failed", "the model used all of its tokens"),
    "out_of_money": ("failed", "the episode reached its cost limit"),
    "gave_up": ("failed", "the model stopped without submitting"),
    "provider_error": ("blameless", "the model's provider failed"),
    "machine_error": ("blameless", "the machine failed"),
    "problem_error": ("blameless", "the problem itself is at fault"),
    "interrupted": ("unfinished", "the episode was interrupted"),
}
_LABELS: dict[Standing, str] = {
    "failed": "Not submitted",
    "blameless": "No verdict",
    "unfinished": "Unfinished",
}


@dataclass(frozen=True)
class Headline:
    standing: Standing
    label: str
    sentence: str
    reason: str | None = None  # the stable code
    detail: str = ""


def headline(end: EpisodeEnded | None) -> Headline:
    if end is None:
        sentence = "Unfinished: the episode is still running, or was stopped before it could end."
        return Headline("unfinished", "Unfinished", sentence)
    # A kernel that was graded after a fault is not what the model would have ended with.
    if end.result is not None and (end.ending not in RESUMABLE or end.result.verdict in BLAMELESS):
        return _of_result(end.result)
    standing, why = _ENDINGS[end.ending]
    label = _LABELS[standing]
    return Headline(standing, label, f"{label}: {why}.", end.ending, end.message)


def without_model(spec: str) -> str | None:
    """What stood in for a language model, if anything did."""
    if spec.startswith("replay/"):
        return "recorded calls, run again"
    return "no language model" if spec in ("shipped", "files") else None


def comparison(interval: tuple[float, float]) -> Literal["faster", "slower", "cannot tell"]:
    """A difference counts only if the whole interval lies on one side of 1."""
    low, high = interval
    return "faster" if low > 1 else "slower" if high < 1 else "cannot tell"


def _of_result(result: Result) -> Headline:
    if result.verdict == "correct":
        return Headline("correct", "Correct", _pass_sentence(result), None, result.message)
    label = result.verdict.replace("_", " ").capitalize()
    standing: Standing = "blameless" if result.verdict in BLAMELESS else "failed"
    reason = (result.reason or "").replace("_", " ")
    aside = "" if reason == label.lower() else f" ({reason})"
    sentence = f"{label}: {_FAILURES[result.verdict]}{aside}."
    return Headline(standing, label, sentence, result.reason, result.message)


def _pass_sentence(result: Result) -> str:
    gain = result.gain
    if gain is None:
        if "untimed_interpreter" in result.flags:
            return "Correct in Triton's interpreter, which cannot be timed."
        return "Correct, and not timed."
    speedup = units.ratio(gain.speedup)
    sentence = {
        "faster": f"Correct, and {speedup} as fast as eager PyTorch.",
        "slower": f"Correct, but slower than eager PyTorch: {speedup} its speed.",
        "cannot tell": "Correct, at a speed that the timing cannot tell from eager PyTorch's.",
    }[comparison(gain.speedup_ci)]
    if (count := len(result.timings)) == 1:
        return sentence
    slower = sum(comparison(timing.speedup_ci) == "slower" for timing in result.timings)
    losses = f", and it is slower at {slower} of them" if slower else ""
    return f"{sentence} That is the geometric mean of {count} sizes{losses}."
