"""What a Dask worker tells its scheduler, and how a job asks for it."""

import functools
import hashlib
import json
from importlib import metadata

from pydantic import TypeAdapter

from kettle.records.base import Record
from kettle.records.device import Machine
from kettle.records.job import Job
from kettle.records.result import Outcome

# Keys in a worker's start-up information. The version is apart, so that any release can read it.
VERSION_KEY, OFFERS_KEY = "kettle-version", "kettle-offers"


class Offer(Record):
    """A worker's devices of one kind."""

    machine: Machine
    devices: int
    jobs: int

    def resources(self) -> dict[str, float]:
        return {_resource(self.machine, n): self.jobs for n in range(1, self.devices + 1)}


class WorkerOffers(Record):
    offers: tuple[Offer, ...] = ()
    fault: str | None = None  # why there are none


def devices_needed(machine: Machine, world_size: int) -> int:
    return world_size if machine.device.kind == "cuda" else 1


def resources_needed(machine: Machine, world_size: int) -> dict[str, float]:
    """One place on that kind of device, at a worker that has enough of them."""
    return {_resource(machine, n): 1 for n in (1, devices_needed(machine, world_size))}


@functools.cache
def outcomes() -> TypeAdapter[Outcome]:
    return TypeAdapter(Outcome)


@functools.cache
def version() -> str:
    """The release, and a digest of the records, which also change between releases."""
    release = next((found.version for found in metadata.distributions(name="kettle")), "source")
    schemas = [Job.model_json_schema(), WorkerOffers.model_json_schema(), outcomes().json_schema()]
    # Names alone, as the rest of a schema depends on pydantic's version.
    records = [record for schema in schemas for record in (schema, *schema["$defs"].values())]
    fields = sorted(sorted(record.get("properties", ())) for record in records)
    return f"{release}+{hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:8]}"


def _resource(machine: Machine, devices: int) -> str:
    return f"{devices} x {machine.device.name} (kettle {version()})"
