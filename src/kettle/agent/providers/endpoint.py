"""Where a model API is, and the key that it gets."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from kettle.agent.model import ModelConfig
from kettle.common.errors import UsageError, spell

# A key such as "x" or "placeholder" is no secret, and hiding it would garble a model's code.
PLACEHOLDER = re.compile(r".{0,7}|[A-Za-z]{0,15}|\d{0,15}")
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Service:
    """Where an API's address and key come from when the user gives none."""

    default_url: str
    url_variable: str
    key_variable: str


@dataclass(frozen=True)
class Endpoint:
    url: str
    is_vendors: bool  # the vendor's own server, or the one in the vendor's URL variable
    key_variable: str | None  # None: it gets no key
    secret: str = field(repr=False)  # kept out of the logs, whether or not it is sent

    @property
    def key(self) -> str:
        # Given no key at all, an SDK would refuse to start or look for credentials elsewhere.
        return self.secret if self.key_variable else "none"

    def redact(self, text: str) -> str:
        return text if PLACEHOLDER.fullmatch(self.secret) else text.replace(self.secret, "[key]")


def find_endpoint(service: Service, config: ModelConfig) -> Endpoint:
    variable = config.key_variable or service.key_variable
    # The message leaves it out, since what is not a variable's name may be the key itself.
    if not VARIABLE_NAME.fullmatch(variable):
        raise UsageError("The key variable must be a name such as MY_API_KEY, and not the key.")
    key = os.environ.get(variable, "").strip()
    if config.key_variable and not key:
        named = variable if variable.isupper() else "The key variable"
        raise UsageError(f"{named} is not set. Put the key for {config.spec} in it.")
    usual_url = os.environ.get(service.url_variable, "")
    if (url := config.base_url) is not None:
        _check_url(url, spell("base_url"))
    elif url := usual_url:
        _check_url(url, service.url_variable)
    elif not key:
        raise UsageError(
            f"Set {variable}, or name a server that needs no key with {spell('base_url')}."
        )
    url = url or service.default_url
    is_vendors = _origin(url) in (_origin(service.default_url), _origin(usual_url))
    is_sent = key and (is_vendors or config.key_variable)
    # Checked here, because the HTTP library's own complaint would quote the key.
    if is_sent and not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds a character that no key has.")
    return Endpoint(url, is_vendors, variable if is_sent else None, key)


def _origin(url: str) -> tuple[str, str, int] | None:
    """None for what is no web address."""
    with suppress(ValueError, KeyError):
        parts = urlsplit(url)
        usual_port = {"http": 80, "https": 443}[parts.scheme]
        if parts.hostname and parts.port != 0:
            return parts.scheme, parts.hostname, parts.port or usual_port
    return None


def _check_url(url: str, origin: str) -> None:
    """The messages leave the URL out, since a bad one may hold a secret."""
    if not _origin(url) or not url.isprintable() or " " in url:
        raise UsageError(f"{origin} must be a URL such as http://127.0.0.1:8000/v1.")
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(
            f"{origin} must hold no password or query. Keys go in the environment, "
            f"and Azure's api-version in {spell('api_version')}."
        )
