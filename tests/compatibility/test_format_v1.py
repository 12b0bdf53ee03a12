"""Every later release must load all the values in files of format version 1."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import car_core as car
from car_core import report
from car_core.jobs import evidence_settings as evidence
from car_core.jobs.beliefs_results import load_question
from car_core.jobs.debate_batch import list_batches, load_batch
from car_core.trace.native import to_record
from car_core.workspace import harnesses
from tests.report.analyses import SECTION_KINDS

FIXTURE_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "v1"


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "v1")


@pytest.fixture
def expected(v1):
    return json.loads((v1 / "expected.json").read_bytes())


def contains_values(new, old):
    """Return True if `new` contains every value of `old`. It may have additional keys."""
    if isinstance(old, dict):
        return all(key in new and contains_values(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains_values, new, old, strict=True))
    return new == old


def test_the_trace_file_loads_every_value(v1, expected):
    runs = car.load(v1 / "trace.jsonl")
    stored = [json.loads(line) for line in (v1 / "trace.jsonl").read_bytes().splitlines()]
    for record in stored:
        del record["car_trace"]
    assert contains_values(list(map(to_record, runs)), stored)
    assert [run.id for run in runs] == expected["ids"]


def test_the_harness_files_open(v1):
    rules_harness, judge_harness = (
        car.load_harness(v1 / "harness.toml"),
        car.load_harness(v1 / "judged.toml"),
    )
    assert (
        rules_harness.policy.model,
        rules_harness.policy.temperature,
        rules_harness.max_steps,
    ) == (
        "ollama:desk",
        0.7,
        6,
    )
    assert [rules_harness.outcome(run).name for run in car.load(v1 / "trace.jsonl")] == [
        "refunded",
        "kept",
    ]
    assert judge_harness.outcome.labels == {"followed": True, "broke": False}
    assert (
        judge_harness.user.brief == "You want your money back."
        and judge_harness.tools["shorten"].hidden
    )


def test_the_workspace_loads_every_stored_value(v1, expected, monkeypatch):
    with closing(sqlite3.connect(v1 / "workspace.sqlite")) as database:
        rows = database.execute("SELECT owner, kind, key, harness, value FROM results").fetchall()
    stored = {tuple(row_key): json.loads(value) for *row_key, value in rows}
    loaded, results = {}, car.Workspace.load_results

    def record_results(workspace, owner, kind, result_type, harness=None):
        entries = results(workspace, owner, kind, result_type, harness)
        for entry in entries:
            json_value = json.loads(TypeAdapter(result_type).dump_json(entry.value))
            loaded[owner, kind, entry.key, entry.harness] = json_value
        return entries

    monkeypatch.setattr(car.Workspace, "load_results", record_results)
    harness = car.load_harness(v1 / "harness.toml")
    with closing(car.Workspace(v1)) as workspace:
        assert [run.id for run in workspace.list_runs()] == expected["ids"]
        failed, passed = map(workspace.load_trace, expected["ids"])
        data = json.loads(
            report.render_report(report.collect_findings(failed, workspace, harness), "json")
        )
        report.collect_findings(passed, workspace, harness)
        assert load_question(workspace, failed).gold == "kept"
        assert load_batch(workspace, list_batches(workspace)[0].key).questions == 1
        assert evidence.load_evidence_settings(workspace, failed).rules[0].read == "get_order"
        assert harnesses.get_assigned_harness(workspace, failed) == "harness.toml"
    assert list(dict.fromkeys(section["kind"] for section in data["sections"])) == SECTION_KINDS
    assert data["cause"]["step"] == 1
    assert [
        row_key for row_key in stored if not contains_values(loaded[row_key], stored[row_key])
    ] == []


def test_stored_rollouts_are_reused(v1, expected):
    run, intervention = car.load(v1 / "trace.jsonl")[1], car.do_resample(1)
    experiment = car.replay(
        run, v1 / "harness.toml", intervention, rollouts=10, max_calls=0, workspace=v1
    )
    assert [rollout.passed for rollout in experiment.rollouts] == expected["passed"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("trace.jsonl", b'"car_trace":1', b'"car_trace":9'),
        ("harness.toml", b"version = 1", b"version = 9\nnew = 1"),
    ],
)
def test_a_newer_format_is_refused_untouched(v1, cli, name, old, new):
    (v1 / name).write_bytes(newer_content := (v1 / name).read_bytes().replace(old, new))
    result = cli("replay", v1 / "trace.jsonl", "--harness", v1 / "harness.toml", "--max-calls", 0)
    assert result.code == 2 and "version 9" in result.err and "Upgrade" in result.err
    assert (v1 / name).read_bytes() == newer_content
