"""The device's measured ceilings, and the least time that they leave for a problem."""

import contextlib
import tempfile
import time
from pathlib import Path

from pydantic import ValidationError

from kettle.common.cache import Cache, make_key
from kettle.common.errors import MachineError
from kettle.judge.context import Host, Notes
from kettle.judge.device_lock import without_builds
from kettle.judge.draws import Draw
from kettle.judge.workers.blame import what_happened
from kettle.judge.workers.handle import Fault, Setup
from kettle.judge.workers.pool import WorkerPool
from kettle.records.device import Machine
from kettle.records.job import Limits, Settings
from kettle.records.roofline import Ceilings, Floor
from kettle.wire import protocol, replies

_FILE = "ceilings.json"
_HALF_TYPES = {"float16", "bfloat16"}
# Not all load can be seen, such as a neighbour's on the memory bus, so even quiet ones are retried.
_QUIET_FOR_S, _DISTURBED_FOR_S = 86_400, 60


def known_ceilings(cache: Cache, machine: Machine) -> Ceilings | None:
    """Only undisturbed ones."""
    stored, _ = _stored(cache, machine)
    return None if stored is None or stored.disturbed else stored


def keep_ceilings(cache: Cache, machine: Machine, measured: Ceilings) -> Ceilings:
    """Adds a run of the ceilings' own benchmark to those before it. A solution's time never is."""
    stored, _ = _stored(cache, machine)
    best = stored.raised_by(measured) if stored else measured
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, _FILE)).write_text(best.model_dump_json())
        cache.publish(_key(machine), [file], replace=True)
    return best


def measure_ceilings(host: Host, workers: WorkerPool, notes: Notes) -> Ceilings:
    """If they are due. Call it before a user's code runs, which could spoil it."""
    stored, is_due = _stored(host.cache, host.machine)
    if stored and not is_due:
        return stored
    notes.progress("Measuring the device's ceilings")
    worker = workers.take(Setup())
    try:
        worker.ready()
        with contextlib.nullcontext() if workers.on_gpu else without_builds(), workers.lock.held():
            stored, is_due = _stored(host.cache, host.machine)
            if stored and not is_due:  # another judge was first
                return stored
            measured = worker.ask(protocol.MeasureCeilings(), replies.Measured).ceilings
            return keep_ceilings(host.cache, host.machine, measured)
    except (Fault, OSError) as error:
        cause = what_happened(error, Limits()) if isinstance(error, Fault) else error
        raise MachineError(f"The device's ceilings could not be measured: {cause}") from error
    finally:
        worker.close()


def try_measuring_ceilings(host: Host, workers: WorkerPool, notes: Notes) -> None:
    """For a job that can do without a floor."""
    try:
        if measure_ceilings(host, workers, notes).disturbed:
            notes.progress("The machine was too busy to measure its ceilings")
    except MachineError as error:
        notes.progress(str(error))
    if known_ceilings(host.cache, host.machine) is None:
        notes.flags.add("no_ceilings")


def floor_of(host: Host, settings: Settings, draw: Draw, survey: replies.Surveyed) -> Floor | None:
    """None without ceilings, and for several ranks, whose links have no measured one."""
    ceilings = known_ceilings(host.cache, host.machine)
    if ceilings is None or settings.world_size > 1:
        return None
    peak_tflops = ceilings.fp32_tflops
    if _HALF_TYPES.intersection(survey.float_types):
        peak_tflops = ceilings.half_tflops or peak_tflops
    elif settings.precision == "tf32":
        peak_tflops = ceilings.tf32_tflops or peak_tflops
    least_bytes = draw.least_bytes or draw.read_bytes + survey.other_bytes
    times_us = {
        "launch": ceilings.launch_floor_us,
        "memory": least_bytes / ceilings.dram_gb_s / 1e3,
        "compute": survey.operations / peak_tflops / 1e6,
    }
    return Floor.model_validate(
        {
            "time_us": max(times_us.values()),
            "binds": max(times_us, key=times_us.__getitem__),
            "least_bytes": least_bytes,
            "bytes_declared": bool(draw.least_bytes),
            "operations": survey.operations,
            "peak_tflops": peak_tflops,
            "ceilings": ceilings,
        }
    )


def _stored(cache: Cache, machine: Machine) -> tuple[Ceilings | None, bool]:
    """The best so far, and whether it is time to measure again."""
    if entry := cache.find(_key(machine)):
        with contextlib.suppress(OSError, ValidationError):  # cleared meanwhile
            stored = Ceilings.model_validate_json((entry / _FILE).read_bytes())
            age_s = time.time() - (entry / _FILE).stat().st_mtime
            return stored, age_s > (_DISTURBED_FOR_S if stored.disturbed else _QUIET_FOR_S)
    return None, True


def _key(machine: Machine) -> str:
    return make_key("best ceilings", machine.device, machine.versions)
