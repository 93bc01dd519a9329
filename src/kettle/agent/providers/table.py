"""From a model spec to a model. A new API is one file and one row."""

import asyncio
from pathlib import Path

from kettle.agent.model import Model, ModelConfig, ProviderFault
from kettle.agent.providers.api import ApiModel
from kettle.agent.providers.chat import ChatCompletions
from kettle.agent.providers.messages import Messages
from kettle.agent.providers.replay import Replay
from kettle.agent.providers.responses import Responses
from kettle.agent.providers.shipped import Shipped
from kettle.common.errors import UsageError, spell

CHECK_TIMEOUT_S = 30

APIS: dict[str, type[ApiModel]] = {
    "openai": Responses,
    "chat": ChatCompletions,
    "anthropic": Messages,
}


def open_model(config: ModelConfig) -> Model:
    """Raises `UsageError` for what can be seen to be wrong without a request."""
    spec = config.spec
    kind, _, name = spec.partition("/")
    if spec == "shipped":
        return Shipped()
    if name.strip() and spec.isprintable():
        if kind == "replay":
            return Replay(Path(name).expanduser())
        if kind in APIS:
            return APIS[kind](name, config)
    forms = ", ".join(f"{api}/NAME" for api in APIS)
    raise UsageError(f"{spec!r} is not a model. Use {forms}, shipped or replay/EVENTS.jsonl.")


async def check_model(model: Model) -> str | None:
    """Raises `UsageError` for a wrong key, name or setting. Any other fault is only a warning."""
    try:
        if isinstance(model, ApiModel):
            async with asyncio.timeout(CHECK_TIMEOUT_S):
                await model.probe()
    except TimeoutError:
        return f"The server did not begin a reply in {CHECK_TIMEOUT_S} s."
    except ProviderFault as fault:
        if fault.kind == "setup":
            raise UsageError(str(fault)) from None
        if fault.kind == "context_full":  # every episode would end so, and count against the model
            advice = f"Even a few words do not fit. Try a lower {spell('max_output_tokens')}."
            raise UsageError(f"{fault} {advice}") from None
        return str(fault)
    return None
