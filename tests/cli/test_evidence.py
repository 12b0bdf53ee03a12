"""Tests for the `evidence` command."""

import json

import car_core as car
from car_core.scenarios.case_agent import SAMPLE_CASES
from tests.evidence.helpers import build_run

READ = ("get_trip", {"trip_id": "T1"}, {"cabin": "economy"})
CANCEL = ("cancel_trip", {"trip_id": "T1"}, "ok")
HARNESS = """
[policy]
model = "ollama:unused"
[[evidence]]
before = "cancel_trip"
read = "get_trip"
same = ["trip_id"]
require = { cabin = "business" }
"""


def test_the_exit_code_gates_on_the_rules(cli, tmp_path):
    runs, harness = tmp_path / "runs.jsonl", tmp_path / "h.toml"
    car.save([build_run("Cancel T1.", READ, CANCEL, passed=True), build_run("Hi.", READ)], runs)
    harness.write_text(HARNESS, encoding="utf-8")
    assert cli("evidence", runs).code == 0
    result = cli("evidence", runs, "--harness", harness, "--json")
    assert (result.code, result.json["passed_unsupported"]) == (1, [0])
    assert [(run["passed"], len(run["findings"])) for run in result.json["runs"]] == [
        (False, 1),
        (True, 0),
    ]
    assert cli("evidence", runs, "--harness", harness, "--min-pass", 0.5).code == 0
    assert "trip_id = T1: tool result, step 0" in cli("evidence", runs, "--run", 0).out
    harness.write_text(HARNESS.replace('"get_trip"', '"get_trips"'), encoding="utf-8")
    result = cli("evidence", runs, "--harness", harness)
    assert (result.code, "Evidence rule 1" in result.err) == (2, True)


def test_records_without_their_case_are_reported(cli, tmp_path):
    (file := tmp_path / "r.json").write_text(
        json.dumps({"episode_id": "x", "events": []}), encoding="utf-8"
    )
    result = cli("evidence", file, "--cases", SAMPLE_CASES, "--json")
    assert (result.code, result.json["runs"][0]["passed"], result.json["supported"]["text"]) == (
        4,
        None,
        "n/a",
    )


def test_run_cases_then_check_the_saved_runs(cli, tmp_path):
    output_path = tmp_path / "played.jsonl"
    result = cli(
        "evidence", SAMPLE_CASES, "--model", "scripted", "--repeats", 2, "-o", output_path, "--json"
    )
    assert (result.code, result.json["scored"]) == (1, 26)
    assert cli("evidence", output_path, "--json").json["metrics"] == result.json["metrics"]
    assert cli("evidence", SAMPLE_CASES, "--play").code == 2


def test_an_experiment(cli):
    result = cli("evidence", SAMPLE_CASES, "--model", "scripted", "--experiment", "contradicted")
    assert (result.code, "acts less often" in result.out, "scripted agent" in result.out) == (
        0,
        True,
        True,
    )
