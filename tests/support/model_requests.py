"""One request to a scripted model server, with no episode and no judge."""

import asyncio
from contextlib import aclosing

import pytest
from support.model_server import ModelServer

from kettle.agent.model import Conversation, ProviderFault
from kettle.agent.providers.table import open_model
from kettle.records.events import EpisodeStarted, ModelReplied, ToolFinished
from kettle.tools.table import TOOLS

STARTED = EpisodeStarted.model_construct(
    system_prompt="Write kernels.", user_prompt="A sum.", tools=(TOOLS["get_gpu_specs"].spec(),)
)


def ask(wire, script, steps=(), pages=None, **options):
    """The reply, and the requests that it took."""

    async def run(config):
        async with aclosing(open_model(config)) as model:
            return await model.reply(Conversation(STARTED, steps, 1))

    with ModelServer(wire, script) as server:
        server.pages = pages or {}
        return asyncio.run(run(server.config(**options))), server.requests


def fault_of(wire, script, **options):
    with pytest.raises(ProviderFault) as raised:
        ask(wire, script, **options)
    return raised.value


def after(reply, result="Done."):
    """The steps of a first turn."""
    answers = (
        ToolFinished(turn=1, seconds=0, call_id=call.id, name=call.name, ok=True, text=result)
        for call in reply.calls
    )
    return (ModelReplied(turn=1, seconds=0, reply=reply), *answers)
