"""What differs between servers of one API, as data: requests, endings, errors and waits.

A proxy hides which server is behind an address, so kettle goes by what a server says.
Patterns ignore case, and in each table the first row that matches counts.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from re import Match
from typing import Literal, NamedTuple

from kettle.agent.model import FaultKind
from kettle.records.events import Stop


@dataclass(frozen=True)
class Dialect:
    """How to write a request. It starts as a guess from the model's name."""

    # Chat Completions. Ollama and DeepSeek ignore the newer name; OpenAI says when it wants it.
    limit_field: str = "max_tokens"
    default_limit: int = 32_000  # Messages, which requires one
    reasons: bool = True  # False: no reasoning fields, unless the user names an effort
    summaries: bool = True  # Responses
    adaptive_thinking: bool = True  # Messages. False: a budget of tokens
    needs_reasoning_back: bool = False  # Chat Completions: in every message, even with none
    marks_cache: bool = False  # Chat Completions. Claude caches only what is marked


def first_dialect(name: str) -> Dialect:
    if "claude" not in name.lower():
        return Dialect()
    return Dialect(default_limit=128_000, marks_cache=name.startswith("anthropic/"))  # OpenRouter


# Refusals of something that kettle chose by itself, and the choice to try instead.
CORRECTIONS: dict[str, Callable[[Dialect, Match[str]], Dialect]] = {
    r"use .?max_completion_tokens": lambda d, _: replace(d, limit_field="max_completion_tokens"),
    r"max_tokens: \d+ > (\d{1,9})\b": lambda d, found: replace(
        d, default_limit=min(d.default_limit, int(found[1]))
    ),
    # OpenAI, for an organisation that it has not verified.
    r"reasoning.summar": lambda d, _: replace(d, summaries=False),
    # Claude before 4.6.
    r"adaptive thinking is not supported": lambda d, _: replace(d, adaptive_thinking=False),
    # OpenAI and Ollama, for a model that cannot reason.
    r"encrypted content is not supported|does not support thinking": lambda d, _: replace(
        d, reasons=False
    ),
    # DeepSeek and Kimi.
    r"reasoning_content.{0,60}(passed back|is missing)": lambda d, _: replace(
        d, needs_reasoning_back=True
    ),
    r"cache_control": lambda d, _: replace(d, marks_cache=False),
}

# Why a reply ended, in any of the APIs. Other reasons mean "done".
STOPS: dict[str, Stop | Literal["broken"]] = {
    r"^(length|max_tokens|model_length)$": "cut_off",
    r"^pause_turn$": "paused",
    r"^model_context_window_exceeded$": "context_full",
    # Gemini adds its own reason, as in "function_call_filter: MALFORMED_FUNCTION_CALL".
    r"^(content_filter|refusal)": "refused",
    r"function_call_filter|malformed|unexpected_tool_call|missing_thought_signature": "broken",
    # OpenRouter and GLM; vLLM and SGLang; DeepSeek; Anthropic.
    r"error|abort|insufficient_system_resource|schema_enforcement_failed": "broken",
}


class ErrorRule(NamedTuple):
    """It holds for an error with one of the statuses, or with the words in its reason."""

    kind: FaultKind
    advice: str = ""  # {NAME} is a setting, and {key} the advice on the key
    words: str = ""
    statuses: Container[int | None] = ()


ERRORS = (
    ErrorRule(
        "setup",
        "Add credit to the account, raise its spending limit, or use another key.",
        r"insufficient[_ ](quota|balance|credits)|credit[_ ]balance|(spend|usage)[_ ]limit"
        r"|billing_(not_active|error|hard_limit)",
        (402,),
    ),
    ErrorRule(
        "setup",
        "One request is more than the account may send in a minute. "
        "Raise its rate limit, or lower {max_output_tokens}.",
        r"request too large.{0,200}tokens per min",
    ),
    ErrorRule(
        "setup",
        "The account's limit for a day is used up. Raise it, or go on tomorrow.",
        r"(requests|tokens|models)(PerModel)?[ -]?per[ -]?day",
    ),
    ErrorRule(
        "setup",
        "Turn on tool calls at the server, take another model, or use {one_shot}.",
        # vLLM; llama.cpp; Ollama and OpenRouter; others.
        r"tool-call-parser|requires --jinja|support (tools|tool use|(tool|function) call)"
        r"|(tools|tool use|(tool|function) calling).? (is|are) not (supported|enabled)",
    ),
    # A filter dislikes this one conversation. OpenRouter says so with a 403.
    ErrorRule(
        "rejected", "", r"invalid_prompt|requires moderation|content_filter|(bio|cyber)_policy"
    ),
    ErrorRule("transient", statuses=(429,)),
    ErrorRule(
        "context_full",
        "",
        r"context[ _](length|size|window|limit)|(prompt|input)( is)? too long"
        r"|maximum (model|prompt|(allowed )?input|allowed) length|exceeded model token limit"
        r"|exceeds the maximum number of tokens|input tokens exceed|reduce the length of the mess",
        (413,),
    ),
    ErrorRule("transient", statuses=(None, 408, 409, *range(500, 1000))),
    ErrorRule(
        "setup",
        "kettle follows no redirect. Give {base_url} the final address.",
        statuses=range(400),
    ),
    ErrorRule("setup", "{key}", r"api[ _-]key", (401, 403)),
    ErrorRule(
        "setup",
        "Check the name in {model}, and that {base_url} serves this API.",
        r"model_not_found|(invalid|unknown|not a valid) model"
        r"|model.{0,80}(not found|does not exist)",
        (404, 405),
    ),
    ErrorRule("setup", "Try without {temperature} and {top_p}.", r"temperature|top_p"),
    ErrorRule(
        "setup",
        "Try another {reasoning_effort}, or leave it out.",
        r"reasoning.effort|^(?=.*(reasoning|thinking|effort|encrypted))(?=.*(not |un)support)",
    ),
    ErrorRule("setup", "Try another {max_output_tokens}.", r"max_(output_|completion_)?tokens"),
    ErrorRule("rejected", statuses=range(400, 500)),
)

# An error inside a stream has no status. Its code or its type may stand for one.
STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
}

# Where a server says how long to wait, and the seconds in each unit.
WAIT_HEADERS = {"retry-after-ms": 0.001, "x-ms-retry-after-ms": 0.001, "retry-after": 1}
# Gemini's "retryDelay: 53s", OpenAI's "try again in 1m2.5s", Azure's "retry after 45 seconds".
WAIT_WORDS = r"(?:retryDelay:|(?:retry|try again) (?:in|after)) (\d[\d.hms]{0,30}(?: [sm])?)"
WAIT_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}

# A whole call in a reply's text, as Hermes and Qwen write it. SGLang without a parser sends these.
UNPARSED_CALL = r"<tool_call>\s*(\{.*\}|<function=\w+>.*</function>)\s*</tool_call>"
