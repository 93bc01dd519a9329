"""Calling SOL-ExecBench's and flashinfer-bench's functions.

Each draw ends with a zeroed buffer for each output. Only a solution that takes destinations is
given those. As inputs they have guard bands, are new for each call, and take none of its time.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch

from kettle.problems.formats.format import Parts
from kettle.problems.formats.sol import DEFINITION, WORKLOADS, cases_in, definition_in
from kettle.wire import protocol
from kettle.worker.formats.adapter import Adapter, Constructor, Entry
from kettle.worker.formats.sol_inputs import Inputs, dtype_of
from kettle.worker.programs.program import NoState


def _parts(
    module: ModuleType, request: protocol.Load, device: torch.device, *, by_name: bool
) -> Parts:
    definition = definition_in(request.files[DEFINITION])
    case = cases_in(request.files[DEFINITION], request.files[WORKLOADS])[str(request.size)]
    inputs = Inputs(definition, case, module, request.blobs, device, by_name=by_name)
    count = len(definition.inputs)
    outputs = {name: dtype_of(output) for name, output in definition.outputs.items()}
    return Parts(
        reference=_constructor(Entry(module.run, takes_destinations=False), device),
        draw_arguments=lambda: [count, outputs],
        draw_inputs=lambda: [*inputs.draw(), *inputs.destinations()],
        fixed_inputs=inputs.fixed,
        scratch_inputs=range(count, count + len(outputs)),
    )


def _constructor(entry: Entry, device: torch.device) -> Constructor:
    function = entry.target

    def construct(count: int, outputs: Mapping[str, torch.dtype]) -> NoState:
        def fill(*arguments: Any) -> object:
            function(*arguments)
            return arguments[count] if len(outputs) == 1 else arguments[count:]

        def call(*arguments: Any) -> object:
            return _in_order(function(*arguments[:count]), outputs, device)

        takes_destinations = entry.takes_destinations
        if takes_destinations is None:
            takes_destinations = _required_arguments(function) == count + len(outputs)
        return NoState(fill if takes_destinations else call)

    return construct


def _required_arguments(function: Callable[..., object]) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # an extension's function has no signature
        return None
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def _in_order(returned: Any, outputs: Mapping[str, torch.dtype], device: torch.device) -> object:
    """One tensor or a tuple of them. What does not fit is left as it is, for the judge to name."""
    if isinstance(returned, dict):
        if not outputs.keys() <= returned.keys():
            return returned
        values = [returned[name] for name in outputs]
    else:
        values = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(values) != len(outputs):
        return returned
    for index, dtype in enumerate(outputs.values()):
        if isinstance(values[index], int | float):
            values[index] = torch.tensor(values[index], dtype=dtype, device=device)
        elif isinstance(values[index], torch.Tensor) and values[index].device != device:
            values[index] = values[index].to(device)
    return values[0] if len(values) == 1 else tuple(values)


SOL = Adapter(partial(_parts, by_name=True), _constructor)
FLASHINFER = Adapter(partial(_parts, by_name=False), _constructor)
