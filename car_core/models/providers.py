"""The provider registry. Adding a provider takes one client module and one entry here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

DEFAULT_CONCURRENCY = 16


@dataclass(frozen=True)
class Provider:
    prefix: str
    """The part of a model's name before the colon."""
    title: str
    default_url: str
    """Empty if each account has its own URL."""
    url_variable: str
    """The environment variable that overrides `default_url`."""
    key_variable: str
    """The environment variable with the API key, which is sent only to the default URL."""
    client_factory: str
    """`MODULE:NAME` of a callable from `Model` to `ProviderClient`. It is imported on first use."""
    concurrency: int = DEFAULT_CONCURRENCY
    is_local: bool = False
    """The server normally runs on the user's own machines, where it needs no key and is free."""
    default_port: int | None = None
    """If set, a URL may omit its scheme and port."""
    sets_context_window: bool = False
    """The server loads the model with the `context_window` of the request."""
    min_output_tokens: int = 1
    """The smallest `max_tokens` that all models at `default_url` accept."""
    no_reasoning_fields: Mapping[str, Any] = field(default_factory=dict)
    """Request fields that turn reasoning off, and that every model accepts."""
    has_flex_tier: bool = False
    """`service_tier = "flex"` trades latency for a lower price."""
    unreachable_advice: str = "Start the server"
    unknown_model_advice: str = "Check the URL"
    """`{name}` is replaced by the model's name."""


_OPENAI = Provider(
    prefix="openai",
    title="OpenAI or compatible",
    default_url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_variable="OPENAI_API_KEY",
    client_factory="car_core.models.openai_chat:OpenAIChat",
    min_output_tokens=16,
    has_flex_tier=True,
)
_AZURE = replace(
    _OPENAI,
    prefix="azure",
    title="Azure OpenAI",
    default_url="",
    url_variable="AZURE_OPENAI_ENDPOINT",
    key_variable="AZURE_OPENAI_API_KEY",
    client_factory="car_core.models.azure:AzureChat",
    has_flex_tier=False,
    unknown_model_advice="Check the name of the deployment",
)

PROVIDERS = {
    provider.prefix: provider
    for provider in (
        Provider(
            prefix="ollama",
            title="Ollama",
            default_url="127.0.0.1:11434",
            url_variable="OLLAMA_HOST",
            key_variable="OLLAMA_API_KEY",
            client_factory="car_core.models.ollama_chat:OllamaChat",
            concurrency=2,
            is_local=True,
            default_port=11434,
            sets_context_window=True,
            no_reasoning_fields={"think": False},
            unreachable_advice="Start it with `ollama serve`",
            unknown_model_advice="Run `ollama pull {name}`",
        ),
        _OPENAI,
        replace(
            _OPENAI,
            prefix="openai-responses",
            title="OpenAI Responses",
            client_factory="car_core.models.openai_responses:OpenAIResponses",
        ),
        Provider(
            prefix="anthropic",
            title="Anthropic",
            default_url="https://api.anthropic.com",
            url_variable="ANTHROPIC_BASE_URL",
            key_variable="ANTHROPIC_API_KEY",
            client_factory="car_core.models.anthropic_messages:AnthropicMessages",
        ),
        Provider(
            prefix="gemini",
            title="Gemini",
            default_url="https://generativelanguage.googleapis.com/v1beta/openai",
            url_variable="GEMINI_BASE_URL",
            key_variable="GEMINI_API_KEY",
            client_factory="car_core.models.openai_chat:GeminiChat",
            has_flex_tier=True,
        ),
        _AZURE,
        replace(
            _AZURE,
            prefix="azure-responses",
            title="Azure OpenAI Responses",
            client_factory="car_core.models.azure:AzureResponses",
        ),
    )
}


def split_model_name(model: str) -> tuple[Provider | None, str]:
    """Split `PREFIX:NAME`. Without a registered prefix, return None and `model` unchanged."""
    prefix, separator, name = model.partition(":")
    return (PROVIDERS[prefix], name) if separator and prefix in PROVIDERS else (None, model)
