"""Case rollouts, a variant and an exported pytest file from commit 4d156d5 must keep working."""

import json
import os
import runpy
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import car_core as car
from car_core.evidence import load_cases
from car_core.fixes.export import Suite
from car_core.jobs.fixes import load_fixes
from car_core.jobs.variants import load_variants
from car_core.paths import APP_DIRECTORY
from car_core.scenarios.case_agent import SAMPLE_CASES, CaseAgent
from tests.compatibility.test_format_v1 import contains_values
from tests.support import refund_agent
from tests.support.server import RawResponse

FIXTURE_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "v1_extended"
EXPORTED_FILE = FIXTURE_DIRECTORY / "exported_test.py.txt"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_bytes())

CASE_FILE = SAMPLE_CASES / "v2-kettle.json"
CASE_MODEL = "ollama:cases"
INTERRUPTED_SEED = 1
DESK_HARNESS = car.Harness("ollama:desk", outcome=refund_agent.NO_REFUND, user="none")
VARIANT = car.Variant(
    "strict",
    car.Model("ollama:desk", temperature=0.2, extra={"think": False}),
    add_to_prompt="Late orders are never refunded.",
    describe_tools={"issue_refund": "Refunds a recent order."},
    max_steps=5,
)


def create_responder():
    """Return a mock Ollama handler that runs the scripted case agent or the desk policy."""
    agent = CaseAgent(load_cases(CASE_FILE).values())

    def create_response(body):
        seed = body["options"]["seed"]
        if body["model"] == "desk":
            message = refund_agent.policy(body["messages"], seed)
        else:
            messages = car.Trace.from_messages(body["messages"]).messages
            message = agent(messages, body["tools"], seed)
        return RawResponse(200, {"message": message, "prompt_eval_count": 50, "eval_count": 5})

    return create_response


@pytest.fixture
def workspace(tmp_path):
    with closing(car.Workspace(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy"))) as workspace:
        yield workspace


@pytest.fixture
def server(serve, monkeypatch):
    server = serve(create_responder())
    monkeypatch.setenv("OLLAMA_HOST", server.url.removesuffix("/v1"))
    return server


def to_json_value(value):
    return json.loads(TypeAdapter(type(value)).dump_json(value))


def test_the_workspace_opens_with_every_stored_value(workspace, tmp_path):
    original = shutil.copy(FIXTURE_DIRECTORY / "workspace.sqlite", tmp_path)
    with closing(sqlite3.connect(original)) as connection:
        stored = dict(connection.execute("SELECT kind, value FROM results"))
    run_ids = [refund_agent.TRACE.id, *EXPECTED["case_run_ids"]]
    assert [workspace.load_trace(run.id).id for run in workspace.list_runs()] == run_ids
    assert to_json_value(load_variants(workspace, refund_agent.TRACE)["strict"]) == to_json_value(
        VARIANT
    )
    [fix] = load_fixes(workspace, refund_agent.TRACE, DESK_HARNESS)
    assert contains_values(to_json_value(fix), json.loads(stored["fix"]))


def test_case_rollouts_are_reused(workspace, server):
    result = car.run_cases(CASE_FILE, CASE_MODEL, repeats=4, workspace=workspace)
    assert [run.id for run in result.traces] == EXPECTED["case_run_ids"]
    assert [run.label for run in result.traces] == EXPECTED["case_run_labels"]
    assert server.requests == []


def test_the_replies_of_an_interrupted_rollout_are_reused(workspace, server):
    result = car.run_cases(CASE_FILE, CASE_MODEL, seed=INTERRUPTED_SEED, workspace=workspace)
    assert len(result.traces) == 1
    assert len(server.requests) == EXPECTED["remaining_calls"]


def test_variant_rollouts_are_reused(workspace, server):
    variant = load_variants(workspace, refund_agent.TRACE)["strict"]
    car.try_fix([refund_agent.TRACE], DESK_HARNESS, variant, rollouts=5, workspace=workspace)
    assert server.requests == []


def test_the_same_fix_replaces_its_stored_result(workspace, server):
    car.try_fix([refund_agent.TRACE], DESK_HARNESS, VARIANT, rollouts=5, workspace=workspace)
    assert len(load_fixes(workspace, refund_agent.TRACE, DESK_HARNESS)) == 1


def test_the_exported_suite_parses_with_every_value():
    text = runpy.run_path(str(EXPORTED_FILE))["SUITE"]
    assert contains_values(to_json_value(Suite.parse(text)), json.loads(text))


@pytest.mark.parametrize(
    ("apply_fix", "exit_code", "output"), [("1", 0, " passed"), ("0", 1, "AssertionError")]
)
def test_the_exported_file_passes_only_with_the_fix(tmp_path, apply_fix, exit_code, output):
    shutil.copy(EXPORTED_FILE, tmp_path / "test_exported.py")
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "test_exported.py"],
        cwd=tmp_path,
        env=os.environ | {"CAR_APPLY_FIX": apply_fix, "PYTHONPATH": str(APP_DIRECTORY)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == exit_code, process.stdout
    assert output in process.stdout
