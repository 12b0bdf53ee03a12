"""Resolve a model's base URL and API key, and create its provider client."""

import os
from pkgutil import resolve_name
from urllib.parse import SplitResult, urlsplit

from car_core.demo import require_capability
from car_core.errors import InputError, ProviderError
from car_core.models.base import Model, ProviderClient
from car_core.trace.addresses import is_private_hostname


def _get_default_url(model: Model) -> str:
    provider = model.provider_spec
    return os.environ.get(provider.url_variable) or provider.default_url


def resolve_base_url(model: Model) -> str:
    """Return the base URL as it was configured. Fingerprints contain this text."""
    return (model.base_url or _get_default_url(model)).rstrip("/")


def parse_base_url(model: Model) -> SplitResult:
    """Parse the base URL, filling in the scheme, host and port if the provider has defaults."""
    text, default_port = resolve_base_url(model), model.provider_spec.default_port
    if not text:
        raise InputError(
            f"{model.model} has no URL. Set {model.provider_spec.url_variable} or `base_url`."
        )
    try:
        url = urlsplit(text if "//" in text else f"//{text}")
        port = url.port
    except ValueError:
        raise InputError(f"The URL of {model.model} is malformed. Correct `base_url`.") from None
    if url.scheme or default_port is None:
        return url
    host = url.netloc if url.hostname else f"127.0.0.1{url.netloc}"
    return url._replace(scheme="http", netloc=host if port else f"{host}:{default_port}")


def get_host(model: Model) -> str:
    """Return the endpoint's host and port for display, without path, query or credentials."""
    return parse_base_url(model).netloc.rpartition("@")[2]


def is_private_host(model: Model) -> bool:
    """Return True if the endpoint is on this machine or on a private network."""
    return is_private_hostname(parse_base_url(model).hostname or "")


def is_hosted_api(model: Model) -> bool:
    """Return True if the endpoint is the provider's own hosted API."""
    provider = model.provider_spec
    return not provider.is_local and resolve_base_url(model) == provider.default_url


def resolve_api_key(model: Model) -> str | None:
    """Return the API key from the variable `model.api_key_env`, or None if no key applies.

    If `api_key_env` is None, the provider's default key is used, but only for its default URL.
    """
    variable = model.api_key_env
    if variable is None and resolve_base_url(model) == _get_default_url(model).rstrip("/"):
        variable = model.provider_spec.key_variable
    key = _read_secret(variable) if variable else ""
    if not key and (model.api_key_env or (is_hosted_api(model) and not model.header_env)):
        raise ProviderError(
            f"{model.model} needs a key, and {variable or 'api_key_env'} is not set. "
            "Set it and run again, or use a local model such as ollama:qwen3."
        )
    return key or None


def resolve_secret_headers(model: Model) -> dict[str, str]:
    """Return the headers of `model.header_env`, with their values from the environment."""
    headers = {}
    for name, variable in (model.header_env or {}).items():
        if not (value := _read_secret(variable)):
            raise ProviderError(
                f"The header {name} of {model.model} needs {variable}, which is not set. "
                "Set it and run again."
            )
        headers[name] = value
    return headers


def _read_secret(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise ProviderError(f"{variable} holds characters that no key has. Set it again.")
    return value


def create_client(model: Model) -> ProviderClient:
    require_capability("network")
    client: ProviderClient = resolve_name(model.provider_spec.client_factory)(model)
    return client
