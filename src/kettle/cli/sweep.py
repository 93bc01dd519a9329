"""kettle sweep: models × problems × backends × tool sets × samples, from one config."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kettle.cli.options import JsonFlag

if TYPE_CHECKING:
    from kettle.records.job import Placement, Settings
    from kettle.sweep.plan import Sweep
    from kettle.sweep.run import SweepRunner


def sweep_command(
    path: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The sweep's config.")],
    settings: "Settings",
    placement: "Placement",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder.", show_default="as the config says"),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan, and run nothing.")
    ] = False,
    convert: Annotated[
        bool, typer.Option("--convert", help="Print a PopcornBench config as one of kettle's.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a grid of episodes, or resume it. Options that are given replace the config's."""
    from kettle.sweep.plan import Sweep, read_config
    from kettle.sweep.run import SweepRunner

    if convert:
        _print_conversion(path, as_json)
        return
    file, config = read_config(path)
    changes = placement.model_dump(exclude_unset=True, exclude={"readable"})
    changes["settings"] = config.settings.updated(settings)
    sweep = Sweep(file, config.model_copy(update=changes), out)
    if dry_run:
        _print_plan(SweepRunner(sweep), as_json)
    else:
        _run(sweep, [*map(sweep.path_of, config.readable), *placement.readable], as_json)


def _run(sweep: "Sweep", readable: list[Path], as_json: bool) -> None:
    from kettle.cli.sweep_view import SweepView
    from kettle.executor.opening import open_executor
    from kettle.runs.folder import RunFolder
    from kettle.runs.run_file import SweepRun
    from kettle.sweep.run import SweepRunner

    config, view = sweep.config, SweepView(sweep.folder, "Run the same command again to go on")
    opening = open_executor(
        config.device, scheduler=config.scheduler, jobs=config.jobs, readable=readable
    )
    with RunFolder(sweep.folder).locked(SweepRun), ExitStack() as devices:
        # A local judge starts while the folder is read. A cluster is asked only if there is work.
        pool = devices.enter_context(opening) if config.scheduler is None else None
        runner = SweepRunner(sweep)
        for note in runner.notes():
            view.note(note)
        if runner.pending() and not runner.reached_cap():
            view.follow(runner.run(pool or devices.enter_context(opening), view))
        else:
            runner.record_plan()
            view.begin(runner.tally)
        devices.close()
        tally = runner.tally
        if tally.finished < tally.planned and (cap := runner.reached_cap()):
            view.note(f"{cap} Raise it and run the same command again to go on.")
        view.conclude(as_json, bool(runner.unreadable))


def _print_conversion(path: Path, as_json: bool) -> None:
    import json

    from kettle.common.text import visible
    from kettle.sweep.popcorn import convert

    conversion = convert(path)
    if as_json:
        document = {"format_version": 1, "toml": conversion.toml, "notes": conversion.notes}
        typer.echo(json.dumps(document, indent=2))
        return
    typer.echo(conversion.toml.encode(), nl=False)  # TOML is UTF-8, whatever the locale
    for note in conversion.notes:
        typer.echo(visible(note), err=True)


def _print_plan(runner: "SweepRunner", as_json: bool) -> None:
    import json
    from dataclasses import asdict

    from kettle.cli.sweep_view import describe
    from kettle.common.text import visible

    sweep, config = runner.sweep, runner.sweep.config
    if as_json:
        outcomes = {id_: episode.outcome for id_, episode in runner.statuses.items()}
        episodes = [
            {k: v for k, v in asdict(cell).items() if k != "edition"}
            | {"outcome": outcomes.get(id_)}
            for id_, cell in runner.cells.items()
        ]
        document = {"format_version": 1, "run": str(sweep.folder), "episodes": episodes}
        typer.echo(json.dumps(document, indent=2))
        return
    sides: dict[str, list[str]] = {
        "models": [
            m.model if m.label == m.model else f"{m.label} ({m.model})" for m in config.models
        ],
        "problems": list(sweep.tasks),
        "backends": [*config.backends] or ["cuda on a GPU, else cpp"],
        "tool sets": list(config.tools),
    }
    lines = []
    for side, names in sides.items():
        lines += [f"{side}: {len(names):,}", *(f"  {name}" for name in names)]
    lines += [
        f"samples: {config.samples:,}",
        f"episodes: {len(runner.cells):,}, of which {len(runner.pending()):,} are to run, "
        f"{config.concurrency} at a time",
        f"{sweep.folder}: {describe(runner.tally)}",
        *runner.notes(),
    ]
    typer.echo(visible("\n".join(lines)))
