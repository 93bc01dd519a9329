"""The phrases that the text of several tools is made of."""

import re

from kettle.records.job_record import BLAMELESS, Failure, TimingMethod

MAX_MESSAGE_CHARS = 6000
_NAMESPACES = re.compile(r"^void |\b(?:at::native|at|c10)::|\(anonymous namespace\)::")
METHODS: dict[TimingMethod, str] = {
    "cupti_held": "device time",
    "cupti_unheld": "device time with host gaps, as the code waits for the device",
    "cuda_events": "CUDA events, which include launch overhead",
    "wall_clock": "wall clock",
}
FLOORS = {
    "memory": "memory bandwidth",
    "compute": "the peak arithmetic rate",
    "launch": "the cost of a launch",
}


def describe_failure(failure: Failure) -> str:
    blame = " This is not the solution's fault." if failure.verdict in BLAMELESS else ""
    message = clip(failure.message, MAX_MESSAGE_CHARS)
    return f"{failure.verdict} ({failure.reason}):{blame} {message}"


def kernel_name(demangled: str, limit: int = 100) -> str:
    """Without the namespaces that would fill the limit, and tell nothing."""
    return clip(_NAMESPACES.sub("", demangled), limit)


def clip(message: str, limit: int) -> str:
    return message if len(message) <= limit else f"{message[:limit]} [cut]"
