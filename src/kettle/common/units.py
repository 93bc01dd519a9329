"""Numbers with their units. What was not measured is a dash, and nothing else reads as zero."""

import math
import re
from collections.abc import Callable
from datetime import UTC, datetime

MISSING = "—"
_SPACE = "\N{NO-BREAK SPACE}"


def figure(value: float, digits: int = 3) -> str:
    """So many significant digits, or all of the whole part."""
    if value == 0:
        return "0"
    rounded = abs(float(f"{value:.{digits}g}"))
    if not 1e-3 <= rounded < 1e9:
        return f"{value:.2e}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(rounded)))}f}"


def microseconds(value_us: float | None) -> str:
    """Always in μs, so that two times compare at a glance."""
    return amount(value_us, "μs")


def millijoules(value_mj: float | None) -> str:
    return amount(value_mj, "mJ")


def axis_ends(low_us: float, high_us: float) -> tuple[str, str]:
    """With the digits that it takes to tell them apart: device times spread very little."""
    digits = next((n for n in range(3, 7) if high_us - low_us >= high_us * 10 ** (2 - n)), 7)
    return f"{figure(low_us, digits)}{_SPACE}μs", f"{figure(high_us, digits)}{_SPACE}μs"


def seconds(value_s: float | None) -> str:
    if value_s is None:
        return MISSING
    if 0 < value_s < 0.001:
        return f"<1{_SPACE}ms"
    if 0 < value_s < 0.9995:
        return f"{value_s * 1000:.0f}{_SPACE}ms"
    if value_s < 59.95:
        return f"{value_s:.1f}".removesuffix(".0") + f"{_SPACE}s"
    minutes, rest = divmod(round(value_s), 60)
    parts = (
        [(minutes, "min"), (rest, "s")]
        if minutes < 60
        else [(minutes // 60, "h"), (minutes % 60, "min")]
    )
    return " ".join(f"{number}{_SPACE}{unit}" for number, unit in parts if number)


def duration(value_us: float) -> str:
    """In the unit that suits it. Models read this and `size`, so their space is a plain one."""
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if value_us >= scale:
            return f"{figure(value_us / scale)} {unit}"
    return f"{figure(value_us)} μs"


def size(value_bytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if value_bytes >= 2**power:
            return re.sub(r"\.0*$|(?<=\.\d)0$", "", figure(value_bytes / 2**power)) + f" {unit}"
    return f"{value_bytes} B"


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{figure(value)}×"


def interval(bounds: tuple[float, float]) -> str:
    """Rounded outwards, so that it never looks tighter than it is."""
    low, high = bounds
    if not 1e-3 <= low <= high < 1e9:
        return f"{figure(low)}–{figure(high)}×"
    places = max(0, 2 - math.floor(math.log10(min(high, 10 * low))))
    high_places = max(0, 2 - math.floor(math.log10(high)))
    return f"{_rounded(low, places, math.floor)}–{_rounded(high, high_places, math.ceil)}×"


def _rounded(value: float, places: int, direction: Callable[[float], int]) -> str:
    # The inner rounding drops binary noise: 1.1 * 100 is a little above 110.
    return f"{direction(round(value * 10**places, 6)) / 10**places:,.{places}f}"


def error(value: float | None) -> str:
    return MISSING if value is None else "0" if value == 0 else f"{value:.2e}"


def share(value: float | None) -> str:
    if value is None:
        return MISSING
    digits = "<0.1" if 0 < value < 0.001 else f"{value * 100:.1f}".removesuffix(".0")
    return f"{digits}{_SPACE}%"


def whole_share(value: float) -> str:
    """Never 0 % for something, nor 100 % for less than all."""
    digits = "<1" if 0 < value < 0.005 else ">99" if 0.995 <= value < 1 else f"{value * 100:.0f}"
    return f"{digits}{_SPACE}%"


def dollars(value: float | None) -> str:
    """In cents, or with two significant digits where cents would hide them."""
    if value is None:
        return MISSING
    if not 0 < value < 0.1:
        return f"${value:,.2f}"
    if value < 1e-6:
        return "<$0.000001"
    digits = f"{value:.{1 - math.floor(math.log10(value))}f}"
    return "$" + digits.rstrip("0").ljust(len("0.00"), "0")


def compact(value: float | None) -> str:
    """A large count, such as 41.3k."""
    if value is None:
        return MISSING
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * scale:
            return f"{figure(value / scale)}{suffix}"
    return f"{value:.0f}"


def amount(value: float | None, unit: str) -> str:
    return MISSING if value is None else f"{figure(value)}{_SPACE}{unit}"


def count(value: int | None, noun: str = "") -> str:
    if value is None:
        return MISSING
    return f"{value:,} {noun}{'' if value == 1 else 's'}" if noun else f"{value:,}"


def moment(at: datetime) -> str:
    return at.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
