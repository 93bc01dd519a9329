"""The sanitize job: one call under each of compute-sanitizer's checks, in fresh workers."""

from collections.abc import Sequence

from kettle.judge.context import JobContext
from kettle.judge.tasks.binaries.machine_code import SolutionLines
from kettle.judge.tasks.nvidia_tools import (
    Unavailable,
    read_left_file,
    require_program,
    why_a_tool_cannot_attach,
)
from kettle.judge.tasks.profile.hints import short_name
from kettle.judge.tasks.sanitize.output import Report, parse_log
from kettle.judge.tasks.specimen import Specimen
from kettle.records.analysis import Defect, Sanitization, SanitizerRun
from kettle.records.job import SanitizerCheck
from kettle.records.job_record import Failure
from kettle.sandbox.command import Wrapper

_LOG = "sanitizer.log"
_MOST_REPORTS = 200
_MOST_DEFECTS = 10
_CHECK_BUDGET_S = 60
_ENVIRONMENT = {
    "NV_COMPUTE_SANITIZER_LOCAL_CONNECTION_OVERRIDE": "uds",  # a worker has no loopback
    # With its cache, PyTorch's tensors are parts of one block, and overrunning one goes unseen.
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
}
_SKIP_PYTORCH = ["--kernel-name-exclude", "kns=2at6native"]
_OPTIONS: dict[SanitizerCheck, list[str]] = {
    "memcheck": ["--padding", "1024", "--report-api-errors", "no"],
    "racecheck": _SKIP_PYTORCH,
    "initcheck": [],  # it has to see every write
    "synccheck": _SKIP_PYTORCH,
}


def sanitize(context: JobContext, specimen: Specimen) -> Sanitization:
    specimen.require_gpu("sanitizer")
    if reason := why_a_tool_cannot_attach(context.host.machine.sandbox):
        raise Unavailable(reason)
    if context.settings.world_size > 1:
        raise Unavailable("the sanitizer follows one rank only")
    checks = dict.fromkeys(context.job.inspection.checks)
    workers = {check: context.workers.take(wrapper=wrapper_for(check)) for check in checks}
    # No call is made first: the one that is to be checked may well fault.
    with specimen.opened(call=False):
        runs: list[SanitizerRun] = []
        for check, worker in workers.items():
            context.notes.progress(f"Running {check}")
            worker.seconds_left = min(worker.seconds_left, _CHECK_BUDGET_S)
            probed = specimen.probe(worker, warm=False)
            log, failure = read_left_file(probed.scratch / _LOG), probed.failure
            runs.append(read_run(check, log, failure, _sources(specimen)))
            if failure and failure.verdict != "timeout" and not any(r.defects for r in runs):
                return Sanitization(failure=failure)
    return Sanitization(runs=tuple(runs))


def wrapper_for(check: SanitizerCheck) -> Wrapper:
    program = require_program("compute-sanitizer")
    argv = [str(program), "--tool", check, "--target-processes", "application-only"]
    argv += ["--launch-timeout", "0"]  # it would give up while Python imports torch
    argv += ["--show-backtrace", "device", "--print-limit", str(_MOST_REPORTS), "--log-file", _LOG]
    return Wrapper([*argv, *_OPTIONS[check]], [program.parent], _ENVIRONMENT)


def read_run(
    check: SanitizerCheck, text: str, failure: Failure | None, sources: Sequence[SolutionLines]
) -> SanitizerRun:
    """Raises `Unavailable` where the tool itself is at fault."""
    log = parse_log(text)
    defects: dict[object, Defect] = {}
    for report in log.reports[:_MOST_REPORTS]:
        defect = _defect(report, sources)
        key = defect.message, defect.kernel, defect.lines
        if first := defects.get(key):
            defect = first.model_copy(update={"reports": first.reports + defect.reports})
        defects[key] = defect
    refused = log.trouble and "not supported" in log.trouble
    if not defects and (refused or (failure and failure.verdict == "harness_error")):
        cause = log.trouble or (failure.message[-300:] if failure else "")
        raise Unavailable(f"compute-sanitizer cannot run here: {cause}")
    unfinished = log.trouble or (None if log.has_summary else "the tool wrote no summary")
    if failure:
        late = failure.verdict == "timeout"
        unfinished = "it ran out of time; try a smaller size" if late else failure.message[:300]
    return SanitizerRun(
        check=check, defects=tuple(defects.values())[:_MOST_DEFECTS], unfinished=unfinished
    )


def _sources(specimen: Specimen) -> list[SolutionLines]:
    requests = [request for request, _ in specimen.extensions]
    return [SolutionLines(specimen.source, request) for request in (*requests, None)]


def _defect(report: Report, sources: Sequence[SolutionLines]) -> Defect:
    names = [short_name(function) for function in report.functions]
    # Every extension's file has the same name, so only a function's name tells them apart.
    source = max(sources, key=lambda each: sum(map(each.mentions, names)))
    lines = tuple(dict.fromkeys(filter(None, map(source.find, report.accesses))))[:4]
    return Defect(
        message=report.message,
        kernel=names[-1] if names else "",
        lines=lines,
        quotes=tuple(map(source.quote, lines)),
        detail=report.detail,
        reports=report.count,
    )
