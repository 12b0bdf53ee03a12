"""Parse a request and its response for Chat Completions, Responses, Messages and Ollama's chat."""

import json
from typing import Any

from car_core.importers.model_calls import ModelCall, read_model_call
from car_core.importers.streams import parse_event_stream
from car_core.trace.requests import Api

_ENDPOINTS: dict[str, str] = {
    "/chat/completions": "openai",
    "/responses": "openai-responses",
    "/api/chat": "ollama",
    "/v1/messages": "anthropic",
}
_APIS: dict[str, Api] = {"openai": "chat", "openai-responses": "responses", "anthropic": "messages"}


def detect_provider(path: str) -> str | None:
    """Return the provider for the URL `path`, or None for other endpoints, such as embeddings."""
    return next(
        (provider for suffix, provider in _ENDPOINTS.items() if path.endswith(suffix)), None
    )


def read_exchange(provider: str, request: str, response: str) -> ModelCall:
    request_body = json.loads(request)
    if provider == "ollama":
        call = read_model_call(request_body, _parse_ollama_response(response), "ollama")
        if (max_tokens := (request_body.get("options") or {}).get("num_predict") or 0) > 0:
            call.settings["max_tokens"] = max_tokens
        return call
    is_json = response.lstrip().startswith("{")
    return read_model_call(
        request_body,
        json.loads(response) if is_json else parse_event_stream(response),
        _APIS[provider],
    )


def _parse_ollama_response(body: str) -> dict[str, Any]:
    """Merge the JSON Lines `body`, which has one message delta per line, into one response."""
    lines = body.split("\n")
    if not lines[-1].endswith("}"):  # the caller stopped reading inside a line
        lines.pop()
    parts = [json.loads(line) for line in lines if line.strip()]
    deltas = [part.get("message") or {} for part in parts]
    message = {
        "role": "assistant",
        "content": "".join(delta.get("content") or "" for delta in deltas),
        "reasoning_content": "".join(delta.get("thinking") or "" for delta in deltas),
        "tool_calls": [call for delta in deltas for call in delta.get("tool_calls") or ()],
    }
    counts = parts[-1] if parts else {}
    usage = {
        "prompt_tokens": counts.get("prompt_eval_count"),
        "completion_tokens": counts.get("eval_count"),
    }
    return {"message": message, "usage": usage}
