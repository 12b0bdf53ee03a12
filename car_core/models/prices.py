"""Compute request costs from a model's `prices`, or from the table bundled with genai-prices."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache

from car_core.models.base import Model
from car_core.models.endpoints import is_private_host, resolve_base_url
from car_core.trace import Usage

_TOKENS_PER_PRICE = 1_000_000
_REGION_LABEL = re.compile(r"(?<=^https://)[a-z]{2}(-[a-z]+-?\d*)?\.(?=[\w-]+\.\w)")
"""Matches `eu.` in https://eu.api.openai.com and `us-east-1.` in https://us-east-1.api.x.ai."""
_REGIONAL_PRICE_FACTOR = 1.1
"""OpenAI's surcharge on current models at a regional host. Where none applies, it errs high."""
_CLOUD_MODEL_SUFFIXES = (":cloud", "-cloud")
"""A local Ollama forwards these models to a paid service."""


def is_run_locally(model: Model) -> bool:
    """Return True if a server that runs its models itself would run `model` at no charge."""
    return is_private_host(model) and not model.name.endswith(_CLOUD_MODEL_SUFFIXES)


def is_free(model: Model) -> bool:
    if model.prices is not None:
        return not any(model.prices.values())
    return model.provider_spec.is_local and is_run_locally(model)


def is_scripted(model: object) -> bool:
    """Return True for a function that declares, in `scripted`, that it calls no paid model."""
    return getattr(model, "scripted", False) is True


def estimate_call_cost(
    model: Model | Callable[..., object], usage: Usage, cache_write_tokens: int = 0
) -> float | None:
    """Like `compute_cost`, but `model` may be a function, which is free only if scripted."""
    if isinstance(model, Model):
        return compute_cost(model, usage, cache_write_tokens)
    return 0.0 if is_scripted(model) else None


def compute_cost(
    model: Model, usage: Usage, cache_write_tokens: int = 0, service_tier: str | None = None
) -> float | None:
    """Return the cost of `usage` in US dollars, or None if the model has no known price.

    `cache_write_tokens` are part of `usage.input_tokens`. `service_tier` defaults to the one that
    `model.extra` requests.
    """
    cached_tokens = min(usage.cached_tokens, usage.input_tokens)
    cache_write_tokens = min(cache_write_tokens, usage.input_tokens - cached_tokens)
    counts = usage.input_tokens, cached_tokens, cache_write_tokens, usage.output_tokens
    if model.prices is not None:
        return _apply_prices(model.prices, *counts)
    if is_free(model):
        return 0.0
    name, url = model.name.removeprefix("models/"), resolve_base_url(model)
    if (priced_url := _find_priced_url(name, url)) is None:
        return None
    tier = service_tier or str(model.extra.get("service_tier") or "default")
    cost = _lookup_cost(name, priced_url, tier, *counts)
    return cost if cost is None or priced_url == url else cost * _REGIONAL_PRICE_FACTOR


def _apply_prices(
    prices: Mapping[str, float],
    input_tokens: int,
    cached_tokens: int,
    cache_write_tokens: int,
    output_tokens: int,
) -> float:
    input_price = prices["input"]
    return (
        (input_tokens - cached_tokens - cache_write_tokens) * input_price
        + cached_tokens * prices.get("cached_input", input_price)
        + cache_write_tokens * prices.get("cache_write", input_price)
        + output_tokens * prices["output"]
    ) / _TOKENS_PER_PRICE


@lru_cache(maxsize=256)
def _find_priced_url(name: str, url: str) -> str | None:
    """Return `url` or its non-regional form, whichever the table lists with the model `name`."""
    if not url.startswith("https://"):
        return None
    candidates = url, _REGION_LABEL.sub("", url)
    return next((url for url in candidates if _lookup_cost(name, url) is not None), None)


@lru_cache(maxsize=256)
def _lookup_cost(
    name: str,
    url: str,
    service_tier: str = "default",
    input_tokens: int = 0,
    cached_tokens: int = 0,
    cache_write_tokens: int = 0,
    output_tokens: int = 0,
) -> float | None:
    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=input_tokens,
        cache_read_tokens=cached_tokens,
        cache_write_tokens=cache_write_tokens,
        output_tokens=output_tokens,
    )
    try:
        price = genai_prices.calc_price(
            counts, name, provider_api_url=url, price_context={"service_tier": service_tier}
        )
    except LookupError:
        return None
    return float(price.total_price)
