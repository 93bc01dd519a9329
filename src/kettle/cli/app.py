"""The `kettle` command."""

import errno
import io
import signal
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any, TextIO

import typer

from kettle.cli import (
    accelerate,
    authoring,
    machine,
    problems,
    regrade,
    results,
    run,
    servers,
    sweep,
    tool_commands,
    tune,
)
from kettle.cli.options import as_flag
from kettle.common.errors import KettleError, MachineError, spelled

COMMANDS: dict[str, Callable[..., None]] = {
    "accelerate": accelerate.accelerate_command,
    "run": run.run_command,
    "eval": tool_commands.eval_command,
    "compile": tool_commands.compile_command,
    "lint": tool_commands.lint_command,
    "tune": tune.tune_command,
    "profile": tool_commands.profile_command,
    "roofline": tool_commands.roofline_command,
    "disassemble": tool_commands.disassemble_command,
    "sanitize": tool_commands.sanitize_command,
    "problems": problems.problems_command,
    "new": authoring.new_command,
    "export": authoring.export_command,
    "sweep": sweep.sweep_command,
    "regrade": regrade.regrade_command,
    "scores": results.scores_command,
    "report": results.report_command,
    "trajectories": results.trajectories_command,
    "mcp": servers.mcp_command,
    "serve": servers.serve_command,
    "doctor": machine.doctor_command,
    "clear-cache": machine.clear_cache_command,
}


def build_app(wanted: Collection[str] = COMMANDS) -> typer.Typer:
    """Only the `wanted` commands get their options, so that `kettle --help` loads no record."""
    app = typer.Typer(
        help="Turn a PyTorch module into a faster kernel, and grade the result.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # drawing boxes would double the time of --help
    )
    for name, command in COMMANDS.items():
        if name in wanted:
            from kettle.cli.settings import with_settings

            app.command(name)(with_settings(command))
        else:
            app.command(name, help=command.__doc__)(lambda: None)
    return app


def main() -> None:
    if sys.platform != "win32":
        _outlive_the_terminal()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # JSON is printed as ASCII
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        with spelled(as_flag):
            build_app(sys.argv[1:])(prog_name="kettle")
    except KettleError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        _fail(f"The disk is full: {error}" if full else str(error), MachineError.exit_status)
    except Exception:  # noqa: BLE001 (Python's own status, 1, would blame the solution)
        import traceback

        _fail(f"This is a bug in kettle:\n{traceback.format_exc()}", MachineError.exit_status)


class _Screen(io.FileIO):
    """What cannot be shown is dropped, so that the work can still end in order."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _outlive_the_terminal() -> None:
    def hang_up(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell and the kernel each send one
        signal.raise_signal(signal.SIGTERM)

    def screen(stream: TextIO) -> TextIO:
        buffer = io.BufferedWriter(_Screen(stream.fileno(), "w", closefd=False))
        return io.TextIOWrapper(buffer, stream.encoding, line_buffering=True)

    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup has it ignored
        signal.signal(signal.SIGHUP, hang_up)
    if sys.stderr is sys.__stderr__ and sys.stderr:
        sys.stderr = screen(sys.stderr)
    if sys.stdout and sys.stdout.isatty():  # a result that a file or a pipe loses is a fault
        sys.stdout = screen(sys.stdout)


def _fail(message: str, status: int) -> None:
    from kettle.common.text import visible

    print(f"error: {visible(message)}", file=sys.stderr)
    sys.exit(status)
