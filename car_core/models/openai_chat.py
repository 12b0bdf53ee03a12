"""Clients for OpenAI Chat Completions and compatible servers."""

import re
from dataclasses import replace
from typing import Any

from car_core.models.base import (
    Ending,
    InfrastructureError,
    Model,
    ModelResponse,
    RequestAdaptedError,
    RetryableError,
    parse_top_logprobs,
)
from car_core.models.endpoints import is_hosted_api
from car_core.models.http_client import Attempt
from car_core.models.openai_http import OpenAIClient
from car_core.models.prices import is_run_locally
from car_core.models.usage import build_response
from car_core.trace import Message, clean_message, make_assistant_message, to_json
from car_core.trace.history import HistoryEncoder, HistoryFormat

_PRESERVED_KEYS = ("tool_calls", "reasoning_content", "reasoning_details")
_ENDING_PATTERNS: dict[Ending, str] = {
    "complete": r"(|stop|tool_calls|function_call|eos|eos_token|end_turn|stop_sequence|tool_use)$",
    "length": r"(length|model_length|max_tokens)$",
    "malformed": r".*(malformed|unexpected_tool_call|too_many_tool_calls|repetition)",
    "filtered": r".*(filter|safety|recitation|prohibited|blocklist|sensitive|refusal|spii)",
}
_ABORT_REASONS = ("error", "abort", "aborted", "insufficient_system_resource")


class OpenAIChat(OpenAIClient):
    api = "chat"
    seed_path = "seed"

    def __init__(self, model: Model) -> None:
        super().__init__(model, _choose_history_format(model))
        if self.is_hosted_api and model.provider == "openai":
            self.output_limit_path = "max_completion_tokens"
        self._encoder = HistoryEncoder(self.history_format)
        self._upstream_provider: str | None = None

    async def send_attempt(self, attempt: Attempt) -> ModelResponse:
        if self._encoder.history_format != attempt.history_format:
            self._encoder = HistoryEncoder(attempt.history_format)
        history = self._encoder.encode(attempt.request.messages)
        body: dict[str, Any] = {"model": self.model.name, "tools": self.list_tools(attempt) or None}
        body |= self.build_settings_body(attempt)
        if self._upstream_provider:
            body.setdefault(
                "provider", {"order": [self._upstream_provider], "allow_fallbacks": False}
            )
        payload = await self.post_json(self.get_path("/chat/completions"), body, history)
        response = _parse_response(payload)
        # OpenRouter would spread the rollouts over upstream servers that run the model differently.
        if isinstance(payload.get("provider"), str) and str(payload.get("id")).startswith("gen-"):
            self._upstream_provider = self._upstream_provider or payload["provider"]
        is_ollama = payload.get("system_fingerprint") == "fp_ollama"
        uses_short_key = is_ollama or payload["choices"][0]["message"].get("reasoning")
        if uses_short_key and self.history_format.reasoning_key == "reasoning_content":
            self.history_format = replace(self.history_format, reasoning_key="reasoning")
        if is_ollama:
            if b'"reasoning_content":' in history:
                raise RequestAdaptedError("Ollama ignored the earlier reasoning.")
            size = len(history) + len(to_json(body["tools"]))
            await self.truncation_guard.check_prompt(attempt.request, size)
            if response.usage.cost is None and is_run_locally(self.model):
                response.usage = replace(response.usage, cost=0.0)
        return response

    def adapt_to_error(self, attempt: Attempt, error: InfrastructureError) -> bool:
        if "max_completion_tokens" in error.body and "max_tokens" in attempt.settings.values:
            self.output_limit_path, self.accepts_max_tokens = "max_completion_tokens", False
            return True
        return super().adapt_to_error(attempt, error)


class GeminiChat(OpenAIChat):
    """Gemini's compatible endpoint, which wants a thought signature on each tool call."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.history_format = replace(self.history_format, signatures="filled")

    async def describe_models(self) -> dict[str, str | None]:
        names = await super().describe_models()
        return dict.fromkeys(name.removeprefix("models/") for name in names)


def _choose_history_format(model: Model) -> HistoryFormat:
    """Some models need call ids in their own format, and do not always report other ids."""
    history_format = HistoryFormat(sanitizes_names=is_hosted_api(model))
    if "kimi" in (name := model.name.casefold()):
        return replace(
            history_format,
            id_pattern=r"(functions\.)?[\w.-]+:\d+",
            id_template="functions.{name}:{ordinal}",
        )
    if re.search(r"(mis|mix|des|devs|nis|gis|pix)tral", name):
        return replace(history_format, id_pattern="[a-zA-Z0-9]{9}")
    return history_format


def _parse_response(payload: dict[str, Any]) -> ModelResponse:
    choice = payload["choices"][0]
    reason = str(choice.get("finish_reason") or "").casefold()
    if reason in _ABORT_REASONS:
        raise RetryableError("The server gave up on a reply half-way. Try again later.")
    endings = (ending for ending, regex in _ENDING_PATTERNS.items() if re.match(regex, reason))
    ending: Ending = next(endings, "unknown")
    if ending != "complete":  # Gemini then omits the message
        choice["message"] = choice.get("message") or {}
    response = build_response(_parse_message(choice["message"]), payload)
    if reason == "tool_calls" and not response.message.get("tool_calls") and not response.text:
        ending = "malformed"
    response.ending = ending
    response.top_logprobs = parse_top_logprobs((choice.get("logprobs") or {}).get("content"))
    return response


def _parse_message(raw_message: dict[str, Any]) -> Message:
    content, reasoning = raw_message.get("content"), raw_message.get("reasoning")
    if isinstance(content, list):  # Mistral returns text and thinking as chunks
        chunks = [part for chunk in content for part in chunk.get("thinking") or ()]
        reasoning = "".join(part.get("text", "") for part in chunks)
        content = "".join(chunk.get("text", "") for chunk in content)
    message = make_assistant_message(content or raw_message.get("refusal"))
    message |= {key: raw_message[key] for key in _PRESERVED_KEYS if raw_message.get(key)}
    if isinstance(reasoning, str) and reasoning:
        message.setdefault("reasoning_content", reasoning)
    return clean_message(message)
