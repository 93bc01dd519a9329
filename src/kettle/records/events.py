"""The events of an episode. Pages, scores and replays are made from these alone."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from kettle.records.base import Record
from kettle.records.device import Machine
from kettle.records.job import Problem, Settings
from kettle.records.job_record import Verdict
from kettle.records.options import Option, read_json
from kettle.records.result import Outcome, Result
from kettle.records.tool_sets import TOOL_SETS_EDITION, as_named_now

Ending = Literal[
    "submitted",
    "out_of_turns",
    "out_of_tool_calls",
    "out_of_time",
    "out_of_context",
    "out_of_tokens",
    "out_of_money",
    "gave_up",
    "provider_error",
    "machine_error",
    "problem_error",
    "interrupted",
]
# None of these is the model's doing, and resuming the episode takes it back.
RESUMABLE: tuple[Ending, ...] = ("provider_error", "machine_error", "interrupted")
Stop = Literal["done", "cut_off", "paused", "refused", "context_full"]
SUBMIT = "submit_kernel"  # the tool whose call is a submission


class Budget(Record):
    max_turns: Annotated[PositiveInt, Option("Replies of the model.")] = 10
    max_tool_calls: Annotated[PositiveInt, Option("Other than the submission.")] = 30
    request_timeout_s: Annotated[
        PositiveFloat, Option("For the model's next token.", "SECONDS")
    ] = 600
    episode_timeout_s: Annotated[PositiveFloat, Option("For one problem.", "SECONDS")] = 3600
    max_retries: Annotated[NonNegativeInt, Option("Of a request that the provider failed.")] = 6
    max_tokens: Annotated[PositiveInt | None, Option("Input and output, for one problem.")] = None
    max_cost_usd: Annotated[PositiveFloat | None, Option("For one problem.", "DOLLARS")] = None
    context_tokens: Annotated[
        PositiveInt | None, Option("Past this, old tool output is trimmed.")
    ] = None


class Prices(Record):
    """In US dollars for a million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None  # None: as other input
    cache_write: NonNegativeFloat | None = None  # None: as other input


class StartingPoint(Record):
    """An existing kernel to improve on. It is timed as a second baseline."""

    source: Annotated[
        str, Option("A solution to improve on; a second baseline.", "FILE", "start_from")
    ]
    gpu: Annotated[
        str | None,
        Option("The GPU that it was written for, to have it ported.", "NAME", "source_gpu"),
    ] = None


class ModelOptions(Record):
    """What each request asks of a provider. Its address and its key are never recorded."""

    reasoning_effort: Annotated[
        str | None, Option("Such as none, low or high; off sends no reasoning fields.", "LEVEL")
    ] = None
    max_output_tokens: Annotated[PositiveInt | None, Option("For one reply.")] = None
    temperature: Annotated[NonNegativeFloat | None, Option("For sampling.", "T")] = None
    top_p: Annotated[float | None, Field(gt=0, le=1), Option("For sampling.", "P")] = None
    extra_body: Annotated[
        dict[str, JsonValue], Option("More fields for each request.", "JSON", read=read_json)
    ] = Field(default_factory=dict)


class ToolSpec(Record):
    name: str
    description: str
    parameters: dict[str, JsonValue]  # JSON Schema


class ToolCall(Record):
    id: str
    name: str
    arguments: str  # as the model wrote them, so not always valid JSON


class Usage(Record):
    input_tokens: int  # cached ones included
    output_tokens: int  # reasoning included
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_write_tokens: int | None = None

    def cost_usd(self, prices: Prices) -> float:
        cost = self.input_tokens * prices.input + self.output_tokens * prices.output
        for tokens, price in (
            (self.cached_tokens, prices.cached_input),
            (self.cache_write_tokens, prices.cache_write),
        ):
            if tokens and price is not None:
                cost += min(tokens, self.input_tokens) * (price - prices.input)
        return cost / 1e6


class Reply(Record):
    """One answer of a model: normalised for the report, and as sent for the next request."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop: Stop = "done"
    usage: Usage | None = None
    provider_items: tuple[JsonValue, ...] = ()


class Timestamped(Record):
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))


class EpisodeStarted(Timestamped):
    type: Literal["episode_started"] = "episode_started"
    format_version: Literal[1] = 1
    episode_id: str
    model: str  # the spec, such as "openai/NAME", "shipped" or "replay/PATH"
    problem: Problem
    backend: str
    backend_required: bool = False  # else it was only suggested, or guessed from a file
    settings: Settings
    budget: Budget
    machine: Machine
    tools: tuple[ToolSpec, ...]
    system_prompt: str
    user_prompt: str
    label: str | None = None  # what a sweep calls the model; None: the spec
    tool_set: str | None = None  # as it was named, such as "default" or "one_shot"
    tool_sets_edition: int = TOOL_SETS_EDITION
    sample: int = 1
    round: int = 1
    parent: str | None = None  # the episode whose best kernel is `start`
    start: StartingPoint | None = None
    fallback: bool = False  # with no passing submission, the best checked kernel is graded
    hide_speedup: bool = False
    regraded_from: str | None = None  # "RUN/EPISODE", whose submission this grades again

    @model_validator(mode="before")
    @classmethod
    def _rename_stored_sets(cls, fields: Any, info: ValidationInfo) -> Any:
        """So that one name never stands for two sets of tools."""
        if info.mode != "json" or not isinstance(fields, dict) or "tool_sets_edition" in fields:
            return fields
        choice = fields.get("tool_set")
        return fields | {"tool_set": as_named_now(choice)} if isinstance(choice, str) else fields


class EpisodeResumed(Timestamped):
    """The episode goes on after a kill, or after an ending that this takes back."""

    type: Literal["episode_resumed"] = "episode_resumed"


class ModelReplied(Timestamped):
    type: Literal["model_replied"] = "model_replied"
    turn: int  # from 1
    seconds: float
    reply: Reply
    cost_usd: float | None = None  # None: no prices were given


class ProviderFailed(Timestamped):
    type: Literal["provider_failed"] = "provider_failed"
    turn: int
    seconds: float
    message: str
    retry_in_s: float | None  # None: not tried again


class Variant(Record):
    """A kernel with other values for its constants, and how it did."""

    values: dict[str, str]
    verdict: Verdict
    reason: str | None = None
    time_us: float | None = None  # over several workloads, the geometric mean
    speedup: float | None = None


class ToolFinished(Timestamped):
    type: Literal["tool_finished"] = "tool_finished"
    turn: int
    seconds: float
    call_id: str
    name: str
    ok: bool
    text: str  # what the model was told
    outcome: Outcome | None = None
    kernel_id: str | None = None
    solution: str | None = None  # the whole source that `outcome` is of, edits applied
    variants: tuple[Variant, ...] = ()  # all that were tuned, the fastest first


class FeedbackSent(Timestamped):
    """kettle's own words to the model, such as a warning about the budget."""

    type: Literal["feedback_sent"] = "feedback_sent"
    turn: int
    text: str
    restart: bool = False  # the context was full: the model sees no earlier turn from here on


class ContextTrimmed(Timestamped):
    """From here on, the model sees only the start of what tools said before a turn."""

    type: Literal["context_trimmed"] = "context_trimmed"
    turn: int
    before_turn: int


class Best(Record):
    """The fastest correct kernel that an episode saw, whether or not it was submitted."""

    solution: str
    result: Result
    confirmed: bool  # `result` is not the timing that it was picked by


class EpisodeEnded(Timestamped):
    type: Literal["episode_ended"] = "episode_ended"
    ending: Ending
    message: str
    result: Result | None = None  # None: no verdict was reached
    solution: str | None = None
    fallback: bool = False  # kettle graded the best kernel that had passed a check
    best: Best | None = None
    # Over the whole log, so that its last line tells what it cost.
    tokens: int | None = None  # input and output
    cost_usd: float | None = None

    @property
    def verdict_or_ending(self) -> str:
        """The ending, if there is no verdict or the episode is to be taken up again."""
        return self.result.verdict if self.result and self.ending not in RESUMABLE else self.ending


Event = Annotated[
    EpisodeStarted
    | EpisodeResumed
    | ModelReplied
    | ProviderFailed
    | ToolFinished
    | FeedbackSent
    | ContextTrimmed
    | EpisodeEnded,
    Field(discriminator="type"),
]
