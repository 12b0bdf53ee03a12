import copy
from dataclasses import replace

import pytest

import car_core as car
from car_core.jobs.replay import ReplayJob
from car_core.models.prompt_cache import add_cache_breakpoints
from tests.support.refund_agent import MESSAGES, TRACE, make_harness

MARKER = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize("message_count", [2, 17, 100])
def test_at_most_four_breakpoints_replace_the_recorded_ones(message_count):
    content = [{"type": "text", "text": "a", **MARKER}, {"type": "thinking", "thinking": "b"}]
    body = {
        "system": "x" * 5000,
        "messages": [{"role": "user", "content": content}] * message_count,
    }
    original = copy.deepcopy(body)
    marked = add_cache_breakpoints(body)
    assert str(marked).count("cache_control") <= 4 and body == original
    assert marked["system"] == [{"type": "text", "text": "x" * 5000, **MARKER}]
    assert marked["messages"][-1]["content"] == content


@pytest.mark.parametrize("text", ["short", "x" * 5000])
def test_a_single_use_prompt_pays_for_no_cache_write(text):
    body = {"messages": [{"role": "user", "content": text}]}
    assert "cache_control" not in str(add_cache_breakpoints(body))


def test_the_estimate_allows_for_cache_reads():
    trace = replace(TRACE, messages=[{"role": "system", "content": "x" * 40_000}, *MESSAGES[1:]])
    model = car.Model("anthropic:m", prices={"input": 10, "cached_input": 1, "output": 0})
    job = ReplayJob(trace, make_harness(policy=model), car.do_resample(0), rollouts=100)
    # 300 prompts of about 10,000 tokens, of which the first is not cached.
    assert job.estimate_cost().cost == pytest.approx(0.1 + 299 * 0.01, rel=0.1)
