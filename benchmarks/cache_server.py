"""A mock model server that applies a provider's documented prompt-cache rules.

A token is four bytes of JSON. An entry is readable only once the reply that wrote it is sent.
"""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from car_core.trace import Message, to_json
from tests.support.server import RawResponse

_LATENCY_SECONDS = 0.03
_MIN_CACHED_TOKENS = 1024
_LOOKBACK_BLOCKS = 20
_MAX_BREAKPOINTS = 4


@dataclass
class TokenCounts:
    input: int = 0
    read: int = 0
    written: int = 0


class CachingHandler:
    """The `respond` function of a `MockServer`.

    `rule` is "breakpoints" (Anthropic), "prompts" (current OpenAI models, which write the whole
    prompt) or "prefixes" (Gemini and others, which cache every prefix with no write fee).
    """

    def __init__(self, rule: str, get_reply: Callable[[dict[str, Any]], Message]) -> None:
        self._rule, self._get_reply = rule, get_reply
        self._entries: set[int] = set()
        self._lock = threading.Lock()
        self.counts, self.agent_counts = TokenCounts(), TokenCounts()

    def __call__(self, body: dict[str, Any]) -> RawResponse:
        blocks = _list_blocks(body)
        breakpoints = [i for i, block in enumerate(blocks) if block.pop("cache_control", None)]
        if len(breakpoints) > _MAX_BREAKPOINTS:
            return RawResponse(400, {"error": {"message": "At most 4 blocks with cache_control"}})
        encoded_blocks = list(map(to_json, blocks))
        keys = list(accumulate(map(hash, encoded_blocks), lambda *pair: hash(pair)))
        sizes = [size // 4 for size in accumulate(map(len, encoded_blocks))]
        readable, writable = self._select_indices(len(blocks), breakpoints)
        writable = [index for index in writable if sizes[index] >= _MIN_CACHED_TOKENS]
        read = max((sizes[index] for index in readable if keys[index] in self._entries), default=0)
        has_write_fee = writable and self._rule != "prefixes"
        written = max(0, sizes[writable[-1]] - read) if has_write_fee else 0
        time.sleep(_LATENCY_SECONDS)
        with self._lock:
            self._entries.update(keys[index] for index in writable)
            for totals in (self.counts, self.agent_counts) if body.get("tools") else (self.counts,):
                totals.input += sizes[-1]
                totals.read += read
                totals.written += written
        build_payload = _build_message if self._rule == "breakpoints" else _build_completion
        counts = TokenCounts(sizes[-1], read, written)
        return RawResponse(200, build_payload(self._get_reply(body), counts))

    def _select_indices(self, count: int, breakpoints: list[int]) -> tuple[list[int], list[int]]:
        """Return the indices of the blocks at which an entry can be read, and is written."""
        indices = list(range(count))
        if self._rule != "breakpoints":
            return indices, indices if self._rule == "prefixes" else indices[-1:]
        readable = [i for i in indices if any(0 <= b - i < _LOOKBACK_BLOCKS for b in breakpoints)]
        return readable, breakpoints


def _list_blocks(body: dict[str, Any]) -> list[dict[str, Any]]:
    blocks = list(body.get("tools") or ())
    for message in ({"content": body.get("system") or []}, *body["messages"]):
        content = message.get("content")
        blocks += content if isinstance(content, list) else [message]
    return blocks


def _build_message(reply: Message, counts: TokenCounts) -> dict[str, Any]:
    content = [{"type": "text", "text": reply["content"]}]
    for call in reply.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    usage = {
        "input_tokens": counts.input - counts.read - counts.written,
        "cache_read_input_tokens": counts.read,
        "cache_creation_input_tokens": counts.written,
        "output_tokens": len(to_json(content)) // 4,
    }
    return {"content": content, "stop_reason": "end_turn", "usage": usage}


def _build_completion(reply: Message, counts: TokenCounts) -> dict[str, Any]:
    details = {"cached_tokens": counts.read, "cache_write_tokens": counts.written}
    usage = {
        "prompt_tokens": counts.input,
        "prompt_tokens_details": details,
        "completion_tokens": len(to_json(reply)) // 4,
    }
    return {"choices": [{"message": reply, "finish_reason": "stop"}], "usage": usage}
