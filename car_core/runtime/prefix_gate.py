"""Send one request for each long new prompt prefix before the others that share it.

A provider's prompt cache serves only the requests that arrive after the first one has written it.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import NamedTuple

from car_core.models.base import Request
from car_core.models.prompt_cache import BYTES_PER_TOKEN, MIN_CACHED_TOKENS
from car_core.trace import to_json

_MIN_GATED_BYTES = MIN_CACHED_TOKENS * BYTES_PER_TOKEN
_CACHE_TTL_SECONDS = 300
"""The shortest lifetime of an entry among the providers."""


class Prefix(NamedTuple):
    """The tools of a request, and its messages up to one of them."""

    key: int
    size: int


class PrefixIndex:
    """The prefixes that requests have cached, and those that in-flight requests are caching."""

    def __init__(self) -> None:
        self._use_times: OrderedDict[int, float] = OrderedDict()
        self._writers: dict[int, asyncio.Event] = {}

    def find_writer(self, prefixes: Sequence[Prefix]) -> asyncio.Event | None:
        """Return the completion of a request that is caching a long part of `prefixes`, if any."""
        cached_size = next((p.size for p in reversed(prefixes) if p.key in self._use_times), 0)
        long_prefixes = (p for p in prefixes if p.size - cached_size >= _MIN_GATED_BYTES)
        return next((self._writers[p.key] for p in long_prefixes if p.key in self._writers), None)

    def start_writing(self, prefixes: Iterable[Prefix], completion: asyncio.Event) -> None:
        for prefix in prefixes:
            self._writers.setdefault(prefix.key, completion)

    def finish_writing(self, prefixes: Iterable[Prefix]) -> None:
        now = monotonic()
        for prefix in prefixes:
            self._writers.pop(prefix.key, None)
            self._use_times[prefix.key] = now
            self._use_times.move_to_end(prefix.key)

    def remove_expired(self) -> None:
        expiry_time = monotonic() - _CACHE_TTL_SECONDS
        while next(iter(self._use_times.values()), expiry_time) < expiry_time:
            self._use_times.popitem(last=False)


class PrefixGate:
    """Some providers cache every prefix of a prompt, and others only the whole prompt."""

    def __init__(self) -> None:
        self._prefixes, self._prompts = PrefixIndex(), PrefixIndex()

    @asynccontextmanager
    async def admit_request(self, request: Request) -> AsyncIterator[None]:
        """Wait for the requests that are caching the prefix of `request`. Send it inside."""
        prefixes = _list_prefixes(request)
        if not prefixes or prefixes[-1].size < _MIN_GATED_BYTES:
            yield
            return
        self._prefixes.remove_expired()
        self._prompts.remove_expired()
        while writer := self._prefixes.find_writer(prefixes) or self._prompts.find_writer(prefixes):
            await writer.wait()
        completion = asyncio.Event()
        self._prefixes.start_writing(prefixes, completion)
        self._prompts.start_writing(prefixes[-1:], completion)
        try:
            yield
        finally:  # also after a failure, so that failing requests are not sent one at a time
            self._prefixes.finish_writing(prefixes)
            self._prompts.finish_writing(prefixes[-1:])
            completion.set()


def _list_prefixes(request: Request) -> list[Prefix]:
    prefixes, key, size = [], 0, 0
    for part in (request.tools, *request.messages):
        encoded_part = to_json(part)
        key, size = hash((key, encoded_part)), size + len(encoded_part)
        prefixes.append(Prefix(key, size))
    return prefixes
