"""Tests of the provider clients, retries and error handling."""

import itertools

import pytest

import car_core as car
from car_core.models import compute_cost, list_models
from car_core.models.providers import PROVIDERS
from car_core.trace import Usage
from tests.support.dashboard import find_free_port
from tests.support.model_calls import generate_response
from tests.support.refund_agent import (
    TRACE,
    handle_chat_request,
    make_harness,
    make_model,
    make_user_message,
    run_single_rollout,
)
from tests.support.server import DROP_CONNECTION, RawResponse

pytestmark = pytest.mark.usefixtures("quick_retries")

REAL_BACKENDS = [
    ("ollama", "ollama"),
    *itertools.product(["ollama", "llama_server"], ["openai", "openai-responses", "anthropic"]),
]


@pytest.fixture(params=REAL_BACKENDS, ids="-".join)
def real_model(request):
    server, provider = request.param
    url = request.getfixturevalue(server)
    if server == "llama_server":
        return car.Model(f"{provider}:smol", url, max_tokens=16)
    base_url = url if provider == "ollama" else f"{url}/v1"
    return car.Model(f"{provider}:smol-tools", base_url, max_tokens=16)


def test_every_real_backend_replays_a_history_with_tool_calls(real_model):
    experiment = car.replay(
        TRACE, make_harness(policy=real_model, turns=1), car.do_resample(2), rollouts=2
    )
    assert [rollout.status for rollout in experiment.rollouts] == ["completed"] * 2
    response = generate_response(real_model, [make_user_message("Say hello.")], seed=1)
    assert response.text and response.usage.input_tokens > 0 and experiment.provenance.stand_in


def test_real_servers_list_their_models(ollama, llama_server):
    assert "smol-tools" in list_models("ollama", ollama)
    assert list_models("openai", llama_server) == ["smol"]


@pytest.mark.parametrize(
    ("provider", "path"),
    [("ollama", ""), ("openai", "/v1"), ("openai-responses", "/v1"), ("anthropic", "")],
)
def test_a_prompt_that_ollama_would_truncate_is_an_error(ollama, provider, path):
    long_history = [
        make_user_message("seven " * 9000),
        {"role": "assistant", "content": "Yes."},
        make_user_message("Well?"),
    ]
    with pytest.raises(car.ProviderError, match="longer than the context window"):
        generate_response(
            car.Model(f"{provider}:smol-tools", ollama + path, max_tokens=1), long_history
        )


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "ollama pull absent"), ("smol", "cannot call tools")]
)
def test_an_unusable_ollama_model_is_named(ollama, name, message):
    with pytest.raises(car.ProviderError, match=message):
        run_single_rollout(make_harness(policy=car.Model(f"ollama:{name}", ollama)))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_stopped_server_is_one_plain_error(provider):
    unreachable_model = car.Model(f"{provider}:m", f"http://127.0.0.1:{find_free_port()}")
    with pytest.raises(car.ProviderError, match=r"Nothing answers at 127\.0\.0\.1"):
        car.replay(TRACE, make_harness(policy=unreachable_model), car.do_resample(1))


def test_a_missing_key_is_named_before_any_request():
    with pytest.raises(car.ProviderError, match="OPENAI_API_KEY is not set"):
        run_single_rollout(make_harness(policy="openai:gpt"))


def test_the_default_key_is_sent_only_to_the_default_endpoint(serve, monkeypatch):
    default_server, other_server = serve(handle_chat_request), serve(handle_chat_request)
    monkeypatch.setenv("OPENAI_BASE_URL", default_server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "usual-secret")
    monkeypatch.setenv("OLLAMA_API_KEY", "ollama-secret")
    generate_response(car.Model("openai:mock"))
    generate_response(make_model(other_server))
    with pytest.raises(car.ProviderError):
        generate_response(car.Model("ollama:mock", other_server.url))
    assert default_server.headers[0]["authorization"] == "Bearer usual-secret"
    assert "secret" not in str(other_server.headers)


@pytest.mark.parametrize(
    "error_response",
    [
        RawResponse(500),
        RawResponse(429, {}, {"retry-after": 0}),
        RawResponse(200, {"error": "busy"}),
        RawResponse(200),
        DROP_CONNECTION,
    ],
)
def test_a_transient_error_is_retried(serve, error_response):
    responses = itertools.chain([error_response] * 2, itertools.repeat("ok"))
    assert generate_response(make_model(serve(lambda body: next(responses)))).text == "ok"


def test_the_breaker_ends_the_job_and_keeps_what_had_finished(serve):
    count = itertools.count()
    server = serve(lambda body: "ok" if next(count) < 10 else RawResponse(500))
    with pytest.raises(car.ProviderError, match="status 500") as raised:
        car.replay(
            TRACE, make_harness(policy=make_model(server)), car.do_resample(2), rollouts=5000
        )
    assert raised.value.partial.arm.failure.trials == 10
    assert len(server.requests) < 500


def test_a_rejected_max_tokens_is_retried_as_max_completion_tokens(serve):
    rejection = RawResponse(400, {"error": {"message": "Use 'max_completion_tokens' instead."}})
    server = serve(lambda body: rejection if "max_tokens" in body else "ok")
    generate_response(make_model(server, max_tokens=9))
    assert server.requests[-1]["max_completion_tokens"] == 9


@pytest.mark.parametrize(("limit", "status"), [(None, "inconclusive"), (5, "completed")])
def test_a_truncated_response_is_accepted_only_if_max_tokens_is_set(serve, limit, status):
    truncated_response = RawResponse(
        200, {"choices": [{"message": {"content": "I wi"}, "finish_reason": "length"}]}
    )
    assert (
        run_single_rollout(
            make_harness(policy=make_model(serve(lambda _: truncated_response), max_tokens=limit))
        )[1].status
        == status
    )


def test_reasoning_goes_back_with_its_call_through_responses(serve):
    reasoning_item = {"type": "reasoning", "id": "r1", "summary": [], "encrypted_content": "opaque"}
    call_item = {"type": "function_call", "call_id": "x", "name": "get_order"}
    message_item = {"type": "message", "content": [{"type": "output_text", "text": "No."}]}
    outputs = iter(
        [[reasoning_item, call_item | {"arguments": '{"order": "A17"}'}], [message_item]]
    )
    server = serve(lambda body: RawResponse(200, {"output": next(outputs)}))
    run, _ = run_single_rollout(make_harness(policy=car.Model("openai-responses:m", server.url)))
    request_body = server.requests[1]
    assert (run.answer, request_body["store"], request_body["input"][2]) == (
        "No.",
        False,
        reasoning_item,
    )
    assert request_body["input"][3]["call_id"] == request_body["input"][4]["call_id"]


def test_recorded_settings_are_used_unless_the_harness_sets_them(serve):
    server = serve(handle_chat_request)
    trace = car.Trace.from_messages(TRACE.messages, settings={"temperature": 0.3, "top_p": 0.9})
    run_single_rollout(make_harness(policy=make_model(server, top_p=0.5)), trace=trace)
    assert (server.requests[0]["temperature"], server.requests[0]["top_p"]) == (0.3, 0.5)


def test_only_hosted_models_have_a_price():
    usage = Usage(1_000_000, 0)
    assert compute_cost(car.Model("openai:gpt-4o"), usage) == pytest.approx(2.5)
    assert compute_cost(car.Model("openai:gpt-4o", "http://127.0.0.1:1/v1"), usage) is None
    assert compute_cost(car.Model("ollama:deepseek-r1:8b"), usage) == 0


def test_requests_that_always_fail_on_a_healthy_server_are_only_inconclusive(serve):
    server = serve(lambda body: RawResponse(500) if body["seed"] % 4 == 0 else "ok")
    experiment = car.replay(
        TRACE, make_harness(policy=make_model(server)), car.do_resample(2), rollouts=60
    )
    assert 5 < experiment.inconclusive < 30 and not experiment.partial
