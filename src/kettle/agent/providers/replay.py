"""No language model: gives a recorded episode's replies again, so its calls run for real."""

from pathlib import Path

from kettle.agent.model import Conversation, OutOfReplies
from kettle.common.errors import UsageError
from kettle.records.events import EpisodeStarted, ModelReplied, Reply
from kettle.runs.layout import read_events


class Replay:
    def __init__(self, log: Path) -> None:
        events = read_events(log)
        self._replies = [event.reply for event in events if isinstance(event, ModelReplied)]
        if not self._replies or not isinstance(events[0], EpisodeStarted):
            raise UsageError(f"{log} holds no episode with a reply, so there is nothing to replay.")
        self.started = events[0]

    async def reply(self, conversation: Conversation) -> Reply:
        if conversation.turn > len(self._replies):
            raise OutOfReplies
        # This run spends no tokens, and sends nothing to a provider.
        recorded = self._replies[conversation.turn - 1]
        return recorded.model_copy(update={"usage": None, "provider_items": ()})

    async def aclose(self) -> None:
        pass
