"""Classify HTTP error responses as retryable, rejected or fatal to the job."""

import re
from collections.abc import Mapping, Sequence
from email.utils import parsedate_to_datetime
from time import time

from car_core.errors import ProviderError
from car_core.models.base import (
    ContextLengthExceededError,
    InfrastructureError,
    MalformedOutputError,
    Model,
    PromptRejectedError,
    RateLimitError,
    RequestRejectedError,
    RetryableError,
    ServerUnreachableError,
)
from car_core.trace import truncate_text
from car_core.trace.secrets import MASK, mask_text

_NO_CREDIT_PATTERN = re.compile(
    r"insufficient_quota|credit balance is too low|insufficient balance", re.I
)
_SPEND_LIMIT_PATTERN = re.compile(r"spend[_ ]limit|usage[_ ]limit|billing_hard_limit", re.I)
_MALFORMED_OUTPUT_PATTERN = re.compile(
    r"failed to parse (input|tool call)|output that does not match the expected"  # llama-server
    r"|error parsing tool call|tool call parsing failed|XML syntax error"  # Ollama
    r"|tool_use_failed|output_parse_failed|json_validate_failed",  # Groq
    re.I,
)
_INNER_STATUS_PATTERN = re.compile(r'"(?:code|status)"\s*:\s*"?([45]\d\d)\b')
_MIN_SECRET_LENGTH = 4
_CONTEXT_LENGTH_PATTERN = re.compile(
    r"context[_ ](length|size|window)|(prompt|input) is too long|maximum model length"
    r"|input token count.{0,40}exceeds",
    re.I,
)
_MODERATION_PATTERN = re.compile(
    r"moderation|flagged|content[_ ](management )?(policy|filter)|invalid_prompt", re.I
)


def classify_http_error(
    model: Model, status: int, body: str, secrets: Sequence[str], headers: Mapping[str, str]
) -> Exception:
    """Return the exception for an HTTP error response, with `secrets` masked in its message."""
    for secret in secrets:  # some servers echo the rejected API key
        body = body.replace(secret, MASK) if len(secret) >= _MIN_SECRET_LENGTH else body
    if status == 200 and (inner_status := _INNER_STATUS_PATTERN.search(body)):
        status = int(inner_status[1])  # a gateway forwards the error of its upstream server
    error = _create_error(model, status, body, bool(secrets))
    should_retry = headers.get("x-should-retry")
    if should_retry == "false" and isinstance(error, RetryableError):
        error = RequestRejectedError(str(error))
    elif should_retry == "true" and type(error) is RequestRejectedError:
        error = RetryableError(str(error))
    if isinstance(error, RetryableError):
        error.retry_after = _parse_retry_after(headers)
    if isinstance(error, InfrastructureError):
        error.body = body
    return error


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait, from milliseconds, seconds or a date."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if (value := headers.get(name, "")).replace(".", "", 1).isdecimal():
            return float(value) / units_per_second
    try:
        return max(0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time())
    except ValueError:
        return None


def _create_error(model: Model, status: int, body: str, has_key: bool) -> Exception:
    body_excerpt = truncate_text(mask_text(body), 240)
    name = model.model
    # These come first: they can quote the output or the prompt, which may match any pattern.
    if status not in (401, 429) and _MALFORMED_OUTPUT_PATTERN.search(body):
        return MalformedOutputError(f"{name} produced unparseable output ({body_excerpt}).")
    if status in (200, 400, 403, 422, 451) and _MODERATION_PATTERN.search(body):
        return PromptRejectedError(
            f"The content filter of {name} refused the prompt ({body_excerpt})."
        )
    if status in (400, 402, 429) and _SPEND_LIMIT_PATTERN.search(body):
        return ProviderError(
            f"The account behind {name} has reached a spending limit ({body_excerpt}). "
            "Raise the limit and run again."
        )
    if status == 402 or _NO_CREDIT_PATTERN.search(body):
        return ProviderError(
            f"The account behind {name} has no credit left. Add some and run again."
        )
    if status == 401 or "API_KEY_INVALID" in body:  # Gemini answers 400
        return ProviderError(_format_auth_error(model, status, has_key))
    if status == 403:  # either the key or this prompt: the circuit breaker finds out which
        return RequestRejectedError(
            f"{name} refused the request with status 403 ({body_excerpt}). If it refuses every "
            f"request, check {_get_key_variable(model) if has_key else '`api_key_env`'}."
        )
    if status in (400, 404) and re.search(r"(use|supported in) /?v1/responses", body):
        route = f"{model.provider.removesuffix('-responses')}-responses:{model.name}"
        return ProviderError(f"{name} needs the Responses API for this request. Use {route}.")
    if status == 404 and "Item with id" not in body:  # that is a part of this request
        advice = model.provider_spec.unknown_model_advice.format(name=model.name)
        return ProviderError(
            f"The server does not know the model {model.name!r} ({body_excerpt}). "
            f"{advice}, or pick a model "
            "that the server has."
        )
    if status == 429:
        return RateLimitError(f"{name} is rate-limited. Lower `concurrency` or wait.")
    if status in (503, 529):
        return RateLimitError(f"{name} is unavailable, with status {status} ({body_excerpt}).")
    if "does not support tools" in body:
        return ProviderError(f"{name} cannot call tools, which this run needs. Pick one that can.")
    if status == 413 or (status < 500 and _CONTEXT_LENGTH_PATTERN.search(body)):
        return create_context_length_error(model)
    if status >= 500 or status in (200, 408, 409):
        return RetryableError(
            f"{name} failed with status {status} ({body_excerpt}). Check the server."
        )
    return RequestRejectedError(
        f"{name} refused the request ({body_excerpt}). Check the model's settings."
    )


def create_context_length_error(model: Model) -> ContextLengthExceededError:
    setting = "`context_window` in the harness"
    if not model.provider_spec.sets_context_window:
        setting = "the server's context size (OLLAMA_CONTEXT_LENGTH, for Ollama)"
    return ContextLengthExceededError(
        f"The prompt is longer than the context window of {model.model}, and a cut prompt would "
        f"not be the same run. Raise {setting}, or pick a model with a larger window."
    )


def create_unreachable_error(model: Model, host: str) -> ServerUnreachableError:
    advice = model.provider_spec.unreachable_advice
    return ServerUnreachableError(
        f"Nothing answers at {host}, for {model.model}. {advice}, or correct the URL."
    )


def _get_key_variable(model: Model) -> str:
    variables = [model.api_key_env or model.provider_spec.key_variable]
    return " and ".join([*variables, *(model.header_env or {}).values()])


def _format_auth_error(model: Model, status: int, has_key: bool) -> str:
    if not has_key:
        return (
            f"The server of {model.model} wants a key (status {status}). Put it in an environment "
            "variable, and name that variable: `api_key_env` in a harness, Key variable on a page."
        )
    return (
        f"The server of {model.model} refused the key (status {status}). "
        f"Check {_get_key_variable(model)} and run again."
    )
