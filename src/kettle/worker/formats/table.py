"""Importing a problem or a solution as its format has it."""

import re
from dataclasses import replace

import torch

from kettle.problems.formats.format import Parts
from kettle.problems.formats.table import FORMATS
from kettle.wire import protocol
from kettle.worker.formats import gpu_mode, hub, kernelbench_com, robust, sol
from kettle.worker.formats.adapter import Adapter, Constructor
from kettle.worker.formats.solutions import import_solution
from kettle.worker.programs.loading import PROBLEM_FOLDER, import_source, lay_out
from kettle.worker.programs.popcorn import Popcorn
from kettle.worker.programs.program import constructor_of
from kettle.worker.tracing.own_calls import OwnCalls

# For the formats whose `parts` is None.
ADAPTERS: dict[str, Adapter] = {
    "sol": sol.SOL,
    "flashinfer": sol.FLASHINFER,
    "gpu_mode": gpu_mode.ADAPTER,
    "kernelbench_com": kernelbench_com.ADAPTER,
    "robust_forward": robust.FORWARD,
    "robust_backward": robust.BACKWARD,
    "hub": hub.ADAPTER,
}
_NAMED_GPU = re.compile(r"""(['"])cuda(?::[^'"\n]*)?\1""")


def load_problem(request: protocol.Load, popcorn: Popcorn, device: torch.device) -> Parts:
    """Its `reference` is a constructor, even where the problem is a function."""
    form, source = FORMATS[request.format], request.source
    _lay_out_problem(request, device)
    if form.benchmark:
        source = _for_device(source, device)
    name = (form.shared_as or "problem").removesuffix(".py")
    module = import_source(name, source, popcorn, form.definitions)
    if form.parts is None:
        return ADAPTERS[form.name].parts(module, request, device)
    parts = form.parts(module, request.size)
    return replace(parts, reference=constructor_of(form, parts.reference))


def load_solution(request: protocol.Load, device: torch.device, own_calls: OwnCalls) -> Constructor:
    form = FORMATS[request.format]
    _lay_out_problem(request, device)
    entry = import_solution(request.source, form, own_calls)
    if form.parts is None:
        return ADAPTERS[form.name].constructor(entry, device)
    return constructor_of(form, entry.target)


def _lay_out_problem(request: protocol.Load, device: torch.device) -> None:
    if modules := {name: text for name, text in request.files.items() if name.endswith(".py")}:
        lay_out(PROBLEM_FOLDER, {name: _for_device(text, device) for name, text in modules.items()})
    if request.models:
        hub.link_models(request.models)


def _for_device(source: str, device: torch.device) -> str:
    """These benchmarks name their GPU. On the CPU, that name is replaced."""
    if device.type != "cpu":
        return source
    source = _NAMED_GPU.sub(r"\1cpu\1", source).replace(".cuda()", ".cpu()")
    return source.replace("torch.cuda.synchronize(", "torch.cpu.synchronize(")
