"""Invented episodes for the report's tests, written with the real records."""

import json
import random
import statistics
from datetime import UTC, datetime, timedelta

from kettle.records.analysis import Counters, Hint, KernelTime, Occupancy, Profile, Stall
from kettle.records.device import Device, Environment, Machine
from kettle.records.events import (
    Budget,
    EpisodeEnded,
    EpisodeStarted,
    FeedbackSent,
    ModelReplied,
    ProviderFailed,
    Reply,
    ToolCall,
    ToolFinished,
    ToolSpec,
    Usage,
)
from kettle.records.job import Problem, Settings
from kettle.records.job_record import Build, Failure, Spent
from kettle.records.result import Accuracy, Compilation, Launches, Memory, Result, Times, Timing
from kettle.records.roofline import Ceilings, Floor
from kettle.runs.folder import EPISODES_FOLDER, EVENTS_FILE

MACHINE = Machine(
    device=Device(kind="cuda", name="Example GPU 80GB", memory_bytes=80 * 2**30),
    versions={"kettle": "0.1.0", "torch": "2.11.0"},
    sandbox=("namespaces", "landlock"),
)
FLOOR = Floor(
    time_us=200,
    binds="memory",
    least_bytes=800_000_000,
    bytes_declared=True,
    operations=0,
    peak_tflops=50,
    ceilings=Ceilings(dram_gb_s=4000, fp32_tflops=50, launch_floor_us=1),
)
REFERENCE = """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return (2 * x).relu()
"""
FIRST = '''import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <torch/types.h>

// One thread for each element.
__global__ void twice_relu(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = fmaxf(2.0f * x[i], 0.0f);
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  twice_relu<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
  return y;
}
"""
extension = load_inline("twice", "torch::Tensor run(torch::Tensor);", SOURCE, functions=["run"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.run(x)
'''
SECOND = FIRST.replace("i < count", "i < n")
DIAGNOSTIC = 'solution.py:10: error: identifier "count" is undefined\n    if (i < count) y[i] = ...'


class Log:
    """Appends events on a clock of its own."""

    def __init__(self, run, folder="twice_relu", **start):
        self.path = run / EPISODES_FOLDER / folder / EVENTS_FILE
        self.path.parent.mkdir(parents=True)
        self.now = datetime(2026, 3, 1, 12, tzinfo=UTC)
        self.turn = 1
        defaults = {
            "episode_id": folder,
            "model": "openai/example",
            "problem": Problem(name=folder, source=REFERENCE, level=1, number=7, variant="plain"),
            "backend": "cuda",
            "settings": Settings(sizes=("large",)),
            "budget": Budget(),
            "machine": MACHINE,
            "tools": (ToolSpec(name="submit_kernel", description="Grade it.", parameters={}),),
            "system_prompt": "You write fast kernels.",
            "user_prompt": f"Make this faster.\n\n{REFERENCE}",
        }
        self.add(EpisodeStarted, **defaults | start)

    def add(self, kind, **fields):
        self.now += timedelta(seconds=fields.get("seconds", 0))
        with self.path.open("ab") as file:
            file.write(kind(at=self.now, **fields).model_dump_json().encode() + b"\n")

    def reply(self, *calls, seconds=4.0, cost_usd=None, **fields):
        fields.setdefault("usage", Usage(input_tokens=1000, output_tokens=200))
        reply = Reply(calls=calls, **fields)
        self.add(ModelReplied, turn=self.turn, seconds=seconds, reply=reply, cost_usd=cost_usd)

    def finish(self, name, text, *, ok=True, outcome=None, seconds=1.0, **more):
        fields = {"call_id": "call", "name": name, "ok": ok, "text": text, "outcome": outcome}
        self.add(ToolFinished, turn=self.turn, seconds=seconds, **fields | more)

    def use(self, name, source, text, *, reasoning="", **result):
        """A whole turn with one call."""
        self.reply(call(name, source), reasoning=reasoning)
        self.finish(name, text, **result)
        self.turn += 1

    def provider_failed(self, message, seconds=2.0, retry_in_s=None):
        fields = {"seconds": seconds, "message": message, "retry_in_s": retry_in_s}
        self.add(ProviderFailed, turn=self.turn, **fields)

    def feedback(self, text):
        self.add(FeedbackSent, turn=self.turn, text=text)

    def end(self, ending, message="", **fields):
        self.add(EpisodeEnded, ending=ending, message=message, **fields)

    def submit(self, result, source=SECOND):
        ok = result.verdict == "correct"
        self.use("submit_kernel", source, result.message, ok=ok, outcome=result, seconds=2.0)
        self.add(EpisodeEnded, ending="submitted", message="", result=result, solution=source)


def call(name, source):
    return ToolCall(id="call", name=name, arguments=json.dumps({"kernel_code": source}))


def times(median_us):
    draw = random.Random(0)
    samples = [median_us * (0.98 + 0.02 * draw.lognormvariate(0, 0.4)) for _ in range(200)]
    return Times(
        median_us=median_us,
        mean_us=statistics.mean(samples),
        std_us=statistics.stdev(samples),
        min_us=min(samples),
        samples=len(samples),
        call_us=median_us + 9,
        samples_us=samples,
    )


def correct(solution_us=250.0, reference_us=1000.0, interval=(3.9, 4.1), **fields):
    timing = Timing(
        method="cupti_held",
        speedup=reference_us / solution_us,
        speedup_ci=interval,
        sol=FLOOR.time_us / solution_us,
        floor=FLOOR,
        solution=times(solution_us),
        reference=times(reference_us),
    )
    defaults = {
        "message": "All 12 trials matched the reference.",
        "timing": timing,
        "classic_pass": True,
        "accuracy": Accuracy(
            trials_passed=12,
            trials_run=12,
            max_abs_error=4.8e-7,
            mean_abs_error=3.1e-8,
            max_rel_error=1.2e-7,
        ),
        "build": Build(path="cached", seconds=0.1),
        "memory": Memory(solution_bytes=2**27, reference_bytes=2**28),
        "launches": Launches(solution=1, reference=2, own_time_share=1.0),
        "environment": Environment(**dict(MACHINE), precision="fp32", sizes=("large",), seed=41),
    }
    return Result(verdict="correct", reason=None, **defaults | fields)


def faster(speedup, method="cupti_held", timing=None, **fields):
    """A pass with this speedup. `timing` changes other fields of its timing."""
    result = correct(1000 / speedup, 1000, (speedup * 0.99, speedup * 1.01), **fields)
    changes = {"speedup": speedup, "method": method, **(timing or {})}
    return result.model_copy(update={"timing": result.timing.model_copy(update=changes)})


def sample(run, problem, outcome, *, cost_usd=None, **start):
    """A one-reply episode. Its outcome is a result, an ending, or None for no end."""
    number = len(list(run.glob(f"{EPISODES_FOLDER}/*/")))
    if isinstance(problem, str):
        problem = Problem(name=problem, source=REFERENCE)
    log = Log(run, f"episode-{number}", problem=problem, **start)
    log.reply(cost_usd=cost_usd)
    if isinstance(outcome, Result):
        log.end("submitted", result=outcome, solution=f"{SECOND}# episode {number}\n")
    elif outcome:
        log.end(outcome)
    return log


def failed(verdict="rejected", reason="output_reused", message="Two calls returned one buffer."):
    return Result(verdict=verdict, reason=reason, message=message)


def whole_episode(run, folder="twice_relu", **start):
    """A failed compile, a provider error, the fix, a check, a profile and a submission."""
    log = Log(run, folder, **start)
    failure = Failure(verdict="compile_error", reason="build_failed", message=DIAGNOSTIC)
    broken = Compilation(failure=failure, build=Build(path="fast", seconds=1.5))
    thought = "Both operators read each element once, so one pass can do the two. " * 20
    log.use(
        "compile_kernel", FIRST, DIAGNOSTIC, ok=False, outcome=broken, seconds=2, reasoning=thought
    )
    log.provider_failed("HTTP 503: overloaded", retry_in_s=1)
    built = Compilation(build=Build(path="fast", seconds=4.5))
    log.use("compile_kernel", SECOND, "It builds.", outcome=built, seconds=5, reasoning="It is n.")
    log.use("run_correctness", SECOND, "12 of 12 trials passed.", outcome=correct(timing=None))
    kernels = (
        KernelTime(
            name="twice_relu(float const*, float*, int)",
            own=True,
            launches=1,
            time_us=225,
            occupancy=Occupancy(theoretical=0.75, limited_by="registers"),
            counters=Counters(achieved_occupancy=0.6, stalls=(Stall(reason="wait", share=0.4),)),
        ),
        KernelTime(name="at::native::fill<float>", own=False, launches=2, time_us=25),
    )
    hints = (Hint(code="narrow_loads", advice="Load more at a time.", evidence="4 bytes each."),)
    spent = Spent(queue_s=0.25, device_s=0.5)
    profile = Profile(method="cupti_held", time_us=252, kernels=kernels, hints=hints, spent=spent)
    log.reply(call("profile_kernel", SECOND))
    log.finish("profile_kernel", "One call takes 252 μs.", outcome=profile)
    log.feedback("Six turns are left.")
    log.turn += 1
    log.submit(correct())
    return log
