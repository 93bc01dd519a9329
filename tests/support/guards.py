"""Guards for kernels that are plain PyTorch, made in this process as workers make them."""

import json

import torch

from kettle.authoring.export.dimensions import _with_dimensions
from kettle.authoring.export.ladder import Ladder
from kettle.authoring.export.verification import _put_together
from kettle.records.guard import Guard, OriginalFacts
from kettle.records.job import Workload
from kettle.standalone import Kernel
from kettle.worker.exporting.facts import tell_of_original
from kettle.worker.exporting.stand_in import tell_of_kernel


def _options(original, backward, varying=None):
    return json.dumps(
        {
            "name": None,
            "size": None,
            "device": "cpu",
            "precision": "fp32",
            "operator_work": 0,
            "budget": 2**16,
            "varying": varying,
            "sizes": "any",
            "graph": False,
            "backward": backward,
            "is_function": not isinstance(original, type),
            "guard": Guard(device="cpu", parameters=(), cases=()).model_dump(mode="json"),
        }
    )


def _told(original, get_inputs, backward=False, varying=None, **names):
    entry = "Model" if isinstance(original, type) else "run"
    problem = {entry: original, "get_inputs": get_inputs, "get_init_inputs": list, **names}
    tell_of_original(
        problem := problem | {"popcorn_pri": None}, _options(original, backward, varying)
    )
    with torch.no_grad():
        return problem["get_inputs"]()


def facts_of(original, get_inputs, **names):
    return OriginalFacts.model_validate_json(_told(original, get_inputs, **names)[0])


def kernel_for(original, entry, get_inputs, *, backward=False, weights="shared", **names):
    """As if the first dimension had passed from 1 to 64."""
    told = _told(original, get_inputs, backward, **names)
    teller = tell_of_kernel(entry, _options(original, backward))
    with torch.no_grad():
        answer = (teller() if isinstance(teller, type) else teller)(*told)
    found = _put_together(Workload(name=None, source=""), told[0], answer)
    ladders = [Ladder(group, 0, passed=[1, 64]) for group in found.original.groups[:1]]
    guard = Guard(
        device="cpu",
        weights=weights,
        backward_once=found.kernel.backward_once,
        parameters=found.original.parameters,
        classes=found.original.classes,
        cases=(_with_dimensions(found.case, ladders, []),),
    )
    return Kernel("kernel", guard.model_dump(mode="json"), entry, quiet=True)
