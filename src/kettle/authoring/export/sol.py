"""A kernel as the `solution.json` of SOL-ExecBench or flashinfer-bench, graded as it is written."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from kettle.authoring.export.checks import Offer
from kettle.authoring.export.verification import Unfit, refuse_blameless
from kettle.backends.table import detect_backend
from kettle.common.files import write_atomically, writing
from kettle.common.syntax import try_parse
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.problems.formats.format import RUN
from kettle.problems.formats.sol import DEFINITION, FLASHINFER, SOL, Definition, definition_in
from kettle.problems.formats.table import FORMATS
from kettle.problems.solutions import MANIFEST, SolutionFiles, is_header, solution_files
from kettle.records.job import Job, Settings
from kettle.records.result import Result

# By backend. Any other Python is `pytorch` or `python` to them.
_SOL_LANGUAGES = {"triton": "triton", "gluon": "triton", "cute": "cute_dsl"}
_FLASHINFER_LANGUAGES = {"triton": "triton", "gluon": "triton", "tilelang": "tilelang"}


async def export_solution(
    offer: Offer, folder: Path, executor: Executor, progress: Progress | None, given: Settings
) -> tuple[Path, Result]:
    if offer.problem.format not in (SOL.name, FLASHINFER.name):
        raise Unfit("Only a problem of SOL-ExecBench or flashinfer-bench has a solution.json.")
    text = json.dumps(_manifest(offer), indent=2) + "\n"
    settings = offer.settings.model_copy(update={"seed": None}).updated(given)
    job = Job(task="evaluate", problem=offer.problem, solution=text, settings=settings)
    result = await Grader(executor).run(job, Result, progress)
    refuse_blameless(result.failure, offer.problem)
    if result.verdict != "correct":
        raise Unfit(f"As a {MANIFEST} it is {result.verdict}. {result.message}")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / MANIFEST, text)
    return folder / MANIFEST, result


def _manifest(offer: Offer) -> dict[str, object]:
    problem = offer.problem
    definition = definition_in(problem.files[DEFINITION])
    solution = solution_files(offer.solution, FORMATS[problem.format])
    solution = solution or SolutionFiles({"kernel.py": offer.solution}, "kernel.py", RUN)
    spec: dict[str, Any] = {
        "entry_point": f"{solution.entry_file}::{solution.entry_name}",
        "destination_passing_style": _takes_destinations(solution, definition),
    }
    spec |= _for_sol(solution) if problem.format == SOL.name else _for_flashinfer(solution)
    if solution.is_native and not solution.uses_tvm_ffi:
        spec["binding"] = "torch"
    return {
        "name": solution.manifest.name if solution.manifest else f"{definition.name}_kettle",
        "definition": definition.name,
        "author": offer.model or (solution.manifest and solution.manifest.author) or "kettle",
        "spec": spec,
        "sources": [{"path": path, "content": text} for path, text in _sources(solution).items()],
    }


def _sources(solution: SolutionFiles) -> dict[str, str]:
    """They take no empty file, and build all that are there."""
    files = {path: text or "\n" for path, text in solution.files.items()}
    if not solution.is_native:
        return files
    return {p: text for p, text in files.items() if p in solution.compiled or is_header(p)}


def _for_sol(solution: SolutionFiles) -> dict[str, object]:
    everything = "\n".join(solution.files.values())
    if solution.is_native:
        if solution.uses_tvm_ffi or any("/" in path for path in solution.compiled):
            raise Unfit("SOL-ExecBench builds only top-level files, with a pybind11 module.")
        language = "cutlass" if re.search(r'[<"](cutlass|cute)/', everything) else "cuda_cpp"
    elif "cpp_extension" in everything:
        raise Unfit("SOL-ExecBench blocks `load_inline`. Give it as a .cu file that binds `run`.")
    else:
        language = _SOL_LANGUAGES.get(_backend(solution), "pytorch")
    declared = solution.manifest.spec.languages if solution.manifest else ()
    spec: dict[str, object] = {"languages": [*declared] or [language], "target_hardware": ["LOCAL"]}
    if solution.manifest and (options := solution.manifest.spec.compile_options):
        spec["compile_options"] = options.model_dump()
    return spec


def _for_flashinfer(solution: SolutionFiles) -> dict[str, object]:
    language = _FLASHINFER_LANGUAGES.get(_backend(solution), "python")
    if solution.is_native:
        language = "cuda" if solution.uses_cuda else "cpp"
    return {"language": language, "target_hardware": ["cpu" if language == "cpp" else "cuda"]}


def _backend(solution: SolutionFiles) -> str:
    found = (detect_backend(text) for path, text in solution.files.items() if path.endswith(".py"))
    return next((backend.name for backend in found if backend), "")


def _takes_destinations(solution: SolutionFiles, definition: Definition) -> bool:
    if solution.manifest:
        return solution.manifest.spec.destination_passing_style
    tree = None if solution.is_native else try_parse(solution.entry_text)
    for statement in reversed(tree.body if tree else []):
        if isinstance(statement, ast.FunctionDef) and statement.name == solution.entry_name:
            taken = statement.args
            required = len(taken.posonlyargs) + len(taken.args) - len(taken.defaults)
            return required == len(definition.inputs) + len(definition.outputs)
    return solution.uses_tvm_ffi
