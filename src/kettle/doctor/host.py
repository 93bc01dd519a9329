"""Confinement, folders, keys and extras."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kettle.agent.model import ModelConfig
from kettle.agent.providers.endpoint import find_endpoint
from kettle.agent.providers.table import APIS
from kettle.common.cache import Cache, default_cache_dir
from kettle.common.errors import MachineError, UsageError
from kettle.common.extras import has_extra, install_command
from kettle.common.units import size
from kettle.doctor.check import Check, lacking, ok
from kettle.executor.pool import require_confinement
from kettle.records.device import Machine

_LEAST_FREE_BYTES = 2 * 2**30  # each set of precompiled headers takes about a quarter of this
_LAYER_REMEDIES = {
    "namespaces": (
        "Allow user namespaces. Ubuntu 24.04: sudo sysctl "
        "kernel.apparmor_restrict_unprivileged_userns=0. Docker: --security-opt seccomp=unconfined "
        "--security-opt apparmor=unconfined --security-opt systempaths=unconfined."
    ),
    "landlock": "Use Linux 5.13 or later, with landlock in /sys/kernel/security/lsm.",
    "seccomp": "Use a kernel with CONFIG_SECCOMP_FILTER.",
    "rlimits": "Run kettle where a process may lower its own limits.",
}
_EXTRA_USES = {
    "cluster": "Dask clusters",
    "mcp": "kettle mcp",
    "rl": "kettle.KernelEnv",
    "serve": "kettle serve",
    "energy": "--energy",
}


def sandbox_checks(machine: Machine) -> Iterator[Check]:
    for layer in machine.sandbox:
        yield ok(layer, "This layer of the sandbox works.")
    for layer in machine.sandbox_missing:
        found = "This layer of the sandbox is refused, so solutions are only partly confined."
        yield lacking(layer, "warning", found, _LAYER_REMEDIES[layer])
    try:
        require_confinement(machine)
    except MachineError as error:
        cause = str(error).partition(". ")[0]
        found = f"{cause}. kettle serve and Dask workers then need --allow-unconfined."
        yield lacking("confinement", "warning", found, "Provide one of those layers.")


def folder_checks() -> Iterator[Check]:
    yield check_folder("cache", default_cache_dir(), "KETTLE_CACHE_DIR")
    scratch = Path(tempfile.gettempdir())
    if os.statvfs(scratch).f_flag & os.ST_NOEXEC:
        found = f"{scratch} is mounted noexec, so no kernel can be loaded from it."
        yield lacking("scratch", "failed", found, "Name another folder in TMPDIR.")
    else:
        yield check_folder("scratch", scratch, "TMPDIR")


def check_folder(name: str, folder: Path, variable: str) -> Check:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"probe")
        if name == "cache":
            Cache(folder).prepare()
    except MachineError as error:
        found, _, remedy = str(error).rpartition(". ")
        return lacking(name, "failed", f"{found}.", remedy)
    except OSError as error:
        found = f"Cannot write to {folder}: {error.strerror}."
        return lacking(name, "failed", found, f"Name another folder in {variable}.")
    free_bytes = shutil.disk_usage(folder).free
    used = f"{size(Cache(folder).size_bytes())} used, " if name == "cache" else ""
    found = f"{folder}, {used}{size(free_bytes)} free"
    if free_bytes < _LEAST_FREE_BYTES:
        remedy = f"Make room, as with kettle clear-cache, or name another folder in {variable}."
        return lacking(name, "warning", f"{found}: too little for builds.", remedy)
    return ok(name, found)


def key_checks() -> Iterator[Check]:
    """Nothing is sent anywhere, and no part of a key or a URL is shown."""
    for service in dict.fromkeys(api.service for api in APIS.values()):
        name = service.key_variable
        specs = " and ".join(f"{kind}/NAME" for kind, api in APIS.items() if api.service == service)
        has_key, has_url = (os.environ.get(v, "").strip() for v in (name, service.url_variable))
        if not has_key and not has_url:
            remedy = f"Set it to use {specs}. A server of your own may need only --base-url."
            yield lacking(name, "absent", "Not set.", remedy)
            continue
        try:
            find_endpoint(service, ModelConfig(spec=specs))
        except UsageError as error:
            yield lacking(name, "warning", str(error), "Set that variable again.")
        else:
            server = f" {service.url_variable} names the server." if has_url else ""
            yield ok(name, f"{'Set, and not tried' if has_key else 'Not set'}.{server}")


def extra_checks() -> Iterator[Check]:
    for extra, use in _EXTRA_USES.items():
        if has_extra(extra):
            yield ok(f"extra {extra}", f"For {use}.")
        else:
            found = f"Missing or too old. It is needed for {use}."
            yield lacking(f"extra {extra}", "absent", found, install_command(extra))
