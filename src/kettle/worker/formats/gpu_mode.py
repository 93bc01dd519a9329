"""Calling a GPU MODE task: one argument from `generate_input`, and the task's own checker."""

import inspect
import random
from collections.abc import Callable
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from kettle.problems.formats.format import Parts
from kettle.problems.formats.gpu_mode import TASK, task_in
from kettle.wire import protocol
from kettle.worker.formats.adapter import Adapter, Constructor
from kettle.worker.formats.module_inputs import received, sent
from kettle.worker.programs.program import NoState

# One task adds its seed to float32 values, which a larger one would make all equal.
_SEEDS = 2**18


def _parts(module: ModuleType, request: protocol.Load, _device: torch.device) -> Parts:
    task = task_in(request.files[TASK])
    case = task.cases[str(request.size)]

    def draw() -> list[object]:
        arguments: dict[str, object] = dict(case)
        seeds = [random.randrange(_SEEDS)]  # generators seed themselves
        if task.multi_gpu:
            arguments["rank"] = dist.get_rank()
            dist.broadcast_object_list(seeds)
        if "seed" in arguments:
            arguments["seed"] = seeds[0]
        return [sent(module.generate_input(**arguments))]

    def checker(inputs: list[object], outputs: object) -> str | None:
        """Older checkers give only the message."""
        answer = module.check_implementation(received(inputs[0]), outputs)
        passed, message = answer if isinstance(answer, tuple) else (not answer, answer)
        return None if passed else str(message or "it gave no reason")

    is_open = _checks_properties(module.check_implementation, module)
    return Parts(
        reference=_constructor(module.ref_kernel),
        draw_arguments=list,
        draw_inputs=draw,
        fixed_inputs=(0,) if is_open else (),  # its bounds are made for its own inputs
        scratch_inputs=(0,),  # GPU MODE hands a submission a copy
        check=checker if is_open else None,
        format_check=checker,
    )


def _constructor(function: Callable[[object], object]) -> Constructor:
    return partial(NoState, lambda data: function(received(data)))


def _checks_properties(checker: Callable[..., Any], module: ModuleType) -> bool:
    """A checker that has no use for the reference is one for answers that are not unique."""
    if not inspect.isfunction(checker) or checker.__globals__ is not vars(module):
        return False
    waiting, names = [checker], set[str]()
    while waiting:
        function = waiting.pop()
        if function.__closure__:  # it may hold the reference under any name
            return False
        new = _names_in(function.__code__) - names
        names |= new
        values = [vars(module).get(name) for name in new]
        waiting += [value for value in values if inspect.isfunction(value)]
    return "ref_kernel" not in names


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


ADAPTER = Adapter(_parts, lambda entry, _device: _constructor(entry.target))
