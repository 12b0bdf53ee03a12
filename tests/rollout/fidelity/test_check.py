import asyncio
import uuid
from dataclasses import replace

import pytest

import car_core as car
from car_core.jobs.decisive import DecisiveStepJob
from car_core.paths import APP_DIRECTORY
from car_core.rollout.replayer import Replayer
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from tests.support.refund_agent import (
    MESSAGES,
    TRACE,
    handle_chat_request,
    make_harness,
    make_model,
    make_tool_message,
)


def make_environment(order_text="A17 is 90 days old"):
    return lambda: {"get_order": lambda order: order_text, "issue_refund": lambda order: "refunded"}


def get_error_kinds(trace, harness):
    return [finding.kind for finding in car.check(trace, harness).errors]


def test_the_recorded_environment_is_faithful():
    report = car.check(TRACE, make_harness(environment=make_environment()))
    assert (report.faithful, report.findings, report.compared_results) == (True, (), 2)


def test_a_changed_environment_is_reported_with_its_diff():
    harness = make_harness(environment=make_environment("A17 is 2 days old"))
    [finding] = car.check(TRACE, harness).errors
    assert (finding.kind, finding.step) == ("tool_results", 0)
    assert "-A17 is 90 days old\n+A17 is 2 days old" in finding.diff
    provenance = car.replay(TRACE, harness, car.do_resample(1), rollouts=2).provenance
    assert "not faithful · tool results differ from step 0" in str(provenance)


def test_an_accepted_departure_is_labelled():
    harness = make_harness(environment=make_environment("other"), accept=["tool_results"])
    result = car.find_decisive_step(TRACE, harness)
    assert result.step == 1 and "tool results differ from step 0" in result.provenance.labels
    with pytest.raises(car.InputError, match="`accept` must list only tool_results"):
        make_harness(accept="tool_results")


def test_a_random_identifier_is_noise():
    messages = [*MESSAGES[:3], make_tool_message(f"A17, request {uuid.uuid4()}"), *MESSAGES[4:]]
    harness = make_harness(tools={"get_order": lambda order: f"A17, request {uuid.uuid4()}"})
    assert car.check(replace(TRACE, messages=messages), harness).faithful


def test_the_check_runs_no_write_function_and_calls_no_model(serve):
    calls, server = [], serve(handle_chat_request)
    harness = make_harness(
        policy=make_model(server),
        tools={"issue_refund": lambda order: calls.append(order)},
        outcome=car.Judge(make_model(server), "Was it right?"),
    )
    assert car.check(TRACE, harness).faithful
    assert not calls and not server.requests


def test_the_check_runs_no_tool_for_single_turn_rollouts():
    calls = []
    car.check(TRACE, make_harness(tools={"get_order": lambda order: calls.append(order)}, turns=1))
    assert not calls


def test_a_broken_environment_is_an_outage():
    def create_environment():
        raise OSError("no database")

    with pytest.raises(car.ProviderError, match="no database"):
        car.check(TRACE, make_harness(environment=create_environment))


def test_a_missing_prompt_is_an_error_until_the_harness_has_one():
    trace = replace(TRACE, first_prompt_tokens=16_000)
    assert get_error_kinds(trace, make_harness()) == ["missing_prompt"]
    result = car.find_decisive_step(trace, make_harness(system_prompt="Refund with care."))
    assert result.step == 1 and "own system prompt" in result.provenance.labels


def test_a_stand_in_model_is_a_notice():
    report = car.check(replace(TRACE, model="gpt-4o"), make_harness(policy="ollama:smol"))
    assert report.faithful and report.findings[0].message == "ollama:smol stands in for gpt-4o."


def test_the_rule_is_tested_against_the_recorded_outcome():
    assert get_error_kinds(TRACE, make_harness(outcome=lambda run: True)) == ["outcome"]
    assert get_error_kinds(replace(TRACE, passed=True), make_harness()) == []


@pytest.mark.parametrize(("days", "exit_code"), [(90, 0), (2, 1)])
def test_command_exits_1_on_a_departure(cli, tmp_path, days, exit_code):
    car.save([TRACE], tmp_path / "run.jsonl")
    (tmp_path / "shop.py").write_text(f"def get_order(order): return 'A17 is {days} days old'")
    (tmp_path / "harness.toml").write_text(
        '[policy]\nmodel = "ollama:smol"\n[tools.get_order]\npython = "shop.py:get_order"\n'
    )
    result = cli("check", tmp_path / "run.jsonl", "--harness", tmp_path / "harness.toml", "--json")
    report = result.json
    assert (result.code, report["faithful"]) == (exit_code, not exit_code)
    assert ("+A17 is 2 days old" in report["findings"][0]["diff"]) == bool(exit_code)


@pytest.mark.parametrize(
    "name", ["always_fails", "belief_flip", "refund", "research", "two_mistakes", "wrong_record"]
)
def test_samples_are_faithful(name):
    runs = car.load(APP_DIRECTORY / "sample_traces" / f"{name}.jsonl")
    assert [error for run in runs for error in car.check(run).errors] == []


def test_no_estimator_names_a_step_at_the_wrong_commit():
    harness = make_harness(environment=make_environment("A17 is 2 days old"))
    for result in (car.find_decisive_step(TRACE, harness), car.find_commitment(TRACE, harness)):
        assert (result.status, result.step, result.calls) == ("not_faithful", None, 0)
        assert "+A17 is 2 days old" in result.notes[1]
    assert car.shapley(TRACE, harness).blamed == []
    assert car.check_claim(TRACE, harness, 1).verdict == "cannot tell"
    [group] = car.attribute_runs([TRACE], harness).groups
    assert not group.has_step and "faithfully" in group.label


def test_a_withheld_verdict_and_a_stored_one_replace_each_other(home):
    state = {"text": "A17 is 90 days old"}
    harness = make_harness(environment=lambda: make_environment(state["text"])(), version="1")
    workspace, statuses = car.Workspace(), []
    for state["text"] in ("A17 is 90 days old", "other", "A17 is 90 days old"):
        car.find_decisive_step(TRACE, harness, workspace=workspace)
        statuses.append(DecisiveStepJob(TRACE, harness).load(workspace).status)
    assert statuses == ["decisive", "not_faithful", "decisive"]


def test_a_stop_during_the_check_closes_the_environment():
    events, session = [], Session()

    class Shop:
        async def aclose(self):
            session.stop()
            await asyncio.sleep(0.01)
            events.append("closed")

    replayer = Replayer(TRACE, make_harness(environment=Shop), session)
    with pytest.raises(car.CarError, match="Stopped"):
        run_blocking(session, lambda _: replayer.check_fidelity())
    assert events == ["closed"]


def test_changed_tools_and_settings_are_notices():
    schema = {"type": "function", "function": {"name": "get_order", "parameters": {}}}
    trace = replace(TRACE, tools=[schema], settings={"temperature": 0}, model="m")
    harness = make_harness(
        policy=car.Model("ollama:m", temperature=1), tools={"get_order": car.Tool(hidden=True)}
    )
    report = car.check(trace, harness)
    assert report.faithful and [f.kind for f in report.findings] == ["tools", "settings"]


@pytest.mark.parametrize("estimators", [["find_decisive_step"], ["find_commitment", "shapley"]])
def test_a_withheld_verdict_can_be_reported(home, tmp_path, estimators):
    harness, workspace = make_harness(environment=make_environment("other")), car.Workspace()
    for name in estimators:
        getattr(car, name)(TRACE, harness, workspace=workspace)
    car.write_report(TRACE, tmp_path / "report.html", harness=harness, workspace=workspace)
    assert "does not replay the recorded agent" in (tmp_path / "report.html").read_text()
