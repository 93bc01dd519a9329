"""kettle new and kettle export: from the user's module to a problem, and back."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kettle.cli.options import JsonFlag, LocalPlacement, Offers
from kettle.common.errors import UsageError

if TYPE_CHECKING:
    from kettle.authoring.export import Export
    from kettle.executor.base import Executor
    from kettle.records.job import Placement, Settings


Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]


def new_command(
    file: Annotated[Path, typer.Argument(metavar="FILE.py", help="The problem file to write.")],
    placement: LocalPlacement,
    module: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE:EXPRESSION",
            help="A file or an importable module, and Python that makes the nn.Module from its "
            "names: 'model.py:Block(64).eval()'.",
        ),
    ] = None,
    function: Annotated[
        str | None,
        typer.Option(metavar="SOURCE:NAME", help="A function instead: 'model.py:swiglu'."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARGUMENTS",
            help="Example arguments, as in a call: 'torch.randn(8, 64), mask=make_mask()'. "
            "Give it again for each further call.",
        ),
    ] = None,
    fixed: Annotated[
        str, typer.Option(metavar="NAME[,NAME]", help="Inputs that keep the examples' values.")
    ] = "",
    overwrite: Overwrite = False,
) -> None:
    """Write a problem file to fill in, or make one from your own module or function."""
    import shlex

    from kettle.authoring.new import check_free, write_blank
    from kettle.common.text import visible

    check_free(file, overwrite=overwrite)
    options = [word for folder in placement.readable for word in ("--readable", str(folder))]
    arguments = shlex.join([str(file), *options])
    if module is not None and function is not None:
        raise UsageError("Give --module or --function, not both.")
    subject = module if function is None else function
    if subject is None and not inputs and not fixed:
        write_blank(file, overwrite=overwrite)
        advice = f"Put your module in it, and check it with: kettle problems {arguments} --check"
    elif subject is None or not inputs:
        flag = "module" if function is None else "function"
        raise UsageError(f"To make a problem from a {flag}, give both --{flag} and --inputs.")
    else:
        _capture(
            file,
            subject,
            inputs,
            fixed,
            placement,
            is_function=function is not None,
            overwrite=overwrite,
        )
        if len(inputs) > 1:
            arguments += " --size all --timed all"
        advice = f"It passes against itself. Next: kettle run {arguments} --model SPEC"
    typer.echo(visible(f"Wrote {file}. {advice}"))


def _capture(
    file: Path,
    module: str,
    inputs: list[str],
    fixed: str,
    placement: "Placement",
    *,
    is_function: bool,
    overwrite: bool,
) -> None:
    import asyncio
    import warnings

    from kettle.authoring.from_shell import load_module_and_inputs, split_module_option
    from kettle.authoring.new import check, write_captured
    from kettle.cli.progress import status_line
    from kettle.executor.local import LocalExecutor
    from kettle.records.options import read_names

    source, expression = split_module_option(module, is_function=is_function)
    if Path(source).resolve() == file.resolve():
        raise UsageError(f"{file} is the module's own file. Choose another name for the problem.")
    names, readable = read_names(fixed), placement.readable
    with LocalExecutor(placement.device, readable=readable) as executor:
        loaded = load_module_and_inputs(source, expression, inputs, is_function=is_function)
        write_captured(file, *loaded, names, readable, overwrite=overwrite)
        with status_line() as status:
            status("Checking the problem")
            notes = asyncio.run(check(file, executor))
    for note in notes:
        warnings.warn(note, stacklevel=1)


def export_command(
    run: Annotated[str, typer.Argument(metavar="RUN|PROBLEM", help="A run folder, or a problem.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets a folder for each problem.")],
    placement: Annotated["Placement", Offers(("readable",))],
    settings: Annotated["Settings", Offers(hidden=("classic", "energy", "seed", "stock_build"))],
    problem: Annotated[
        str | None,
        typer.Argument(
            metavar="[PROBLEM|SOLUTION]",
            help="After a run, only this one of its problems. After a problem, the solution.",
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda[:N]", help="By default the run's kind.")
    ] = None,
    form: Annotated[
        str, typer.Option("--format", metavar="module|sol", help="sol: a solution.json.")
    ] = "module",
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a solution, or a run's best kernels, and write modules that need no kettle."""
    import asyncio
    import json

    from kettle.authoring.export import export_best, plan_folders
    from kettle.authoring.export.candidates import find_offers
    from kettle.cli.progress import status_line
    from kettle.common.text import visible
    from kettle.executor.opening import shared_executor
    from kettle.scores.best_baseline import closing_lines

    def executor_for(kind: str) -> "Executor":
        return shared_executor(device or kind, placement.readable)

    exports = []
    folders = plan_folders(find_offers(run, problem, settings), out, overwrite=overwrite)
    for folder, candidates in folders.items():
        with status_line() as status:
            export = export_best(
                candidates, folder, executor_for, status, settings, overwrite=overwrite, form=form
            )
            exports.append(asyncio.run(export))
        for warning in exports[-1].warnings:
            typer.echo(visible(f"warning: {warning}"), err=True)
        typer.echo(visible(_summary(exports[-1])), err=as_json)
    for line in closing_lines({each.problem: each.result for each in exports}):
        typer.echo(visible(line), err=as_json)
    if as_json:
        rows = [
            {
                "problem": each.problem,
                "module": each.module and str(each.module),
                "verified": each.record and each.record.model_dump(mode="json"),
                "warnings": each.warnings,
            }
            for each in exports
        ]
        typer.echo(json.dumps({"exports": rows}, indent=2))
    raise typer.Exit(int(any(each.module is None for each in exports)))


def _summary(export: "Export") -> str:
    from kettle.common.units import microseconds, ratio

    if export.record is None:
        return f"{export.problem}: {export.module or 'not exported.'}"
    assert export.record.guard is not None
    line = f"{export.problem}: {export.module}"
    if speed := export.record.speed:
        line += (
            f", speedup {ratio(speed.speedup)}, call time {microseconds(speed.call_us)} against "
            f"{microseconds(speed.original_call_us)}"
        )
    return "\n  verified on ".join([line, *export.record.guard.summary()])
