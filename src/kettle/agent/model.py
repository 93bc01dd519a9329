"""What the loop needs from a model, and how a model can fail."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

from kettle.records.events import (
    EpisodeStarted,
    FeedbackSent,
    ModelOptions,
    ModelReplied,
    Prices,
    Reply,
    ToolFinished,
)
from kettle.records.options import Option, read_pairs

Step = ModelReplied | ToolFinished | FeedbackSent

FaultKind = Literal[
    "transient",  # the same request may work in a moment
    "context_full",  # a shorter request may work
    "rejected",  # this episode cannot go on
    "setup",  # no episode can, until the user changes something
]

# Awaited before each request to a provider. Time spent waiting there is not the episode's.
Gate = Callable[[], Awaitable[None]]


class ModelAccess(ModelOptions):
    """How to reach a model. None of this is recorded."""

    base_url: Annotated[str | None, Option("Another server for the API.", "URL")] = None
    # None: the vendor's, which no other server gets.
    key_variable: Annotated[
        str | None, Option("The variable that holds the server's key.", "NAME")
    ] = None
    deployment: Annotated[str | None, Option("The model's name at the server.", "NAME")] = None
    api_version: Annotated[str | None, Option("For Azure's dated APIs.", "VERSION")] = None
    prices: Annotated[
        Prices | None,
        Option("In US dollars for a million tokens.", "input=N,output=N", read=read_pairs),
    ] = None


class ModelConfig(ModelAccess):
    spec: Annotated[
        str,
        Option(
            "openai/NAME, chat/NAME or anthropic/NAME; or, with no language model, "
            "shipped or replay/EVENTS.jsonl.",
            "SPEC",
            "model",
            required=True,
        ),
    ]

    def options(self) -> ModelOptions:
        return ModelOptions(**self.model_dump(include=set(ModelOptions.model_fields)))


@dataclass(frozen=True)
class Conversation:
    """One request. It is made of events, so a model needs no state of its own."""

    started: EpisodeStarted
    steps: tuple[Step, ...]
    turn: int  # the one that is asked for
    heard: Callable[[], None] = lambda: None  # called at each piece that the model writes


class ProviderFault(Exception):
    """A request got no reply. The message is for the user and holds no key."""

    def __init__(self, kind: FaultKind, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after_s = retry_after_s


class Halted(Exception):
    """Raised by a gate that lets no more requests through. The episode can be resumed."""


class OutOfReplies(Exception):
    """A recording has come to its end."""


class ModelClient(Protocol):
    async def reply(self, conversation: Conversation) -> Reply:
        """One attempt. The caller sets the deadline, and retries on `ProviderFault`."""

    async def aclose(self) -> None: ...
