"""What a survey and a folder say, as tables for the terminal and for the page."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from kettle.acceleration.record import Accelerated, Speed
from kettle.common import units
from kettle.common.text import visible

if TYPE_CHECKING:
    from kettle.acceleration.survey import Survey

_WIDTH = 120


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numbers: range  # the columns that hold them


def survey_table(survey: "Survey") -> Table:
    columns = "calls", "forward", "backward", "share", "time / floor", "most gain"
    rows: list[tuple[str, ...]] = [
        (
            each.name,
            units.count(each.calls),
            units.duration(each.forward_us),
            units.duration(each.backward_us) if each.backward_us else "",
            units.whole_share(each.share),
            units.ratio((each.forward_us + each.backward_us) / each.floor_us)
            if each.floor_us
            else "",
            units.ratio(each.most_gain),
            each.left_out or "",
        )
        for each in survey
    ]
    title = f"{units.duration(survey.device_us)} of device time. Each row includes all inside it."
    return Table(title, ("module or function", *columns, "left out, because"), rows, range(1, 7))


def folder_tables(record: Accelerated) -> list[Table]:
    replaced: list[tuple[str, ...]] = [
        (each.name, _share(each.share), units.count(each.calls), gain(each.speed), each.author)
        for each in record.replaced
    ]
    left: list[tuple[str, ...]] = [(e.name, _share(e.share), e.reason) for e in record.left]
    tables = [
        Table(
            "Replaced", ("what", "share", "calls", "gain of the whole", "by"), replaced, range(1, 4)
        ),
        Table("Left as it was", ("what", "share", "because"), left, range(1, 2)),
    ]
    return [table for table in tables if table.rows]


def conclusions(record: Accelerated) -> list[str]:
    if not record.replaced:
        return ["Nothing made the model faster, so `apply` will leave it as it is."]
    lines = ["Nothing was timed, so the model may be no faster."]
    if speed := record.speed:
        times = f"{units.duration(speed.original_us)} to {units.duration(speed.accelerated_us)}"
        lines = [f"Speedup {gain(speed)} on {record.device.name}: from {times}."]
        if speed.original_peak_bytes and speed.accelerated_peak_bytes:
            old, new = (
                units.size(speed.original_peak_bytes),
                units.size(speed.accelerated_peak_bytes),
            )
            lines.append(f"Peak memory: from {old} to {new}.")
    if agreement := record.agreement:
        lines.append(
            f"{units.count(agreement.tensors, 'tensor')} of outputs and gradients agree with the "
            f"original's. Closest to its tolerance is {agreement.worst}: "
            f"{units.error(agreement.error)} of {units.error(agreement.tolerance)}."
        )
    return lines


def gain(speed: Speed | None) -> str:
    if speed is None:
        return "not timed"
    text = f"{speed.speedup:.3f}× ({units.interval(speed.speedup_ci)})"
    if speed.gpu_saving_us and not speed.is_faster:
        text += f", {units.duration(speed.gpu_saving_us)} less on the GPU"
    return text


def as_text(*tables: Table, closing: Iterable[str] = ()) -> str:
    """Every cell is a `Text`, so that nothing in it is read as markup."""
    console = Console(
        file=(file := io.StringIO()), width=_WIDTH, color_system=None, force_jupyter=False
    )
    for table in tables:
        columns = [
            Column(name, justify="right" if index in table.numbers else "left", overflow="fold")
            for index, name in enumerate(table.columns)
        ]
        drawn = RichTable(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for row in table.rows:
            drawn.add_row(*(Text(visible(cell)) for cell in row))
        console.print(Text(table.title), drawn, "")
    lines = [*file.getvalue().splitlines(), *map(visible, closing)]
    return "\n".join(line.rstrip() for line in lines).rstrip()


def _share(share: float | None) -> str:
    return "" if share is None else units.whole_share(share)
