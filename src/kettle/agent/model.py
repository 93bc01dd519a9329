"""What the loop needs from a model, and how a model can fail."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from kettle.records.events import (
    EpisodeStarted,
    FeedbackSent,
    ModelOptions,
    ModelReplied,
    Prices,
    Reply,
    ToolFinished,
)

Step = ModelReplied | ToolFinished | FeedbackSent

FaultKind = Literal[
    "transient",  # the same request may work in a moment
    "context_full",  # a shorter request may work
    "rejected",  # this episode cannot go on
    "setup",  # no episode can, until the user changes something
]

# Entered around each request to a provider. Time spent waiting there is not the episode's.
Gate = Callable[[], AbstractAsyncContextManager[None]]


class ModelConfig(ModelOptions):
    """A model, and how to reach it. Only its spec and its options are recorded."""

    spec: str  # such as "openai/NAME"
    base_url: str | None = None
    key_variable: str | None = None  # None: the vendor's, which no other server gets
    deployment: str | None = None  # the name that requests use, where it is not the spec's
    api_version: str | None = None  # for Azure's endpoints
    prices: Prices | None = None

    def options(self) -> ModelOptions:
        return ModelOptions(**self.model_dump(include=set(ModelOptions.model_fields)))


@dataclass(frozen=True)
class Conversation:
    """One request. It is made of events, so a model needs no state of its own."""

    started: EpisodeStarted
    steps: tuple[Step, ...]
    turn: int  # the one that is asked for
    heard: Callable[[], None] = lambda: None  # called at each piece of the reply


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


class Model(Protocol):
    async def reply(self, conversation: Conversation) -> Reply:
        """One attempt. The caller sets the deadline, and retries on `ProviderFault`."""

    async def aclose(self) -> None: ...
