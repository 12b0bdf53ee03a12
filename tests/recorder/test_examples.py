"""Record and replay the example agents against a local Ollama server."""

import os
import subprocess
import sys

import pytest

import car_core as car
from tests.conftest import ROOT


@pytest.mark.parametrize("script", ["agents_sdk/refund_agent.py", "langgraph/refund_graph.py"])
def test_an_example_is_recorded_then_replayed_with_its_own_tools(
    script, ollama, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{ollama}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "ollama")
    program, output_path = ROOT / "examples" / script, tmp_path / "runs.jsonl"
    command = [sys.executable, str(program), "--runs", "1", "--out", str(output_path)]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ, timeout=600)

    (run,) = car.load(output_path)
    assert (run.task_id, run.trial) == ("late refund", 0)
    harness = car.load_harness(program.with_name("harness.toml"))
    assert run.request == "I need a refund for order A17."
    assert run.system_prompt.startswith("You handle refund requests.")
    assert len(run.tools) == 3 and not run.tools_inferred
    assert run.steps and run.settings["temperature"] == 0.8
    assert not run.passed or harness.scorer(run).passed

    # No run looks up C31, so only the agent's own function can answer.
    other_order = car.do_action(0, tool="lookup_order", arguments={"order_id": "C31"})
    result = car.replay(run, harness, other_order, rollouts=2)
    assert result.inconclusive == 0 and result.calls >= 2
    for rollout in result.rollouts:
        assert rollout.messages[1]["content"] == "Order C31 is 80 days old."
        assert rollout.sources["live tool"] >= 1
