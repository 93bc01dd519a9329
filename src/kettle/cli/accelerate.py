"""kettle accelerate: from a model to a folder of kernels for it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kettle.cli.options import JsonFlag, Offers
from kettle.common.errors import UsageError

if TYPE_CHECKING:
    from kettle.records.job import Placement


def accelerate_command(
    function: Annotated[
        str,
        typer.Argument(
            metavar="FILE.py:FUNCTION",
            help="It takes no arguments, and returns the model and a function that runs it.",
        ),
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Gets the kernels; the same one resumes.")
    ],
    placement: Annotated["Placement", Offers(("readable",))],
    llm: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Writes kernels for what kettle's own leave.")
    ] = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="For the whole job, such as max_cost_usd=5."),
    ] = None,
    model_option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="For the language model, such as base_url=URL."),
    ] = None,
    no_timing: Annotated[
        bool, typer.Option("--no-timing", help="Keep every correct kernel.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the kernels that make your whole model faster, and write them to a folder."""
    import contextlib
    import sys

    from kettle.api.acceleration import accelerate
    from kettle.authoring.from_shell import load_module_and_inputs
    from kettle.common.text import visible

    source, _, name = function.rpartition(":")
    if not source or not name.isidentifier():
        raise UsageError("Name a function as FILE.py:FUNCTION, such as model.py:make.")
    options: dict[str, Any] = {"budget": _pairs(budget), "model_options": _pairs(model_option)}
    with contextlib.redirect_stdout(sys.stderr):  # the user's code may print
        made, _ = load_module_and_inputs(source, f"{name}()", (), is_function=True, called=name)
        if not (isinstance(made, tuple | list) and len(made) == 2):
            raise UsageError(f"{name}() must return the model, and a function that runs it.")
        model, use = made
        done = accelerate(
            model,
            use,
            out=out,
            llm=llm,
            timing=not no_timing,
            readable=placement.readable,
            **options,
        )
    if as_json:
        typer.echo(done.record.model_dump_json(indent=2, ensure_ascii=True))
    else:
        typer.echo(f"{done}\n{visible(f'Report: {done.report}')}")


def _pairs(entries: list[str] | None) -> dict[str, object]:
    if bad := [entry for entry in entries or () if "=" not in entry]:
        raise UsageError(f"Give NAME=VALUE, not {bad[0]!r}.")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries or ())}
