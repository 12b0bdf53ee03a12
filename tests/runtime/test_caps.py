"""Call and cost limits hold for the requests that the server receives, under high concurrency."""

import json
import threading
import time

import pytest

import car_core as car
from tests.support import fault_injection, refund_agent
from tests.support.server import DROP_CONNECTION, RawResponse

DOLLARS_PER_TOKEN = 1e-5
PRICES = {"input": 10, "output": 10}
MAX_RESPONSE_TOKENS = 100


class BillingHandler:
    """Request handler that delays responses so that requests overlap, and sums their cost."""

    def __init__(self, response_mode="in full"):
        self.response_mode, self.total_cost, self.in_flight, self.max_in_flight = (
            response_mode,
            0.0,
            0,
            0,
        )
        self._lock = threading.Lock()

    def __call__(self, body):
        usage = {
            "prompt_tokens": len(json.dumps(body["messages"])) // 4,
            "completion_tokens": body.get("max_completion_tokens") or body.get("max_tokens", 1),
        }
        with self._lock:
            self.total_cost += sum(usage.values()) * DOLLARS_PER_TOKEN
            self.in_flight += 1
            self.max_in_flight = max(self.max_in_flight, self.in_flight)
        time.sleep(0.05)
        with self._lock:
            self.in_flight -= 1
        if self.response_mode == "cut off" and body["seed"] % 3 == 0:
            return DROP_CONNECTION
        choices = [{"message": refund_agent.handle_chat_request(body), "finish_reason": "stop"}]
        return RawResponse(
            200,
            {"choices": choices} | ({} if self.response_mode == "no usage" else {"usage": usage}),
        )


def create_concurrent_harness(server, **settings):
    return refund_agent.make_harness(
        policy=refund_agent.make_model(server, **settings), concurrency=64
    )


JOBS = {
    "replay": lambda harness, **caps: car.replay(
        refund_agent.TRACE, harness, car.do_resample(0), rollouts=300, **caps
    ),
    "commitment": lambda harness, **caps: car.find_commitment(refund_agent.TRACE, harness, **caps),
    "shapley": lambda harness, **caps: car.shapley(refund_agent.TRACE, harness, **caps),
}


@pytest.mark.parametrize("job", JOBS)
def test_the_cap_on_calls_holds(serve, job):
    server = serve(BillingHandler())
    result = JOBS[job](create_concurrent_harness(server), max_calls=13)
    assert 0 < len(server.requests) == result.calls <= 13
    assert result.partial


def test_retries_count_against_the_cap(serve, quick_retries):
    server = serve(fault_injection.create_flaky_handler(0.5, 0))
    result = fault_injection.replay_with_server(server, 200, max_calls=90)
    assert 60 < len(server.requests) <= result.calls <= 90


@pytest.mark.parametrize("response_mode", ["in full", "cut off", "no usage"])
def test_the_cap_on_cost_holds(serve, quick_retries, response_mode):
    handler = BillingHandler(response_mode)
    result = JOBS["replay"](
        create_concurrent_harness(serve(handler), max_tokens=MAX_RESPONSE_TOKENS, prices=PRICES),
        max_cost=0.2,
    )
    assert handler.max_in_flight > 4
    assert 0.02 < handler.total_cost <= 0.2
    assert result.partial


def test_a_longer_reply_asked_for_through_extra_is_reserved_for(serve):
    handler = BillingHandler()
    harness = create_concurrent_harness(
        serve(handler), max_tokens=10, prices=PRICES, extra={"max_completion_tokens": 5000}
    )
    JOBS["replay"](harness, max_cost=0.2)
    assert 0 < handler.total_cost <= 0.2


def test_a_model_with_no_known_price_is_capped_by_calls(serve, monkeypatch):
    monkeypatch.setattr("car_core.runtime.budget_tracker.UNPRICED_MAX_CALLS", 70)
    server = serve(BillingHandler())
    result = JOBS["replay"](create_concurrent_harness(server))
    assert len(server.requests) == 70 and result.partial
    assert "cost unknown" in str(result.spend)
