"""The solutions to grade in a regrade: those of a run, or ready-made files."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kettle.backends.table import default_backend, detect_backend
from kettle.common.errors import UsageError
from kettle.problems.solutions import read_solution
from kettle.problems.source import clean_solution
from kettle.records.device import Machine
from kettle.records.events import RESUMABLE, Budget, EpisodeEnded, EpisodeStarted
from kettle.records.job import MIB, Problem, Settings
from kettle.runs.episode_log import NotBegun, read_start_and_end
from kettle.runs.folder import RunFolder
from kettle.runs.run_file import Omission, RegradeRun
from kettle.sweep.plan import episode_id
from kettle.sweep.solution_files import kernelbench_sample, match_solutions

FILES_MODEL = "files"
READ_LIMIT_BYTES = 16 * MIB  # the judge applies the limit of the settings


@dataclass(frozen=True)
class Submission:
    """The start of its new episode, and how its old one ended."""

    started: EpisodeStarted
    ended: EpisodeEnded


@dataclass
class Submissions:
    """Each is read when it is needed, since thousands would fill the memory."""

    origin: str
    readers: dict[str, Callable[[Machine], Submission]] = field(default_factory=dict)  # by id
    backends: dict[str, str | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    left_out: Counter[Omission] = field(default_factory=Counter)

    def leave_out(self, why: Omission, what: str, names: Sequence[object]) -> None:
        if names:
            self.left_out[why] += len(names)
            self.notes.append(f"Left out, as {what}: {len(names):,}, such as {names[0]}")


def of_run(run: Path) -> Submissions:
    """Episodes that submitted nothing come too: without them the scores would rise."""
    found, unfinished = Submissions(run.resolve().name), []
    for log in RunFolder(run).logs():
        try:
            started, ended = read_start_and_end(log)
        except NotBegun:
            ended = None
        except UsageError as error:
            found.notes.append(f"Left out: {error}")
            found.left_out["unfinished"] += 1
            continue
        if ended and ended.ending not in RESUMABLE:
            found.readers[log.parent.name] = partial(_from_log, log, found.origin)
            found.backends[log.parent.name] = started.backend
        else:
            unfinished.append(log.parent.name)
    if not found.readers:
        raise UsageError("\n".join([f"{run} holds no finished episode.", *found.notes]))
    found.leave_out("unfinished", "they are not finished", unfinished)
    _inherit_gaps(found, RunFolder(run))
    return found


def _inherit_gaps(found: Submissions, original: RunFolder) -> None:
    """The regrade of a run that is not whole is not whole either."""
    try:
        record = original.record()
    except UsageError as error:
        found.notes.append(str(error))
        return
    if record and record.planned:
        started = {log.parent.name for log in original.logs()}.difference(record.strays)
        if (missing := record.planned - len(started)) > 0:
            found.left_out["unfinished"] += missing
            found.notes.append(f"Left out, as they were never started: {missing:,}")
    if isinstance(record, RegradeRun):
        found.left_out.update(record.left_out or {})


def of_files(folder: Path, problems: Sequence[Problem]) -> Submissions:
    found, matches = Submissions(folder.resolve().name), match_solutions(folder, problems)
    shown = {path: detect_backend(_read_solution(path)) for path in matches if matches[path]}
    # A file too broken to show its backend is a failure of the others' row, not a row of its own.
    counts = Counter(backend.name for backend in shown.values() if backend)
    usual = max(counts, key=counts.__getitem__, default=None)
    samples: Counter[tuple[str, str | None]] = Counter()
    for path, problem in matches.items():
        if problem:
            backend = used.name if (used := shown[path]) else usual
            samples[problem.name, backend] += 1
            sample = kernelbench_sample(path) or samples[problem.name, backend]
            id_ = episode_id(path.relative_to(folder).with_suffix("").as_posix())
            found.readers[id_] = partial(
                _from_file, path, problem, backend, found.origin, id_, sample
            )
            found.backends[id_] = backend
    if not found.readers:
        raise UsageError(
            f"No file in {folder} is named for one of the problems. Name each as its problem's "
            "file is, or level_L_problem_P_sample_S_kernel.py."
        )
    found.leave_out("no_problem", "they name no problem", [p for p in matches if not matches[p]])
    solved = {name for name, _ in samples}
    unsolved = [problem.name for problem in problems if problem.name not in solved]
    found.leave_out("no_file", "they have no file", unsolved)
    return found


def read_submission(log: Path) -> Submission:
    started, ended = read_start_and_end(log)
    if ended is None:
        raise UsageError(f"{log} has changed while it was being graded again.")
    return Submission(started, ended)


def _from_log(log: Path, origin: str, machine: Machine) -> Submission:
    old, id_ = read_submission(log), log.parent.name
    kept = old.started.model_dump(exclude={"at", "tools", "system_prompt", "user_prompt"})
    new = {"machine": machine, "regraded_from": f"{origin}/{id_}", "episode_id": id_}
    return Submission(_start(**kept | new), old.ended)


def _from_file(
    path: Path,
    problem: Problem,
    backend: str | None,
    label: str,
    id_: str,
    sample: int,
    machine: Machine,
) -> Submission:
    solution = _read_solution(path)
    started = _start(
        episode_id=id_,
        model=FILES_MODEL,
        label=label,
        problem=problem,
        backend=backend or default_backend(machine.device.kind).name,
        settings=Settings(),
        budget=Budget(),
        machine=machine,
        sample=sample,
    )
    return Submission(started, EpisodeEnded(ending="submitted", message="", solution=solution))


def _start(**fields: object) -> EpisodeStarted:
    """No model is asked, so there are no prompts and no tools."""
    return EpisodeStarted.model_validate(
        {"tools": (), "system_prompt": "", "user_prompt": "", **fields}
    )


def _read_solution(path: Path) -> str:
    return clean_solution(read_solution(path, READ_LIMIT_BYTES))
