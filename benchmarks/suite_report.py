"""The results file of suite.py, and the targets, tables and charts that are made from it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kettle.problems.catalog import find_problems
from kettle.records.base import Record

SIZES = ("small", "awkward", "large")
LAYERED = ("gather_linear", "pipeline_mlp")
PROBLEMS = [Path(problem.name).name for problem in find_problems("collectives")]
MEMORY_BOUND = [name for name in PROBLEMS if name not in LAYERED]
BEGIN, END = "<!-- benchmarks/suite.py writes from here -->", "<!-- to here -->"
NAMES = {"cuda": "CUDA", "triton": "Triton", "cpp": "C++"}
COLOURS = {
    "CUDA": "#0072b2",
    "C++": "#0072b2",
    "Triton": "#009e73",
    "torch.compile": "#e69f00",
    "autotuned": "#d55e00",
    "eager": "#999999",
}


class Row(Record):
    device: str
    machine: str
    problem: str
    backend: str  # or "copy": the kernel that only copies this problem's input
    step: str
    outcome: str
    message: str = ""
    flags: tuple[str, ...] = ()
    launches: int | None = None
    time_us: float | None = None
    call_us: float | None = None
    eager_us: float | None = None
    eager_call_us: float | None = None
    compile_us: float | None = None
    autotune_us: float | None = None
    least_bytes: int | None = None
    copy_gb_s: float | None = None

    @property
    def key(self) -> tuple[str, ...]:
        return self.device, self.step, self.problem, self.backend

    @property
    def place(self) -> tuple[str, ...]:
        """Times from two machines never replace each other, or share a line."""
        return *self.key, self.machine if self.step in SIZES else ""

    @property
    def passed(self) -> bool:
        return self.outcome in ("correct", "clean")

    def share_of_copy(self, time_us: float | None) -> float | None:
        return ratio(ratio(self.least_bytes, self.copy_gb_s), time_us and 1000 * time_us)


def ratio(first: float | None, second: float | None) -> float | None:
    return first / second if first and second else None


def read_rows(path: Path) -> list[Row]:
    lines = path.read_text().splitlines() if path.exists() else []
    return list({row.place: row for row in map(Row.model_validate_json, lines)}.values())


def add_row(path: Path, row: Row, unasked: Iterable[str] = ()) -> None:
    """Baselines that this run did not ask for keep their times from the row that it replaces."""
    known = {old.place: old for old in read_rows(path)}
    if old := known.get(row.place):
        row = row.model_copy(update={f"{name}_us": getattr(old, f"{name}_us") for name in unasked})
    rows = (known | {row.place: row}).values()
    spare = path.with_suffix(".new")
    spare.write_text("".join(f"{r.model_dump_json(exclude_defaults=True)}\n" for r in rows))
    spare.replace(path)


@dataclass(frozen=True)
class Target:
    text: str
    cases: list[tuple[str, ...]]  # keys of rows
    figure: Callable[[Row], float | None]
    holds: Callable[[float], bool]
    form: str = "{:.2f}"

    def cells(self, rows: list[Row]) -> list[str]:
        found = [row for row in rows if row.key in self.cases and row.outcome != "unfinished"]
        figures = {row: value for row in found if (value := self.figure(row)) is not None}
        missed = [r for r in found if not r.passed or (r in figures and not self.holds(figures[r]))]
        if missed:
            state = "**missed**: " + ", ".join(
                sorted({f"{r.problem} at `{r.step}`" for r in missed})
            )
        elif len({row.key for row in figures}) == len(self.cases):
            state = "met"
        else:
            state = "met where measured" if figures else "not measured"
        ends = (self.form.format(end(figures.values())) for end in (min, max) if figures)
        measured = f"{len({row.key for row in (*figures, *missed)})} of {len(self.cases)}"
        return [self.text, measured, " to ".join(dict.fromkeys(ends)), state]


def targets(rows: list[Row]) -> list[Target]:
    by_place = {row.place: row for row in rows}

    def cuda(problems: Iterable[str], *steps: str) -> list[tuple[str, ...]]:
        return [("cuda", step, problem, "cuda") for step in steps for problem in problems]

    def over_copy(row: Row) -> float | None:
        copy = by_place.get((*row.key[:3], "copy", row.machine))
        return ratio(row.time_us, copy and copy.time_us)

    small, large = cuda(MEMORY_BOUND, "small"), cuda(MEMORY_BOUND, "large")
    return [
        Target(
            "`large`: at least 92 % of the copy bandwidth",
            large,
            lambda row: row.share_of_copy(row.time_us),
            lambda share: share >= 0.92,
            "{:.1%}",
        ),
        Target("`small`: one launch", small, lambda row: row.launches, lambda n: n == 1, "{}"),
        Target("`small`: at most 1.3 × a copying kernel", small, over_copy, lambda x: x <= 1.3),
        Target(
            "`small`: call time below 1 × eager's",
            small,
            lambda row: ratio(row.call_us, row.eager_call_us),
            lambda x: x < 1,
        ),
        Target(
            "every size: at most 1.03 × eager",
            cuda(PROBLEMS, *SIZES),
            lambda row: ratio(row.time_us, row.eager_us),
            lambda x: x <= 1.03,
        ),
        Target(
            "every size: at most 1.03 × `torch.compile`",
            cuda(PROBLEMS, *SIZES),
            lambda row: ratio(row.time_us, row.compile_us),
            lambda x: x <= 1.03,
        ),
        Target(
            "`large`: at most 1.03 × autotuned `torch.compile`",
            cuda(PROBLEMS, "large"),
            lambda row: ratio(row.time_us, row.autotune_us),
            lambda x: x <= 1.03,
        ),
        Target(
            "all four sanitizers clean",
            cuda(PROBLEMS, "sanitize"),
            lambda row: row.passed,
            bool,
            "",
        ),
        Target(
            "CPU, `large`: logsumexp and masked sum at least 3 × as fast as eager",
            [("cpu", "large", problem, "cpp") for problem in ("logsumexp", "masked_sum")],
            lambda row: ratio(row.eager_us, row.time_us),
            lambda x: x >= 3,
        ),
    ]


def table(head: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *lines])


def shown(value: float | None, form: str = "") -> str:
    if value is None:
        return "–"
    return format(value, form or (",.0f" if value >= 100 else "#.3g"))


def line_of(row: Row) -> list[str]:
    streams = row.step == "large" and row.problem in MEMORY_BOUND
    return [
        row.problem,
        f"`{row.step}`",
        NAMES[row.backend],
        shown(row.time_us) if row.passed else row.outcome,
        shown(row.eager_us),
        shown(row.compile_us),
        shown(row.autotune_us),
        shown(ratio(row.eager_us, row.time_us)),
        shown(row.share_of_copy(row.time_us) if streams else None, ".0%"),
    ]


def section(rows: list[Row]) -> str:
    lines = (target.cells(rows) for target in targets(rows))
    parts = [table(["target", "cases measured", "range", "result"], lines)]
    baselines = ["eager", "`torch.compile`", "autotuned"]
    head = ["problem", "size", "backend", "μs", *baselines, "speedup", "of a copy"]
    for device in ("cuda", "cpu"):
        for index, timed in enumerate(by_machine(rows, device)):
            timed.sort(key=lambda row: (row.problem, SIZES.index(row.step), row.backend))
            rates = sorted({f"{row.copy_gb_s:,.0f}" for row in timed if row.copy_gb_s})
            copy = f" A copy moves {' or '.join(rates)} GB/s." if rates else ""
            parts.append(f"**{timed[0].machine}.**{copy}")
            if index == 0 and any(bars(rows, device)):
                parts.append(
                    f"![Share of the copy bandwidth at the large size](suite_{device}.svg)"
                )
            parts.append(table(head, map(line_of, timed)))
    return "\n\n".join(parts)


def by_machine(rows: list[Row], device: str) -> list[list[Row]]:
    """The timed rows. The machine with the most comes first, and gets the chart."""
    machines: dict[str, list[Row]] = {}
    for row in rows:
        if row.device == device and row.step in SIZES and row.backend in NAMES:
            machines.setdefault(row.machine, []).append(row)
    return sorted(machines.values(), key=len, reverse=True)


def bars(rows: list[Row], device: str) -> Iterator[tuple[str, dict[str, float]]]:
    rows = next(iter(by_machine(rows, device)), [])
    for problem in MEMORY_BOUND:
        found = [row for row in rows if row.key[:3] == (device, "large", problem) and row.time_us]
        found.sort(key=lambda row: row.backend)
        shares = {NAMES[row.backend]: row.share_of_copy(row.time_us) for row in found}
        for row in found[:1]:
            shares["autotuned"] = row.share_of_copy(row.autotune_us)
            shares["torch.compile"] = row.share_of_copy(row.compile_us)
            shares["eager"] = row.share_of_copy(row.eager_us)
        if known := {name: share for name, share in shares.items() if share}:
            yield problem, known


def chart(groups: list[tuple[str, dict[str, float]]]) -> str:
    left, top, width = 130, 48, 760
    scale = 490 / max(1, *(share for _, shares in groups for share in shares.values()))
    marks, y = [], top
    for problem, shares in groups:
        marks.append(f'<text x="{left - 8}" y="{y + 11}" text-anchor="end">{problem}</text>')
        for name, share in shares.items():
            length = round(share * scale, 1)
            marks += [
                f'<rect x="{left}" y="{y}" width="{length}" height="12" fill="{COLOURS[name]}"/>',
                f'<text x="{left + length + 5:.1f}" y="{y + 11}" stroke="white" stroke-width="4" '
                f'paint-order="stroke">{share:.0%} {name}</text>',
            ]
            y += 15
        y += 12
    copy_x = round(left + scale, 1)
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {y}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{y}" fill="white"/>',
        '<text x="8" y="18" font-size="14" font-weight="bold">Least bytes over time at the large '
        "size, as a share of the measured copy bandwidth</text>",
        f'<path d="M{copy_x} {top - 6}V{y - 8}" stroke="#444" stroke-dasharray="3"/>',
        f'<text x="{copy_x}" y="{top - 10}" text-anchor="middle">a copy</text>',
    ]
    return "\n".join([*frame, *marks, "</svg>\n"])


def write_page(page: Path, rows: list[Row]) -> None:
    """Replaces the text between the markers, and adds them to a page that has none."""
    before, _, rest = (page.read_text() if page.exists() else "").partition(BEGIN)
    after = rest.partition(END)[2] or "\n"
    page.write_text(f"{before}{BEGIN}\n\n{section(rows)}\n\n{END}{after}")
    for device in ("cuda", "cpu"):
        if groups := list(bars(rows, device)):
            page.with_name(f"suite_{device}.svg").write_text(chart(groups))
