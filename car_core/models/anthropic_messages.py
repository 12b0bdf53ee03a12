"""Client for the Anthropic Messages API."""

import re
from collections.abc import Sequence
from typing import Any

from car_core.models.base import Ending, InfrastructureError, Model, ModelResponse, Request
from car_core.models.endpoints import parse_base_url
from car_core.models.http_client import EARLIER_REASONING, Attempt, HttpClient, get_native_items
from car_core.models.ollama_chat import TruncationGuard
from car_core.models.prompt_cache import add_cache_breakpoints
from car_core.models.refusals import is_reasoning_item
from car_core.models.settings import Settings
from car_core.models.transport import Transport
from car_core.models.usage import build_response
from car_core.trace import Message, make_assistant_message, make_tool_call, parse_arguments
from car_core.trace.history import HistoryFormat

Block = dict[str, Any]

_API_VERSION = "2023-06-01"
_DEFAULT_MAX_TOKENS = 64_000
"""The API requires `max_tokens`. A model with a lower maximum states it in its refusal."""
_MAX_TOKENS_PATTERN = re.compile(r"max_tokens: \d+ (?:>|\\u003e) (\d+)")
_MISSING_THINKING_PATTERN = re.compile(r"must start with a thinking block|Expected `thinking`")
_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)
_EMPTY_TEXT = "(empty)"
"""The API refuses a message with no content."""
_HISTORY_FORMAT = HistoryFormat(r"[\w-]{1,128}", has_developer_role=False, has_rich_results=True)
_ENDINGS: dict[str | None, Ending] = {
    "end_turn": "complete",
    "tool_use": "complete",
    "stop_sequence": "complete",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "filtered",
    "schema_enforcement_failed": "malformed",
}


class AnthropicMessages(HttpClient):
    api = "messages"

    def __init__(self, model: Model) -> None:
        transport = Transport(
            model, lambda key: {"x-api-key": key}, {"anthropic-version": _API_VERSION}
        )
        super().__init__(model, transport, _HISTORY_FORMAT)
        self._root_path = "" if parse_base_url(model).path.endswith("/v1") else "/v1"
        self._truncation_guard = TruncationGuard(model)
        self._max_tokens: int | None = None
        self._requires_thinking_block = False

    async def send_attempt(self, attempt: Attempt) -> ModelResponse:
        payload = await self.post_json(f"{self._root_path}/messages", self._build_body(attempt))
        response = _parse_response(payload)
        await self._truncation_guard.check_prompt_if_ollama(attempt.request)
        return response

    def _build_body(self, attempt: Attempt) -> dict[str, Any]:
        settings = attempt.settings
        history = self.build_history(attempt, "native", "reasoning_content")
        system, messages = _convert_history(history, settings)
        limit = settings.values.setdefault("max_tokens", self._max_tokens or _DEFAULT_MAX_TOKENS)
        if self._max_tokens and limit > self._max_tokens:
            settings.values["max_tokens"] = self._max_tokens
            if not attempt.cap_limit_path:
                settings.dropped.append(f"max_tokens above {self._max_tokens}")
        is_thinking = "thinking" in settings.values
        if is_thinking and self._requires_thinking_block and _lacks_thinking_block(messages):
            settings.drop("thinking")
        tools = self.list_tools(attempt) or None
        body = {"model": self.model.name, "system": system, "tools": tools, "messages": messages}
        return add_cache_breakpoints(body | settings.to_body())

    def add_logprob_settings(self, settings: Settings, count: int) -> None:
        """This API has no log-probabilities."""

    def convert_tool(self, function: dict[str, Any], request: Request) -> Block:
        tool = {
            key: function[key] for key in ("name", "description", "strict") if function.get(key)
        }
        return tool | {"input_schema": {"type": "object", **(function.get("parameters") or {})}}

    def adapt_to_error(self, attempt: Attempt, error: InfrastructureError) -> bool:
        values = attempt.settings.values
        if match := _MAX_TOKENS_PATTERN.search(error.body):
            self._max_tokens = int(match[1])
            return bool(values["max_tokens"] > self._max_tokens)
        if _MISSING_THINKING_PATTERN.search(error.body):
            self._requires_thinking_block = True
            return "thinking" in values
        return super().adapt_to_error(attempt, error)

    async def describe_models(self) -> dict[str, str | None]:
        listing = await self.transport.send_json("GET", f"{self._root_path}/models")
        return dict.fromkeys(entry["id"] for entry in listing.get("data") or ())


def _convert_history(
    history: Sequence[Message], settings: Settings
) -> tuple[str | list[Block] | None, list[Message]]:
    """Return the `system` and `messages` fields. A later system message becomes user text."""
    system_length = next((i for i, m in enumerate(history) if m["role"] != "system"), len(history))
    messages: list[Message] = []
    for message in history[system_length:]:
        role = "assistant" if message["role"] == "assistant" else "user"
        content = _convert_message(message, settings)
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] = [*_to_blocks(messages[-1]["content"]), *_to_blocks(content)]
        else:
            messages.append({"role": role, "content": content})
    if not messages or messages[0]["role"] != "user":
        messages.insert(0, {"role": "user", "content": ""})
    for message in messages:
        if not _to_blocks(message["content"]):
            message["content"] = _EMPTY_TEXT
    prompts = [_convert_content(message["content"]) for message in history[:system_length]]
    blocks = [block for prompt in prompts for block in _to_blocks(prompt)]
    return (prompts[0] if len(prompts) == 1 else blocks) if blocks else None, messages


def _convert_message(message: Message, settings: Settings) -> str | list[Block]:
    if message["role"] == "assistant":
        return _convert_turn(message, settings)
    content = _convert_content(message["content"])
    if message["role"] != "tool":
        return content
    result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
    if message["is_error"]:
        result |= {"content": content or _EMPTY_TEXT, "is_error": True}
    return [result]


def _convert_turn(turn: Message, settings: Settings) -> str | list[Block]:
    calls = turn.get("tool_calls", ())
    if (blocks := get_native_items(turn, "messages", _parse_blocks)) is not None:
        identities = ({"id": call["id"], "name": call["function"]["name"]} for call in calls)
        return [
            block | next(identities) if block["type"] == "tool_use" else block
            for block in blocks
            if block["type"] != "text" or block["text"].strip()
        ]
    if "reasoning_content" in turn:  # the API takes reasoning only with its signature
        settings.drop(EARLIER_REASONING)
    tool_blocks = [
        {
            "type": "tool_use",
            "id": call["id"],
            "name": call["function"]["name"],
            "input": parse_arguments(call["function"]["arguments"]),
        }
        for call in calls
    ]
    text: str = turn["content"] or ""
    return [*_to_blocks(text), *tool_blocks] if tool_blocks else text


def _convert_content(content: str | list[Block]) -> str | list[Block]:
    if isinstance(content, str):
        return content
    blocks = []
    for part in content:
        if part["type"] != "image_url":
            blocks += _to_blocks(part.get("text", ""))
        elif match := _DATA_URL.fullmatch(url := part["image_url"]["url"]):
            source = {"type": "base64", "media_type": match[1], "data": match[2]}
            blocks.append({"type": "image", "source": source})
        else:
            blocks.append({"type": "image", "source": {"type": "url", "url": url}})
    return blocks


def _to_blocks(content: str | list[Block]) -> list[Block]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content.strip() else []


def _lacks_thinking_block(messages: Sequence[Message]) -> bool:
    """Return True if `messages` end in a tool loop whose first turn has no thinking block."""
    is_missing = False
    for message in reversed(messages):
        first_block = _to_blocks(message["content"])[0]
        if message["role"] == "assistant":
            is_missing = not is_reasoning_item(first_block)
        elif first_block["type"] != "tool_result":
            break
    return is_missing


def _parse_blocks(blocks: list[Block]) -> Message:
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    calls = [
        make_tool_call(block["name"], block.get("input"), block["id"])
        for block in blocks
        if block["type"] == "tool_use"
    ]
    message = make_assistant_message(text or None, *calls)
    if thinking := "\n".join(block["thinking"] for block in blocks if block.get("thinking")):
        message["reasoning_content"] = thinking
    return message


def _parse_response(payload: dict[str, Any]) -> ModelResponse:
    blocks = payload["content"]
    message = _parse_blocks(blocks) | {"native": {"api": "messages", "items": blocks}}
    response = build_response(message, payload)
    response.ending = _ENDINGS.get(payload.get("stop_reason"), "unknown")
    return response
