"""All of the checks. One that breaks is a finding, and does not stop the others."""

import asyncio
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from kettle.backends.example_job import example_job
from kettle.backends.table import BACKENDS
from kettle.common.errors import MachineError
from kettle.doctor import host
from kettle.doctor.check import Check, lacking, ok
from kettle.executor.grader import Grader
from kettle.executor.host import require_supported_system, select_device
from kettle.records.base import Record
from kettle.records.device import Machine
from kettle.records.job import Job, Problem
from kettle.records.result import Result
from kettle.records.roofline import Roofline

_SMALLEST_PROBLEM = Problem(
    name="doctor",
    source="import torch\nModel = torch.nn.ReLU\nget_inputs = lambda: [torch.randn(8)]\n"
    "get_init_inputs = list\n",
)


class Findings(Record):
    format_version: Literal[1] = 1
    checks: tuple[Check, ...]
    machine: Machine | None = None  # None: no judge could start


def examine(device: str) -> Findings:
    select_device(device)  # refuses a bad name
    try:
        require_supported_system()
    except MachineError as error:
        system = lacking("system", "failed", str(error), "Use Linux, or WSL2 on Windows.")
        return Findings(checks=(system, *_guarded("keys", host.key_checks)))
    from kettle.doctor.software import software_checks  # its imports need Linux

    machines: list[Machine] = []
    with ThreadPoolExecutor(1) as pool:
        software = pool.submit(_guarded, "software", lambda: software_checks(device))
        judge = _guarded("judge", lambda: _try_judge(device, machines, software.result))
    checks = (
        *software.result(),
        *judge,
        *_guarded("folders", host.folder_checks),
        *_guarded("keys", host.key_checks),
        *_guarded("extras", host.extra_checks),
    )
    return Findings(checks=checks, machine=machines[-1] if machines else None)


def _try_judge(
    device: str, machines: list[Machine], wait_for_others: Callable[[], object]
) -> Iterator[Check]:
    """Have a confined worker run a problem. What is learnt of the machine goes to `machines`."""
    from kettle.executor.local import LocalExecutor, SandboxWarning

    remedy = "Mend what else has failed, and run this again."
    quiet = warnings.catch_warnings(action="ignore", category=SandboxWarning)
    with quiet, LocalExecutor(device) as executor:
        try:
            machines.append(asyncio.run(executor.machine()))
        except MachineError as error:
            cause = str(error).strip().splitlines()[-1]
            yield lacking("judge", "failed", f"It cannot start. {cause}", remedy)
            return
        wait_for_others()  # they would disturb the measuring of the ceilings
        job = Job(task="roofline", problem=_SMALLEST_PROBLEM)
        roofline = asyncio.run(Grader(executor).run(job, Roofline))
        examples = [] if roofline.failure else list(_try_examples(Grader(executor), machines[0]))
    machines.append(machines[0].model_copy(update={"ceilings": roofline.ceilings}))
    if roofline.failure:
        yield lacking("judge", "failed", roofline.failure.message, remedy)
    else:
        yield ok("judge", f"A confined worker ran on {machines[0].device.name}.")
    yield from examples
    yield from host.sandbox_checks(machines[0])


def _try_examples(grader: Grader, machine: Machine) -> Iterator[Check]:
    """Grade each backend's example, which takes all that a model's solution will need."""
    for backend in BACKENDS.values():
        installed = backend.jit is None or backend.jit.package in machine.versions
        if not (installed and backend.runs_on(machine.device.kind)):
            continue
        name = f"{backend.name} example"
        result = asyncio.run(grader.run(example_job(backend, "evaluate", warms=True), Result))
        if result.failure:
            cause = " ".join(result.failure.message.split("`kettle doctor`.")[-1].split())
            remedy = "Mend what else has failed here, or else what this message names."
            if "libstdc++" in cause:
                remedy = "Put the compiler's lib folder in LD_LIBRARY_PATH, or use its own Python."
            yield lacking(name, "failed", cause, remedy)
        elif reason := result.build.fallback_reason:
            found = f"It is correct, but took the slow stock build because of {reason}"
            yield lacking(name, "warning", found, "Use a g++ that nvcc and torch support.")
        else:
            yield ok(name, "It ran in the sandbox, and is correct.")


def _guarded(name: str, checks: Callable[[], Iterable[Check]]) -> list[Check]:
    done: list[Check] = []
    try:
        done.extend(checks())
    except Exception as error:  # noqa: BLE001 (the doctor is called when things are broken)
        found = f"The check itself failed: {type(error).__name__}: {error}"
        done.append(lacking(name, "failed", found, "Mend that, or install kettle again."))
    return done
