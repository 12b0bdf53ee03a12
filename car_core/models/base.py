"""Model configuration, request and response types, and the errors that a request can raise."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

from car_core.errors import InputError
from car_core.models.providers import PROVIDERS, Provider, split_model_name
from car_core.trace import Message, Usage
from car_core.trace.secrets import mask_text

Api = Literal["chat", "responses", "messages", "ollama", "gemini"]
"""A request format: Chat Completions, Responses, Anthropic Messages, or a native API."""
Ending = Literal["complete", "length", "filtered", "malformed", "unknown"]
"""Why a reply ended. `malformed` is model output that the server could not parse."""

NO_USAGE = Usage()
_REQUIRED_PRICES = {"input", "output"}
_OPTIONAL_PRICES = {"cached_input", "cache_write"}
_KEY_IN_URL = re.compile(r"(?i)^(\w+://)?[^/@]*@|[?&][\w-]*(key|token)=")
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)
_SECRET_HEADER_NAME = re.compile(r"(?i)auth|cookie|credential|key|password|secret|token")
_VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9_]*")


@dataclass(frozen=True)
class Model:
    """A model's endpoint and sampling settings. It never contains an API key."""

    model: str
    """`PROVIDER:NAME`, such as `ollama:qwen3`."""
    base_url: str | None = None
    """Defaults to the provider's URL variable, such as `OPENAI_BASE_URL` or `OLLAMA_HOST`."""
    api_key_env: str | None = None
    """The environment variable with the API key.

    A non-default `base_url` gets no key without it.
    """
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    context_window: int | None = None
    """In tokens. Ollama is asked to load the model with this window."""
    timeout: float = 300
    extra: dict[str, Any] = field(default_factory=dict)
    """Extra fields merged into each request body, such as `reasoning_effort`."""
    prices: dict[str, float] | None = None
    """US dollars per million tokens: `input` and `output`, and optionally `cached_input` and
    `cache_write`. They are in no fingerprint.
    """
    headers: dict[str, str] | None = None
    """HTTP headers for each request. They are stored, so a secret belongs in `header_env`."""
    header_env: dict[str, str] | None = None
    """HTTP headers, each with the name of the environment variable that holds its value."""

    def __post_init__(self) -> None:
        provider, name = split_model_name(self.model)
        if provider is None or not name:
            *forms, last_form = (f"{prefix}:NAME" for prefix in PROVIDERS)
            raise InputError(
                f"{self.model!r} does not name a provider and a model. "
                f"Write {', '.join(forms)} or {last_form}."
            )
        if self.prices is not None and not _are_prices_valid(self.prices):
            raise InputError(
                f"The `prices` of {self.model} need `input` and `output`, and may have "
                "`cached_input` and `cache_write`: each 0 or more US dollars per million tokens."
            )
        if _KEY_IN_URL.search(self.base_url or ""):
            raise InputError(
                f"The URL of {self.model} holds a password or key, which would be stored. Put it "
                "in an environment variable, and name that variable as `api_key_env`."
            )
        self._check_headers()

    def _check_headers(self) -> None:
        headers, header_env = self.headers or {}, self.header_env or {}
        for name, value in [*headers.items(), *header_env.items()]:
            is_text = isinstance(value, str) and value.isascii() and value.isprintable()
            if not (is_text and _HEADER_NAME.fullmatch(name)):
                raise InputError(
                    f"The header {name!r:.40} of {self.model} is invalid. Use letters, digits "
                    "and `-` in its name, and printable ASCII text in its value."
                )
        for name, value in headers.items():
            if _SECRET_HEADER_NAME.search(name) or mask_text(value) != value:
                raise InputError(
                    f"The header {name} of {self.model} holds a secret, which would be stored. "
                    "Put it in an environment variable, and name that variable in `header_env`."
                )
        for name, variable in header_env.items():
            if not _VARIABLE_NAME.fullmatch(variable):
                raise InputError(
                    f"`header_env` needs the name of an environment variable for {name}, such as "
                    "GATEWAY_KEY, and never the value itself."
                )

    @property
    def provider(self) -> str:
        return self.model.partition(":")[0]

    @property
    def provider_spec(self) -> Provider:
        return PROVIDERS[self.provider]

    @property
    def name(self) -> str:
        return self.model.partition(":")[2]

    def with_name(self, model: str) -> Self:
        """Return these settings for the model named `model`, without another model's prices."""
        return self if model == self.model else replace(self, model=model, prices=None)

    def with_defaults(self, **settings: Any) -> Self:
        """Return a copy in which each field that is None takes its value from `settings`."""
        defaults = {key: value for key, value in settings.items() if getattr(self, key) is None}
        return replace(self, **defaults)


def _are_prices_valid(prices: object) -> bool:
    return (
        isinstance(prices, dict)
        and prices.keys() - _OPTIONAL_PRICES == _REQUIRED_PRICES
        and all(isinstance(p, int | float) and 0 <= p < math.inf for p in prices.values())
    )


@dataclass(slots=True)
class Request:
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    seed: int | None = None
    top_logprobs: int = 0
    """The number of log-probabilities to request for the response's first token."""
    json_schema: dict[str, Any] | None = None
    is_health_check: bool = False
    """A minimal request that tells a failing server from failing prompts."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Recorded body fields, under their names in `api`. The settings of a `Model` override them."""
    api: Api = "chat"
    """The API that `settings` and each tool's `native` definition were recorded from."""
    output_limit: int | None = None
    """The output tokens that the cost cap reserved, if nothing else limits the reply."""


@dataclass(slots=True)
class ModelResponse:
    message: Message
    usage: Usage = NO_USAGE
    ending: Ending = "complete"
    top_logprobs: list[tuple[str, float]] | None = None
    """(token, log-probability) pairs for the first token, or None if the provider sent none."""
    cache_write_tokens: int = 0
    """The input tokens that were written to the provider's prompt cache."""
    service_tier: str | None = None
    model: str | None = None
    """The model that the server says it used."""
    drawn_at: float | None = field(default=None, compare=False)
    """When a stored response was sampled, in Unix time. None if that is unknown."""
    dropped_settings: tuple[str, ...] = ()
    """The settings and content of the request that the model refused or its API lacks."""

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    @property
    def is_empty(self) -> bool:
        return not (self.message.get("tool_calls") or self.text.strip())


def parse_top_logprobs(tokens: list[dict[str, Any]] | None) -> list[tuple[str, float]] | None:
    """Return the first token's (token, log-probability) pairs. All providers use this format."""
    choices = tokens[0].get("top_logprobs") if tokens else None
    return [(choice["token"], choice["logprob"]) for choice in choices] if choices else None


class Backend(Protocol):
    async def complete(self, request: Request) -> ModelResponse: ...


class ProviderClient(Backend, Protocol):
    async def describe_models(self) -> dict[str, str | None]:
        """Return the server's model names, each with the digest of its weights if it has one."""

    async def aclose(self) -> None: ...


class InfrastructureError(Exception):
    """A model, tool or user function failed. The failure is not attributed to the agent."""

    body = ""
    """The server's error response, if there is one. It is not masked, so never display it."""


class RetryableError(InfrastructureError):
    """A transient failure: the request can be retried."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RequestAdaptedError(RetryableError):
    """The client changed how it builds requests, so this one can be sent again at once."""


class ResponseLostError(RetryableError):
    """The request was sent but no valid response arrived, so it may have been billed."""


class ServerUnreachableError(RetryableError):
    """The connection to the server could not be established."""


class RateLimitError(RetryableError):
    """The server is rate-limiting or overloaded."""


class MalformedOutputError(InfrastructureError):
    """The server could not parse the model's output. A client turns this into a response."""


class RequestRejectedError(InfrastructureError):
    """The server rejected the request. Retrying it unchanged would fail again."""


class PromptRejectedError(RequestRejectedError):
    """The server rejected this prompt. That says nothing about others, so the job goes on."""


class ContextLengthExceededError(PromptRejectedError):
    """The prompt exceeds the model's context window."""


class JobCancelledError(Exception):
    """The job was stopped, exceeded its budget or hit a fatal error, so the request was dropped."""
