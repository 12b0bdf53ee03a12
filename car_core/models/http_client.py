"""What the clients of all HTTP APIs share: settings, tools, and adapting to refusals."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from car_core.models.base import (
    Api,
    InfrastructureError,
    MalformedOutputError,
    Model,
    ModelResponse,
    PromptRejectedError,
    Request,
    RequestAdaptedError,
    RequestRejectedError,
)
from car_core.models.endpoints import is_hosted_api
from car_core.models.refusals import (
    RefusedReasoning,
    RefusedSettings,
    find_refused_setting,
    is_reasoning_item,
)
from car_core.models.settings import (
    Settings,
    build_response_format,
    get_setting_path,
    is_output_limit,
    resolve_settings,
)
from car_core.models.transport import Transport
from car_core.trace import Message, build_chat_history, make_assistant_message, to_json
from car_core.trace.addresses import has_unsafe_image
from car_core.trace.history import HistoryFormat, sanitize_name
from car_core.trace.messages import compute_call_key

EARLIER_REASONING = "earlier reasoning"

_MALFORMED_OUTPUT_TEXT = "(a tool call that the server could not parse)"
_REMOTE_TOOL_TYPES = ("mcp", "mcp_toolset")
"""With these, the provider would call a real server that a trace file names."""
_REFUSED_REASONING_PATTERN = re.compile(
    r"invalid_encrypted_content|encrypted content|Item with id 'rs_|signature.{0,40}thinking"
    r"|thinking.{0,80}(signature|cannot be modified|prefix|bound to)",
    re.IGNORECASE,
)
_OUTPUT_LIMIT_PATTERN = re.compile(r"max_?(completion_|output_?)?tokens", re.IGNORECASE)
_FORMAT_ADAPTATIONS: tuple[tuple[str, dict[str, Any]], ...] = (
    (r"tool.call.ids?\b.{0,120}length( of)? 9", {"id_pattern": "[a-zA-Z0-9]{9}"}),
    (r"\bname\b.{0,120}(pattern|must be a-z|must start with)", {"sanitizes_names": True}),
    (r"missing.{0,20}thought.signature", {"signatures": "filled"}),
    (r"thought.signature", {"signatures": "replaced"}),
    (r"extra_content", {"signatures": "removed"}),
    (r"reasoning_content.{0,80}passed back|missing.{0,20}reasoning_content"
     r"|reasoning_content.{0,20}missing", {"requires_reasoning": True}),
    (r"\breasoning_(content|details)|messages.{0,40}\breasoning\b", {"reasoning_key": None}),
    (r"\bdeveloper\b", {"has_developer_role": False}),
    (r"(not|n't) support.{0,30}(image|vision|multimodal)|image.{0,40}(not|only) supported"
     r"|unknown variant .image_url|not a multimodal", {"has_images": False}),
)  # fmt: skip
"""Error patterns, each with its change to the `HistoryFormat`. Only the first match applies."""


@dataclass
class Attempt:
    """One request as it is sent. A refusal is compared with this, not with the client's state."""

    request: Request
    settings: Settings
    history_format: HistoryFormat
    refused_reasoning_length: int
    cap_limit_path: str | None = None
    """The path of the output limit, if the cost cap set it."""


class HttpClient(ABC):
    """Posts raw JSON: an SDK would alter the recorded body and double the CPU time of a call."""

    api: ClassVar[Api]
    seed_path: ClassVar[str | None] = None

    def __init__(self, model: Model, transport: Transport, history_format: HistoryFormat) -> None:
        self.model, self.transport, self.is_hosted_api = model, transport, is_hosted_api(model)
        self.history_format = history_format
        self.output_limit_path = get_setting_path(self.api, "max_tokens") or "max_tokens"
        self.refused_settings, self._refused_reasoning = RefusedSettings(), RefusedReasoning()
        self.accepts_max_tokens = True
        self._refused_cap_limits: dict[int, int] = {}
        """Each refused `Request.output_limit`, with the prompt size from which it is refused."""

    async def complete(self, request: Request) -> ModelResponse:
        attempt = self._prepare_attempt(request)
        try:
            response = await self.send_attempt(attempt)
        except MalformedOutputError:
            response = ModelResponse(make_assistant_message(), ending="malformed")
        except InfrastructureError as error:
            if error.body and self.adapt_to_error(attempt, error):
                raise RequestAdaptedError(str(error)) from None
            raise
        if response.ending == "malformed":
            response.message = make_assistant_message(_MALFORMED_OUTPUT_TEXT)
        if attempt.history_format.sanitizes_names:
            _restore_tool_names(response.message, request)
        self._refused_reasoning.record_reply(response.message)
        response.dropped_settings = tuple(dict.fromkeys(attempt.settings.dropped))
        return response

    @abstractmethod
    async def send_attempt(self, attempt: Attempt) -> ModelResponse: ...

    def add_logprob_settings(self, settings: Settings, count: int) -> None:
        settings.values |= {"logprobs": True, "top_logprobs": count}

    def adapt_to_error(self, attempt: Attempt, error: InfrastructureError) -> bool:
        """Change later requests so that they avoid `error`. Return False if nothing would."""
        if self._refuse_cap_limit(attempt, error):
            return True
        if isinstance(error, PromptRejectedError):
            return False
        if _REFUSED_REASONING_PATTERN.search(error.body):
            return self._refused_reasoning.extend_refusal(
                attempt.request, attempt.refused_reasoning_length
            )
        if self._adapt_history_format(attempt, error.body):
            return True
        return type(error) is RequestRejectedError and self._refuse_setting(attempt, error.body)

    def build_history(self, attempt: Attempt, *extra_keys: str) -> list[Message]:
        """Return the Chat Completions history, with `extra_keys` and without refused reasoning."""
        messages, length = attempt.request.messages, attempt.refused_reasoning_length
        if length:
            messages = [*map(_remove_reasoning, messages[:length]), *messages[length:]]
        return build_chat_history(messages, extra_keys, attempt.history_format)

    def list_tools(self, attempt: Attempt) -> list[dict[str, Any]]:
        """Return each tool in the format of this API, as it was recorded if possible."""
        request, tools = attempt.request, []
        for tool in request.tools:
            function, native = tool["function"], tool.get("native")
            if native and native.get("type") in _REMOTE_TOOL_TYPES:
                attempt.settings.drop("remote MCP tools")
            elif native and request.api == self.api:
                if native not in tools:  # the tools of a namespace share one definition
                    tools.append(native)
            else:
                if attempt.history_format.sanitizes_names:
                    function = function | {"name": sanitize_name(function["name"])}
                tools.append(self.convert_tool(function, request))
        return tools

    def convert_tool(self, function: dict[str, Any], request: Request) -> dict[str, Any]:
        return {"type": "function", "function": function}

    async def post_json(
        self, path: str, body: dict[str, Any], messages: bytes | None = None
    ) -> dict[str, Any]:
        """POST `body` without its None values. `messages` is the pre-encoded "messages" field."""
        content = to_json({key: value for key, value in body.items() if value is not None})
        if messages is not None:
            content = b'%b,"messages":%b}' % (content[:-1], messages)
        return await self.transport.send_json("POST", path, content)

    async def aclose(self) -> None:
        await self.transport.aclose()

    def _prepare_attempt(self, request: Request) -> Attempt:
        settings = resolve_settings(self.model, request, self.api)
        defaults = Settings()
        if self.seed_path and request.seed is not None:
            defaults.values[self.seed_path] = request.seed
        if request.top_logprobs:
            self.add_logprob_settings(defaults, request.top_logprobs)
        if request.json_schema and (path := get_setting_path(self.api, "response_format")):
            defaults.values[path] = build_response_format(request.json_schema, self.api)
        values = defaults.values | settings.values
        # A recorded `max_tokens` keeps its name, unless the server has asked for the other one.
        is_recorded_name = request.api == self.api and "max_tokens" in request.settings
        if "max_tokens" in values and not (is_recorded_name and self.accepts_max_tokens):
            values.setdefault(self.output_limit_path, values.pop("max_tokens"))
        settings.values = {path: value for path, value in values.items() if value is not None}
        self.refused_settings.remove_from(settings)
        if request.json_schema:  # such a prompt also describes the format, so nothing is lost
            format_path = get_setting_path(self.api, "response_format")
            settings.dropped = [path for path in settings.dropped if path != format_path]
        attempt = Attempt(
            request,
            settings,
            self.history_format,
            self._refused_reasoning.get_refused_length(request),
        )
        limit = request.output_limit
        is_accepted = limit and not self._is_cap_limit_refused(request, limit)
        if is_accepted and not any(map(is_output_limit, settings.values)):
            attempt.cap_limit_path = self.output_limit_path
            settings.values[self.output_limit_path] = limit
        settings.dropped += _list_omitted_content(attempt)
        return attempt

    def _is_cap_limit_refused(self, request: Request, limit: int) -> bool:
        return any(
            limit >= refused_limit and (not min_size or len(to_json(request.messages)) >= min_size)
            for refused_limit, min_size in self._refused_cap_limits.items()
        )

    def _refuse_cap_limit(self, attempt: Attempt, error: InfrastructureError) -> bool:
        """Omit the cost cap's limit where the server's own is lower, and so bounds the cost."""
        if (path := attempt.cap_limit_path) is None or not isinstance(error, RequestRejectedError):
            return False
        limit = attempt.settings.values[path]
        if "context" in error.body and str(limit) in error.body:
            self._refused_cap_limits[limit] = len(to_json(attempt.request.messages))
        elif type(error) is RequestRejectedError and _OUTPUT_LIMIT_PATTERN.search(error.body):
            self._refused_cap_limits[limit] = 0
        else:
            return False
        return True

    def _adapt_history_format(self, attempt: Attempt, error_body: str) -> bool:
        for pattern, changes in _FORMAT_ADAPTATIONS:
            if re.search(pattern, error_body, re.IGNORECASE):
                self.history_format = replace(self.history_format, **changes)
                return replace(attempt.history_format, **changes) != attempt.history_format
        return False

    def _refuse_setting(self, attempt: Attempt, error_body: str) -> bool:
        values = attempt.settings.values
        if (path := find_refused_setting(error_body, values)) is None:
            return False
        for refused_path in ("logprobs", "top_logprobs") if "logprobs" in path else (path,):
            if refused_path in values:
                self.refused_settings.add(refused_path, values[refused_path])
        return True


def _list_omitted_content(attempt: Attempt) -> list[str]:
    history_format, messages = attempt.history_format, attempt.request.messages
    lacks_reasoning = history_format.reasoning_key is None and any(
        message.get("reasoning_content") or message.get("reasoning_details") for message in messages
    )
    omitted_content = []
    if lacks_reasoning or attempt.refused_reasoning_length:
        omitted_content.append(EARLIER_REASONING)
    if history_format.signatures == "replaced":
        omitted_content.append("thought signatures")
    if not history_format.has_images and any(
        part["type"] == "image_url" for m in messages for part in m.get("content_parts") or ()
    ):
        omitted_content.append("images")
    elif any(has_unsafe_image(m["content_parts"]) for m in messages if m.get("content_parts")):
        omitted_content.append("images at private addresses")
    return omitted_content


def _remove_reasoning(message: Message) -> Message:
    message = {key: value for key, value in message.items() if key != "reasoning_items"}
    if native := message.get("native"):
        items = [item for item in native["items"] if not is_reasoning_item(item)]
        message["native"] = native | {"items": items, "lacks_reasoning": True}
    return message


def _restore_tool_names(message: Message, request: Request) -> None:
    if not (calls := message.get("tool_calls")):
        return
    names = [tool["function"]["name"] for tool in request.tools]
    for call in calls:
        if (sent_name := call["function"]["name"]) not in names:
            matching_names = (name for name in names if sanitize_name(name) == sent_name)
            call["function"]["name"] = next(matching_names, sent_name)


def get_native_items(
    turn: Message, api: Api, parse_items: Callable[[list[dict[str, Any]]], Message]
) -> list[dict[str, Any]] | None:
    """Return the items that `api` generated for `turn`, or None if it has none or was edited."""
    native = turn.get("native") or {}
    if native.get("api") != api:
        return None
    items: list[dict[str, Any]] = native["items"]
    (original_turn, *_) = build_chat_history([parse_items(items)])
    return items if _get_turn_key(original_turn) == _get_turn_key(turn) else None


def _get_turn_key(turn: Message) -> tuple[str, list[str]]:
    """Ignore the whitespace that joins text blocks, and the spelling of tool names."""
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    call_keys = [compute_call_key(sanitize_name(f["name"]), f["arguments"]) for f in functions]
    return "".join((turn["content"] or "").split()), call_keys
