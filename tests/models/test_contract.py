"""The contract that every registered provider meets, against a strict mock of its API."""

import json
import re
from dataclasses import replace

import pytest

import car_core as car
from car_core.models import Request
from tests.support.model_calls import generate_response, generate_responses, make_tool
from tests.support.refund_agent import (
    MESSAGES,
    TRACE,
    make_call_message,
    make_harness,
    make_tool_message,
    make_user_message,
    run_single_rollout,
)
from tests.support.strict_apis import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, reject

pytestmark = pytest.mark.usefixtures("quick_retries")

IMAGE_PARTS = [
    {"type": "text", "text": "See this."},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5HREFUQQ=="}},
]


def get_last_body(api):
    body = api.server.requests[-1]
    return body | body.get("options", {})


@pytest.mark.parametrize(
    "intervention",
    [
        car.do_resample(0),
        car.do_resample(1),
        car.do_action(0, make_call_message("get_order", order="A17")),
    ],
    ids=["own turns", "recorded turn", "forced action"],
)
def test_a_tool_loop_runs_to_its_end(api, intervention):
    api.reply = lambda turn_count: MESSAGES[2 + 2 * turn_count]
    run, rollout = run_single_rollout(make_harness(policy=api.model), intervention)
    assert [call.name for call in run.calls] == ["get_order", "issue_refund"]
    assert (run.answer, rollout.outcome.label, rollout.dropped_settings) == (
        "Done.",
        "refunded",
        (),
    )
    assert set(api.rejections) <= {"Unknown parameter: 'seed'."}
    assert set(api.server.paths) == {api.path}


def test_an_irregular_history_is_accepted(api):
    broken_call = make_call_message("get_order")
    broken_call["tool_calls"][0] |= {"id": "functions.get order:0" * 9}
    broken_call["tool_calls"][0]["function"]["arguments"] = "{not json"
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "Hello."},
        make_user_message(""),
        broken_call,
        {"role": "system", "content": "The user is waiting."},
        make_call_message("get_order"),
        make_tool_message("") | {"is_error": True},
        {"role": "assistant", "content": None},
        make_user_message("Well?"),
    ]
    assert generate_response(api.model, messages).text == "Done."
    assert not api.rejections


def test_usage_counts_cached_tokens_as_input(api):
    usage = generate_response(api.model).usage
    assert (usage.input_tokens, usage.output_tokens) == (INPUT_TOKENS, OUTPUT_TOKENS)
    assert usage.cached_tokens == (0 if api.model.provider == "ollama" else CACHED_TOKENS)


def test_the_key_and_custom_headers_are_sent(api, monkeypatch):
    monkeypatch.setenv(api.model.provider_spec.url_variable, api.model.base_url)
    monkeypatch.setenv(api.model.provider_spec.key_variable, "provider-secret")
    monkeypatch.setenv("GATEWAY_KEY", "gateway-secret")
    model = car.Model(
        api.model.model, headers={"X-Team": "refunds"}, header_env={"X-Gateway": "GATEWAY_KEY"}
    )
    generate_response(model)
    headers, (name, template) = api.server.headers[-1], api.key_header
    assert headers[name] == template.format("provider-secret")
    assert (headers["x-team"], headers["x-gateway"]) == ("refunds", "gateway-secret")


def test_the_default_key_is_not_sent_to_another_url(api, monkeypatch):
    monkeypatch.setenv(api.model.provider_spec.key_variable, "provider-secret")
    generate_response(api.model)
    assert "provider-secret" not in str(api.server.headers)


def test_recorded_settings_are_translated_and_the_model_overrides_them(api):
    settings = {"temperature": 0.3, "top_p": 0.9, "max_output_tokens": 32_000, "truncation": "x"}
    response = generate_response(replace(api.model, top_p=0.5), settings=settings, api="responses")
    body = get_last_body(api)
    assert (body["temperature"], body["top_p"], body[api.limit_field]) == (0.3, 0.5, 32_000)
    assert response.dropped_settings == ("truncation",)


def test_a_refused_setting_is_dropped_once_and_named_beside_the_result(api, home):
    api.refused_field = "temperature"
    harness = make_harness(policy=replace(api.model, temperature=0, top_p=0.5), concurrency=1)
    for _ in range(2):  # the second result comes from the workspace
        result = car.replay(TRACE, harness, car.do_resample(2), rollouts=4, workspace=home)
        assert result.inconclusive == 0
        assert re.search(r"sent without (options\.)?temperature", str(result.provenance))
    assert result.provenance.reused == 4
    assert sum("temperature" in rejection for rejection in api.rejections) == 1
    assert get_last_body(api)["top_p"] == 0.5


@pytest.mark.parametrize(
    ("ending", "text", "max_tokens", "outcome"),
    [
        ("complete", "No.", None, "kept"),
        ("complete", " ", None, None),
        ("unknown", "No.", None, None),
        ("length", "I will now ref", None, None),
        ("length", "I will now ref", 50, "reply cut off"),
    ],
)
def test_only_a_complete_reply_can_pass(api, ending, text, max_tokens, outcome):
    api.ending, api.reply = ending, lambda _: {"content": text}
    policy = replace(api.model, max_tokens=max_tokens)
    _, rollout = run_single_rollout(make_harness(policy=policy), car.do_resample(1))
    assert (rollout.outcome and rollout.outcome.label) == outcome
    assert bool(rollout.passed) == (outcome == "kept")


@pytest.mark.parametrize(
    "error",
    [
        reject("Failed to parse input at pos 0", 500),
        reject("The model produced output that does not match the expected peg format", 500),
        reject("error parsing tool call: raw='{', err=unexpected end of JSON input", 500),
        reject("tool_use_failed: the request was flagged for its context length"),
    ],
)
def test_an_unparseable_call_fails_the_rollout_and_is_not_retried(api, error):
    api.server.respond = lambda body: error
    _, rollout = run_single_rollout(make_harness(policy=api.model))
    assert (rollout.passed, rollout.outcome.label) == (False, "malformed tool call")
    assert len(api.server.requests) == 1


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("text", ["See this.\n[image_url]", "Edited.\n[image_url]", "Removed."])
def test_an_image_is_sent_unless_an_edit_removed_it(api, role, text):
    message = make_tool_message(text) | {"role": role, "content_parts": IMAGE_PARTS}
    generate_response(api.model, [*MESSAGES[:3], message])
    body = json.dumps(api.server.requests[-1])
    assert ("UE5HREFUQQ==" in body) == ("image" in text)
    assert ("See this." in body) == ("See this." in text)
    assert not api.rejections


@pytest.mark.parametrize(
    "url",
    ["file:///photo.png", "http://127.0.0.1/photo.png", "https://nas.internal/photo.png"],
)
def test_an_image_at_a_private_address_is_not_sent(api, url):
    parts = [IMAGE_PARTS[0], {"type": "image_url", "image_url": {"url": url}}]
    message = {"role": "user", "content": "See this.\n[image_url]", "content_parts": parts}
    generate_response(api.model, [message])
    body = json.dumps(api.server.requests[-1])
    assert "See this." in body and "photo.png" not in body


def test_a_valid_call_id_is_kept(api):
    call_message = make_call_message("get_order")
    call_message["tool_calls"][0]["id"] = "toolu_01Recorded"
    generate_response(api.model, [MESSAGES[1], call_message, make_tool_message("found")])
    assert json.dumps(api.server.requests[-1]).count("toolu_01Recorded") == 2


def test_a_tool_has_one_name_in_schemas_history_and_replies(api):
    sent_name = "crm.look_up" if api.model.provider == "ollama" else "crm_look_up"
    api.reply = lambda _: make_call_message(sent_name)
    messages = [MESSAGES[1], make_call_message("crm.look_up"), make_tool_message("found")]
    response = generate_response(api.model, messages, tools=[make_tool("crm.look_up")])
    assert response.message["tool_calls"][0]["function"]["name"] == "crm.look_up"
    assert json.dumps(api.server.requests[-1]).count(f'"name": "{sent_name}"') == 2


@pytest.mark.parametrize("has_structured_output", [True, False])
def test_a_judge_works_with_and_without_structured_output(api, has_structured_output):
    api.reply = lambda _: {"content": '{"reason": "It refunded.", "verdict": "failed"}'}
    if not has_structured_output:
        names = {"ollama": "format", "anthropic": "output_config.format"}
        name = names.get(api.model.provider, "response_format")
        name = "text.format" if "responses" in api.model.provider else name
        refusal = reject(f"'{name}' is unavailable")
        api.server.respond = lambda body: refusal if '"enum"' in json.dumps(body) else api(body)
    _, rollout = run_single_rollout(make_harness(outcome=car.Judge(api.model, "No refund?")))
    assert (rollout.outcome.reason, rollout.dropped_settings) == ("It refunded.", ())
    assert ('"enum"' in json.dumps(api.server.requests[-1])) == has_structured_output


def test_a_forced_tool_is_named_as_dropped_where_it_is_not_offered(api):
    settings = {"tool_choice": {"type": "function", "function": {"name": "get_order"}}}
    offered, hidden = generate_responses(
        api.model,
        Request(MESSAGES[:2], [make_tool("get_order")], settings=settings),
        Request(MESSAGES[:2], [make_tool("escalate")], settings=settings),
    )
    assert hidden.dropped_settings == ("tool_choice",)
    if api.model.provider == "ollama":
        assert offered.dropped_settings == ("tool_choice",)
    else:
        assert "get_order" in str(api.server.requests[0]["tool_choice"])
    assert not api.rejections
