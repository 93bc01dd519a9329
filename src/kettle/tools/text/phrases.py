"""The numbers and phrases that the text of every tool is made of."""

from kettle.records.job_record import BLAMELESS, Failure, TimingMethod

MAX_MESSAGE_CHARS = 6000
METHODS: dict[TimingMethod, str] = {
    "cupti_held": "device time",
    "cupti_unheld": "device time with host gaps, as the code waits for the device",
    "cuda_events": "CUDA events, which include launch overhead",
    "wall_clock": "wall clock",
}


def format_time(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= size:
            return f"{figures(microseconds / size)} {unit}"
    return f"{figures(microseconds)} μs"


def format_speedup(ratio: float) -> str:
    return f"{figures(ratio)}×"


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} B"


def describe_failure(failure: Failure) -> str:
    blame = " This is not the solution's fault." if failure.verdict in BLAMELESS else ""
    message = clip(failure.message, MAX_MESSAGE_CHARS)
    return f"{failure.verdict} ({failure.reason}):{blame} {message}"


def figures(value: float) -> str:
    """At least three significant figures, so that nothing small reads as zero."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def clip(message: str, limit: int) -> str:
    return message if len(message) <= limit else f"{message[:limit]} [cut]"
