"""Reassemble a complete model response from its server-sent events."""

from collections import defaultdict

from car_core.importers.values import (
    Json,
    as_dict,
    decode_embedded_json,
    drop_empty,
    filter_dicts,
    get_by_path,
    parse_int,
    parse_string,
)

_ANTHROPIC_DELTAS = {
    "text": "text",
    "thinking": "thinking",
    "partial_json": "input",
    "signature": "signature",
}


def parse_event_stream(text: str) -> Json:
    lines = (line[5:] for line in text.split("\n") if line.startswith("data:"))
    events = filter_dicts([decode_embedded_json(line) for line in lines])
    if any("choices" in event for event in events):
        return _merge_chat_events(events)
    if any(event.get("type") == "message_start" for event in events):
        return _merge_anthropic_events(events)
    completed_items = [event["item"] for event in events if event.get("type") == _ITEM_DONE]
    response: Json = next(
        (e["response"] for e in reversed(events) if as_dict(e.get("response"))), {}
    )
    return {**response, "output": response.get("output") or completed_items} if response else {}


_ITEM_DONE = "response.output_item.done"


def _merge_anthropic_events(events: list[Json]) -> Json:
    message: Json = {"role": "assistant"}
    blocks: dict[int | None, Json] = {}
    fragments: dict[tuple[int | None, str], list[str]] = defaultdict(list)
    for event in events:
        index = parse_int(event.get("index"))
        message |= as_dict(event.get("message"))
        message["usage"] = as_dict(message.get("usage")) | as_dict(event.get("usage"))
        if "content_block" in event:
            blocks[index] = as_dict(event["content_block"])
        for key, target in _ANTHROPIC_DELTAS.items():
            if index in blocks and (fragment := parse_string(get_by_path(event, f"delta.{key}"))):
                fragments[index, target].append(fragment)
    for (index, target), parts in fragments.items():
        blocks[index][target] = "".join(parts)
    return message | {"content": list(blocks.values())}


def _merge_chat_events(events: list[Json]) -> Json:
    response: Json = {}
    texts: dict[str, list[str]] = {"content": [], "reasoning_content": [], "reasoning": []}
    details: dict[object, Json] = {}
    call_extras: dict[object, Json] = defaultdict(dict)
    calls: dict[object, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        response |= {key: event[key] for key in ("id", "model", "usage") if event.get(key)}
        delta = as_dict(get_by_path(event, "choices.0.delta"))
        for key, parts in texts.items():
            parts.append(parse_string(delta.get(key)) or "")
        for fragment in filter_dicts(delta.get("reasoning_details")):
            _merge_reasoning_detail(details, fragment)
        for call in filter_dicts(delta.get("tool_calls")):
            call_key = parse_string(call.get("index", call.get("id")))
            fields = calls[call_key]
            call_extras[call_key] |= drop_empty(extra_content=call.get("extra_content"))
            fields["id"] = fields["id"] or (
                [call_id] if (call_id := parse_string(call.get("id"))) else []
            )
            for key in ("name", "arguments"):
                fields[key].append(parse_string(get_by_path(call, f"function.{key}")) or "")
    message: Json = {
        "role": "assistant",
        **{key: "".join(parts) for key, parts in texts.items()},
        "reasoning_details": list(details.values()),
        "tool_calls": [
            {name: "".join(parts) for name, parts in fields.items()} | call_extras[call_key]
            for call_key, fields in calls.items()
        ],
    }
    # Release 0.1 dropped these from streams, so they must not change the ids of its traces.
    added_values = {
        "reasoning_content": not message["reasoning_content"] and message["reasoning"],
        "reasoning_details": details,
        "extra_content": any(call_extras.values()),
    }
    message["unhashed_keys"] = [key for key, value in added_values.items() if value]
    message["reasoning_content"] = message["reasoning_content"] or message["reasoning"]
    return response | {"choices": [{"message": message}]}


def _merge_reasoning_detail(details: dict[object, Json], fragment: Json) -> None:
    """Add `fragment` to the entry of `details` with its type and index."""
    key = parse_string(fragment.get("type")), parse_int(fragment.get("index"))
    detail = details.setdefault(len(details) if "data" in fragment else key, {})
    for name, value in drop_empty(**fragment).items():
        is_text = name in ("text", "summary") and isinstance(value, str)
        detail[name] = f"{detail.get(name, '')}{value}" if is_text else value
