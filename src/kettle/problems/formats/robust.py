"""robust-kbench's format: a `Model` that hands its tensors to a function, and lists of configs.

A solution is that function, or for a backward task the one inside `AutogradFunction.backward`.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from kettle.common.errors import UsageError
from kettle.problems.formats.documents import Document, load_json, spelled, validated
from kettle.problems.formats.format import (
    LIMIT_BYTES,
    Format,
    ProblemFile,
    folder_name,
    marked_folders,
)
from kettle.problems.source import read_source, read_text
from kettle.records.formats import PassRule
from kettle.records.job import Problem, Workload

CONFIG = "config.json"
_MOST_CASES = 1000
_Configs = tuple[dict[str, object], ...]


class _Config(Document):
    single_input_configs: _Configs = ({},)
    single_init_configs: _Configs = ({},)
    single_shared_configs: _Configs = ({},)
    multi_input_configs: _Configs = ()
    multi_init_configs: _Configs = ()
    multi_shared_configs: _Configs = ()


class Case(NamedTuple):
    """The keyword arguments of the constructor, and of `get_inputs`."""

    init: dict[str, object]
    inputs: dict[str, object]


def cases_in(text: str, name: str = CONFIG) -> dict[str, Case]:
    """A `multi` case that repeats another, or gives no values at all, is left out."""
    config = validated(_Config, load_json(text, name), name)

    def combined(kind: str) -> list[Case]:
        lists = [getattr(config, f"{kind}_{part}_configs") for part in ("init", "input", "shared")]
        if len(lists[0]) * len(lists[1]) * len(lists[2]) > _MOST_CASES:
            raise UsageError(f"{name} has more than {_MOST_CASES} {kind} cases.")
        return [Case(init | both, inputs | both) for init, inputs, both in product(*lists)]

    single = combined("single")
    multi: list[Case] = []
    for case in combined("multi"):
        if any(case) and case not in single and case not in multi:
            multi.append(case)
    kinds = ("multi", multi), ("single", single)
    return {f"{kind}-{n}": case for kind, cases in kinds for n, case in enumerate(cases, 1)}


def _find(direction: str, place: Path) -> Iterator[ProblemFile]:
    config, module = f"config_{direction}.json", f"func_{direction}.py"
    for folder in marked_folders(place, config, (module,)):
        if (folder / module).is_file():
            name = f"{folder_name(place, folder)}/{direction}"
            yield ProblemFile(f"robust_{direction}", folder / module, name)


def _read(direction: str, file: ProblemFile) -> Problem:
    path = file.path.with_name(f"config_{direction}.json")
    cases_in(config := read_text(path, LIMIT_BYTES), str(path))
    source = read_source(file.path, LIMIT_BYTES)
    return Problem(name=file.name, source=source, files={CONFIG: config}, format=file.format)


def _from_files(direction: str, files: Mapping[str, str]) -> Problem | None:
    source, config = files.get(f"func_{direction}.py"), files.get(f"config_{direction}.json")
    if source is None or config is None:
        return None
    cases_in(config, f"config_{direction}.json")
    name = f"robust_{direction}"
    return Problem(name=direction, source=source, files={CONFIG: config}, format=name)


def _workloads(problem: Problem) -> dict[str, Workload]:
    return {
        name: Workload(
            name=name,
            source=problem.source,
            sizes_key=name,
            values=f"Model({spelled(case.init)}), get_inputs({spelled(case.inputs)})",
            rule=PassRule(atol=1e-5, rtol=1e-5, broadcasts=problem.format == ROBUST_FORWARD.name),
        )
        for name, case in cases_in(problem.files[CONFIG]).items()
    }


def _format(direction: str, *definitions: str) -> Format:
    return Format(
        name=f"robust_{direction}",
        benchmark="robust-kbench",
        find=partial(_find, direction),
        read=partial(_read, direction),
        from_files=partial(_from_files, direction),
        workloads=_workloads,
        definitions=("Model", "forward_fn", "get_inputs", *definitions),
        entry_name=direction,
        timed="all",
        is_function=True,
        prefers_native=True,
        cuda_flags=("-O3", "--use_fast_math"),
        shared_as=f"func_{direction}.py",
    )


ROBUST_FORWARD = _format("forward")
ROBUST_BACKWARD = _format("backward", "AutogradFunction")
