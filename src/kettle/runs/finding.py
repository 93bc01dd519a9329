"""Finding the event logs of run folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.common.text import file_stem
from kettle.runs.layout import EPISODES_FOLDER, RUN_FILE, event_logs


@dataclass(frozen=True)
class Log:
    path: Path
    run: str
    page: str  # within the report


def name_runs(runs: Sequence[Path]) -> dict[str, Path]:
    """Each folder once, under the shortest end of its path that tells it from the others."""
    folders = list(dict.fromkeys(map(_run_folder, runs)))
    named = {}
    for folder in folders:
        others = [other.parts for other in folders if other != folder]
        depth = 1
        while any(other[-depth:] == folder.parts[-depth:] for other in others):
            depth += 1
        named["/".join(folder.parts[-depth:])] = folder
    return {_valid(name): folder for name, folder in named.items()}


def find_logs(runs: dict[str, Path]) -> list[Log]:
    logs = []
    for run, folder in runs.items():
        for path in event_logs(folder):
            name = path.parts[-2]
            logs.append(Log(path, run, f"episodes/{file_stem(name, f'{run}/{name}')}.html"))
    return logs


def _valid(name: str) -> str:
    """A folder's name need not be valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _run_folder(run: Path) -> Path:
    try:
        if (run / RUN_FILE).is_file() or (run / EPISODES_FOLDER).is_dir():
            return run.resolve()
        exists = run.exists()
    except OSError as error:
        raise UsageError(f"Cannot read {run}: {error.strerror}.") from error
    if not exists:
        raise UsageError(f"There is no run at {run}.")
    raise UsageError(f"{run} is not a run folder: it has no {RUN_FILE} and no {EPISODES_FOLDER}/.")
