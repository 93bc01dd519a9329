"""Faults that stop a command. A solution's faults are verdicts, never exceptions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Spelling = Callable[[str, str], str]  # of a setting's name and a value, which may be empty

_spelling: ContextVar[Spelling] = ContextVar(
    "spelling", default=lambda name, value: f'{name}="{value}"' if value else name
)


class KettleError(Exception):
    """A fault whose message is written for the user."""

    exit_status = 3


class UsageError(KettleError, ValueError):
    """A bad argument, setting or input file."""

    exit_status = 2


class MachineError(KettleError):
    """The machine lacks something, or kettle's own processes failed."""


def spell(name: str, value: str = "") -> str:
    """A setting, for a message, as its reader would type it: by default, as a Python keyword."""
    return _spelling.get()(name, value)


@contextmanager
def spelled(spelling: Spelling) -> Iterator[None]:
    """A view sets this around its work, because a message is logged as soon as it is made."""
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)
