"""Turning a worker's fault into a verdict against the right party."""

import re
import shutil
import signal
import tempfile

import torch

from kettle.judge.workers.handle import Fault
from kettle.records.job import MIB, Limits
from kettle.records.job_record import FailedVerdict, JobFailed
from kettle.sandbox.launch import Ended
from kettle.sandbox.sandbox import memory_limit_bytes

_NEARLY_FULL_BYTES = 64 * MIB
_OUTPUT_TAIL = 600
_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "bytes": 1}
_LOADING_REASONS = {"syntax": "syntax_error", "missing_class": "no_model_new"}


def blame_reference(fault: Fault, doing: str, limits: Limits) -> JobFailed:
    cause = fault.raised.cause if fault.raised else None
    text = what_happened(fault, limits)
    if cause == "memory" or _killed_for_memory(fault.ended):
        message = f"This machine has too little memory for the problem, {doing}: {text}"
        return JobFailed("harness_error", "out_of_memory", message)
    if cause == "disk":
        return JobFailed("harness_error", "disk_full", f"The disk is full: {text}")
    reason = "reference_timed_out" if fault.timed_out else "reference_failed"
    return JobFailed("problem_error", reason, f"The problem's own code failed {doing}: {text}")


def blame_solution(fault: Fault, doing: str, limits: Limits, *, loading: bool) -> JobFailed:
    message = f"The solution failed {doing}: {what_happened(fault, limits)}"
    verdict: FailedVerdict = "compile_error" if loading else "runtime_error"
    if fault.timed_out:
        return JobFailed("timeout", "run_time_limit", message)
    if fault.bad_message is not None:
        return JobFailed("runtime_error", "bad_message", message)
    if fault.ended is not None:
        if fault.ended.host_out_of_memory:
            return JobFailed(
                "harness_error", "out_of_memory", f"The host ran out of memory. {message}"
            )
        if fault.ended.limit:
            return JobFailed("runtime_error", f"{fault.ended.limit}_limit", message)
        return JobFailed(verdict, "crashed" if fault.ended.status < 0 else "exited", message)
    assert fault.raised is not None
    cause = fault.raised.cause
    if cause == "build":
        return JobFailed("compile_error", "build_failed", fault.raised.text)
    if cause == "disk" and shutil.disk_usage(tempfile.gettempdir()).free < _NEARLY_FULL_BYTES:
        return JobFailed("harness_error", "disk_full", f"The disk is full. {message}")
    if cause == "large_file":
        return JobFailed("runtime_error", "scratch_limit", message)
    if cause == "memory":
        if _others_took_the_memory(fault.raised.text):
            return JobFailed("harness_error", "out_of_memory", f"The GPU is too full. {message}")
        return JobFailed("runtime_error", "out_of_memory", message)
    if not fault.raised.device_usable:
        advice = "A kernel went wrong on the GPU, most often by an index out of bounds."
        return JobFailed("runtime_error", "device_fault", f"{message}\n{advice}")
    if loading:
        return JobFailed(verdict, _LOADING_REASONS.get(cause, "load_failed"), message)
    return JobFailed(verdict, "exception", message)


def describe_limit(limit: str, limits: Limits) -> str:
    amount, setting = {
        "memory": (f"{memory_limit_bytes(limits) / MIB:,.0f} MiB of host memory", "memory_bytes"),
        "processes": (f"{limits.processes} processes", "processes"),
        "scratch": (f"{limits.scratch_bytes / MIB:,.4g} MiB of files", "scratch_bytes"),
        "output": (f"{limits.output_bytes / MIB:,.4g} MiB of printed output", "output_bytes"),
        "time": (f"{limits.build_s:g} s of building", "build_s"),
    }[limit]
    return f"the limit of {amount} ({setting})"


def what_happened(fault: Fault, limits: Limits) -> str:
    ranks = f"rank{'s' * (len(fault.ranks) > 1)} {', '.join(map(str, fault.ranks))}"
    if fault.raised is not None:
        if fault.raised.cause == "large_file":
            return f"it passed {describe_limit('scratch', limits)}."
        return f"on {ranks}, {fault.raised.text}" if fault.ranks else fault.raised.text
    if fault.bad_message is not None:
        return f"its process sent the judge an invalid message: {fault.bad_message}."
    assert fault.ended is not None
    status = fault.ended.status
    if fault.ended.limit:
        return f"it passed {describe_limit(fault.ended.limit, limits)}."
    if fault.timed_out:
        summary = f"it passed the limit of {limits.run_s:g} s of running time (--timeout)."
        if fault.ranks:
            summary += f" No answer came from {ranks}. All ranks must make the same collectives."
    elif status < 0:
        summary = f"its process was ended by signal {-status} ({signal.strsignal(-status)})."
    else:
        summary = f"its process exited with status {status} before it answered."
    output = fault.ended.output.strip()[-_OUTPUT_TAIL:]
    return f"{summary} Its last output:\n{output}" if output else summary


def _killed_for_memory(ended: Ended | None) -> bool:
    return ended is not None and (ended.limit == "memory" or ended.host_out_of_memory)


def _others_took_the_memory(text: str) -> bool:
    """Whether a request of a reasonable size failed on a GPU that is mostly taken by others.

    The failed worker has given its cache back by now, so what is still in use is not its own.
    """
    if not torch.cuda.is_initialized():
        return False
    free, total = torch.cuda.mem_get_info()
    wanted = re.search(r"Tried to allocate ([0-9]{1,15}(?:\.[0-9]+)?) (KiB|MiB|GiB|bytes)", text)
    own = re.search(r"allocated memory ([0-9]{1,15}(?:\.[0-9]+)?) (KiB|MiB|GiB|bytes)", text)
    needed = sum(float(match[1]) * _UNITS[match[2]] for match in (wanted, own) if match)
    return free < total / 2 and needed < total / 2
