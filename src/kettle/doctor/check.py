"""One line of the doctor's findings, and a way to ask a program that may be broken."""

import subprocess
from collections.abc import Mapping
from typing import Literal

from kettle.records.base import Record

_TIMEOUT_S = 300

# failed: grading cannot work. warning: it works, but worse. absent: an optional part is not there.
Status = Literal["ok", "absent", "warning", "failed"]


class Check(Record):
    name: str
    status: Status
    found: str
    remedy: str | None = None


def ok(name: str, found: str) -> Check:
    return Check(name=name, status="ok", found=found)


def lacking(name: str, status: Status, found: str, remedy: str) -> Check:
    return Check(name=name, status=status, found=found, remedy=remedy)


class ProgramFailed(Exception):
    """The message is the line of its output that most likely says why."""


def output_of(*command: object, env: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(
            list(map(str, command)),
            input="",
            env=env,
            cwd="/",
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise ProgramFailed(f"no answer in {_TIMEOUT_S} s") from error
    except OSError as error:
        raise ProgramFailed(f"{command[0]}: {error.strerror}") from error
    if done.returncode:
        raise ProgramFailed(likely_cause(done.stderr, done.returncode))
    return done.stdout


def likely_cause(output: str, status: int) -> str:
    lines = output.strip().splitlines() or [f"it ended with status {status}"]
    errors = [] if "Traceback" in output else [x for x in lines if "error" in x.lower()]
    return (errors or lines[-1:])[0].strip()[:300]
