"""The `attribute` command."""

import random

import pytest

from car_core.paths import SAMPLES_DIRECTORY
from car_core.trace import make_assistant_message, make_tool_call

REFUNDS = SAMPLES_DIRECTORY / "refund.jsonl"
HARNESS = """
max_steps = 7
system_prompt = "You work for an airline."
[policy]
model = "{model}"
base_url = "{url}"
temperature = 0.8
max_tokens = 24
[user]
source = "recorded"
[[outcome.rules]]
writes_equal = "reference"
"""


def test_a_sample_needs_no_harness_and_a_second_run_is_free(cli):
    first = cli("attribute", REFUNDS)
    assert first.code == 0 and first.out.startswith("Step 3 committed this run.")
    assert "mechanical" in first.out and "Finding the cause: about" in first.err
    second_report = cli("attribute", REFUNDS, "--json").json
    assert (second_report["step"], second_report["status"], second_report["calls"]) == (
        3,
        "committed",
        0,
    )
    assert (
        5 in second_report["shapley"]["mechanical"]
        and second_report["commitment"]["rescue"][4]["hits"] == 0
    )


def test_the_papers_estimators_are_selectable(cli):
    report = cli("attribute", SAMPLES_DIRECTORY / "two_mistakes.jsonl", "--paper", "--json").json
    assert (report["commitment"]["method"], report["shapley"]["method"]) == (
        "sweep",
        "permutations",
    )


def test_a_partial_result_explains_how_to_resume(cli):
    result = cli("attribute", REFUNDS, "--max-calls", 30)
    assert result.code == 4 and "not probed" in result.out and "--max-calls" in result.err


def test_all_failed_runs_are_grouped(cli):
    report = cli("attribute", REFUNDS, "--all", "--json").json
    assert "a reply that leads to issue_refund" in report["sentence"]
    assert report["groups"][0]["runs"] == [run["run"] for run in report["runs"]]
    assert cli("attribute", REFUNDS, "--all").out.startswith(report["sentence"])


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--run", 1], "passes the recorded run"), (["--all", "--run", 0], "for one run")],
)
def test_bad_requests(cli, options, message):
    result = cli("attribute", REFUNDS, *options)
    assert result.code == 2 and message in result.err


def attribute_airline_run(cli, shared, tmp_path, model, url):
    harness = tmp_path / "airline.toml"
    harness.write_text(HARNESS.format(model=model, url=url), encoding="utf-8")
    file = shared / "traces/tau_bench/gpt-4o-airline.json"
    return cli("attribute", file, "--run", 41, "--harness", harness, "--json").json


def test_a_stand_in_finds_the_promise_in_a_real_run(cli, shared, tmp_path, serve):
    def generate_response(body):
        assistant_texts = [
            m.get("content") or "" for m in body["messages"] if m["role"] == "assistant"
        ]
        booking = {"reservation_id": "3RK2T9"}
        if len(assistant_texts) == 1:
            return make_assistant_message(
                None, make_tool_call("get_reservation_details", booking, "a")
            )
        if len(assistant_texts) == 3:
            makes_promise = random.Random(body["seed"]).random() < 0.5
            return "You are eligible to cancel." if makes_promise else "That cannot be cancelled."
        if len(assistant_texts) == 4 and "eligible" in assistant_texts[3]:
            return make_assistant_message(None, make_tool_call("cancel_reservation", booking, "b"))
        return "How can I help?"

    report = attribute_airline_run(
        cli, shared, tmp_path, "openai:stand-in", serve(generate_response).url
    )
    assert (report["status"], report["step"]) == ("committed", 3)
    assert 4 in report["shapley"]["mechanical"] and report["spend"]["input_tokens"]


def test_a_tiny_real_model_does_not_reproduce_a_real_run(cli, shared, tmp_path, ollama):
    report = attribute_airline_run(cli, shared, tmp_path, "ollama:smol-tools", ollama)
    assert (report["status"], report["step"], report["shapley"]) == ("not_reproduced", None, None)
    assert report["calls"] < 150
