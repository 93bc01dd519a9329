"""What is written for one kernel: the module, its test, the original, and the record."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Literal

from pydantic import Field

from kettle.authoring.export.checks import Checked
from kettle.authoring.rendering import render
from kettle.backends.table import BACKENDS
from kettle.common.cache import default_cache_dir
from kettle.common.errors import UsageError
from kettle.common.files import writing
from kettle.common.units import microseconds
from kettle.problems.files import copy_file, declared_files
from kettle.problems.formats.table import FORMATS
from kettle.problems.workloads import select_workloads, size_names
from kettle.records import flags
from kettle.records.base import Record
from kettle.records.device import Device
from kettle.records.events import Timestamped
from kettle.records.job import Precision
from kettle.records.job_record import TimingMethod
from kettle.records.result import Accuracy, Result
from kettle.runs.candidate import Candidate

RECORD_FILE = "verified.json"

_WORKER = Path(__file__).parents[2] / "worker" / "programs"
# What a problem may expect of kettle, and the worker's file that gives it without kettle.
_HELPERS = {"popcorn_pri": "popcorn", "kernelbench": "collectives"}
_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_LEAST_TOLERANCE = 1e-4
_TOLERANCE_OVER_ERROR = 8  # other draws, and other builds of torch, have other errors
_SENSITIVE_SHARE = 0.01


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

    format_version: Literal[1] = 1
    problem: str
    episode_id: str
    model: str
    module: str  # its file's name
    module_sha256: str
    backend: str | None
    forward_only: Literal[True] = True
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


def module_name(folder: Path) -> str:
    return f"fast_{folder.name}"


def check_free(folder: Path, *, overwrite: bool) -> None:
    if os.path.lexists(folder) and not (overwrite and folder.is_dir()):
        raise UsageError(f"{folder} exists. Choose another folder, or ask to overwrite it.")


def write_folder(
    folder: Path, candidate: Candidate, checked: Checked, *, overwrite: bool
) -> Verified:
    name, settings = module_name(folder), candidate.started.settings
    record = _record(f"{name}.py", candidate, checked)
    workload = select_workloads(candidate.started.problem, settings.sizes)[-1]
    source, is_function = workload.source, FORMATS[candidate.started.problem.format].is_function
    helpers = [helper for word, helper in _HELPERS.items() if word in source]
    texts = {
        record.module: checked.module,
        f"test_{name}.py": _test(name, record, helpers, workload.sizes_key, is_function),
        "problem.py": source,
        **{f"{each}.py": (_WORKER / f"{each}.py").read_text(encoding="utf-8") for each in helpers},
        RECORD_FILE: record.model_dump_json(indent=2) + "\n",
    }
    with (
        writing(folder),
        tempfile.TemporaryDirectory(dir=folder.parent, prefix=".kettle-") as draft,
    ):
        for file, digest in declared_files(source).items():
            copy_file(file, digest, default_cache_dir(), Path(draft), settings.limits.scratch_bytes)
        for file, text in texts.items():
            Path(draft, file).write_bytes(text.encode())
        check_free(folder, overwrite=overwrite)  # again: the checks take minutes
        folder.mkdir(exist_ok=overwrite)
        for path in Path(draft).iterdir():
            path.replace(folder / path.name)
    return record


def _record(module: str, candidate: Candidate, checked: Checked) -> Verified:
    result, started, speed = checked.result, candidate.started, None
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
        problem=started.problem.name,
        episode_id=started.episode_id,
        model=started.model,
        module=module,
        module_sha256=hashlib.sha256(checked.module.encode()).hexdigest(),
        backend=result.backend,
        mode="eval" if result.eval_mode else "as_constructed",
        loads_weights="before_first_call" if checked.loads_once else "at_any_time",
        inputs=result.inputs,
        sizes=size_names(started.problem, started.settings.sizes),
        precision=started.settings.precision,
        world_size=started.settings.world_size,
        device=result.environment.device,
        versions=result.environment.versions,
        accuracy=result.accuracy,
        speed=speed,
        flags=result.flags,
        warnings=warnings_for(result),
    )


def warnings_for(result: Result) -> tuple[str, ...]:
    warnings = flags.warnings_for(set(result.flags) - {"eval_mode"})  # the record gives the mode
    timings = result.timings
    names = [f" at size {each.name}" for each in result.workloads if each.timing]
    for timing, where in zip(timings, names if len(timings) > 1 else [""], strict=False):
        others = [(row.title, other.times) for row, other in timing.others.items()]
        for baseline, times in (("the original", timing.reference), *others):
            if timing.solution.call_us >= times.call_us:
                warnings.append(
                    f"Its call time{where}, {microseconds(timing.solution.call_us)}, does not "
                    f"beat that of {baseline}, {microseconds(times.call_us)}. It may not speed "
                    "your code up."
                )
    return tuple(warnings)


def _test(
    module: str, record: Verified, helpers: list[str], size: str | None, is_function: bool
) -> str:
    jit = BACKENDS[record.backend].jit if record.backend else None
    accuracy = record.accuracy
    assert accuracy is not None
    error = (accuracy.max_rel_error or 0) + (accuracy.reference_max_rel_error or 0)
    return render(
        "test.py.jinja",
        module=module,
        helpers=helpers,
        size=size,
        is_function=is_function,
        device=record.device.kind,
        dtype=_DTYPES.get(record.precision, "float32"),
        tf32=record.precision == "tf32",
        eval_mode=record.mode == "eval",
        interpreter=jit.interpreter if jit and "untimed_interpreter" in record.flags else {},
        tolerance=f"{max(_LEAST_TOLERANCE, _TOLERANCE_OVER_ERROR * error):.1e}",
        sensitive_share=_SENSITIVE_SHARE if accuracy.forgiven_elements else 0,
    )
