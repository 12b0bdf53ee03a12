"""Reported costs, harness prices, and cost caps where no price is known."""

import itertools

import pytest

import car_core as car
from car_core.harness_file import load_harness
from car_core.jobs.replay import ReplayJob
from tests.support import fault_injection, refund_agent
from tests.support.server import RawResponse


def create_gateway(get_usage, **fields):
    def handle_request(body):
        choices = [{"message": refund_agent.handle_chat_request(body), "finish_reason": "stop"}]
        return RawResponse(200, {"choices": choices, "usage": get_usage(), **fields})

    return handle_request


@pytest.mark.parametrize("prices", ["", "prices = { input = 0.1, output = 0.1 }"])
@pytest.mark.parametrize("tokens", [{}, {"prompt_tokens": 100, "completion_tokens": 10}])
def test_a_reported_cost_is_learned_before_fanning_out(serve, cli, tmp_path, tokens, prices):
    server = serve(create_gateway(lambda: {"cost": 0.25, **tokens}))
    files = fault_injection.write_replay_files(tmp_path, server.url, concurrency=64, policy=prices)
    result = cli("replay", *files, "--rollouts", 500, "--max-cost", "0.50")
    assert 1 <= len(server.requests) <= 2
    assert result.code == 4
    assert f"${0.25 * len(server.requests):.2f}" in result.out


def test_varying_reported_costs_stay_under_the_default_cap(serve):
    costs, billed_costs = itertools.cycle([0.02, 0.06, 0.01, 0.04]), []

    def get_usage():
        billed_costs.append(cost := next(costs))
        return {"cost": cost}

    result = fault_injection.replay_with_server(serve(create_gateway(get_usage)), 500)
    assert 4.5 < sum(billed_costs) <= 5
    assert result.spend.cost == pytest.approx(sum(billed_costs))
    assert result.spend.unpriced_calls == 0


@pytest.mark.parametrize(
    ("caps", "is_refused"),
    [([], False), (["--max-cost", 5], True), (["--max-cost", 5, "--max-calls", 99], False)],
)
def test_only_an_explicit_cost_cap_alone_is_refused_without_a_price(
    serve, cli, tmp_path, caps, is_refused
):
    server = serve(refund_agent.handle_chat_request)
    files = fault_injection.write_replay_files(tmp_path, server.url)
    result = cli("replay", *files, "--rollouts", 4, *caps)
    assert "$0.00" not in result.out + result.err
    if is_refused:
        assert (result.code, len(server.requests)) == (2, 1)
        assert "--max-calls" in result.err
    else:
        assert result.code == 0
        assert "cost unknown" in result.out


@pytest.mark.parametrize(("max_cost", "request_count"), [(5.0, 1), (0, 0)])
def test_the_api_refuses_an_explicit_cost_cap_without_a_price(serve, max_cost, request_count):
    server = serve(refund_agent.handle_chat_request)
    with pytest.raises(car.InputError, match="cannot be enforced"):
        fault_injection.replay_with_server(server, 4, max_cost=max_cost)
    assert len(server.requests) == request_count


@pytest.mark.parametrize(("provider", "path"), [("ollama", ""), ("openai", "/v1")])
def test_local_ollama_is_free(ollama, provider, path):
    policy = car.Model(f"{provider}:smol-tools", ollama + path, max_tokens=2)
    harness = refund_agent.make_harness(policy=policy, turns=1)
    result = car.replay(refund_agent.TRACE, harness, car.do_resample(2), rollouts=2, max_cost=0.01)
    assert not result.partial
    assert str(result.spend).endswith("$0.00")


def test_harness_prices_count_cache_writes_and_reasoning(serve, cli, tmp_path):
    usage = {
        "prompt_tokens": 100,
        "prompt_tokens_details": {"cached_tokens": 50, "cache_write_tokens": 30},
        "completion_tokens": 10,
        "completion_tokens_details": {"reasoning_tokens": 90},
    }
    server = serve(create_gateway(lambda: usage))
    prices = "prices = { input = 2, cached_input = 1, cache_write = 3, output = 10 }"
    *_, harness = fault_injection.write_replay_files(tmp_path, server.url, policy=prices)
    result = car.replay(refund_agent.TRACE, harness, car.do_resample(2), rollouts=3, max_cost=1)
    expected_cost = (20 * 2 + 50 * 1 + 30 * 3 + 100 * 10) / 1e6
    assert result.spend.cost == pytest.approx(result.calls * expected_cost)


def test_prices_change_no_fingerprint(tmp_path):
    (tmp_path / "desk.py").write_text("def look_up():\n    return 'ok'\n", encoding="utf-8")
    path, fingerprints = tmp_path / "harness.toml", set()
    for prices in ("", "prices = { input = 1, output = 2 }"):
        text = f'[policy]\nmodel = "openai:m"\n{prices}\n[tools.t]\npython = "desk.py:look_up"'
        path.write_text(text, encoding="utf-8")
        fingerprints.add(load_harness(path).fingerprint)
    assert len(fingerprints) == 1


def test_a_priced_response_without_usage_has_an_unknown_cost(serve):
    policy = refund_agent.make_model(serve(create_gateway(dict)), prices={"input": 1, "output": 1})
    harness = refund_agent.make_harness(policy=policy)
    result = car.replay(refund_agent.TRACE, harness, car.do_resample(2), rollouts=2)
    assert str(result.spend).endswith("cost unknown")


def test_the_estimate_includes_the_judge_of_a_free_agent():
    def estimate_cost(judge_model):
        harness = refund_agent.make_harness(
            outcome=car.Judge(judge_model, "Did it pass?"), scripted=True
        )
        return ReplayJob(refund_agent.TRACE, harness, car.do_resample(0), 10).estimate_cost().cost

    assert estimate_cost("openai:gpt-4o") > 0
    assert estimate_cost("openai:unlisted-model") is None
