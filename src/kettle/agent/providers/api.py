"""What the three API adapters share: one streamed request, whose every failure is a fault."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any, ClassVar, TypeVar
from urllib.parse import urlsplit

from kettle.agent.model import Conversation, ModelConfig, ProviderFault
from kettle.agent.providers import ollama
from kettle.agent.providers.endpoint import Service, find_endpoint
from kettle.agent.providers.faults import ServerError, corrected, provider_fault
from kettle.agent.providers.replies import check_calls_are_parsed, is_lost
from kettle.agent.providers.servers import first_dialect
from kettle.common.errors import UsageError, spell
from kettle.records.events import EpisodeStarted, Reply, ToolSpec
from kettle.tools.arguments import BadArguments, parse_arguments

Json = dict[str, Any]
T = TypeVar("T")

# What reading a stream raises when its events are not JSON, or not of the API's shape.
JUNK = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
# The SDKs add more from the environment: an organisation, a project, any custom header.
PLAIN_HEADERS = re.compile(
    r"host|accept(-encoding)?|connection|content-(type|length)|user-agent|anthropic-version"
)


class ApiModel(ABC):
    """An adapter says how to build a request, where to send it, and how to read its events."""

    service: ClassVar[Service]

    def __init__(self, name: str, config: ModelConfig) -> None:
        self.name = config.deployment or name
        self.config = config
        self.dialect = first_dialect(name)
        self.endpoint = find_endpoint(self.service, config)
        recorded = config.spec + config.options().model_dump_json()
        if self.endpoint.redact(recorded) != recorded:
            names = f"{spell('model')} or {spell('extra_body')}"
            raise UsageError(f"{names} holds the key, and both are recorded.")
        self._is_ollama = ollama.is_on_its_port(self.endpoint.url)
        self._has_parsed_calls = False
        self.sdk = self.import_sdk()
        # A redirect would take every header but Authorization along to another server.
        hooks = {} if self.endpoint.is_vendors else {"request": [self._screen]}
        http = self.sdk.DefaultAsyncHttpxClient(follow_redirects=False, event_hooks=hooks)
        self.client = self.connect(
            api_key=self.endpoint.key,
            default_headers=self.key_headers(),
            http_client=http,
            max_retries=0,
            timeout=None,
        )
        # An SDK loads each API on first use, which must not count against a request's deadline.
        self._create = self.resource().create

    @abstractmethod
    def import_sdk(self) -> Any:
        """Imported this late because each SDK takes about a second."""

    @abstractmethod
    def connect(self, **options: Any) -> Any:
        """The SDK's async client, with these options."""

    def key_headers(self) -> dict[str, str]:
        """Those that hold the key, other than Authorization."""
        return {}

    @abstractmethod
    def resource(self) -> Any:
        """The part of the client whose `create` sends a request."""

    @abstractmethod
    def request(self, conversation: Conversation) -> Json: ...

    @abstractmethod
    async def read(self, events: AsyncIterator[Json], turn: int) -> Reply | None:
        """The reply, or None if the stream ended before its final event."""

    @abstractmethod
    def is_output(self, event: Json) -> bool:
        """Whether the model wrote some of it. A stream's opening and its keep-alives are not."""

    async def reply(self, conversation: Conversation) -> Reply:
        reply = await self._ask(conversation, lambda events: self.read(events, conversation.turn))
        if reply is None:
            raise self._transient("ended its stream before the reply was complete")
        with self._as_faults():
            reply = Reply.model_validate(self._clean(reply.model_dump()))
        if is_lost(reply):
            raise self._transient("sent an empty reply")
        self._has_parsed_calls |= bool(reply.calls)
        if not self._has_parsed_calls:
            check_calls_are_parsed(conversation, reply)
        if self._is_ollama:
            return ollama.check_fit(conversation, reply, await self._ollamas_context())
        return reply

    async def probe(self, tools: tuple[ToolSpec, ...] = ()) -> None:
        """Begin a tiny request with the real settings, and hang up at the model's first token."""
        # A request is made of these three fields alone.
        started = EpisodeStarted.model_construct(  # type: ignore[call-arg]
            system_prompt="Answer in one word.", user_prompt="Say OK.", tools=tools
        )

        async def until_output(events: AsyncIterator[Json]) -> AsyncIterator[Json]:
            async for event in events:
                if self.is_output(event):
                    return
                yield event

        await self._ask(Conversation(started, (), 1), lambda e: self.read(until_output(e), 1))

    async def aclose(self) -> None:
        await self.client.close()

    async def _ask(
        self, conversation: Conversation, read: Callable[[AsyncIterator[Json]], Awaitable[T]]
    ) -> T:
        """If the server refuses a choice of kettle's own, the next one is sent at once."""
        while True:
            headers: dict[str, str] = {}
            try:
                with self._as_faults():
                    request = self._whole_request(conversation)
                    async with aclosing(self._events(request, conversation, headers)) as events:
                        return await read(events)
            except ServerError as error:
                error.body, error.headers = self._clean(error.body), error.headers or headers
                if dialect := corrected(self.dialect, error.reason(self.endpoint)):
                    self.dialect = dialect
                    if self._whole_request(conversation) != request:
                        continue
                raise provider_fault(self.endpoint, error) from None

    @contextmanager
    def _as_faults(self) -> Iterator[None]:
        # `from None` throughout: an SDK's exception holds the request, and so the key.
        try:
            yield
        except self.sdk.APIConnectionError as error:
            cause = error.__cause__ or error
            reason = str(cause) or type(cause).__name__
            raise self._transient(f"could not be reached, or hung up ({reason})") from None
        except self.sdk.APIStatusError as error:
            status = None if error.response.is_success else error.status_code
            raise ServerError(error.body, status, error.response.headers) from None
        except self.sdk.APIError as error:
            raise ServerError(error.body) from None
        except JUNK as error:
            kind = type(error).__name__
            raise self._transient(f"sent something that is not this API ({kind})") from None

    def _whole_request(self, conversation: Conversation) -> Json:
        config, request = self.config, self.request(conversation)
        sampling = config.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        if not request["tools"]:
            del request["tools"]  # some servers refuse an empty list
        return request | {
            "model": self.name,
            "stream": True,
            "extra_body": request.get("extra_body", {}) | sampling | config.extra_body,
            "extra_query": {"api-version": config.api_version} if config.api_version else None,
        }

    async def _events(
        self, request: Json, conversation: Conversation, headers: dict[str, str]
    ) -> AsyncGenerator[Json]:
        """Fills in `headers`: Azure answers 200 with its wait there, and refuses in the stream."""
        async with await self._create(**request) as stream:
            headers.update(stream.response.headers.items())
            async for each in stream:
                # Only the fields that were sent, unknown ones too, so that items go back unchanged.
                event = each.to_dict(warnings=False)
                self._is_ollama |= event.get("system_fingerprint") == ollama.FINGERPRINT
                if self.is_output(event):
                    conversation.heard()
                yield event

    async def _ollamas_context(self) -> int | None:
        with suppress(self.sdk.APIError, *JUNK):  # a proxy may not pass this path on
            status = await self.client.get(ollama.status_url(self.endpoint.url), cast_to=object)
            return ollama.context_tokens(status, self.name)
        return None

    async def _screen(self, request: Any) -> None:
        """Keep from another server all that the environment holds for the vendor."""
        for name in [name for name in request.headers if not PLAIN_HEADERS.fullmatch(name)]:
            del request.headers[name]
        request.headers.update(self.key_headers())
        request.headers["Authorization"] = f"Bearer {self.endpoint.key}"

    def _transient(self, what: str) -> ProviderFault:
        return ProviderFault("transient", self._clean(f"{self.endpoint.url} {what}."))

    def _clean(self, value: Any) -> Any:
        """A server's data made fit for a log: without the key, and valid as UTF-8."""
        if isinstance(value, str):
            return self.endpoint.redact(well_formed(value))
        if isinstance(value, dict):
            return {self._clean(key): self._clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._clean(item) for item in value]
        return value


class OpenAiModel(ApiModel):
    service = Service("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY")

    def import_sdk(self) -> Any:
        import openai

        return openai

    def connect(self, **options: Any) -> Any:
        url = self.azure_url() if self.config.api_version else self.endpoint.url
        return self.sdk.AsyncOpenAI(base_url=url, **options)

    def key_headers(self) -> dict[str, str]:
        is_azure = self.config.api_version or self.config.deployment
        return {"api-key": self.endpoint.key} if is_azure else {}

    def azure_url(self) -> str:
        """Azure shows a resource's address with no path, and serves these APIs under /openai."""
        url = self.endpoint.url.rstrip("/")
        return url if urlsplit(url).path else f"{url}/openai"


def well_formed(text: str) -> str:
    """With no lone surrogate, which UTF-8 cannot store."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def arguments_object(arguments: str) -> Json:
    """Servers refuse a history that holds broken arguments, so those go back empty."""
    try:
        return parse_arguments(arguments)
    except BadArguments:
        return {}


def arguments_text(arguments: str) -> str:
    """Sound arguments go back to the letter, which keeps the provider's prompt cache warm."""
    return arguments if arguments_object(arguments) else "{}"


def as_arguments(value: object) -> str:
    """Some servers send arguments as an object where the API has text."""
    return value if isinstance(value, str) else json.dumps(value or {})
