"""Record the native Anthropic client, and replay its requests."""

import json
from types import SimpleNamespace

import anthropic
import httpx2
import pytest

import car_core as car
from tests.support.server import RawResponse

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
TURNS = [
    [
        {"type": "thinking", "thinking": "Check it.", "signature": "signed"},
        {"type": "tool_use", "id": "toolu_1", "name": "look_up", "input": {"order": "A17"}},
    ],
    [{"type": "text", "text": "It is too late."}],
]
ARGUMENTS = {
    "model": "claude-mock",
    "max_tokens": 2000,
    "system": "Handle refunds.",
    "thinking": {"type": "adaptive"},
    "tools": [{"name": "look_up", "input_schema": {"type": "object"}, "strict": True}],
}
DELTAS = {"text": "text", "thinking": "thinking", "signature": "signature", "input": "input_json"}


def build_message(body):
    blocks = TURNS[len(body["messages"]) > 1]
    usage = {"input_tokens": 20, "output_tokens": 5}
    fields = {"id": "m", "type": "message", "role": "assistant", "model": "claude-mock"}
    return fields | {"content": blocks, "stop_reason": "end_turn", "usage": usage}


def iter_events(message):
    yield {"type": "message_start", "message": message | {"content": []}}
    for index, block in enumerate(message["content"]):
        empty_fields = {key: type(block[key])() for key in block if key in DELTAS}
        yield {"type": "content_block_start", "index": index, "content_block": block | empty_fields}
        for key in empty_fields:
            delta = (
                {"partial_json": json.dumps(block[key])} if key == "input" else {key: block[key]}
            )
            delta["type"] = f"{DELTAS[key]}_delta"
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_stop"}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_thinking_and_images_are_sent_again(is_streamed, serve, tmp_path):
    recorded_bodies = []

    def handle_request(request):
        recorded_bodies.append(body := json.loads(request.content))
        if not body.pop("stream", False):
            return httpx2.Response(200, json=build_message(body))
        events = iter_events(build_message(body))
        chunks = (f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in events)
        return httpx2.Response(200, content=chunks, headers={"content-type": "text/event-stream"})

    server, path = serve(lambda body: RawResponse(200, build_message(body))), tmp_path / "run.jsonl"
    http_client = httpx2.Client(transport=httpx2.MockTransport(handle_request))
    client = anthropic.Anthropic(api_key="none", base_url=server.url, http_client=http_client)
    car.record(client, path)
    opening = [{"role": "user", "content": [{"type": "text", "text": "Refund this."}, IMAGE]}]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "80 days old"}
    turn = {"role": "assistant", "content": TURNS[0]}
    for messages in (opening, [*opening, turn, {"role": "user", "content": [result]}]):
        if is_streamed:
            with client.messages.stream(messages=messages, **ARGUMENTS) as stream:
                stream.until_done()
        else:
            client.messages.create(messages=messages, **ARGUMENTS)

    (run,) = car.load(path)
    assert run.answer == "It is too late." and run.steps[0].reasoning == "Check it."
    policy = car.Model("anthropic:claude-mock", base_url=server.url.removesuffix("/v1"))
    harness = car.Harness(policy, outcome=lambda run: True)
    for step_index, recorded_body in enumerate(recorded_bodies):
        server.requests.clear()
        car.replay(run, harness, car.do_resample(step_index), rollouts=1)
        assert server.requests[0] == recorded_body


def test_a_client_of_another_sdk_is_refused_at_once(tmp_path):
    with httpx2.Client() as http_client, pytest.raises(car.InputError, match="Cannot record"):
        car.record(SimpleNamespace(_client=http_client), tmp_path / "run.jsonl")
