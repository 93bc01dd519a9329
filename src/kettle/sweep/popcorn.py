"""Translating a PopcornBench sweep config."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from kettle.common.errors import UsageError
from kettle.problems.catalog import find_problems
from kettle.records.base import Record
from kettle.records.job import Precision
from kettle.records.tool_sets import as_named_now
from kettle.sweep.config import KeyVariable
from kettle.sweep.toml_file import TomlFile
from kettle.tools.table import TOOL_SETS, TOOLS

# PopcornBench keeps these for its multi_gpu sweeps, and runs nothing else in those.
MULTI_GPU_IDS = {(2, "popcorn"): (2, 11, 18, 27, 34, 38)}
# A stub holds no module. Its reference is the oracle of the same name.
STUBS, ORACLES = "hardware_translation_stub", "hardware_translation/oracle"
_REASONS = {
    "kettle chooses its own trials and timing; settings.classic adds KernelBench's": (
        "num_correct_trials submit_num_correct_trials num_perf_trials timing_method"
    ),
    "kettle reads the hardware from the device": "gpu_arch hardware_gpu_name target_node_shape",
    "kettle ports only whole solutions: set start_from and source_gpu under [[problems]]": (
        "prompt_option source_kernel_dir source_hardware_gpu_name source_node_shape"
    ),
    "set concurrency and rate limits under [[models]]": "llm_global_concurrency turn_delay_s",
    "each GPU always runs one evaluation at a time": "perf_lock_per_gpu use_eval_queue",
    "finished episodes are never overwritten; failed ones are retried": "force_rerun",
    "a sweep writes its report at the end; use `kettle report --serve` meanwhile": "report",
}
_REASON_OF_KEY = {key: reason for reason, keys in _REASONS.items() for key in keys.split()}

Ids = tuple[NonNegativeInt, ...]


class _Table(Record):
    model_config = ConfigDict(extra="allow")


class _Run(_Table):
    name: str
    runs_dir: str = "runs"
    dataset_src: Literal["local", "huggingface"] = "local"
    variants: tuple[str, ...] = ()
    variant: str = "original"
    levels: Annotated[Ids, Field(min_length=1)]
    problem_subset: Ids = ()
    problem_subset_by_level: dict[str, Ids] = Field(default_factory=dict)
    problem_subset_by_variant_level: dict[str, dict[str, Ids]] = Field(default_factory=dict)
    backend: Literal["cuda", "triton"] = "cuda"
    precision: Precision = "fp32"
    tools: Any = "default"
    popcorn_stress_eval: bool | None = None
    stress_tiers: tuple[str, ...] = ("large", "awkward", "xl")


class _Agent(_Table):
    max_turns: PositiveInt | None = None
    max_tool_calls: PositiveInt | None = None
    llm_error_retries: NonNegativeInt | None = None
    reasoning_effort: str | None = None
    distributed_torchrun_world_size: PositiveInt | None = None


class _Parallelism(_Table):
    num_gpu_devices: PositiveInt = 1
    agents_per_gpu: PositiveInt = 1
    multi_gpu: bool = False
    worker_timeout_s: PositiveFloat | None = None


class _Model(_Table):
    name: str
    api_kind: Literal["openai", "openai_chat"] = "openai"
    deployment_name: str | None = None
    base_url: str | None = None
    api_key_env: KeyVariable | None = None
    reasoning_effort: str | None = None
    omit_responses_reasoning: bool = False
    request_timeout_s: PositiveFloat | None = None
    max_concurrency: NonNegativeInt = 0
    rpm: NonNegativeInt = 0
    tpm: NonNegativeInt = 0


class _Sweep(_Table):
    run: _Run
    agent: _Agent = _Agent()
    parallelism: _Parallelism = _Parallelism()
    models: Annotated[tuple[_Model, ...], Field(min_length=1)]


@dataclass(frozen=True)
class Conversion:
    toml: str
    notes: list[str]  # what was dropped or changed, and why


def convert(path: Path) -> Conversion:
    file = TomlFile(path)
    if "run" not in file.data:
        raise UsageError(f"{path} is not a PopcornBench sweep config: it has no [run] table.")
    old = file.parse(_Sweep)
    notes = [f"dropped {key}: {reason}" for key, reason in dict(_dropped(old)).items()]
    run, agent, parallelism = old.run, old.agent, old.parallelism
    with file.at("run", "levels"):
        problems = _problems(old, path.resolve().parent, notes)
    is_stressed = run.popcorn_stress_eval
    if is_stressed is None:  # PopcornBench's default
        is_stressed = all(entry["variant"] == "popcorn2" for entry in problems)
    new = {
        "format_version": 1,
        "out": str(Path(run.runs_dir, run.name)),
        "backends": [run.backend],
        "tools": [_tools(run.tools, notes)],
        "concurrency": parallelism.num_gpu_devices * parallelism.agents_per_gpu,
        "settings": _given(
            precision=run.precision,
            sizes=run.stress_tiers if is_stressed else None,
            world_size=agent.distributed_torchrun_world_size,
        ),
        "budget": _given(
            max_turns=agent.max_turns,
            max_tool_calls=agent.max_tool_calls,
            max_retries=agent.llm_error_retries,
            episode_timeout_s=parallelism.worker_timeout_s,
        ),
        "problems": problems,
        "models": [_model(model, agent) for model in old.models],
    }
    return Conversion(tomli_w.dumps(new), notes)


def _dropped(old: _Sweep) -> Iterator[tuple[str, str]]:
    tables = [("", old), ("run.", old.run), ("agent.", old.agent)]
    tables += [("parallelism.", old.parallelism), *(("models.", model) for model in old.models)]
    for prefix, table in tables:
        for key in table.model_extra or ():
            yield prefix + key, _REASON_OF_KEY.get(key, "kettle has no such setting")


def _problems(old: _Sweep, beside: Path, notes: list[str]) -> list[dict[str, object]]:
    folders = [folder / "KernelBench" for folder in (beside, beside.parent)]
    checkout = next((folder for folder in folders if folder.is_dir()), None)
    if checkout is None:
        notes.append("changed problems.path: set it to your copy of the folder KernelBench")
    run, entries = old.run, []
    for variant in run.variants or [run.variant]:
        by_level = run.problem_subset_by_level | run.problem_subset_by_variant_level.get(
            variant, {}
        )
        if variant == STUBS:
            notes.append(f"changed the variant {STUBS} to {ORACLES}, which holds its references")
            variant = ORACLES
        for level in run.levels:
            subset = by_level.get(str(level), run.problem_subset)
            shared = [n for n in MULTI_GPU_IDS.get((level, variant), ()) if n in (subset or [n])]
            only_shared = old.parallelism.multi_gpu and variant != ORACLES
            ids, skipped = (shared, []) if only_shared else (list(subset), shared)
            if checkout and ids:
                ids = _present(ids, checkout, level, variant, notes)
            if (subset or only_shared) and not set(ids) - set(skipped):
                continue
            entries.append(
                _given(
                    path=str(checkout or "KernelBench"),
                    levels=[level],
                    variant=variant,
                    ids=ids or None,
                    skip_ids=skipped or None,
                )
            )
    if not entries:
        raise UsageError("These levels, variants and subsets select no problem.")
    return entries


def _present(
    ids: list[int], checkout: Path, level: int, variant: str, notes: list[str]
) -> list[int]:
    """PopcornBench passes over ids that a level lacks, where kettle would stop."""
    known = {each.number for each in find_problems(str(checkout), levels=[level], variant=variant)}
    if absent := [number for number in ids if number not in known]:
        notes.append(f"dropped the ids {absent}, which level{level}/{variant} lacks")
    return [number for number in ids if number in known]


def _tools(tools: object, notes: list[str]) -> str:
    listed = tools if isinstance(tools, list) else str(tools).lower().split(",")
    names = [str(name).strip() for name in listed]
    known = [name for name in names if name in TOOLS or name in TOOL_SETS]
    notes += [f"dropped the tool {name}: kettle has none" for name in names if name not in known]
    return "single" if known in ([], ["submit_kernel"]) else as_named_now(",".join(known))


def _model(model: _Model, agent: _Agent) -> dict[str, object]:
    is_chat = model.api_kind == "openai_chat"
    # PopcornBench sends an effort to the Responses API only.
    effort = None if is_chat else model.reasoning_effort or agent.reasoning_effort
    return _given(
        name=model.name,
        model=f"{'chat' if is_chat else 'openai'}/{model.name}",
        deployment=model.deployment_name,
        base_url=model.base_url,
        key_variable=model.api_key_env,
        reasoning_effort="off" if model.omit_responses_reasoning else effort,
        request_timeout_s=model.request_timeout_s,
        concurrency=model.max_concurrency or None,
        requests_per_minute=model.rpm or None,
        tokens_per_minute=model.tpm or None,
    )


def _given(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}
