"""The device's measured ceilings, and the least time that they leave for a problem."""

import contextlib

from pydantic import ValidationError

from kettle.common.cache import Cache, make_key
from kettle.common.errors import MachineError
from kettle.judge.context import Host, Notes
from kettle.judge.draws import Draw
from kettle.judge.workers.blame import what_happened
from kettle.judge.workers.handle import Fault, Setup
from kettle.judge.workers.pool import WorkerPool
from kettle.records.device import Machine
from kettle.records.job import Limits, Settings
from kettle.records.roofline import Ceilings, Floor
from kettle.wire import protocol

_FILE = "ceilings.json"
_HALF_TYPES = {"float16", "bfloat16"}


def known_ceilings(cache: Cache, machine: Machine) -> Ceilings | None:
    if entry := cache.find(_key(machine)):
        with contextlib.suppress(OSError, ValidationError):  # cleared meanwhile
            return Ceilings.model_validate_json((entry / _FILE).read_bytes())
    return None


def measure_ceilings(host: Host, workers: WorkerPool, notes: Notes) -> Ceilings:
    """Once for each kind of device. Call it before a user's code runs, which could spoil it."""
    if known := known_ceilings(host.cache, host.machine):
        return known
    notes.progress("Measuring the device's ceilings, once")
    worker = workers.take(Setup())
    try:
        worker.ready()
        with workers.lock.held():
            ceilings = worker.ask(protocol.MeasureCeilings(), protocol.Measured).ceilings
        (worker.scratch / _FILE).write_text(ceilings.model_dump_json())
        host.cache.publish(_key(host.machine), [worker.scratch / _FILE])
    except (Fault, OSError) as error:
        cause = what_happened(error, Limits()) if isinstance(error, Fault) else error
        raise MachineError(f"The device's ceilings could not be measured: {cause}") from error
    finally:
        worker.close()
    return ceilings


def try_measuring_ceilings(host: Host, workers: WorkerPool, notes: Notes) -> None:
    """For a job that can do without a floor."""
    try:
        measure_ceilings(host, workers, notes)
    except MachineError as error:
        notes.progress(str(error))
        notes.flags.add("no_ceilings")


def floor_of(host: Host, settings: Settings, draw: Draw, survey: protocol.Surveyed) -> Floor | None:
    """None without ceilings, and for several ranks, whose links have no measured one."""
    ceilings = known_ceilings(host.cache, host.machine)
    if ceilings is None or settings.world_size > 1:
        return None
    peak_tflops = ceilings.fp32_tflops
    if _HALF_TYPES.intersection(survey.float_types):
        peak_tflops = ceilings.half_tflops or peak_tflops
    elif settings.precision == "tf32":
        peak_tflops = ceilings.tf32_tflops or peak_tflops
    least_bytes = draw.least_bytes or draw.inputs.nbytes + survey.other_bytes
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


def _key(machine: Machine) -> str:
    return make_key("ceilings", machine.device, machine.versions)
