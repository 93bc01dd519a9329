"""From a model spec to a model. A new provider is one file and one row."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kettle.agent.model import ModelClient, ModelConfig, ProviderFault
from kettle.agent.providers.api import ApiModel
from kettle.agent.providers.chat import ChatCompletions
from kettle.agent.providers.messages import Messages
from kettle.agent.providers.replay import Replay, read_recording
from kettle.agent.providers.responses import Responses
from kettle.agent.providers.shipped import Shipped, tuned_backend, tuned_solution
from kettle.common.errors import UsageError, spell
from kettle.records.events import ToolSpec
from kettle.records.job import Problem
from kettle.runs.episode_log import EpisodeLog

CHECK_TIMEOUT_S = 30


@dataclass(frozen=True)
class Provider:
    open: Callable[[str, ModelConfig], ModelClient]  # given what follows the spec's slash
    argument: str = "NAME"  # what that is, if anything
    is_paid: bool = True
    check_task: Callable[[Problem, str], object] | None = None  # raises if it has no answer
    default_backend: Callable[[Sequence[Problem], str], str | None] | None = None  # on a device
    # Its argument is then a path, and a plan takes its defaults from the episode there.
    recording: Callable[[str], EpisodeLog] | None = None


PROVIDERS = {
    "openai": Provider(Responses),
    "chat": Provider(ChatCompletions),
    "anthropic": Provider(Messages),
    "shipped": Provider(
        lambda *_: Shipped(),
        "",
        is_paid=False,
        check_task=tuned_solution,
        default_backend=tuned_backend,
    ),
    "replay": Provider(
        lambda name, _: Replay(name), "EVENTS.jsonl", is_paid=False, recording=read_recording
    ),
}
APIS: dict[str, type[ApiModel]] = {
    kind: row.open for kind, row in PROVIDERS.items() if isinstance(row.open, type)
}


def spec_forms() -> list[str]:
    return [f"{kind}/{row.argument}".rstrip("/") for kind, row in PROVIDERS.items()]


def find_provider(spec: str) -> Provider | None:
    kind, slash, name = spec.partition("/")
    row = PROVIDERS.get(kind)
    fits = row and spec.isprintable() and (name.strip() if row.argument else not slash)
    return row if fits else None


def open_model(config: ModelConfig) -> ModelClient:
    """Raises `UsageError` for what can be seen to be wrong without a request."""
    if provider := find_provider(config.spec):
        return provider.open(config.spec.partition("/")[2], config)
    *forms, last = spec_forms()
    raise UsageError(f"{config.spec!r} is not a model. Use {', '.join(forms)} or {last}.")


async def check_model(model: ModelClient, tools: tuple[ToolSpec, ...] = ()) -> str | None:
    """Raises `UsageError` if the server refuses a tiny request. A passing fault is a warning."""
    try:
        if isinstance(model, ApiModel):
            async with asyncio.timeout(CHECK_TIMEOUT_S):
                await model.probe(tools)
    except TimeoutError:
        return f"The server did not begin a reply in {CHECK_TIMEOUT_S} s."
    except ProviderFault as fault:
        if fault.kind in ("setup", "rejected"):
            raise UsageError(str(fault)) from None
        if fault.kind == "context_full":
            advice = f"Even a few words do not fit. Try a lower {spell('max_output_tokens')}."
            raise UsageError(f"{fault} {advice}") from None
        return str(fault)
    return None
