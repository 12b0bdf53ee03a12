"""Observe an HTTP client's requests and responses without modifying them.

The model libraries are built on httpx or its fork. A hook at that level covers all their helpers:
`create`, `parse`, `stream`, raw responses and copies of the client.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any

from car_core.errors import InputError

_SUPPORTED_PACKAGES = ("openai", "anthropic", "ollama", "groq", "cerebras", "together")
"""The last three are generated from the Chat Completions schema, like `openai`."""

Listener = Callable[[bytes], None]
"""Callback that receives a response body after the caller has finished reading it."""


def install_response_hook(client: Any, create_listener: Callable[[Any], Listener | None]) -> None:
    """Call `create_listener(response)` at the start of each response of `client`.

    Replaces any hook that this function installed earlier.
    """
    http = getattr(client, "_client", client)
    if not (isinstance(getattr(http, "event_hooks", None), dict) and _is_supported(client, http)):
        raise InputError(
            f"Cannot record a {type(client).__name__}. client must be an openai, anthropic or "
            "ollama client (not for Bedrock or Vertex), or the httpx client passed to one."
        )

    def on_response(response: Any) -> None:
        listener = create_listener(response)
        if listener and response.is_closed:  # it is already in memory
            listener(response.content)
        elif listener:
            _ResponseTee(response, listener)

    async def on_response_async(response: Any) -> None:
        on_response(response)

    other_hooks = [
        h for h in http.event_hooks["response"] if getattr(h, "__module__", "") != __name__
    ]
    recording_hook = on_response_async if inspect.iscoroutinefunction(http.send) else on_response
    http.event_hooks["response"] = [
        recording_hook,
        *other_hooks,
    ]  # first, as another hook may read the body


def _is_supported(client: object, http: object) -> bool:
    """Whether `client` sends its model calls to endpoints that the recorder can parse.

    Other SDKs also wrap an httpx client, and hooking one would record nothing. Bedrock and Vertex
    clients rewrite the Messages path and body.
    """
    classes = type(client).__mro__
    if any(cls.__name__.endswith(("AnthropicBedrock", "AnthropicVertex")) for cls in classes):
        return False
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    return client is http or not packages.isdisjoint(_SUPPORTED_PACKAGES)


class _ResponseTee:
    """Buffers the bytes that the caller reads from a response and passes them to the listener when
    the response ends.
    """

    def __init__(self, response: Any, listener: Listener) -> None:
        self._listener: Listener | None = listener
        self._chunks: list[bytes] = []
        self._is_reading = False
        self._read, self._read_async = response.iter_bytes, response.aiter_bytes
        self._close, self._close_async = response.close, response.aclose
        response.iter_bytes, response.aiter_bytes = self.iter_bytes, self.aiter_bytes
        response.close, response.aclose = self.close, self.aclose

    def iter_bytes(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        self._is_reading = True
        with closing(self._read(*args, **kwargs)) as chunks:
            for chunk in chunks:
                with self._capture_chunk(chunk):
                    yield chunk
        self._notify_listener()

    async def aiter_bytes(self, *args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        self._is_reading = True
        async with aclosing(self._read_async(*args, **kwargs)) as chunks:
            async for chunk in chunks:
                with self._capture_chunk(chunk):
                    yield chunk
        self._notify_listener()

    def close(self) -> None:
        self._handle_close()
        self._close()

    async def aclose(self) -> None:
        self._handle_close()
        await self._close_async()

    @contextmanager
    def _capture_chunk(self, chunk: bytes) -> Iterator[None]:
        if self._listener:
            self._chunks.append(chunk)
        self._is_reading = False
        yield
        self._is_reading = True

    def _handle_close(self) -> None:
        """Notify the listener when the caller closes the response, as a stream reader does at its
        end marker. A close during a read comes from the HTTP library and is ignored.
        """
        if not self._is_reading:
            self._notify_listener()

    def _notify_listener(self) -> None:
        listener, self._listener = self._listener, None
        if listener and self._chunks:
            listener(b"".join(self._chunks))
        self._chunks.clear()
