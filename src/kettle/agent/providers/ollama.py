"""Ollama reports no full context. It drops the oldest message, which is the task, and answers."""

from typing import Any
from urllib.parse import urlsplit

from kettle.agent.context import chars_of
from kettle.agent.model import Conversation, ProviderFault
from kettle.common.errors import spell
from kettle.records.events import ModelReplied, Reply

PORT = 11434
FINGERPRINT = "fp_ollama"  # in each chunk of Chat Completions
# Below this, restarts would measure the server's setting and not the model.
ROOMY_TOKENS = 32_768
FEWEST_CHARS_PER_TOKEN = 1.5  # as in a compiler's messages, or a table of numbers
MOST_CHARS_PER_TOKEN = 6


def is_on_its_port(url: str) -> bool:
    return urlsplit(url).port == PORT


def status_url(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/v1") + "/api/ps").geturl()


def context_tokens(status: Any, name: str) -> int | None:
    """What the loaded model was given, which is often far less than it could take."""
    for model in status["models"]:
        if model["name"].lower() in (name.lower(), f"{name.lower()}:latest"):
            return int(model["context_length"]) or None
    return None


def check_fit(conversation: Conversation, reply: Reply, context: int | None) -> Reply:
    """Ollama counts a prompt after the cut, so the whole prompt's size has to be estimated."""
    if (usage := reply.usage) is None:
        return reply
    # A prompt that is too long even so is cut in the middle, and then seems to fit.
    if usage.input_tokens < _sent_chars(conversation) / MOST_CHARS_PER_TOKEN:
        if context is None or context < ROOMY_TOKENS:
            raise _too_small(f"Ollama read only {usage.input_tokens:,} tokens of the prompt")
        raise ProviderFault("context_full", f"Ollama's context holds only {context:,} tokens.")
    if context is None:
        return reply
    prompt = max(usage.input_tokens, _estimated_tokens(conversation))
    if (needed := prompt + usage.output_tokens) < context:
        return reply
    what = f"Ollama's context holds {context:,} tokens, and this turn takes up to {needed:,}"
    if context < ROOMY_TOKENS:
        raise _too_small(what)
    if prompt >= context:
        raise ProviderFault("context_full", f"{what}.")
    return reply.model_copy(update={"stop": "context_full"})


def _too_small(what: str) -> ProviderFault:
    return ProviderFault(
        "setup",
        f"{what}, so it cuts the task off. Start Ollama with OLLAMA_CONTEXT_LENGTH=64000 or more, "
        f"and keep replies within that with {spell('max_output_tokens')}.",
    )


def _estimated_tokens(conversation: Conversation) -> int:
    """The latest count, and a high guess at what has been added since. 0 before the first reply."""
    chars = 0
    for step in reversed(conversation.steps):
        if isinstance(step, ModelReplied) and (usage := step.reply.usage):
            return usage.input_tokens + usage.output_tokens + int(chars / FEWEST_CHARS_PER_TOKEN)
        chars += chars_of(step)
    return 0


def _sent_chars(conversation: Conversation) -> int:
    """Without reasoning and the tools' schemas, which a chat template may leave out."""
    started = conversation.started
    opening = (started.system_prompt, started.user_prompt, *(t.description for t in started.tools))
    return sum(map(len, opening)) + sum(map(chars_of, conversation.steps))
