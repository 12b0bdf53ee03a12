"""Cache a growing conversation's copies and JSON, so a model call processes only new messages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from car_core.trace.messages import Message

_MIN_CACHED_MESSAGES = 200
"""Below this length, copying every message costs less than the rest of a call."""


class HistoryCache:
    def __init__(self) -> None:
        self.copies: list[Message] = []
        self.copies_version = _TrackedMessage.version
        self.json_prefix = bytearray()
        self.checkpoints: list[tuple[int, int]] = []
        """(message count, length of `json_prefix`) after the opening and each encoded step."""
        self.history_format: object = None
        """The `HistoryFormat` of `json_prefix`."""
        self.call_ids: dict[str, int] = {}
        """The call ids in `json_prefix`, in order, each with the index of its step."""

    @property
    def encoded_count(self) -> int:
        return self.checkpoints[-1][0] if self.checkpoints else 0

    @property
    def step_count(self) -> int:
        return len(self.checkpoints) - 1

    def append_json(self, data: bytes, message_count: int, call_ids: Sequence[str] = ()) -> None:
        self.call_ids.update(dict.fromkeys(call_ids, self.step_count))
        self.json_prefix += data
        self.checkpoints.append((message_count, len(self.json_prefix)))

    def truncate(self, message_count: int) -> None:
        """Discard all that depends on the messages from index `message_count` on."""
        del self.copies[message_count:]
        while self.checkpoints and self.encoded_count >= message_count:
            self.checkpoints.pop()
        while self.call_ids and next(reversed(self.call_ids.values())) >= self.step_count:
            self.call_ids.popitem()
        del self.json_prefix[self.checkpoints[-1][1] if self.checkpoints else 0 :]


class MessageHistory(list[Message]):
    """A conversation that is only appended to, which keeps `cache` valid."""

    def __init__(self) -> None:
        self.cache = HistoryCache()


class HistoryCachePool:
    """Reuses caches between histories that start with a prefix of the same recording."""

    def __init__(self) -> None:
        self._idle_caches: list[HistoryCache] = []

    @contextmanager
    def acquire_cache(self, history: MessageHistory) -> Iterator[None]:
        """Give `history`, which holds only its prefix so far, exclusive use of a cache."""
        prefix_length = len(history)
        is_long = prefix_length >= _MIN_CACHED_MESSAGES
        if is_long and self._idle_caches:
            history.cache = self._idle_caches.pop()
            history.cache.truncate(prefix_length)
        yield
        if is_long:
            history.cache.truncate(prefix_length)
            self._idle_caches.append(history.cache)


def _track_mutation(method: Callable[..., Any]) -> Any:
    def call_method(*args: Any, **kwargs: Any) -> Any:
        _TrackedMessage.version = object()
        return method(*args, **kwargs)

    return call_method


class _TrackedMessage(dict[str, Any]):
    """A copy of a message. Mutating any instance replaces `version`."""

    __slots__ = ()
    version: ClassVar[object] = object()

    __setitem__ = _track_mutation(dict.__setitem__)
    __delitem__ = _track_mutation(dict.__delitem__)
    __ior__ = _track_mutation(dict.__ior__)
    clear = _track_mutation(dict.clear)
    pop = _track_mutation(dict.pop)
    popitem = _track_mutation(dict.popitem)
    setdefault = _track_mutation(dict.setdefault)
    update = _track_mutation(dict.update)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def copy_messages(messages: Sequence[Message]) -> list[Message]:
    """Return shallow copies of `messages` for a user function, which may mutate them.

    A long `MessageHistory` reuses its earlier copies unless one was mutated.
    """
    if not isinstance(messages, MessageHistory) or len(messages) < _MIN_CACHED_MESSAGES:
        return list(map(dict.copy, messages))
    cache = messages.cache
    if cache.copies_version is not _TrackedMessage.version:
        cache.copies, cache.copies_version = [], _TrackedMessage.version
    cache.copies += map(_TrackedMessage, messages[len(cache.copies) :])
    return cache.copies.copy()
