"""Turn any recorded conversation into a history that a strict Chat Completions server accepts."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any, Literal

from car_core.trace.addresses import has_unsafe_image
from car_core.trace.history_cache import HistoryCache, MessageHistory
from car_core.trace.messages import Message, as_text, parse_arguments, to_json
from car_core.trace.steps import Step, ToolCall, split_steps

NO_RESULT = "(no result was recorded)"

_MAX_CACHE_BYTES = 8_000_000
_REASONING_KEYS = ("reasoning_content", "reasoning_details")
_INVALID_NAME_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")
_IMAGE_PLACEHOLDER = re.compile(r"\n?\[(?:input_)?image[^\]\n]*\]\n?")
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
"""What Gemini documents for a tool call that it did not generate."""


@dataclass(frozen=True)
class HistoryFormat:
    """The details of a history in which servers differ."""

    id_pattern: str = r"[\w.:-]{1,40}"
    """A recorded call id is kept if it matches and is not a repeat."""
    id_template: str = "c{step:05d}{call:03d}"
    """For other calls. It may also use `name` and `ordinal`, the count of earlier calls."""
    sanitizes_names: bool = True
    reasoning_key: str | None = "reasoning_content"
    """The key under which reasoning is sent. None omits all reasoning."""
    requires_reasoning: bool = False
    """Each turn with tool calls needs `reasoning_key`, even if it is empty."""
    signatures: Literal["recorded", "filled", "replaced", "removed"] = "recorded"
    """How each call's `extra_content` is sent. `filled` adds a placeholder where it is missing."""
    has_developer_role: bool = True
    has_images: bool = True
    has_rich_results: bool = False
    """A tool result may have `is_error` and images."""


_DEFAULT_FORMAT = HistoryFormat()


def sanitize_name(name: str) -> str:
    return _INVALID_NAME_CHARACTER.sub("_", name)[:64] or "_"


def build_chat_history(
    messages: Sequence[Message],
    extra_keys: Sequence[str] = _REASONING_KEYS,
    history_format: HistoryFormat = _DEFAULT_FORMAT,
) -> list[Message]:
    """Return `messages` with a unique id, JSON arguments and one adjacent result for each call.

    `extra_keys` are the provider-specific keys to preserve on assistant messages.
    """
    steps, used_ids = split_steps(messages), set[str]()
    opening = messages[: steps[0].start if steps else None]
    history = [_to_plain_message(message, history_format) for message in opening]
    for step in steps:
        call_ids = _assign_call_ids(step.message, step.index, used_ids, history_format)
        used_ids.update(call_ids)
        history += _convert_step(step, messages, call_ids, extra_keys, history_format)
    return history


class HistoryEncoder:
    """Encodes `build_chat_history` output as JSON, caching the steps that rollouts share."""

    def __init__(self, history_format: HistoryFormat = _DEFAULT_FORMAT) -> None:
        self.history_format = history_format
        self._cache: dict[tuple[object, ...], tuple[bytes, Sequence[Message]]] = {}
        self._cache_bytes = 0

    def encode(self, messages: Sequence[Message]) -> bytes:
        """Return `messages` as JSON.

        Do not mutate them afterwards: the cache is keyed by `id()`.
        """
        if self._cache_bytes > _MAX_CACHE_BYTES:
            self._cache, self._cache_bytes = {}, 0
        cache = messages.cache if isinstance(messages, MessageHistory) else HistoryCache()
        if cache.history_format != self.history_format:
            cache.truncate(0)
            cache.history_format = self.history_format
        new_indices = range(cache.encoded_count, len(messages))
        starts = [index for index in new_indices if messages[index]["role"] == "assistant"]
        if not cache.checkpoints:
            opening = messages[: starts[0] if starts else None]
            parts = [to_json(_to_plain_message(m, self.history_format)) for m in opening]
            if not starts:
                return b"[%b]" % b",".join(parts)
            cache.append_json(b"[" + b",".join([*parts, b""]), starts[0])
        # The last step is not cached, because more observations may be appended to it.
        for start, end in pairwise(starts):
            encoded_step, call_ids = self._encode_step(cache, messages[start:end])
            cache.append_json(encoded_step + b",", end, call_ids)
        last_step, _ = self._encode_step(cache, messages[starts[-1] :])
        return b"".join((cache.json_prefix, last_step, b"]"))

    def _encode_step(
        self, cache: HistoryCache, step_messages: Sequence[Message]
    ) -> tuple[bytes, list[str]]:
        """Return the JSON and the call ids of the step that follows those in `cache`."""
        call_ids = _assign_call_ids(
            step_messages[0], cache.step_count, cache.call_ids, self.history_format
        )
        key = *call_ids, *map(id, step_messages)
        if key not in self._cache:
            step = split_steps(step_messages)[0]
            converted_step = _convert_step(
                step, step_messages, call_ids, _REASONING_KEYS, self.history_format
            )
            # The entry holds `step_messages`, so that their ids are not reused.
            self._cache[key] = to_json(converted_step)[1:-1], step_messages
            self._cache_bytes += len(self._cache[key][0])
        return self._cache[key][0], call_ids


def _assign_call_ids(
    message: Message, step_index: int, used_ids: Collection[str], history_format: HistoryFormat
) -> list[str]:
    """Keep each valid id. The others derive from indices, so equal histories get equal ids."""
    call_ids: list[str] = []
    for call_index, call in enumerate(message.get("tool_calls") or ()):
        call_id, offsets = call["id"], count(call_index)
        is_valid = re.fullmatch(history_format.id_pattern, call_id, re.ASCII) is not None
        while not is_valid or call_id in used_ids or call_id in call_ids:
            offset, is_valid = next(offsets), True
            call_id = history_format.id_template.format(
                step=step_index,
                call=offset,
                name=call["function"]["name"],
                ordinal=len(used_ids) + offset,
            )
        call_ids.append(call_id)
    return call_ids


def _convert_step(
    step: Step,
    messages: Sequence[Message],
    call_ids: Sequence[str],
    extra_keys: Sequence[str],
    history_format: HistoryFormat,
) -> list[Message]:
    turn = _to_plain_message(step.message, history_format) | {
        key: step.message[key] for key in extra_keys if step.message.get(key)
    }
    _convert_reasoning(turn, step, call_ids, history_format)
    results, images = [], []
    if step.calls:
        turn["content"], turn["tool_calls"] = step.text or None, []
    recorded_calls = step.message.get("tool_calls") or ()
    for call_id, call, recorded_call in zip(call_ids, step.calls, recorded_calls, strict=True):
        turn["tool_calls"].append(_convert_tool_call(call_id, call, recorded_call, history_format))
        text = NO_RESULT if call.result is None else call.result
        result: Message = {"role": "tool", "tool_call_id": call_id, "content": text}
        recorded_result = {} if call.result_position is None else messages[call.result_position]
        parts = _select_parts(recorded_result.get("content_parts") or (), text, history_format)
        if history_format.has_rich_results:
            result |= {"content": parts or text, "is_error": call.is_error}
        else:  # Chat Completions takes images only from the user
            images += [part for part in parts if part["type"] == "image_url"]
        results.append(result)
    if images:
        results.append({"role": "user", "content": images})
    return [turn, *results, *(_to_plain_message(reply, history_format) for reply in step.replies)]


def _convert_reasoning(
    turn: Message, step: Step, call_ids: Sequence[str], history_format: HistoryFormat
) -> None:
    text, details = turn.pop("reasoning_content", ""), turn.pop("reasoning_details", None)
    if history_format.reasoning_key is None:
        return
    if text or (step.calls and history_format.requires_reasoning):
        turn[history_format.reasoning_key] = text
    if isinstance(details, list):  # an entry refers to its tool call by id
        new_ids = {call.id: call_id for call, call_id in zip(step.calls, call_ids, strict=True)}
        turn["reasoning_details"] = [
            entry | {"id": new_ids[entry["id"]]}
            if isinstance(entry, dict) and str(entry.get("id")) in new_ids
            else entry
            for entry in details
        ]


def _to_plain_message(message: Message, history_format: HistoryFormat) -> Message:
    role = "user" if message["role"] == "tool" else message["role"]  # a result with no call
    if message.get("native_role") == "developer" and history_format.has_developer_role:
        role = "developer"
    text = message.get("content") or ""
    parts = _select_parts(message.get("content_parts") or (), text, history_format)
    plain_message = {"role": role, "content": parts if parts and role != "assistant" else text}
    if message.get("name") and message["role"] != "tool":
        plain_message["name"] = sanitize_name(str(message["name"]))
    return plain_message


def _select_parts(
    parts: Sequence[dict[str, Any]], text: str, history_format: HistoryFormat
) -> list[dict[str, Any]]:
    """Return `parts` with any edit of the message's `text` applied, or [] to send `text` alone."""
    if not (parts and history_format.has_images) or has_unsafe_image(parts):
        return []
    images = [part for part in parts if part["type"] == "image_url"]
    part_text = "".join(part.get("text", "") for part in parts)
    plain_text = _IMAGE_PLACEHOLDER.sub("", text) if images else text
    if "".join(part_text.split()) == "".join(plain_text.split()):
        return list(parts)
    # An image stays as long as the edited text has its placeholder.
    if images and len(_IMAGE_PLACEHOLDER.findall(text)) == len(images):
        edited_parts = []
        for segment, image in zip(_IMAGE_PLACEHOLDER.split(text), [*images, None], strict=True):
            edited_parts += [{"type": "text", "text": segment}] if segment else []
            edited_parts += [image] if image else []
        return edited_parts
    return []


def _convert_tool_call(
    call_id: str, call: ToolCall, recorded_call: dict[str, Any], history_format: HistoryFormat
) -> dict[str, Any]:
    arguments = call.raw_arguments.strip() or "{}"
    if parse_arguments(arguments) is None:
        arguments = as_text({"input": call.raw_arguments})
    name = sanitize_name(call.name) if history_format.sanitizes_names else call.name
    function = {"name": name, "arguments": arguments}
    converted_call: dict[str, Any] = {"id": call_id, "type": "function", "function": function}
    signature, mode = recorded_call.get("extra_content"), history_format.signatures
    if mode == "replaced" or (mode == "filled" and not signature):
        signature = _PLACEHOLDER_SIGNATURE
    if signature and mode != "removed":
        converted_call["extra_content"] = signature
    return converted_call
