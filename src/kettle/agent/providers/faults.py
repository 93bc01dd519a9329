"""Reading a provider's error: its own reason, what to do about it, and how long to wait."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from kettle.agent.model import ProviderFault
from kettle.agent.providers import servers
from kettle.agent.providers.endpoint import Endpoint
from kettle.agent.providers.servers import Dialect
from kettle.common.errors import spell
from kettle.records.events import Stop

MAX_SHOWN_CHARS = 700
MAX_READ_CHARS = 4000
MAX_NESTING = 4


class ServerError(Exception):
    """`status` is None for an error inside a stream."""

    def __init__(
        self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        self.body = body
        self.status = status
        self.headers = headers or {}

    def reason(self, endpoint: Endpoint) -> str:
        # The key goes before the text is cut, or a part of it could stay.
        return " ".join(endpoint.redact(_reason(self.body)).split())[:MAX_READ_CHARS]


def stop_for(reason: str) -> Stop:
    """Raises `ServerError` if the server broke the reply off, or threw a part of it away."""
    stop = next((stop for words, stop in servers.STOPS.items() if _find(words, reason)), None)
    if stop == "broken":
        raise ServerError(f"the reply ended with {reason}")
    return stop or "done"


def corrected(dialect: Dialect, reason: str) -> Dialect | None:
    """None if the refusal is of nothing that kettle chose."""
    for words, correct in servers.CORRECTIONS.items():
        if found := _find(words, reason):
            return correct(dialect, found)
    return None


def provider_fault(endpoint: Endpoint, error: ServerError) -> ProviderFault:
    reason, status = error.reason(endpoint), error.status or _implied_status(error.body)
    rule = next(
        rule
        for rule in servers.ERRORS
        if status in rule.statuses or (rule.words and _find(rule.words, reason))
    )
    kind, advice = rule.kind, rule.advice.format_map(_Advice(endpoint))
    if kind == "rejected" and not rule.words and error.status is None:
        kind = "transient"  # vLLM gives any failure inside a stream the code 400
    wait_s = _wait_s(error.headers, reason) if kind == "transient" else None
    if wait_s:
        advice = f"It asks for a wait of {math.ceil(wait_s):,} s."
    what = f"answered {error.status}" if error.status else "sent an error in its stream"
    shown = reason[:MAX_SHOWN_CHARS].rstrip(".") or "no reason given"
    message = f"{endpoint.url} {what}: {shown}. {advice}"
    return ProviderFault(kind, endpoint.redact(message.rstrip()), wait_s)


class _Advice:
    def __init__(self, endpoint: Endpoint) -> None:
        self._variable = endpoint.key_variable

    def __getitem__(self, name: str) -> str:
        if name == "one_shot":
            return spell("tools", name)
        if name != "key":
            return spell(name)
        if self._variable:
            return f"Check the key in {self._variable}, and its access to this model."
        return f"It got no key. Name the key's variable with {spell('key_variable')}."


def _find(words: str, text: str) -> re.Match[str] | None:
    return re.search(words, text, re.IGNORECASE)


def _unwrapped(body: object) -> object:
    if isinstance(body, list) and len(body) == 1:  # Gemini
        body = body[0]
    return body.get("error") or body if isinstance(body, dict) else body


def _reason(body: object, depth: int = 0) -> str:
    error = _unwrapped(body)
    if not isinstance(error, dict) or not isinstance(message := error.get("message"), str):
        return str(error or "")
    if labels := ", ".join(dict.fromkeys(_labels(error))):
        message = f"{message.rstrip('. ')} ({labels})"
    # OpenRouter says "Provider returned error", and keeps that provider's own error here.
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and (raw := metadata.get("raw")) and depth < MAX_NESTING:
        with suppress(ValueError, TypeError, RecursionError):
            raw = json.loads(raw)
        message += f". {metadata.get('provider_name') or 'It'} said: {_reason(raw, depth + 1)}"
    return message


def _labels(error: Mapping[str, object]) -> Iterator[str]:
    for key in ("code", "type", "status", "param"):
        if isinstance(label := error.get(key), str) and label not in ("", "error"):
            yield label
    for detail in _objects(error.get("details")):  # Gemini
        if "retryDelay" in detail:
            yield f"retryDelay: {detail['retryDelay']}"
        yield from (str(q["quotaId"]) for q in _objects(detail.get("violations")) if "quotaId" in q)


def _objects(value: object) -> list[Mapping[str, object]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _implied_status(body: object) -> int | None:
    if not isinstance(error := _unwrapped(body), dict):
        return None
    if isinstance(code := error.get("code"), int) and 400 <= code < 600:
        return code
    return next(filter(None, map(servers.STATUS_OF_TYPE.get, _labels(error))), None)


def _wait_s(headers: Mapping[str, str], reason: str) -> float | None:
    waits = [_header_s(headers.get(name, ""), unit) for name, unit in servers.WAIT_HEADERS.items()]
    if found := _find(servers.WAIT_WORDS, reason):
        parts = re.findall(r"(\d+(?:\.\d+)?) ?(ms|[hms])", found[1].lower())
        waits.append(sum(float(number) * servers.WAIT_UNITS[unit] for number, unit in parts))
    return next((wait for wait in waits if math.isfinite(wait) and wait > 0), None)


def _header_s(value: str, unit_s: float) -> float:
    """It holds either a number or a date."""
    with suppress(ValueError):
        return float(value) * unit_s
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0
