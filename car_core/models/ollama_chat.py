"""Client for Ollama's native chat API, which also guards its other APIs against truncation."""

from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from car_core.errors import ProviderError
from car_core.models.base import (
    ContextLengthExceededError,
    Ending,
    InfrastructureError,
    Model,
    ModelResponse,
    Request,
    RequestAdaptedError,
    parse_top_logprobs,
)
from car_core.models.endpoints import is_private_host, resolve_api_key, resolve_base_url
from car_core.models.errors import create_context_length_error
from car_core.models.http_client import Attempt, HttpClient
from car_core.models.transport import Transport
from car_core.trace import (
    Message,
    Usage,
    make_assistant_message,
    make_tool_call,
    parse_arguments,
    to_json,
)
from car_core.trace.history import HistoryFormat

_MIN_CONTEXT_WINDOW = 2048
_HISTORY_FORMAT = HistoryFormat(
    sanitizes_names=False, reasoning_key="thinking", has_developer_role=False
)
_ENDINGS: dict[str | None, Ending] = {None: "complete", "stop": "complete", "length": "length"}


class OllamaChat(HttpClient):
    api = "ollama"
    seed_path = "options.seed"

    def __init__(self, model: Model) -> None:
        super().__init__(model, Transport(model), _HISTORY_FORMAT)

    async def send_attempt(self, attempt: Attempt) -> ModelResponse:
        settings, window = attempt.settings, self.model.context_window
        if window is not None and "num_ctx" not in self.model.extra.get("options", {}):
            settings.values["options.num_ctx"] = window
        body = {
            "model": self.model.name,
            "messages": self._convert_messages(attempt),
            "tools": self.list_tools(attempt),
            "options": {},
            **settings.to_body(),
            "stream": False,
            "truncate": False,
            "shift": False,
        }
        return _parse_response(await self.post_json("/api/chat", body))

    async def describe_models(self) -> dict[str, str | None]:
        listing = await self.transport.send_json("GET", "/api/tags")
        return {
            entry["name"].removesuffix(":latest"): entry.get("digest")
            for entry in listing["models"]
        }

    def _convert_messages(self, attempt: Attempt) -> list[Message]:
        history, names = self.build_history(attempt, "reasoning_content"), {}
        for message in history:
            for call in message.get("tool_calls", ()):
                function = call["function"]
                function["arguments"] = parse_arguments(function["arguments"])
                names[call["id"]] = function["name"]
            if message["role"] == "tool":
                message["tool_name"] = names[message["tool_call_id"]]
            if isinstance(parts := message["content"], list):
                urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
                images = [url.partition(",")[2] for url in urls if url.startswith("data:")]
                if len(images) < len(urls):
                    attempt.settings.drop("linked images")
                text = "\n".join(part["text"] for part in parts if "text" in part)
                message |= {"content": text, "images": images}
        return history


class TruncationGuard:
    """Ollama's compatible APIs silently drop old messages. Only its native API reports that."""

    def __init__(self, model: Model) -> None:
        self._model, self._max_verified_size = model, _MIN_CONTEXT_WINDOW
        self._is_ollama: bool | None = None

    async def check_prompt_if_ollama(self, request: Request) -> None:
        """For APIs whose replies do not identify the server."""
        if self._is_ollama is False:
            return
        if (size := len(to_json([request.messages, request.tools]))) <= self._max_verified_size:
            return
        if self._is_ollama is None:
            self._is_ollama = is_private_host(self._model) and await self._detect_ollama()
        if self._is_ollama:
            await self.check_prompt(request, size)

    async def check_prompt(self, request: Request, size: int) -> None:
        """Raise ContextLengthExceededError if Ollama would truncate a prompt of `size` bytes."""
        if size <= self._max_verified_size:
            return
        async with aclosing(self._create_native_client()) as client:
            try:
                await client.complete(Request(request.messages, request.tools))
            except ContextLengthExceededError:
                raise create_context_length_error(self._model) from None
            except RequestAdaptedError as error:  # it applies to `client` only
                raise InfrastructureError(str(error)) from None
        self._max_verified_size = max(self._max_verified_size, size)

    async def _detect_ollama(self) -> bool:
        async with aclosing(self._create_native_client()) as client:
            with suppress(InfrastructureError, ProviderError):
                return "version" in await client.transport.send_json("GET", "/api/version")
        return False

    def _create_native_client(self) -> OllamaChat:
        model = self._model
        key_variable = model.api_key_env
        if key_variable is None and resolve_api_key(model):
            key_variable = model.provider_spec.key_variable
        native_model = replace(
            model,
            model=f"ollama:{model.name}",
            base_url=resolve_base_url(model).removesuffix("/v1"),
            api_key_env=key_variable,
            max_tokens=1,
            context_window=None,
            extra={},
        )
        return OllamaChat(native_model)


def _parse_response(payload: dict[str, Any]) -> ModelResponse:
    raw_message = payload["message"]
    calls = [
        make_tool_call(
            call["function"]["name"], call["function"].get("arguments"), call.get("id", "")
        )
        for call in raw_message.get("tool_calls") or ()
    ]
    message = make_assistant_message(raw_message.get("content") or None, *calls)
    if raw_message.get("thinking"):
        message["reasoning_content"] = raw_message["thinking"]
    is_done = payload.get("done", True)
    return ModelResponse(
        message,
        Usage(payload.get("prompt_eval_count", 0), payload.get("eval_count", 0)),
        _ENDINGS.get(payload.get("done_reason"), "unknown") if is_done else "unknown",
        parse_top_logprobs(payload.get("logprobs")),
        model=payload.get("model"),
    )
