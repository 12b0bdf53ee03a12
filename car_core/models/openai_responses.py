"""Client for the OpenAI Responses API."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from car_core.models.base import Model, ModelResponse, Request, parse_top_logprobs
from car_core.models.endpoints import is_hosted_api
from car_core.models.http_client import EARLIER_REASONING, Attempt, get_native_items
from car_core.models.openai_http import OpenAIClient
from car_core.models.refusals import is_reasoning_item
from car_core.models.settings import Settings
from car_core.models.usage import build_response
from car_core.trace import Message, make_assistant_message, make_tool_call, parse_arguments
from car_core.trace.history import HistoryFormat

Item = dict[str, Any]

_MIN_OUTPUT_TOKENS = 16
_CALL_TYPES = ("function_call", "custom_tool_call")


class OpenAIResponses(OpenAIClient):
    api = "responses"

    def __init__(self, model: Model) -> None:
        self._is_openai = is_hosted_api(model) or model.provider.startswith("azure")
        history_format = HistoryFormat(
            r"[\w.:-]{1,64}", sanitizes_names=self._is_openai, has_rich_results=True
        )
        super().__init__(model, history_format)

    async def send_attempt(self, attempt: Attempt) -> ModelResponse:
        request, tools = attempt.request, self.list_tools(attempt)
        body: dict[str, Any] = {"model": self.model.name, "tools": tools or None}
        is_recorded_api = request.api == self.api
        if not is_recorded_api:  # otherwise the recorded agent chose whether OpenAI stores its data
            body["store"] = False
        body |= self.build_settings_body(attempt)
        if limit := body.get("max_output_tokens"):
            limit = body["max_output_tokens"] = max(limit, _MIN_OUTPUT_TOKENS)
        include = list(body.get("include", ()))
        is_stored = body.get("store") is not False
        if self._is_openai and not is_stored:
            include.append("reasoning.encrypted_content")
        if "top_logprobs" in body:
            include.append("message.output_text.logprobs")
        body["include"] = list(dict.fromkeys(include)) or body.get("include")
        history = self.build_history(attempt, "native", "reasoning_items", "phase")
        has_prompt = len(history) > 1 and history[0]["role"] == "system"
        if is_recorded_api and has_prompt and "native_role" not in request.messages[0]:
            body["instructions"] = history.pop(0)["content"]
        custom_tools = {tool.get("name") for tool in tools if tool.get("type") == "custom"}
        converter = _InputConverter(custom_tools, is_stored, attempt.settings)
        body["input"] = list(converter.iterate_items(history))
        response = _parse_response(await self.post_json(self.get_path("/responses"), body))
        # Ollama and llama-server report a cut reply as completed.
        if limit and response.usage.output_tokens >= limit and response.ending == "complete":
            response.ending = "length"
        await self.truncation_guard.check_prompt_if_ollama(request)
        return response

    def add_logprob_settings(self, settings: Settings, count: int) -> None:
        settings.values["top_logprobs"] = count

    def convert_tool(self, function: dict[str, Any], request: Request) -> Item:
        # With no `strict`, this API is strict where possible, and the others are not.
        defaults = {} if request.api == self.api else {"strict": False}
        return {"type": "function", **defaults, **function}


@dataclass
class _InputConverter:
    custom_tools: Collection[object]
    is_stored: bool
    """The server keeps items, so an id is enough to send reasoning back."""
    settings: Settings

    def iterate_items(self, history: list[Message]) -> Iterator[Item]:
        call_types = {}
        for message in history:
            role, content = message["role"], _convert_content(message["content"])
            if role == "assistant":
                call_ids = (call["id"] for call in message.get("tool_calls", ()))
                for item in self._list_turn_items(message):
                    if item.get("type") in _CALL_TYPES:
                        call_types[call_id := next(call_ids)] = item["type"]
                        yield item | {"call_id": call_id}
                    else:
                        yield item
            elif role == "tool":
                item_type = f"{call_types[message['tool_call_id']]}_output"
                yield {"type": item_type, "call_id": message["tool_call_id"], "output": content}
            else:
                yield {"role": role, "content": content}

    def _list_turn_items(self, turn: Message) -> list[Item]:
        items = get_native_items(turn, "responses", _parse_items)
        if items is None:
            items = [*turn.get("reasoning_items", ()), *_build_items(turn, self.custom_tools)]
        usable_items = list(filter(self._is_usable, items))
        if len(usable_items) < len(items):
            self.settings.drop(EARLIER_REASONING)
        elif not turn.get("native", {}).get("lacks_reasoning"):
            return items
        # An item's id refers to the reasoning before it, which the server would then require.
        return [
            item if is_reasoning_item(item) else {key: item[key] for key in item if key != "id"}
            for item in usable_items
        ]

    def _is_usable(self, item: Item) -> bool:
        has_content = bool(item.get("encrypted_content") or item.get("content"))
        return self.is_stored or has_content or not is_reasoning_item(item)


def _convert_content(content: str | list[Item] | None) -> str | list[Item] | None:
    if not isinstance(content, list):
        return content
    return list(map(_convert_part, content))


def _convert_part(part: Item) -> Item:
    if part["type"] != "image_url":
        return {"type": "input_text", "text": part.get("text", "")}
    image = part["image_url"]
    return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}


def _build_items(turn: Message, custom_tools: Collection[object]) -> Iterator[Item]:
    if turn["content"] or "tool_calls" not in turn:
        phase = {"phase": turn["phase"]} if "phase" in turn else {}
        content = [{"type": "output_text", "text": turn["content"]}]
        yield {"type": "message", "role": "assistant", "content": content, **phase}
    for call in turn.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name in custom_tools:
            text = (parse_arguments(arguments) or {}).get("input", arguments)
            yield {"type": "custom_tool_call", "name": name, "input": text}
        else:
            yield {"type": "function_call", "name": name, "arguments": arguments}


def _list_parts(item: Item) -> list[Item]:
    content = item.get("content") or []
    return [{"text": content}] if isinstance(content, str) else content


def _parse_items(items: list[Item]) -> Message:
    message_items = [item for item in items if item.get("type", "message") == "message"]
    texts = (
        "".join(part.get("text") or part.get("refusal") or "" for part in _list_parts(item))
        for item in message_items
    )
    calls = [
        make_tool_call(item["name"], item.get("arguments", item.get("input")), item["call_id"])
        for item in items
        if item.get("type") in _CALL_TYPES
    ]
    message = make_assistant_message("\n\n".join(filter(None, texts)) or None, *calls)
    if reasoning := [item for item in items if item.get("type") == "reasoning"]:
        parts = (part for item in reasoning for part in item.get("summary") or _list_parts(item))
        message["reasoning_content"] = "\n".join(part.get("text", "") for part in parts)
    if phases := [item["phase"] for item in message_items if item.get("phase")]:
        message["phase"] = phases[-1]
    return message


def _parse_response(payload: dict[str, Any]) -> ModelResponse:
    items = payload["output"]
    message = _parse_items(items) | {"native": {"api": "responses", "items": items}}
    response = build_response(message, payload)
    reason = (payload.get("incomplete_details") or {}).get("reason")
    if reason in ("max_output_tokens", "max_tokens"):
        response.ending = "length"
    elif reason == "content_filter":
        response.ending = "filtered"
    elif reason or payload.get("status") not in (None, "completed"):
        response.ending = "unknown"
    parts = [part for item in items if item.get("type") == "message" for part in _list_parts(item)]
    response.top_logprobs = parse_top_logprobs(parts[0].get("logprobs") if parts else None)
    return response
