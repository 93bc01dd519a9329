"""Sorting a provider's errors by what to do about them."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from kettle.agent.model import FaultKind, ProviderFault
from kettle.agent.providers.endpoint import Endpoint
from kettle.common.errors import spell

MAX_DETAIL_CHARS = 500
TRANSIENT_STATUSES = (408, 409, 429)

# Providers share no error codes, so these match each one's code or wording.
CONTEXT_FULL = re.compile(
    r"context[ _](length|size|window|limit)|prompt is too long|maximum model length", re.I
)
OUT_OF_CREDIT = re.compile(r"insufficient_quota|credit balance", re.I)
BAD_KEY = re.compile(r"api[ _-]key", re.I)
BAD_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|not a valid) model|model.{0,80}(not found|does not exist)"
)
BAD_SAMPLING = re.compile(r"temperature|top_p")
NO_REASONING = re.compile(
    r"(?=.*(reasoning|thinking|effort|encrypted))(?=.*(not support|unsupported))", re.I | re.S
)
BAD_OUTPUT_LIMIT = re.compile(r"max_(output_|completion_)?tokens")


class ErrorEvent(Exception):
    """An error that came inside a stream."""

    def __init__(self, body: object) -> None:
        self.body = body


def provider_fault(
    endpoint: Endpoint, status: int | None, body: object, headers: Mapping[str, str]
) -> ProviderFault:
    """`status` is None for an error inside a stream."""
    # The key goes before the text is cut, or a part of it could stay.
    detail = " ".join(endpoint.redact(_detail(body)).split())[:MAX_DETAIL_CHARS]
    kind, advice = _classify(endpoint, status, detail)
    retry_after_s = _retry_after_s(headers) if kind == "transient" else None
    if retry_after_s:
        advice = f"It asks for a wait of {retry_after_s:.0f} s."
    what = "sent an error in its stream" if status is None else f"answered {status}"
    message = f"{endpoint.url} {what}: {detail.rstrip('.') or 'no reason given'}. {advice}"
    return ProviderFault(kind, endpoint.redact(message.rstrip()), retry_after_s)


def _classify(endpoint: Endpoint, status: int | None, detail: str) -> tuple[FaultKind, str]:
    if status == 402 or OUT_OF_CREDIT.search(detail):
        return "setup", "Add credit to the account, or use another key."
    if status == 413 or (status != 429 and CONTEXT_FULL.search(detail)):
        return "context_full", ""
    if status is None or status in TRANSIENT_STATUSES or status >= 500:
        return "transient", ""
    if status < 400:
        return "setup", f"kettle follows no redirect. Give {spell('base_url')} the final address."
    if status in (401, 403) or BAD_KEY.search(detail):
        if not endpoint.key_variable:
            return "setup", f"It got no key. Name the key's variable with {spell('key_variable')}."
        return "setup", f"Check the key in {endpoint.key_variable}, and its access to this model."
    if status in (404, 405) or BAD_MODEL.search(detail.lower()):
        model, url = spell("model"), spell("base_url")
        return "setup", f"Check the name in {model}, and that {url} serves this API."
    if BAD_SAMPLING.search(detail):
        return "setup", f"Try without {spell('temperature')} and {spell('top_p')}."
    if NO_REASONING.match(detail):
        return "setup", f"Try another {spell('reasoning_effort')}; `off` asks for no reasoning."
    if BAD_OUTPUT_LIMIT.search(detail):
        return "setup", f"Try another {spell('max_output_tokens')}."
    return "rejected", ""


def _detail(body: object) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    if isinstance(error, dict) and isinstance(message := error.get("message"), str):
        labels = [label for key in ("code", "type") if isinstance(label := error.get(key), str)]
        return f"{message.rstrip('.')} ({labels[0]})" if labels else message
    return str(error or "")


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    """The header holds either seconds or a date."""
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return seconds if math.isfinite(seconds) and seconds > 0 else None
