"""Logged requests and responses, from any provider. Only their bodies are read, never headers."""

from collections.abc import Iterator
from typing import Any

from car_core.importers.conversations import Conversation, ConversationAssembler
from car_core.importers.formats.chat import detect_dialect
from car_core.importers.model_calls import read_model_call
from car_core.importers.settings import detect_api
from car_core.importers.source import Format, Record, Source
from car_core.importers.streams import parse_event_stream
from car_core.importers.values import (
    Json,
    as_dict,
    as_list,
    decode_embedded_json,
    get_first,
    parse_int,
)
from car_core.trace import Trace
from car_core.trace.requests import Api

_REQUEST_KEYS, _RESPONSE_KEYS = ("request", "input", "inputs"), ("response", "output", "outputs")
_HISTORY_KEYS = ("messages", "input", "contents")


def _extract_body(http_message: Any) -> Any:
    body = get_first(as_dict(http_message), "body.string", "body", "json")
    return decode_embedded_json(http_message if body is None else body)


def _matches_record(record: Json) -> bool:
    request = as_dict(get_first(record, *_REQUEST_KEYS))
    return bool(request) and get_first(as_dict(_extract_body(request)), *_HISTORY_KEYS) is not None


def _detect_verbatim_api(record: Json, request: Json) -> Api | None:
    """Return the API of `request` if it is an HTTP body, and not a traced function's arguments."""
    is_body = "request" in record and ("model" in request or "contents" in request)
    return detect_api(request) if is_body else None


def _read_traces(records: list[Record], source: Source) -> Iterator[Trace]:
    assembler = ConversationAssembler()
    formats: dict[Conversation, str] = {}
    for location, record in records:
        request, response = (
            _extract_body(get_first(record, *_REQUEST_KEYS)),
            _extract_body(get_first(record, *_RESPONSE_KEYS)),
        )
        if isinstance(response, str) and "data:" in response:
            response = parse_event_stream(response)
        status = parse_int(get_first(record, "response.status_code", "response.status.code")) or 200
        if status >= 400 or as_dict(response).get("error"):
            if record is not records[-1].value:
                source.record_error(location, "The provider answered this request with an error.")
                continue
            response = None  # the last request still holds the conversation
        with source.capture_errors(location):
            call = read_model_call(request, response or None, _detect_verbatim_api(record, request))
            conversation = assembler.add_call(call)
            formats[conversation] = detect_dialect(
                request, [*as_list(get_first(request, *_HISTORY_KEYS)), response]
            )
    for conversation, format in formats.items():
        yield conversation.to_trace(history_is_context=False, format=format)


FORMAT = Format(_matches_record, _read_traces, joins_records=True)
