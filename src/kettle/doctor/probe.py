"""Run as a program, as torch may crash or hang: prints what torch finds, as one line of JSON."""

import importlib
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from kettle.backends.table import JITS


def fault_of(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Exception as error:  # noqa: BLE001 (whatever it is, it is the finding)
        return f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
    return None


def probe() -> dict[str, Any]:
    torch = importlib.import_module("torch")
    facts = {"version": str(torch.__version__), "cuda": torch.version.cuda}
    if torch.version.cuda:
        facts["gpu_fault"] = fault_of(lambda: torch.ones(1, device="cuda").add(1).item())
        facts["bindings_fault"] = fault_of(lambda: importlib.import_module("cuda.bindings.driver"))
        if not facts["gpu_fault"]:
            facts["capability"] = "{}{}".format(*torch.cuda.get_device_capability())
            cupti = importlib.import_module("kettle.worker.clocks.cupti")
            facts["cupti_fault"] = fault_of(lambda: _KEPT.append(cupti.Cupti()))
    usable = (jit for jit in JITS if jit.interpreter or "capability" in facts)
    facts["jit_faults"] = {
        jit.package: fault_of(partial(importlib.import_module, jit.package)) for jit in usable
    }
    return facts


_KEPT: list[object] = []  # CUPTI holds the callbacks until the process ends

if __name__ == "__main__":
    print(f"\n{json.dumps(probe())}", flush=True)
    os._exit(0)  # unloading torch takes a second
