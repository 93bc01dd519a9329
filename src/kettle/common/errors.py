"""Faults that stop a command. A solution's faults are verdicts, never exceptions."""


class KettleError(Exception):
    """A fault whose message is written for the user."""

    exit_status = 3


class UsageError(KettleError, ValueError):
    """A bad argument, setting or input file."""

    exit_status = 2


class MachineError(KettleError):
    """The machine lacks something, or kettle's own processes failed."""
