"""Failing a call that wrote outside a tensor."""

from kettle.records.job_record import JobFailed
from kettle.wire.replies import Called, Overrun

_MOST_SHOWN = 3
_PLACES = {"before": "before the start of", "after": "past the end of"}
_CAUSES = {
    "before": "Look for a negative index, such as a padding token's -1.",
    "after": "Look for a missing bounds check in the last block, or a vector store over the tail.",
    "between": "It is a view of a larger tensor: use its strides.",
}


def check_overruns(called: Called, draw: str) -> None:
    if shown := called.overruns[:_MOST_SHOWN]:
        where = ", and ".join(map(_describe, shown))
        message = f"On {draw}, the solution wrote {where}. {_CAUSES[shown[0].side]}"
        raise JobFailed("incorrect", "out_of_bounds", message)


def _describe(overrun: Overrun) -> str:
    elements = "1 element" if overrun.elements == 1 else f"{overrun.elements:,} elements"
    amount = f"{elements} ({overrun.nbytes:,} bytes)"
    if overrun.side == "between":
        return f"{amount} between or beside the elements of {overrun.tensor}"
    reach = "at least" if overrun.at_least else "up to"
    return f"{reach} {amount} {_PLACES[overrun.side]} {overrun.tensor}"
