"""How wide and how long a run searches. An episode's own budget is the plan's."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from kettle.common.errors import spell
from kettle.records.base import Record
from kettle.records.options import Option
from kettle.search.tally import RunTally

USUAL_CONCURRENCY = 4


class Search(Record):
    samples: Annotated[
        int, Field(ge=1, le=256), Option("Episodes side by side, for each problem.")
    ] = 1
    rounds: Annotated[
        int, Field(ge=1, le=100), Option("Each starts from the best kernels so far.")
    ] = 1
    concurrency: Annotated[
        Annotated[int, Field(ge=1, le=4096)] | None,
        Option("Episodes at a time.", default=f"{USUAL_CONCURRENCY}, or the samples if more"),
    ] = None
    max_total_tokens: Annotated[
        PositiveInt | None, Option("Input and output, for the whole run.")
    ] = None
    max_total_cost_usd: Annotated[PositiveFloat | None, Option("For the whole run.", "DOLLARS")] = (
        None
    )
    strategy: str = "rounds"  # its row in strategies/table.py

    def reached_cap(self, tally: RunTally) -> str | None:
        if (tokens := self.max_total_tokens) and tally.tokens >= tokens:
            return f"The run has reached {spell('max_total_tokens')}, {tokens:,}."
        if (cost_usd := self.max_total_cost_usd) and (tally.cost_usd or 0) >= cost_usd:
            return f"The run has reached {spell('max_total_cost_usd')}, {cost_usd:g}."
        return None
