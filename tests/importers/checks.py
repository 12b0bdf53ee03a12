"""Invariants of imported traces, and a seeded file fuzzer."""

import json
import re

from car_core.errors import InputError
from car_core.importers import read_bytes
from car_core.importers.values import decode_embedded_json
from car_core.trace import build_chat_history, native

NAME_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,64}")
ALLOWED_KEYS = {
    "system": {"role", "content", "name"},
    "user": {"role", "content", "name"},
    "assistant": {"role", "content", "name", "tool_calls"},
    "tool": {"role", "content", "tool_call_id"},
}
FUZZ_VALUES = [
    *(None, True, 0, -1, 1.5, 1e308, 10**30, "", "x", "null", "{", '{"a"', "[[]]", "\ud83d", "\0"),
    *([], {}, [None], [[]], [{}], ["x"], {"type": []}, {"role": {}}, [{"type": "text"}]),
    *("user", "assistant", "tool", "²", "9" * 5000, float("nan")),
]


def assert_strict_history(trace):
    """Assert that `trace` satisfies the rules of a strict Chat Completions server."""
    pending_ids, used_ids = [], set()
    for message in build_chat_history(trace.messages, extra_keys=()):
        assert message.keys() <= ALLOWED_KEYS[message["role"].replace("developer", "system")]
        assert NAME_PATTERN.fullmatch(message.get("name", "x"))
        calls = message.get("tool_calls")
        assert isinstance(message["content"], str | list) or (message["content"] is None and calls)
        if message["role"] == "tool":
            assert message["tool_call_id"] in pending_ids
            pending_ids.remove(message["tool_call_id"])
            continue
        assert not pending_ids
        assert calls != []
        for call in calls or ():
            assert call["type"] == "function" and NAME_PATTERN.fullmatch(call["function"]["name"])
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            assert call["id"] not in used_ids and 0 < len(call["id"]) <= 40
            used_ids.add(call["id"])
            pending_ids.append(call["id"])
    assert not pending_ids


def assert_valid_trace(trace):
    """Assert that `trace` can be sent to a model, displayed, and serialized without loss."""
    assert_strict_history(trace)
    assert trace.title.encode()
    for tool in trace.tools:
        assert tool["function"]["name"] and isinstance(tool["function"]["parameters"], dict)
    (reloaded,) = read_bytes(native.to_json_lines([trace]), "again.jsonl").traces
    assert (reloaded.id, reloaded.notes, reloaded.usage) == (trace.id, trace.notes, trace.usage)


def try_import(data):
    """Return True if `data` imports as valid traces and False on InputError.

    Other errors propagate.
    """
    try:
        loaded = read_bytes(data, "damaged.json")
    except InputError as error:
        assert "damaged.json" in str(error), error
        return False
    assert loaded.runs
    for trace in loaded.traces[:5]:
        assert_valid_trace(trace)
    return True


def corrupt_data(data, random):
    """Return `data` with random bytes or JSON values deleted, duplicated or replaced."""
    if random.random() < 0.3 or data.startswith(b"PK"):
        start = random.randrange(len(data))
        end = random.choice([start + 1, start + random.randrange(200), len(data)])
        return data[:start] + random.choice([b"", b"\xff", b'"', b"\n", b"[", b"}"]) + data[end:]
    try:
        records = [json.loads(data)]
    except ValueError:
        records = [json.loads(line) for line in data.splitlines() if line.strip()]
    for _ in range(random.choice([1, 1, 2, 6])):
        _replace_random_value(records, random)
    return "\n".join(map(json.dumps, records)).encode()


def _replace_random_value(root, random):
    locations, stack = [], [root]
    while stack:
        node = stack.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            locations.append((node, key))
            if isinstance(node[key], dict | list):
                stack.append(node[key])
    if not locations:
        return
    (node, key), (other, other_key) = random.choice(locations), random.choice(locations)
    random_value = random.random()
    if (
        random_value > 0.5
        and isinstance(inner := decode_embedded_json(node[key]), dict | list)
        and inner is not node[key]
    ):
        _replace_random_value(inner, random)
        node[key] = json.dumps(inner)
    elif random_value < 0.2:
        del node[key]
    else:
        value = other[other_key] if random_value < 0.4 else random.choice(FUZZ_VALUES)
        node[key] = json.loads(json.dumps(value))
