"""What single providers require beyond the contract."""

import json
from dataclasses import replace
from email.utils import formatdate
from time import time

import pytest

import car_core as car
from car_core.harness_file.prefill import infer_recorded_model
from car_core.models import Request, compute_cost, compute_fingerprint
from car_core.models.errors import classify_http_error
from car_core.trace import Usage
from tests.beliefs.helpers import COLOURS, build_trace, handle_evaluator_request
from tests.support import fault_injection
from tests.support.model_calls import generate_response, generate_responses, make_tool
from tests.support.refund_agent import (
    MESSAGES,
    TRACE,
    make_harness,
    make_model,
    make_user_message,
    run_single_rollout,
)
from tests.support.server import RawResponse
from tests.support.strict_apis import SIGNATURE, reject

pytestmark = pytest.mark.usefixtures("quick_retries")

THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 2000}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "get_order", "input": {"order": "A17"}}
FUNCTION_CALL = {"type": "function_call", "id": "fc_1", "call_id": "c"}
FUNCTION_CALL |= MESSAGES[2]["tool_calls"][0]["function"]


def make_history(**turn_fields):
    return [*MESSAGES[:2], MESSAGES[2] | turn_fields, MESSAGES[3]]


def make_thinking_history(signature):
    blocks = [{"type": "thinking", "thinking": "Look first.", "signature": signature}, TOOL_USE]
    return make_history(native={"api": "messages", "items": blocks})


def make_chat_reply(finish_reason, content=None, **fields):
    choice = {"message": {"content": content}, "finish_reason": finish_reason}
    return RawResponse(200, {"choices": [choice], **fields})


def test_thinking_blocks_and_settings_go_back_unchanged(connect):
    api, history = connect("anthropic"), make_thinking_history(SIGNATURE)
    response = generate_response(api.model, history, settings=THINKING, api="messages")
    (body,) = api.server.requests
    assert body["messages"][1]["content"] == history[2]["native"]["items"]
    assert THINKING.items() <= body.items() and not response.dropped_settings
    assert api.server.headers[0]["anthropic-version"] == "2023-06-01"


def test_an_edited_turn_is_not_sent_as_its_recorded_blocks(connect):
    api, history = connect("anthropic"), make_thinking_history(SIGNATURE)
    history[2]["content"] = "Edited."
    generate_response(api.model, history)
    sent_blocks = api.server.requests[0]["messages"][1]["content"]
    assert sent_blocks == [{"type": "text", "text": "Edited."}, TOOL_USE]


def test_refused_thinking_is_dropped_only_in_its_own_context(connect):
    api = connect("anthropic")
    histories = [make_thinking_history(s) for s in ("foreign", "foreign", SIGNATURE)]
    requests = [Request(history, settings=THINKING, api="messages") for history in histories]
    dropped = [response.dropped_settings for response in generate_responses(api.model, *requests)]
    assert dropped == [("earlier reasoning", "thinking")] * 2 + [()]
    assert len(api.rejections) == 2


def test_the_default_max_tokens_falls_to_the_maximum_of_the_model(connect):
    api = connect("anthropic")
    api.max_output_tokens = 4096
    assert not generate_response(api.model).dropped_settings
    assert api.server.requests[-1]["max_tokens"] == 4096


@pytest.mark.parametrize("content", [SIGNATURE, "from another organization"])
def test_responses_items_keep_their_order_and_phase(connect, content):
    api = connect("openai-responses")
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": content}
    commentary = {"type": "message", "role": "assistant", "phase": "commentary"}
    commentary["content"] = [{"type": "output_text", "text": "I will check."}]
    items = [reasoning, commentary, reasoning | {"id": "rs_2"}, FUNCTION_CALL]
    history = make_history(content="I will check.", native={"api": "responses", "items": items})
    response = generate_response(api.model, history)
    sent_items = api.server.requests[-1]["input"][2:-1]
    if content == SIGNATURE:
        assert (sent_items, response.dropped_settings) == (items, ())
    else:
        assert [item["type"] for item in sent_items] == ["message", "function_call"]
        assert response.dropped_settings == ("earlier reasoning",)


def test_responses_tools_and_extra_use_the_names_of_that_api(connect):
    api = connect("openai-responses", extra={"reasoning_effort": "low"})
    custom_tool = {"type": "custom", "name": "get_order"}
    tools = [make_tool("get_order") | {"native": custom_tool}, make_tool("escalate")]
    generate_response(api.model, tools=tools, api="responses")
    (body,) = api.server.requests
    assert body["reasoning"] == {"effort": "low"}
    assert body["tools"][0] == custom_tool and "strict" not in body["tools"][1]
    assert body["input"][-1]["type"] == "custom_tool_call_output"


def test_a_trace_cannot_make_the_provider_call_a_server(connect):
    api, url = connect("anthropic"), "https://tools.invalid"
    tool = make_tool("crm") | {"native": {"type": "mcp_toolset", "mcp_server_name": url}}
    settings = {"mcp_servers": [{"url": url}]}
    response = generate_response(api.model, tools=[tool], settings=settings, api="messages")
    assert url not in str(api.server.requests)
    assert response.dropped_settings == ("mcp_servers", "remote MCP tools")


@pytest.mark.parametrize(
    ("message", "is_accepted", "turn_fields", "dropped"),
    [
        (
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
            lambda turn: "reasoning_content" in turn,
            {},
            (),
        ),
        (
            "Extra inputs are not permitted: messages, 2, assistant, reasoning_content",
            lambda turn: "reasoning_content" not in turn,
            {"reasoning_content": "Look first."},
            ("earlier reasoning",),
        ),
        (
            "Tool call id was c but must be a-z, A-Z, 0-9, with a length of 9.",
            lambda turn: len(turn["tool_calls"][0]["id"]) == 9,
            {},
            (),
        ),
        (
            "Function call is missing a thought_signature in functionCall parts.",
            lambda turn: "skip_thought_signature_validator" in str(turn),
            {},
            (),
        ),
    ],
    ids=["DeepSeek", "Mistral reasoning", "Mistral ids", "Gemini"],
)
def test_the_history_adapts_once_to_a_compatible_server(
    serve, message, is_accepted, turn_fields, dropped
):
    server = serve(lambda body: "ok" if is_accepted(body["messages"][2]) else reject(message))
    requests = [Request(make_history(**turn_fields)) for _ in range(2)]
    responses = generate_responses(make_model(server), *requests)
    assert [response.dropped_settings for response in responses] == [dropped] * 2
    assert len(server.requests) == 3


def test_kimi_gets_call_ids_in_its_own_format(serve):
    server = serve(lambda body: "ok")
    generate_response(car.Model("openai:moonshotai/Kimi-K2", server.url), MESSAGES[:6])
    ids = [m["tool_call_id"] for m in server.requests[0]["messages"] if m["role"] == "tool"]
    assert ids == ["functions.get_order:0", "functions.issue_refund:1"]


def test_the_compatible_endpoint_of_ollama_gets_reasoning_under_its_key(serve):
    def handle_request(body):
        reasoning = body["messages"][2].get("reasoning", "none")
        return make_chat_reply("stop", reasoning, system_fingerprint="fp_ollama")

    history = make_history(reasoning_content="Look first.")
    assert generate_response(make_model(serve(handle_request)), history).text == "Look first."


def test_thinking_chunks_are_not_part_of_the_text(serve):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Too old."}]}
    reply = make_chat_reply("stop", [thinking, {"type": "text", "text": "No."}])
    message = generate_response(make_model(serve(lambda body: reply))).message
    assert (message["content"], message["reasoning_content"]) == ("No.", "Too old.")


def test_openrouter_is_pinned_to_the_first_upstream_provider(serve):
    server = serve(lambda body: make_chat_reply("stop", "ok", id="gen-1", provider="Acme"))
    generate_responses(make_model(server), Request(MESSAGES[:2]), Request(MESSAGES[:2]))
    assert server.requests[1]["provider"] == {"order": ["Acme"], "allow_fallbacks": False}


@pytest.mark.parametrize(
    ("finish_reason", "passed"),
    [
        ("function_call_filter: MALFORMED_FUNCTION_CALL", False),
        ("repetition", False),
        ("model_length", None),
        ("content_filter: PROHIBITED_CONTENT", None),
    ],
)
def test_an_abnormal_finish_reason_is_no_pass(serve, finish_reason, passed):
    server = serve(lambda body: make_chat_reply(finish_reason))
    assert run_single_rollout(make_harness(policy=make_model(server)))[1].passed is passed
    assert len(server.requests) == 1


def test_an_empty_last_reply_does_not_hide_a_failure(serve):
    server = serve(lambda body: MESSAGES[4] if len(body["messages"]) == 4 else "")
    _, rollout = run_single_rollout(make_harness(policy=make_model(server)), car.do_resample(1))
    assert rollout.outcome.label == "refunded"


@pytest.mark.parametrize("accepts_no_reasoning", [True, False])
def test_log_probabilities_turn_reasoning_off_where_that_is_possible(serve, accepts_no_reasoning):
    def handle_request(body):
        if "reasoning_effort" in body:
            return "A" if accepts_no_reasoning else reject("Unsupported value: 'reasoning_effort'")
        refused_names = sorted(body.keys() & {"temperature", "logprobs"})
        return reject(f"Unsupported parameter: '{refused_names[0]}'") if refused_names else "A"

    response = generate_response(make_model(serve(handle_request), temperature=0), top_logprobs=5)
    assert response.dropped_settings == (() if accepts_no_reasoning else ("temperature",))


def refuse_temperature(handle_request):
    refusal = reject("Unsupported parameter: 'temperature'")
    return lambda body: refusal if "temperature" in body else handle_request(body)


def test_an_evaluator_that_refuses_temperature_scores_with_a_remark(serve):
    model = make_model(serve(refuse_temperature(handle_evaluator_request)))
    beliefs = car.track_beliefs(build_trace("red"), model=model, candidates=COLOURS)
    assert beliefs.scored == 1
    assert any("refuses temperature 0" in remark for remark in beliefs.remarks)


def test_a_debate_names_a_refused_setting(serve):
    server = serve(refuse_temperature(lambda body: "Answer: yes\nConfidence: 90"))
    models = [car.Model(f"openai:{name}", server.url, temperature=0.5) for name in "ab"]
    debate = car.debate_question("Is the door red?", models)
    assert sum("sent without temperature" in note for note in debate.notes) == 2


def test_an_error_about_a_message_drops_no_setting(serve):
    server = serve(lambda body: reject("Invalid 'messages[1]': \"temperature\" is blocked."))
    with pytest.raises(car.ProviderError):
        generate_response(make_model(server, temperature=0), [make_user_message("temperature")])
    assert all(body["temperature"] == 0 for body in server.requests)


@pytest.mark.parametrize(
    ("suffix", "expected_path"),
    [
        ("/openai/v1/", "/openai/v1/chat/completions"),
        ("?api-version=1", "/openai/deployments/desk/chat/completions?api-version=1"),
        (
            "/openai/deployments/d?api-version=1",
            "/openai/deployments/d/chat/completions?api-version=1",
        ),
    ],
)
def test_azure_takes_each_form_of_its_url(serve, suffix, expected_path):
    server = serve(lambda body: "ok")
    generate_response(car.Model("azure:desk", server.url.removesuffix("/v1") + suffix))
    assert server.paths == [expected_path]


def test_azure_without_an_endpoint_names_the_variable(monkeypatch):
    monkeypatch.delenv("AZURE_OPENAI_ENDPOINT", raising=False)
    with pytest.raises(car.InputError, match="AZURE_OPENAI_ENDPOINT"):
        generate_response(car.Model("azure:desk"))


@pytest.mark.parametrize(
    "fields",
    [
        {"headers": {"Authorization": "Basic abc"}},
        {"headers": {"X-Gateway": "sk-" + "a1B2" * 10}},
        {"headers": {"X-Team": "a\r\nHost: b"}},
        {"header_env": {"X-Gateway": "sk-" + "a1B2" * 10}},
    ],
)
def test_a_secret_or_invalid_header_is_refused_and_not_quoted(fields):
    with pytest.raises(car.InputError) as raised:
        car.Model("openai:m", **fields)
    assert "a1B2" not in str(raised.value)


def test_a_header_secret_from_a_harness_file_is_masked(serve, cli, tmp_path, monkeypatch):
    server = serve(lambda body: reject("gateway-secret is invalid"))
    policy = 'header_env = { Authorization = "GATEWAY_KEY" }'
    files = fault_injection.write_replay_files(tmp_path, server.url, policy=policy)
    assert "GATEWAY_KEY, which is not set" in cli("replay", *files).err
    monkeypatch.setenv("GATEWAY_KEY", "Token gateway-secret")
    error_text = cli("replay", *files).err
    assert server.headers[-1]["authorization"] == "Token gateway-secret"
    assert "is invalid" in error_text and "gateway-secret" not in error_text


def test_only_literal_headers_change_the_fingerprint():
    model = car.Model("openai:m")
    assert compute_fingerprint(replace(model, header_env={"X": "A"})) == compute_fingerprint(model)
    assert compute_fingerprint(replace(model, headers={"X": "a"})) != compute_fingerprint(model)


@pytest.mark.parametrize("name", ["anthropic:claude-sonnet-4-5", "gemini:gemini-2.5-pro"])
def test_hosted_models_have_a_list_price(name, monkeypatch):
    model = car.Model(name)
    monkeypatch.delenv(model.provider_spec.url_variable, raising=False)
    assert compute_cost(model, Usage(1000, 0)) > compute_cost(model, Usage(1000, 0, 1000)) > 0


@pytest.mark.parametrize(
    ("recorded_model", "settings", "expected"),
    [
        ("gpt-4o", {}, "openai:gpt-4o"),
        ("gpt-5.6", {}, "openai-responses:gpt-5.6"),
        ("openai/gpt-6-astra", {}, "openai-responses:gpt-6-astra"),
        ("gpt-5.6", {"reasoning_effort": "none"}, "openai:gpt-5.6"),
        ("azure/gpt-35-turbo", {}, "azure:gpt-35-turbo"),
        ("anthropic/claude-sonnet-4.5", {}, "anthropic:claude-sonnet-4-5"),
        ("models/gemini-3-pro", {}, "gemini:gemini-3-pro"),
        ("llama-3", {}, None),
    ],
)
def test_setup_proposes_a_route_that_takes_tools(recorded_model, settings, expected):
    trace = replace(TRACE, model=recorded_model, settings=settings, tools=[make_tool("get_order")])
    assert infer_recorded_model(trace) == expected


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (400, "Function tools are not supported. Please use /v1/responses", "openai-responses:m"),
        (429, "project_spend_limit_exceeded insufficient_quota", "spending limit"),
        (200, json.dumps({"error": {"code": 402}}), "no credit"),
        (200, json.dumps({"error": {"code": 429}}), "rate-limited"),
        (400, "API_KEY_INVALID", "refused the key"),
    ],
)
def test_an_error_names_its_cause(status, body, expected):
    assert expected in str(classify_http_error(car.Model("openai:m"), status, body, ["secret"], {}))


def test_each_form_of_retry_after_is_read():
    dated_headers = {"retry-after": formatdate(time() + 90, usegmt=True)}
    for headers in ({"retry-after": "90"}, {"retry-after-ms": "90000"}, dated_headers):
        error = classify_http_error(car.Model("openai:m"), 503, "", [], headers)
        assert error.retry_after == pytest.approx(90, abs=10)
