"""What is written for one kernel: the module, its test, the original, and the record."""

import ast
import hashlib
import os
import re
import tempfile
from pathlib import Path
from typing import Literal

from pydantic import Field

from kettle.authoring.export.checks import Checked, Offer
from kettle.authoring.new import CAPTURED
from kettle.authoring.rendering import render
from kettle.backends.table import BACKENDS
from kettle.common.cache import default_cache_dir
from kettle.common.errors import UsageError
from kettle.common.files import writing
from kettle.common.syntax import try_parse
from kettle.common.units import microseconds
from kettle.compiler import cutlass
from kettle.problems.files import copy_file, declared_files
from kettle.problems.formats.table import FORMATS
from kettle.problems.workloads import select_workloads, size_names
from kettle.records import flags
from kettle.records.base import Record
from kettle.records.device import Device
from kettle.records.events import Timestamped
from kettle.records.guard import Guard
from kettle.records.job import Precision, Workload
from kettle.records.job_record import TimingMethod
from kettle.records.result import Accuracy, Result

RECORD_FILE = "verified.json"

_RUNTIME = Path(__file__).parents[2] / "standalone"
_WORKER = Path(__file__).parents[2] / "worker" / "programs"
# What a problem may expect of kettle, and the worker's file that gives it without kettle.
_HELPERS = {"popcorn_pri": "popcorn", "kernelbench": "collectives"}
_LEAST_TOLERANCE = 1e-4
_TOLERANCE_OVER_ERROR = 8  # other draws, and other builds of torch, have other errors
_SENSITIVE_SHARE = 0.01
_GUARD_US = 5  # what the checks add to a call, and the judge does not time


class Speed(Record):
    """Against eager PyTorch, over the timed sizes. The call times are those of the last."""

    method: TimingMethod
    speedup: float
    speedup_ci: tuple[float, float]
    call_us: float
    original_call_us: float
    speedup_over: dict[str, float] = Field(default_factory=dict)  # each further baseline, by name


class Verified(Timestamped):
    """verified.json: what was checked of an exported module, and on what."""

    format_version: Literal[1, 2] = 2
    problem: str
    episode_id: str  # or the solution's file
    model: str | None
    module: str  # its file's name
    module_sha256: str
    files: dict[str, str] = Field(default_factory=dict)  # the SHA-256 of the other Python files
    backend: str | None
    forward_only: bool = True
    mode: Literal["eval", "as_constructed"]
    loads_weights: Literal["at_any_time", "before_first_call"]
    inputs: tuple[tuple[str, ...], ...]
    sizes: tuple[str, ...]
    precision: Precision
    world_size: int
    device: Device
    versions: dict[str, str]
    accuracy: Accuracy | None
    speed: Speed | None  # None: Triton's interpreter is not timed
    flags: tuple[str, ...]
    warnings: tuple[str, ...]
    guard: Guard | None = None  # version 1 has none


def module_name(folder: Path) -> str:
    return f"fast_{folder.name}"


def check_free(folder: Path, *, overwrite: bool) -> None:
    if os.path.lexists(folder) and not (overwrite and folder.is_dir()):
        raise UsageError(f"{folder} exists. Choose another folder, or ask to overwrite it.")


def write_folder(folder: Path, offer: Offer, checked: Checked, *, overwrite: bool) -> Verified:
    name, settings = module_name(folder), offer.settings
    workload = select_workloads(offer.problem, settings.sizes)[-1]
    source, is_function = workload.source, FORMATS[offer.problem.format].is_function
    helpers = [helper for word, helper in _HELPERS.items() if word in source]
    module = _module(name, offer, workload, checked, helpers)
    texts = {
        "kernel.py": offer.solution,
        "problem.py": source,
        **{f"guarded/{p.name}": p.read_text("utf-8") for p in sorted(_RUNTIME.glob("*.py"))},
        **{f"{each}.py": (_WORKER / f"{each}.py").read_text(encoding="utf-8") for each in helpers},
    }
    record = _record(f"{name}.py", module, texts, offer, checked)
    texts |= {
        record.module: module,
        f"test_{name}.py": _test(name, record, source, is_function),
        RECORD_FILE: record.model_dump_json(indent=2) + "\n",
    }
    with (
        writing(folder),
        tempfile.TemporaryDirectory(dir=folder.parent, prefix=".kettle-") as draft,
    ):
        for file, digest in declared_files(source).items():
            copy_file(file, digest, default_cache_dir(), Path(draft), settings.limits.scratch_bytes)
        Path(draft, "guarded").mkdir()
        for file, text in texts.items():
            Path(draft, file).write_bytes(text.encode())
        check_free(folder, overwrite=overwrite)  # again: the checks take minutes
        folder.mkdir(exist_ok=overwrite)
        (folder / "guarded").mkdir(exist_ok=True)
        for file in [*declared_files(source), *texts]:
            Path(draft, file).replace(folder / file)
    return record


def _module(
    name: str, offer: Offer, workload: Workload, checked: Checked, helpers: list[str]
) -> str:
    is_function = FORMATS[offer.problem.format].is_function
    is_captured = _passing_on(workload.source) is not None
    use = (
        "    fast = ModelNew.like(original)  # shares its weights, and takes its attributes\n"
        "    fast = ModelNew(...)  # or a new one, with the arguments of get_init_inputs()"
    )
    header = [
        f"A faster {offer.problem.name}. It runs kernel.py on what was verified, and otherwise\n"
        "the original in problem.py. `counts` says how often each has run, and why.",
        "Call `run` as you would the original." if is_function else use,
        "\n    ".join(["Verified on:", *checked.guard.summary()]),
    ]
    return render(
        "module.py.jinja",
        header="\n\n".join(header),
        name=name,
        size=workload.sizes_key,
        helpers=helpers,
        is_function=is_function,
        is_captured=is_captured,
        has_constants=is_captured and bool(checked.guard.cases[0].constants),
        device=checked.guard.device,
        eval_mode=checked.result.eval_mode,
        # A worker has imported it, which `import torch` alone does not.
        needs_extensions="utils.cpp_extension." in offer.solution,
        needs_cutlass=cutlass.is_included(offer.solution),
        cutlass_folders=cutlass.FOLDERS,
    )


def _passing_on(problem: str) -> ast.Call | None:
    """The call to which `kettle new` reduces `forward` or `run`, unless the user has edited it.

    The user's own signature, with its defaults, is behind that.
    """
    tree = try_parse(problem)
    body = tree.body if tree else []
    model = next((n for n in body if isinstance(n, ast.ClassDef) and n.name == "Model"), None)
    name, callee = ("forward", "super().forward") if model else ("run", "original_run")
    for node in model.body if model else body:
        match node:
            case ast.FunctionDef(body=[ast.Return(ast.Call() as call)]) if node.name == name:
                own = [each.arg for each in node.args.args][bool(model) :]
                passed = [ast.unparse(each) for each in (*call.args, *call.keywords)]
                count = len(call.args)
                plain = [*own[:count], *(f"{each}={each}" for each in own[count:])]
                is_written_so = CAPTURED in problem and passed == plain
                return call if is_written_so and ast.unparse(call.func) == callee else None
    return None


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _record(
    name: str, module: str, texts: dict[str, str], offer: Offer, checked: Checked
) -> Verified:
    result, guard, speed = checked.result, checked.guard, None
    assert result.environment is not None
    if (timing := result.timing) and (gain := result.gain):
        speed = Speed(
            method=timing.method,
            speedup=gain.speedup,
            speedup_ci=gain.speedup_ci,
            call_us=timing.solution.call_us,
            original_call_us=timing.reference.call_us,
            speedup_over={row.name: other.speedup for row, other in result.other_gains.items()},
        )
    return Verified(
        problem=offer.problem.name,
        episode_id=offer.origin,
        model=offer.model,
        module=name,
        module_sha256=_sha256(module),
        files={file: _sha256(text) for file, text in texts.items()},
        backend=result.backend,
        forward_only=not any(
            t.gradient for each in guard.cases for t in each.inputs + each.weights
        ),
        mode="eval" if result.eval_mode else "as_constructed",
        loads_weights="at_any_time",
        inputs=result.inputs,
        sizes=size_names(offer.problem, offer.settings.sizes),
        precision=offer.settings.precision,
        world_size=offer.settings.world_size,
        device=result.environment.device,
        versions=result.environment.versions,
        accuracy=result.accuracy,
        speed=speed,
        flags=result.flags,
        warnings=(*warnings_for(result), *_limits(guard, offer)),
        guard=guard,
    )


def _limits(guard: Guard, offer: Offer) -> list[str]:
    """Where a user would expect the kernel, and gets the original."""
    limits = []
    if re.search(r"#\s*include\s*[<\"](cutlass|cute)/", offer.solution):
        limits.append("It includes CUTLASS's headers. Put their folder in CPATH to import it.")
    if guard.backward_once:
        limits.append("It uses up what it saves, so a second backward pass through a call raises.")
    for each in {
        t.name: t for c in guard.cases for t in c.inputs if t.without is not None
    }.values():
        limits.append(
            f"It fails where {each.name} holds {each.without}, which the original ignores. So "
            "each call looks for that, and waits for the device."
        )
    if guard.weights == "copied":
        limits.append(
            "It keeps something that it derives from its weights, so training, torch.compile and "
            "CUDA graphs run the original. Each call compares the weights with a copy and waits "
            "for the device, which the speedup leaves out, until you call assume_frozen_weights()."
        )
    elif guard.device == "cuda" and not guard.any_stream and offer.settings.world_size == 1:
        limits.append(
            "It does not work in a CUDA graph, so the original runs there and on other streams. "
            "Launch on at::cuda::getCurrentCUDAStream(), and do not wait for the device."
        )
    return limits


def warnings_for(result: Result) -> tuple[str, ...]:
    warnings = flags.warnings_for(set(result.flags) - {"eval_mode"})  # the record gives the mode
    timings = result.timings
    names = [f" at size {each.name}" for each in result.workloads if each.timing]
    for timing, where in zip(timings, names if len(timings) > 1 else [""], strict=False):
        others = [(row.title, other.times) for row, other in timing.others.items()]
        for baseline, times in (("the original", timing.reference), *others):
            if timing.solution.call_us + _GUARD_US >= times.call_us:
                warnings.append(
                    f"Its call time{where}, {microseconds(timing.solution.call_us)} and up to "
                    f"{_GUARD_US} μs of checks, does not beat that of {baseline}, "
                    f"{microseconds(times.call_us)}. It may not speed your code up."
                )
    return tuple(warnings)


def _test(module: str, record: Verified, problem: str, is_function: bool) -> str:
    assert record.guard is not None
    names, call = record.guard.parameters, _passing_on(problem)
    positional = len(call.args) if call else len(names)
    inputs = record.guard.cases[0].inputs
    trained = [each.name for each in inputs if each.gradient and not each.written]
    jit = BACKENDS[record.backend].jit if record.backend else None
    accuracy = record.accuracy
    assert accuracy is not None
    error = (accuracy.max_rel_error or 0) + (accuracy.reference_max_rel_error or 0)
    return render(
        "test.py.jinja",
        module=module,
        positional=positional,
        named=names[positional:],
        trained=[position for position, name in enumerate(names) if name in trained],
        backward=not record.forward_only,
        is_function=is_function,
        device=record.device.kind,
        dtype=record.guard.dtype,
        tf32=record.precision == "tf32",
        eval_mode=record.mode == "eval",
        interpreter=jit.interpreter if jit and "untimed_interpreter" in record.flags else {},
        tolerance=f"{max(_LEAST_TOLERANCE, _TOLERANCE_OVER_ERROR * error):.1e}",
        sensitive_share=_SENSITIVE_SHARE if accuracy.forgiven_elements else 0,
    )
