"""Reads `ncu --csv --page raw --print-metric-instances details`. A solution can forge it."""

import re
from dataclasses import dataclass

_LARGEST_VALUE = 1e18
_INSTANCE = re.compile(r"[( ](0x[0-9a-f]{1,16}|[1-9]\d{0,19}): ([\d,.]{1,40})")
_ERROR = re.compile(r"^==ERROR== (.+)", re.MULTILINE)


@dataclass(frozen=True)
class Reading:
    """One launch. A metric that ncu could not collect is absent."""

    symbol: str
    cells: dict[str, str]

    def total(self, metric: str) -> float | None:
        return _number(self.cells.get(metric, "").partition(" ")[0])

    def by_address(self, metric: str) -> dict[int, float]:
        """For a metric that is kept for each instruction."""
        pairs = _INSTANCE.findall(self.cells.get(metric, ""))
        return {int(address, 0): _number(value) or 0 for address, value in pairs}


def parse_readings(text: str) -> list[Reading]:
    # Every cell is quoted and none holds a quote; some are too long for the csv module.
    rows = [line[1:-1].split('","') for line in text.splitlines() if line.startswith('"')]
    names = next((row for row in rows if "Kernel Name" in row), [])
    launches = [row for row in rows if len(row) == len(names) and row[0].isdigit()]
    cells = [dict(zip(names, row, strict=True)) for row in launches]
    return [Reading(launch["Kernel Name"], launch) for launch in cells]


def first_error(text: str) -> str | None:
    found = _ERROR.search(text)
    return found[1].strip() if found else None


def _number(text: str) -> float | None:
    try:
        value = float(text.replace(",", ""))
    except ValueError:
        return None
    return value if 0 <= value <= _LARGEST_VALUE else None
