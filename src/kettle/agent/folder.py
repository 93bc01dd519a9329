"""Making a run folder. No earlier work is ever written over."""

import itertools
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from kettle.common.errors import MachineError, UsageError
from kettle.runs.layout import EPISODES_FOLDER, REPORT_FOLDER, RUN_FILE, Run

MAX_ID_CHARS = 100


def default_run_folder() -> Path:
    """A new name under runs/. The random part keeps apart runs that start in the same second."""
    return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def check_unused(folder: Path) -> None:
    found = [n for n in (RUN_FILE, EPISODES_FOLDER, REPORT_FOLDER) if os.path.lexists(folder / n)]
    if found:
        raise UsageError(
            f"{folder} already holds {found[0]}, and kettle never writes over a run. "
            "Choose another folder with --out."
        )


def create_run(folder: Path, run: Run) -> None:
    try:
        # Of two processes that want the same folder, only one can make this.
        (folder / EPISODES_FOLDER).mkdir(parents=True)
    except OSError as error:
        check_unused(folder)
        raise _unusable(folder, error) from error
    with writing(folder), (folder / RUN_FILE).open("x", encoding="utf-8") as file:
        file.write(run.model_dump_json(indent=2) + "\n")


def join_run(folder: Path, run: Run) -> None:
    """Make the run, unless the same kind of work has. Any number of processes may add to it."""
    draft = folder / f".{RUN_FILE}.{secrets.token_hex(4)}"
    try:
        if not os.path.lexists(folder / RUN_FILE):
            (folder / EPISODES_FOLDER).mkdir(parents=True, exist_ok=True)
            draft.write_text(run.model_dump_json(indent=2) + "\n", encoding="utf-8")
            draft.replace(folder / RUN_FILE)
        is_ours = Run.model_validate_json((folder / RUN_FILE).read_bytes()).model == run.model
    except OSError as error:
        raise _unusable(folder, error) from error
    except ValidationError:
        is_ours = False
    if not is_ours:
        raise UsageError(f"{folder} holds another kind of run. Choose another folder.")


def create_episode(run_folder: Path, problem_name: str) -> Path:
    """A new folder, whose name is the episode's id."""
    with writing(run_folder):
        while True:
            folder = new_name(run_folder / EPISODES_FOLDER, problem_name)
            with suppress(FileExistsError):  # another process was first
                folder.mkdir(parents=True)
                return folder


def new_name(parent: Path, name: str, suffix: str = "") -> Path:
    """An unused one that is safe in a path, a URL and a shell."""
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", name)[-MAX_ID_CHARS:].strip("-") or "problem"
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (parent / f"{each}{suffix}" for each in stems)
    return next(path for path in paths if not os.path.lexists(path))


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(f"Cannot write to {folder}: {error.strerror}.") from error


def _unusable(folder: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot make the run folder {folder}: {error.strerror}.")
