"""The stock build: torch's own `load_inline`, in a confined process."""

import json
import shutil
import sys
import time
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.compiler.diagnostics.parsing import last_words, parse_diagnostics
from kettle.compiler.errors import CompileError
from kettle.compiler.fast.recipes import LIBRARY
from kettle.compiler.flags import arch_list, line_flags
from kettle.compiler.request import BuildRequest
from kettle.compiler.sources import stock_sources
from kettle.compiler.steps import Step, StepFailed, StepRunner, native


def build_stock(
    request: BuildRequest, steps: StepRunner, capability: tuple[int, int] | None, timeout_s: float
) -> Path:
    if shutil.which("ninja", path=steps.toolchain.env["PATH"]) is None:
        raise MachineError("The stock build needs ninja, which was not found: pip install ninja.")
    arguments = request.model_dump(mode="json", exclude={"arch_list"})
    arguments["extra_cuda_cflags"][:0] = line_flags(request)
    step = Step(
        programs=[[sys.executable, "stock.py", LIBRARY]],
        products=[LIBRARY],
        texts=native("stock.py") | {"arguments.json": json.dumps(arguments)},
        env={"TORCH_CUDA_ARCH_LIST": arch_list(request, capability), "CUDA_VISIBLE_DEVICES": ""},
    )
    try:
        return steps.make(step, time.monotonic() + timeout_s) / LIBRARY
    except StepFailed as failure:
        diagnostics = parse_diagnostics(failure.output) or [last_words(failure.output)]
        raise CompileError(diagnostics, stock_sources(request)) from failure
