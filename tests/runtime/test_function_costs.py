"""A Python function may call a paid model, so only a scripted one is shown as free."""

import pytest

import car_core as car
from car_core.jobs.replay import ReplayJob
from car_core.models import ModelResponse
from car_core.trace import Usage
from tests.support.refund_agent import TRACE, make_harness, policy


@pytest.mark.parametrize(("scripted", "expected"), [(False, "cost unknown"), (True, "$0.00")])
def test_a_function_is_free_only_if_scripted(scripted, expected, monkeypatch):
    monkeypatch.setattr("car_core.runtime.budget_tracker.UNPRICED_MAX_CALLS", 2)
    harness = make_harness(scripted=scripted)
    estimate = ReplayJob(TRACE, harness, car.do_resample(0), 5).estimate_cost()
    assert str(estimate).endswith(expected) and not estimate.needs_call_cap
    result = car.replay(TRACE, harness, car.do_resample(0), rollouts=5, max_cost=0.5)
    assert str(result.spend).endswith(expected) and not result.partial


def test_a_cost_that_a_function_reports_is_shown_and_capped():
    def report_cost(messages, seed):
        return ModelResponse(policy(messages, seed), Usage(cost=0.25))

    result = car.replay(TRACE, make_harness(policy=report_cost), car.do_resample(2), max_cost=1)
    assert str(result.spend) == "4 calls · $1.00"
