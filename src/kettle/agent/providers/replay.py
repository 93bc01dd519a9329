"""No language model: gives a recorded episode's replies again, so its calls run for real."""

from pathlib import Path

from kettle.agent.model import Conversation, OutOfReplies
from kettle.common.errors import UsageError
from kettle.records.events import Reply
from kettle.runs.episode_log import EpisodeLog


def read_recording(name: str) -> EpisodeLog:
    log = EpisodeLog.read(Path(name).expanduser())
    if not log.replies:
        raise UsageError(f"{name} holds no episode with a reply, so there is nothing to replay.")
    return log


class Replay:
    def __init__(self, name: str) -> None:
        self._replies = [each.reply for each in read_recording(name).replies]

    async def reply(self, conversation: Conversation) -> Reply:
        if conversation.turn > len(self._replies):
            raise OutOfReplies
        # This run spends no tokens, and sends nothing to a provider.
        recorded = self._replies[conversation.turn - 1]
        return recorded.model_copy(update={"usage": None, "provider_items": ()})

    async def aclose(self) -> None:
        pass
