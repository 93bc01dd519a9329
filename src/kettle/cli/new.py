"""kettle new: a problem file to fill in, or one made from the user's module."""

from pathlib import Path
from typing import Annotated

import typer

from kettle.cli.options import split_names
from kettle.cli.own_options import Device, Overwrite, Readable
from kettle.common.errors import UsageError


def new_command(
    file: Annotated[Path, typer.Argument(metavar="FILE.py", help="The problem file to write.")],
    module: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE:EXPRESSION",
            help="A file or an importable module, and Python that makes the nn.Module from its "
            "names: 'model.py:Block(64).eval()'.",
        ),
    ] = None,
    inputs: Annotated[
        str | None,
        typer.Option(
            metavar="ARGUMENTS",
            help="Example arguments, as in a call: 'torch.randn(8, 64), mask=make_mask()'.",
        ),
    ] = None,
    fixed: Annotated[
        str, typer.Option(metavar="NAME[,NAME]", help="Inputs that keep the examples' values.")
    ] = "",
    readable: Readable = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write a problem file to fill in, or make one from your own module."""
    import shlex

    from kettle.authoring.new import check_free, write_blank
    from kettle.common.text import visible

    check_free(file, overwrite=overwrite)
    options = [word for folder in readable or () for word in ("--readable", str(folder))]
    arguments = shlex.join([str(file), *options])
    if module is None and inputs is None and not fixed:
        write_blank(file)
        advice = f"Put your module in it, and check it with: kettle problems {arguments} --check"
    elif module is None or inputs is None:
        raise UsageError("To make a problem from a module, give both --module and --inputs.")
    else:
        _from_module(file, module, inputs, split_names(fixed), readable or [], device)
        advice = f"It passes against itself. Next: kettle run {arguments} --model SPEC"
    typer.echo(visible(f"Wrote {file}. {advice}"))


def _from_module(
    file: Path, module: str, inputs: str, fixed: tuple[str, ...], readable: list[Path], device: str
) -> None:
    import asyncio
    import warnings

    from kettle.authoring.from_shell import load_module_and_inputs, split_module_option
    from kettle.authoring.new import check, write_captured
    from kettle.cli.progress import status_line
    from kettle.executor.local import LocalExecutor

    source, expression = split_module_option(module)
    if Path(source).resolve() == file.resolve():
        raise UsageError(f"{file} is the module's own file. Choose another name for the problem.")
    with LocalExecutor(device, readable=readable) as executor:
        write_captured(file, *load_module_and_inputs(source, expression, inputs), fixed, readable)
        with status_line() as status:
            status("Checking the problem")
            notes = asyncio.run(check(file, executor))
    for note in notes:
        warnings.warn(note, stacklevel=1)
