"""What a problem or a solution needs beside its own text, and the verdict where that is lacking."""

import re
from importlib.util import find_spec

from kettle.backends.backend import Backend
from kettle.backends.table import BACKENDS, detect_backend
from kettle.common.errors import UsageError
from kettle.common.text import slug
from kettle.judge.context import JobContext
from kettle.problems import hub
from kettle.problems.files import declared_files
from kettle.problems.formats.table import FORMATS
from kettle.problems.solutions import solution_files
from kettle.records.device import Machine
from kettle.records.job import Job, Problem, Workload
from kettle.records.job_record import JobFailed

# For the languages of a solution.json that are no backend of kettle's.
_PACKAGES = {"cutile": "cuda.tile", "cudnn_frontend": "cudnn"}
_MISSING_MODEL_FILE = re.compile("in the cached files|appear to have a file named|no file named")


def check_runnable(job: Job, workload: Workload) -> None:
    if workload.obstacle:
        raise JobFailed("problem_error", *workload.obstacle)
    if workload.world_size not in (None, job.settings.world_size):
        ranks = workload.world_size
        message = f"This workload runs on {ranks} GPUs, and needs --world-size {ranks}."
        raise JobFailed("harness_error", "too_few_gpus", message)


def blob_names(workload: Workload) -> dict[str, str]:
    """What each is called in the reference's scratch folder."""
    return {
        path: f"{digest[:16]}-{slug(path.rpartition('/')[2], '.')[-100:]}"
        for path, digest in workload.blobs.items()
    }


def data_files(workload: Workload) -> dict[str, str]:
    """The hash of each file that the reference's worker gets."""
    blobs = {name: workload.blobs[path] for path, name in blob_names(workload).items()}
    return declared_files(workload.source) | blobs


def shared_files(problem: Problem) -> dict[str, str]:
    """Those that a solution may import."""
    name = FORMATS[problem.format].shared_as
    return {**problem.files, name: problem.source} if name else {}


def model_folders(problem: Problem) -> tuple[str, ...]:
    return tuple(str(hub.model_folder(name)) for name in hub.models_of(problem))


def model_advice(problem: Problem, failed: JobFailed) -> JobFailed:
    """Only once the problem has failed, since it may name a model that it never loads."""
    names = hub.models_of(problem) if failed.failure.reason == "reference_failed" else ()
    lacks_a_file = _MISSING_MODEL_FILE.search(str(failed))
    missing = [name for name in names if not hub.is_downloaded(name)] or (lacks_a_file and names)
    if not missing:
        return failed
    message = (
        f"The model {missing[0]} is not in {hub.hub_cache()}, or not all of it. Download it, on "
        f"the machine that grades, with: hf download {missing[0]}\n{failed}"
    )
    return JobFailed("problem_error", "missing_file", message)


def backend_of(source: str, problem: Problem, machine: Machine) -> Backend | None:
    """That its text points to. Refuses files that do not make a solution, or cannot run here."""
    try:
        solution = solution_files(source, FORMATS[problem.format])
    except UsageError as error:
        raise JobFailed("compile_error", "load_failed", str(error)) from error
    if solution is None:
        return detect_backend(source)
    if not solution.is_native:
        python = (text for path, text in solution.files.items() if path.endswith(".py"))
        return next(filter(None, map(detect_backend, (solution.entry_text, *python))), None)
    if solution.uses_cuda and machine.device.kind != "cuda":
        message = (
            "This solution is CUDA, and it is being graded on the CPU. It needs an NVIDIA GPU."
        )
        raise JobFailed("harness_error", "no_gpu", message)
    return BACKENDS["cuda" if solution.uses_cuda else "cpp"]


def unmet_need(source: str, context: JobContext, error: str) -> JobFailed | None:
    """For a solution.json that has failed, and says that it is for another machine.

    It is tried first, since most kernels run on more cards than they name.
    """
    solution = solution_files(source, FORMATS[context.job.problem.format])
    if solution and "No module named 'tvm_ffi'" in error and not _is_installed("tvm_ffi"):
        message = "This solution is bound with TVM FFI, which needs: pip install apache-tvm-ffi"
        return JobFailed("harness_error", "no_package", message)
    if not (solution and solution.manifest):
        return None
    spec, device = solution.manifest.spec, context.host.machine.device.name
    for package in filter(None, map(_PACKAGES.get, spec.languages)):
        if "ModuleNotFoundError" in error and not _is_installed(package):
            message = f"This solution needs the package {package}, which is not installed."
            return JobFailed("harness_error", "no_package", message)
    # "NVIDIA_H100" and "h100" both name an "NVIDIA H100 80GB HBM3".
    targets = [re.split(r"[\W_]+", target.lower()) for target in spec.target_hardware]
    here = {*re.split(r"[\W_]+", device.lower()), "local", "cuda", "gpu"}
    if targets and not any(here.issuperset(words) for words in targets):
        named = ", ".join(spec.target_hardware)[:200]
        message = f"This solution is written for {named}, and it failed on {device}: {error}"
        return JobFailed("harness_error", "no_hardware", message)
    return None


def _is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except ModuleNotFoundError:
        return False
