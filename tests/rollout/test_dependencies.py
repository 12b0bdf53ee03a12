"""Stored work is reused exactly while the files and models that it used are unchanged."""

import gc
import importlib
import json
import sys
import weakref
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import car_core as car
from car_core.evidence import case_harness, load_cases
from car_core.harness import prompt_revision, simulation
from car_core.jobs.manager import JobManager
from car_core.jobs.replay import EXPERIMENTS, ReplayJob
from car_core.models import compute_fingerprint
from car_core.scenarios.case_agent import SAMPLE_CASES
from tests.support import fault_injection
from tests.support.refund_agent import (
    NO_REFUND,
    TRACE,
    make_call_message,
    make_harness,
    make_model,
)
from tests.support.server import RawResponse

AGENT = """
import functools, json, pathlib
from concurrent.futures import ThreadPoolExecutor
import car_core as car
from tests.support.refund_agent import NO_REFUND, make_scripted_policy, make_call_message
HERE = pathlib.Path(__file__).parent
{setup}
def policy(messages):
    with (HERE / "calls.txt").open("a") as log:
        log.write("call")
    (HERE / "calls.txt").read_text()
    if len(messages) > 4 or "never" in {expression}:
        return "Done."
    return make_call_message("issue_refund", order="A17")
harness = car.Harness(policy, outcome=NO_REFUND)
"""
RULES = '[[outcome.rules]]\nnot_called = "issue_refund"\n'
READ = '(HERE / "prompts" / ("sys" + "tem.py")).read_text()'
READERS = {
    "import time": (f"PROMPT = {READ}", "PROMPT"),
    "rollout": ("", READ),
    "thread": ("", f"ThreadPoolExecutor().submit(lambda: {READ}).result()"),
    "module": ("from prompts.system import PROMPT", "PROMPT"),
    "lazy module": ("", '__import__("prompts.system", fromlist=["PROMPT"]).PROMPT'),
    "cached": (f"read = functools.cache(lambda: {READ})", "read()"),
    "glob": ("", 'str([p.read_text() for p in (HERE / "prompts").glob("*.py")])'),
}


@pytest.fixture
def workspace(tmp_path):
    with closing(car.Workspace(tmp_path / "workspace")) as workspace:
        yield workspace


@pytest.fixture
def project(tmp_path, monkeypatch):
    (directory := tmp_path / "project").mkdir()
    (directory / "prompts").mkdir()
    write_prompt(directory, "always")
    (directory / "harness.toml").write_text(f'[policy]\npython = "agent.py:policy"\n{RULES}')
    monkeypatch.syspath_prepend(directory)
    yield directory
    unload_project()


def unload_project():
    for name in ("agent", "prompts", "prompts.system"):
        sys.modules.pop(name, None)


def write_prompt(project, text):
    (project / "prompts" / "system.py").write_text(f"PROMPT = {text!r}")


def write_agent(project, reader):
    setup, expression = READERS[reader]
    (project / "agent.py").write_text(AGENT.format(setup=setup, expression=expression))


def replay(harness, workspace, rollouts=3, **options):
    intervention = car.do_resample(1)
    return car.replay(
        TRACE, harness, intervention, rollouts=rollouts, workspace=workspace, **options
    )


def summarize(harness, workspace, **options):
    experiment = replay(harness, workspace, **options)
    return experiment.p_fail, experiment.provenance.reused


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("reference", ["harness.toml", "agent.py:harness"])
def test_work_depends_on_the_files_that_the_code_uses(project, workspace, reader, reference):
    write_agent(project, reader)
    harness = str(project / reference)
    assert summarize(harness, workspace) == (1, 0)
    (project / "report.md").write_text("# Report")
    (project / "calls.txt").write_text("rotated")
    assert summarize(harness, workspace) == (1, 3)
    write_prompt(project, "never")
    assert summarize(harness, workspace) == (0, 0)
    assert summarize(harness, workspace) == (0, 3)
    write_prompt(project, "always")
    assert summarize(harness, workspace) == (1, 3)


def test_a_new_file_that_a_glob_matches_is_a_change(project, workspace):
    write_agent(project, "glob")
    replay(project / "harness.toml", workspace)
    (project / "prompts" / "extra.py").write_text("'never'")
    assert summarize(project / "harness.toml", workspace) == (0, 0)


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("reader", ["rollout", "import time", "module"])
def test_a_python_harness_depends_on_its_files(project, workspace, reader, version):
    write_agent(project, reader)
    harness = replace(importlib.import_module("agent").harness, version=version)
    assert [summarize(harness, workspace) for _ in range(2)] == [(1, 0), (1, 3)]
    write_prompt(project, "never")
    if reader != "rollout":
        unload_project()
        harness = replace(importlib.import_module("agent").harness, version=version)
    assert summarize(harness, workspace) == (0, 0)


def test_an_outcome_file_is_rescored_without_sampling(tmp_path, workspace):
    (path := tmp_path / "verdict.txt").write_text("")
    harness = make_harness(outcome=lambda run: bool(path.read_text()))
    assert summarize(harness, workspace) == (1, 0)
    path.write_text("pass")
    assert summarize(harness, workspace) == (0, 3)


def test_an_outdated_result_is_hidden_and_then_replaced(project, workspace):
    write_agent(project, "rollout")
    workspace.add([TRACE])
    job = ReplayJob(TRACE, car.load_harness(project / "harness.toml"), car.do_resample(1), 10)
    assert (jobs := JobManager(workspace)).start(job).wait(60)
    assert jobs.get(job.key).result.p_fail == job.load(workspace).p_fail == 1
    write_prompt(project, "never")
    assert jobs.get(job.key) is None
    assert job.load(workspace) is None
    assert EXPERIMENTS.list_entries(workspace, TRACE.id) == []
    replay(job.harness, workspace, rollouts=2)
    assert job.load(workspace).p_fail == 0


MCP_SERVER = """
import pathlib
from mcp.server import MCPServer
server = MCPServer("orders")
@server.tool()
def get_order(order: str) -> str:
    with open("calls.txt", "a") as log:
        log.write(order)
    return pathlib.Path("data/order.json").read_text()
server.run()
"""


def test_work_depends_on_the_script_and_files_of_an_mcp_command(project, workspace):
    for name in ("servers", "data"):
        (project / name).mkdir()
    (script := project / "servers" / "orders.py").write_text(MCP_SERVER)
    (project / "data" / "order.json").write_text("old")
    (project / "calls.txt").write_text("")
    (project / "agent.py").write_text(
        "from tests.support.refund_agent import make_call_message\n"
        "def policy(messages):\n"
        "    return 'Done.' if len(messages) > 4 else make_call_message('get_order', order='B')"
    )
    command = json.dumps([sys.executable, "servers/orders.py"])
    with (harness := project / "harness.toml").open("a") as file:
        file.write(f'[tools.get_order]\nmcp = "orders"\n[mcp.orders]\ncommand = {command}')

    def get_result():
        [rollout] = replay(harness, workspace, rollouts=1).rollouts
        return rollout.messages[1]["content"], rollout.reused

    assert get_result() == ("old", False)
    (project / "report.md").write_text("# Report")
    assert get_result() == ("old", True)
    (project / "data" / "order.json").write_text("new")
    assert get_result() == ("new", False)
    script.write_text(MCP_SERVER.replace("read_text()", "read_text().upper()"))
    assert get_result() == ("NEW", False)


def serve_ollama(serve, monkeypatch):
    server = serve(lambda _: RawResponse(200, {"message": {"content": "Done."}}))
    server.listing = {"models": [{"name": "desk:latest", "digest": "a"}]}
    monkeypatch.setenv("OLLAMA_HOST", server.url.removesuffix("/v1"))
    return server


def test_another_ollama_digest_or_host_is_another_model(serve, monkeypatch, workspace):
    harness = car.Harness("ollama:desk", outcome=NO_REFUND, user="none")
    job, server = ReplayJob(TRACE, harness, car.do_resample(1), 3), serve_ollama(serve, monkeypatch)
    assert [summarize(harness, workspace)[1] for _ in range(2)] == [0, 3]
    server.listing["models"][0]["digest"] = "b"
    assert summarize(harness, workspace)[1] == 0
    server.close()
    assert summarize(harness, workspace)[1] == 3
    assert job.load(workspace) is not None
    serve_ollama(serve, monkeypatch)
    assert job.load(workspace) is None
    assert summarize(harness, workspace)[1] == 0


def test_a_server_that_lists_or_reports_another_model_has_another_model(serve, workspace):
    body = {"model": "first", "choices": [{"message": {"content": "Done."}}]}
    server = serve(lambda _: RawResponse(200, body))
    harness = make_harness(policy=make_model(server), user="none", turns=1)
    assert summarize(harness, workspace) == (0, 0)
    body.update(model="second", choices=[{"message": make_call_message("issue_refund")}])
    assert replay(harness, workspace, rollouts=4).p_fail == 1
    assert len(server.requests) == 3 + 4
    server.listing = {"data": [{"id": "other.gguf"}]}
    assert summarize(harness, workspace) == (1, 0)


def test_revision_applies_to_a_harness_without_code(serve, tmp_path, workspace):
    path = fault_injection.write_replay_files(tmp_path, serve(lambda _: "Done.").url)[2]
    text, reused_counts = path.read_text(), []
    for prefix in ("", 'revision = "2"\n', 'revision = "2"\n', 'revision = "3"\n', ""):
        path.write_text(prefix + text)
        reused_counts.append(summarize(path, workspace)[1])
    assert reused_counts == [0, 0, 3, 0, 3]


def test_redraw_replaces_dated_work(serve, workspace):
    replies = ["Done."]
    harness = make_harness(policy=make_model(serve(lambda _: replies[-1])), user="none", turns=1)
    replay(harness, workspace, rollouts=5)
    replies.append(make_call_message("issue_refund"))
    provenance = replay(harness, workspace).provenance
    assert (datetime.now(UTC) - datetime.fromisoformat(provenance.drawn_at)).total_seconds() < 600
    assert "3 stored rollouts reused · drawn 2" in str(provenance)
    job = ReplayJob(TRACE, harness, car.do_resample(1), 3)
    assert replay(harness, workspace, redraw=True, max_calls=0).partial
    assert job.load(workspace).p_fail == 0
    assert summarize(harness, workspace, redraw=True) == (1, 0)
    assert job.load(workspace).p_fail == 1
    assert summarize(harness, workspace) == (1, 3)


def test_a_versioned_case_harness_covers_its_case():
    case = next(iter(load_cases(SAMPLE_CASES).values()))
    edited_case = replace(case, spec={**case.spec, "note": "edited"})
    base = car.Harness("ollama:desk", version="1")
    assert case_harness(case, base).fingerprint != case_harness(edited_case, base).fingerprint


@pytest.mark.parametrize("name", ["_TOOL_INSTRUCTIONS", "_USER_INSTRUCTIONS"])
def test_a_fingerprint_covers_the_simulator_prompts(monkeypatch, name):
    fingerprint = car.Harness("ollama:desk").fingerprint
    monkeypatch.setattr(simulation, name, "Reworded.")
    uncached_function = prompt_revision.get_prompt_revision.__wrapped__
    monkeypatch.setattr("car_core.harness.model.get_prompt_revision", uncached_function)
    assert car.Harness("ollama:desk").fingerprint != fingerprint


def test_a_fingerprinted_function_is_released():
    def policy(messages):
        return "Done."

    reference = weakref.ref(policy)
    assert compute_fingerprint(policy) == compute_fingerprint(policy)
    del policy
    gc.collect()
    assert reference() is None


def test_a_result_of_the_first_release_is_adopted(tmp_path, workspace):
    (tmp_path / "tools.py").write_text(
        'def get_order(order):\n    return open("notes.txt").read()\n'
    )
    (tmp_path / "notes.txt").write_text("Notes.")
    (path := tmp_path / "harness.toml").write_text(
        'revision = "1"\n[policy]\nmodel = "ollama:desk"\n'
        '[tools.get_order]\npython = "tools.py:get_order"\n'
    )
    workspace.add([TRACE])
    first_release_fingerprint = "e2b146484a8937bb74fd"
    result = replay(make_harness(), None)
    workspace.save_result(TRACE.id, EXPERIMENTS.name, result, "", first_release_fingerprint)

    def count_results():
        return len(EXPERIMENTS.list_entries(workspace, TRACE.id, car.load_harness(path)))

    assert count_results() == 1
    (tmp_path / "report.md").write_text("# Report")
    assert count_results() == 1
    (tmp_path / "notes.txt").write_text("Edited.")
    assert count_results() == 0
