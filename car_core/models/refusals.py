"""Learn from a server's errors which settings and which earlier reasoning it refuses."""

import re
from collections.abc import Iterable, Sequence

from car_core.models.base import Request
from car_core.models.settings import Settings
from car_core.trace import Message, compute_hash, to_json

_JSON_KEY = re.compile(r'"\w+"\s*:')
_MESSAGE_PATH = re.compile(r'\b(messages|input|contents)(\[|\.|",\s*)\d')
_COMMON_WORDS = frozenset(
    {
        "format",
        "include",
        "metadata",
        "model",
        "options",
        "provider",
        "reasoning",
        "stop",
        "store",
        "text",
        "think",
        "user",
    }
)
"""Names that identify a setting only where an error message quotes them."""
_ALIASES = {
    "think": "support thinking",
    "reasoning_effort": "support thinking",
    "reasoning.effort": "support thinking",
    "response_format": "json_schema",
    "logprobs": "log.?prob",
    "top_logprobs": "log.?prob",
}
"""Patterns for errors that describe a setting without its name."""


class RefusedSettings:
    """The settings that one model has refused. Each is sent once, and then dropped."""

    def __init__(self) -> None:
        self._values: dict[str, set[bytes]] = {}

    def add(self, path: str, value: object) -> None:
        self._values.setdefault(path, set()).add(_encode_value(path, value))

    def contains(self, path: str, value: object) -> bool:
        return path in self._values and _encode_value(path, value) in self._values[path]

    def remove_from(self, settings: Settings) -> None:
        for path, value in list(settings.values.items()):
            if self.contains(path, value):
                settings.drop(path)


def _encode_value(path: str, value: object) -> bytes:
    """A model may refuse one value and accept another, but each request has its own seed."""
    return b"" if path.endswith("seed") else to_json(value)


def find_refused_setting(error_body: str, paths: Iterable[str]) -> str | None:
    """Return the one of `paths` that `error_body` names first, unless the error is in a message."""
    if _MESSAGE_PATH.search(error_body):
        return None
    text, positions = _JSON_KEY.sub("", error_body), {}
    for path in paths:
        patterns = [_ALIASES[path]] if path in _ALIASES else []
        for name in {path, path.rpartition(".")[2]}:
            is_common = name in _COMMON_WORDS
            template = r"""['"`]{}\\?['"`:]""" if is_common else r"\b{}\b"
            patterns.append(template.format(re.escape(name)))
        if match := re.search("|".join(patterns), text, re.IGNORECASE):
            positions[path] = match.start()
    return min(positions, key=positions.__getitem__, default=None)


class RefusedReasoning:
    """Signed or encrypted reasoning is valid only for one account, model and preceding context.

    A refusal is kept per context, so that an edited context does not change the requests of others.
    """

    def __init__(self) -> None:
        self._own_tokens: set[int] = set()
        self._refused_contexts: set[str] = set()

    def record_reply(self, message: Message) -> None:
        self._own_tokens.update(map(hash, _list_tokens(message)))

    def get_refused_length(self, request: Request) -> int:
        """Return the number of leading messages that must be sent without their reasoning."""
        if not self._refused_contexts:
            return 0
        lengths = self._list_lengths(request.messages)
        refused = (n for n in lengths if _hash_context(request, n) in self._refused_contexts)
        return max(refused, default=0)

    def extend_refusal(self, request: Request, refused_length: int) -> bool:
        """Refuse more than `refused_length` messages. Return False if no reasoning is left."""
        for length in self._list_lengths(request.messages):
            if length > refused_length:
                self._refused_contexts.add(_hash_context(request, length))
                return True
        return False

    def _list_lengths(self, messages: Sequence[Message]) -> list[int]:
        """Return the prefix lengths that cover the reasoning from elsewhere, and all reasoning."""
        foreign_length = total_length = 0
        for length, message in enumerate(messages, 1):
            if tokens := _list_tokens(message):
                total_length = length
                if not self._own_tokens.issuperset(map(hash, tokens)):
                    foreign_length = length
        return [foreign_length, total_length]


def _list_tokens(message: Message) -> list[str]:
    items = (message.get("native") or {}).get("items") or message.get("reasoning_items") or ()
    tokens = (
        item.get("signature") or item.get("data") or item.get("encrypted_content") or item.get("id")
        for item in items
        if is_reasoning_item(item)
    )
    return list(map(str, tokens))


def is_reasoning_item(item: dict[str, object]) -> bool:
    return item.get("type") in ("thinking", "redacted_thinking", "reasoning")


def _hash_context(request: Request, length: int) -> str:
    return compute_hash(request.tools, request.messages[:length])
