"""Tests of the `replay` command."""

import pytest

import car_core as car
from tests.support.refund_agent import TRACE, handle_chat_request


@pytest.fixture
def replay(cli, serve, tmp_path):
    car.save(TRACE, tmp_path / "run.jsonl")
    (tmp_path / "desk.toml").write_text(
        f'[policy]\nmodel = "openai:mock"\nbase_url = "{serve(handle_chat_request).url}"\n'
        '[[outcome.rules]]\nnot_called = "issue_refund"\n',
        encoding="utf-8",
    )
    return lambda *options: cli(
        "replay", tmp_path / "run.jsonl", "--harness", tmp_path / "desk.toml", *options
    )


@pytest.mark.parametrize(
    "change",
    [
        ("--step", 1, "--say", "No."),
        ("--step", 0, "--observation", "flagged"),
        ("--step", 1, "--system", "never"),
        ("--step", 1, "--replace", "90 days", "flagged"),
    ],
)
def test_a_change_is_measured_beside_its_control(replay, change):
    result = replay(*change, "--json")
    assert (result.code, result.json["p_fail"]) == (0, 0)
    assert result.json["control"]["value"] > 0.3 and result.json["effect_interval"][1] < 0
    assert "calls" in result.err


def test_a_second_run_makes_no_model_calls(replay):
    first, second = (replay("--step", 1, "--json").json for _ in range(2))
    assert (second["p_fail"], second["calls"]) == (first["p_fail"], 0)


def test_a_small_budget_exits_with_a_partial_result(replay):
    result = replay("--step", 1, "--max-calls", 9)
    assert result.code == 4 and "Partial result" in result.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--step", 9), "from 0 to 2"),
        (("--tool", "f", "--arguments", "{"), "not a JSON object"),
        (("--say", "a", "--system", "b"), "one at a time"),
        (("--run", 4), "Run 4 does not exist"),
    ],
)
def test_bad_input_is_one_line(replay, options, message):
    result = replay(*options)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1) and message in result.err


def test_a_sample_needs_no_harness(cli):
    from car_core.scenarios import samples

    result = cli("replay", samples()[0].path, "--step", 3, "--json")
    assert (
        result.code == 0 and 0 < result.json["p_fail"] < 1 and result.json["provenance"]["scripted"]
    )
