"""An exported test holds no customer data, and still detects the fix."""

import runpy
from dataclasses import replace

import pytest

import car_core as car
from tests.comparison.agents import FAILED_RUN, FIRM_PROMPT, REFUND_HARNESS, REFUNDED_RUN


def add_customer_data(run):
    system_message, request, *turns = run.messages
    text = "Jane Roe, jane@example.com, 4111111111111111, DB_PASS=Zk39dLq0vv71 or Zk39dLq0vv71. "
    request = request | {"content": text + request["content"]}
    return replace(run, messages=[system_message, request, *turns], task_id=None)


def test_redacted_test_fails_before_the_fix_and_passes_after(tmp_path, monkeypatch):
    runs = [add_customer_data(run) for run in (FAILED_RUN, REFUNDED_RUN)]
    result = car.try_fix(runs, REFUND_HARNESS, car.Variant(add_to_prompt=FIRM_PROMPT), rollouts=40)
    path = car.export_pytest(result, runs, tmp_path / "test_fix.py", "agent.toml")
    for value in (b"jane@", b"41111111", b"Zk39dL"):
        assert value not in path.read_bytes()
    namespace = runpy.run_path(str(path))
    assert namespace["CHECKS"] == ["the failure is fixed", "still passes: run 1"]
    test_agent = namespace["test_agent"]
    test_agent.__globals__["HARNESS"] = REFUND_HARNESS
    with pytest.raises(AssertionError):
        test_agent(0)
    monkeypatch.setenv("CAR_APPLY_FIX", "1")
    test_agent(0)
    test_agent(1)
    car.export_pytest(result, runs, path, "agent.toml", mask=False)
    assert b"jane@example.com" in path.read_bytes()
