"""List prices by host, service tier and token kind."""

import pytest

import car_core as car
from car_core.models import Model, ModelResponse, Request, compute_cost
from car_core.runtime.cost_meter import CostMeter
from car_core.trace import Usage

USAGE = Usage(10_000, 1_000)


@pytest.mark.parametrize("region", ["eu", "us"])
def test_a_regional_host_has_the_list_price_plus_its_surcharge(region):
    model = Model("openai:gpt-5.4", f"https://{region}.api.openai.com/v1")
    assert compute_cost(model, USAGE) == pytest.approx(1.1 * 0.04)


@pytest.mark.parametrize(("tier", "expected"), [("flex", 0.02), ("priority", 0.08)])
def test_the_requested_or_reported_service_tier_sets_the_price(tier, expected):
    requested = Model("openai:gpt-5.4", extra={"service_tier": tier})
    assert compute_cost(requested, USAGE) == pytest.approx(expected)
    response = ModelResponse({}, USAGE, service_tier=tier)
    meter = CostMeter(Model("openai:gpt-5.4"))
    assert meter.price_response(Request([]), response) == pytest.approx(expected)


def test_a_cache_write_costs_more_than_plain_input():
    model, usage = Model("openai:gpt-6.2-sol"), Usage(10_000)
    assert compute_cost(model, usage, 10_000) == pytest.approx(1.25 * compute_cost(model, usage))


@pytest.mark.parametrize(
    ("name", "url", "expected"),
    [
        ("qwen3", "localhost", 0),
        ("qwen3", "http://192.168.1.20:11434", 0),
        ("qwen3", "https://ollama.com", None),
        ("gpt-oss:120b-cloud", None, None),
    ],
)
def test_ollama_is_free_only_where_it_runs_the_model_locally(name, url, expected):
    assert compute_cost(Model(f"ollama:{name}", url), USAGE) == expected


@pytest.mark.parametrize(
    "prices", [{"input": 1}, {"input": 1, "output": -1}, {"input": 1, "output": 1, "other": 1}, 3]
)
def test_invalid_prices_are_refused(prices):
    with pytest.raises(car.InputError, match="`prices`"):
        Model("openai:m", prices=prices)


def test_another_model_does_not_inherit_prices():
    model = Model("openai:small", prices={"input": 1, "output": 2})
    assert model.with_name("openai:large").prices is None
    assert model.with_name("openai:small") == model
