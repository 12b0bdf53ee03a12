"""Retries outlast an outage, the cost cap leaves long replies whole, and functions report usage."""

import asyncio

import pytest

import car_core as car
from car_core.trace import Usage
from tests.support.model_calls import generate_response
from tests.support.refund_agent import TRACE, make_harness, make_model
from tests.support.server import RawResponse
from tests.support.strict_apis import reject

PRICES = {"input": 1, "output": 1}


@pytest.fixture
def delays(monkeypatch):
    """The backoff delays so far. They take no real time."""
    recorded_delays, sleep = [], asyncio.sleep

    async def record_delay(seconds):
        recorded_delays.append(seconds)
        await sleep(0)

    monkeypatch.setattr("car_core.runtime.client.asyncio.sleep", record_delay)
    return recorded_delays


@pytest.mark.parametrize(
    ("error", "outage_seconds"),
    [(RawResponse(429), 120), (RawResponse(529), 120), (RawResponse(502), 45)],
)
def test_retries_outlast_an_outage(serve, delays, error, outage_seconds):
    server = serve(lambda body: error if sum(delays) < outage_seconds else "ok")
    assert generate_response(make_model(server)).text == "ok"


def test_a_long_retry_after_is_obeyed_and_an_excessive_one_ends_the_job(serve, delays):
    errors = iter(RawResponse(503, {}, {"retry-after": seconds}) for seconds in (200, 7200))
    with pytest.raises(car.ProviderError, match="120 minutes"):
        generate_response(make_model(serve(lambda body: next(errors))))
    assert delays == [pytest.approx(200, abs=1)]


def make_reasoning_handler(token_count, max_limit=10**6):
    def handle_request(body):
        limit = body.get("max_tokens", max_limit)
        if limit > max_limit:
            return reject(f"max_tokens is too large: {limit}.")
        choice = {"message": {"content": "No."}, "finish_reason": "stop"}
        if limit < token_count:
            choice = {"message": {"content": None}, "finish_reason": "length"}
        usage = {"prompt_tokens": 10, "completion_tokens": min(limit, token_count)}
        return RawResponse(200, {"choices": [choice], "usage": usage})

    return handle_request


def replay_last_step(policy, **options):
    return car.replay(
        TRACE, make_harness(policy=policy), car.do_resample(2), rollouts=20, **options
    )


@pytest.mark.parametrize(("token_count", "max_limit"), [(12_000, 16_384), (60_000, 128_000)])
def test_the_default_cost_cap_cuts_no_long_reply(serve, token_count, max_limit):
    server = serve(make_reasoning_handler(token_count, max_limit))
    result = replay_last_step(make_model(server, prices=PRICES))
    assert (result.inconclusive, result.partial) == (0, False)
    assert not result.provenance.dropped_settings


def test_the_cost_cap_holds_if_every_reply_takes_all_its_tokens(serve):
    server = serve(make_reasoning_handler(10**6))
    result = replay_last_step(make_model(server, prices=PRICES), max_cost=0.3)
    assert 0.1 < sum(body["max_tokens"] for body in server.requests) / 1e6 <= 0.3
    assert "cost cap" in result.provenance.problem_sentences[0]


def test_a_recorded_output_limit_is_sent_under_a_cost_cap(serve):
    server = serve(lambda body: "ok")
    generate_response(make_model(server, prices=PRICES), settings={"max_completion_tokens": 32_001})
    assert server.requests[0]["max_completion_tokens"] == 32_001
    assert "max_tokens" not in server.requests[0]


@pytest.mark.parametrize(
    "usage",
    [
        Usage(100, 10, cost=0.01),
        {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.01},
        {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 10, "cost": 0.01},
    ],
)
def test_a_function_reports_usage_that_counts_against_the_cap(usage):
    result = replay_last_step(lambda messages: {"content": "No.", "usage": usage}, max_cost=0.05)
    assert (result.spend.input_tokens, result.spend.output_tokens) == (500, 50)
    assert result.partial
    assert result.rollouts[0].messages == [{"role": "assistant", "content": "No."}]


@pytest.mark.parametrize("usage", [7, {"tokens": 7}, {"input_tokens": -1}, {"cost": "free"}])
def test_invalid_usage_is_refused(usage):
    with pytest.raises(car.InputError, match="`usage` needs"):
        replay_last_step(lambda messages: {"content": "No.", "usage": usage})
