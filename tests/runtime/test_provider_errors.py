"""Provider errors increase a result's uncertainty but do not change its conclusion."""

import json

import pytest

import car_core as car
from tests.support import fault_injection, refund_agent
from tests.support.server import RawResponse

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.mark.parametrize("seed", [0, 1])
def test_thirty_percent_of_requests_failing_changes_no_rollout(serve, seed):
    server = serve(fault_injection.create_flaky_handler(0.3, seed))
    baseline = fault_injection.replay_with_server(serve(refund_agent.handle_chat_request), 80, seed)
    flaky_result = fault_injection.replay_with_server(server, 80, seed)

    assert (
        len(server.requests) == flaky_result.calls > 1.2 * sum(r.calls for r in baseline.rollouts)
    )
    assert flaky_result.inconclusive <= 2
    pairs = zip(baseline.rollouts, flaky_result.rollouts, strict=True)
    assert all(b.passed in (a.passed, None) for a, b in pairs)


def test_commitment_is_found_despite_provider_errors(serve):
    policy = refund_agent.make_model(
        serve(fault_injection.create_flaky_handler(0.3, 0)), timeout=fault_injection.TIMEOUT
    )
    commitment = car.find_commitment(refund_agent.TRACE, refund_agent.make_harness(policy=policy))
    assert (commitment.status, commitment.step) == ("committed", 1)


def test_errors_only_in_failing_runs_widen_the_interval_to_cover_the_true_rate(serve):
    def handle_request(body):
        should_fail = "refunded" in json.dumps(body["messages"]) and body["seed"] % 2
        return RawResponse(400) if should_fail else refund_agent.handle_chat_request(body)

    result = fault_injection.replay_with_server(serve(handle_request), 120)
    low, high = result.interval
    assert result.inconclusive > 20 and result.p_fail < 0.55
    assert low < fault_injection.TRUE_FAILURE_RATE < high
    assert any("inconclusive" in remark for remark in result.remarks)


FATAL_RESPONSES = {
    "no credit left": RawResponse(429, {"error": {"code": "insufficient_quota"}}),
    "has no credit": RawResponse(402, {"error": {"message": "pay first"}}),
    "refused the key": RawResponse(401, {"error": {"message": "bad key"}}),
}


@pytest.mark.parametrize("command", [["replay", "--rollouts", 500], ["attribute"]])
@pytest.mark.parametrize("message", FATAL_RESPONSES)
def test_no_credit_or_a_wrong_key_ends_the_job_at_once(
    serve, cli, tmp_path, monkeypatch, command, message
):
    monkeypatch.setenv("DESK_KEY", "not-the-right-one")
    server = serve(
        lambda body: (
            refund_agent.handle_chat_request(body)
            if len(server.requests) <= 10
            else FATAL_RESPONSES[message]
        )
    )
    files = fault_injection.write_replay_files(tmp_path, server.url, 4, 'api_key_env = "DESK_KEY"')

    result = cli(*command, *files)
    assert result.code == 3 and message in result.err and "Traceback" not in result.err
    assert len(server.requests) <= 10 + 4

    sent_keys = set(map(fault_injection.get_request_key, server.requests))
    server.respond, request_count = refund_agent.handle_chat_request, len(server.requests)
    cli(*command, *files, "--max-calls", 20)
    resumed_keys = map(fault_injection.get_request_key, server.requests[request_count:])
    assert len(sent_keys.intersection(resumed_keys)) <= 4  # only those that were in flight
