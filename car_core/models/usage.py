"""Parse the token counts and cost of a reply, in the format of any supported API."""

import math
from collections.abc import Mapping
from typing import Any

from car_core.models.base import ModelResponse
from car_core.trace import Message, Usage


def build_response(message: Message, payload: Mapping[str, Any]) -> ModelResponse:
    """Return a response with the billing data of the reply `payload`."""
    usage, cache_write_tokens = parse_usage(payload.get("usage") or {})
    service_tier = payload.get("service_tier")
    return ModelResponse(
        message,
        usage,
        cache_write_tokens=cache_write_tokens,
        service_tier=service_tier if isinstance(service_tier, str) else None,
        model=payload.get("model"),
    )


def parse_usage(fields: Mapping[str, Any]) -> tuple[Usage, int]:
    """Return the usage, and the number of its input tokens that were written to a cache."""
    is_chat = "prompt_tokens" in fields or "completion_tokens" in fields
    input_name, output_name = ("prompt", "completion") if is_chat else ("input", "output")
    input_details = fields.get(f"{input_name}_tokens_details") or {}
    output_details = fields.get(f"{output_name}_tokens_details") or {}
    input_tokens = fields.get(f"{input_name}_tokens") or 0
    output_tokens = fields.get(f"{output_name}_tokens") or 0
    cache_read_tokens = fields.get("cache_read_input_tokens") or 0
    cache_write_tokens = fields.get("cache_creation_input_tokens") or 0
    if not is_chat:  # Anthropic counts only the uncached tokens as input
        input_tokens += cache_read_tokens + cache_write_tokens
    # Some providers leave reasoning out of the output tokens. The total or the details show it.
    if (reasoning_tokens := output_details.get("reasoning_tokens") or 0) > output_tokens:
        output_tokens += reasoning_tokens
    output_tokens = max(output_tokens, (fields.get("total_tokens") or 0) - input_tokens)
    cached_tokens = (
        input_details.get("cached_tokens")
        or fields.get("cached_tokens")
        or fields.get("prompt_cache_hit_tokens")
        or cache_read_tokens
    )
    usage = Usage(input_tokens, output_tokens, cached_tokens, _parse_cost(fields.get("cost")))
    return usage, input_details.get("cache_write_tokens") or cache_write_tokens


def _parse_cost(cost: Any) -> float | None:
    if isinstance(cost, dict):  # Perplexity itemizes it
        cost = cost.get("total_cost")
    return float(cost) if isinstance(cost, int | float) and 0 <= cost < math.inf else None
