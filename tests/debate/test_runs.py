"""Tests of debates on traces, claim checks and scoring against labels."""

import json
import random
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import car_core as car
from car_core.api.debate import check_claim, debate_run, score_debate
from car_core.debate import Citation, label_runs
from car_core.debate.citations import CitationChecker
from car_core.debate.truncation import truncate_trace
from car_core.errors import InputError
from car_core.paths import SAMPLES_DIRECTORY
from car_core.scenarios import samples
from car_core.scenarios.debaters import create_scripted_panel, get_sample_run
from car_core.trace import make_assistant_message, make_tool_call
from tests.debate.debaters import (
    ScriptedDebaters,
    build_long_trace,
    build_multi_agent_trace,
    create_constant_debaters,
    get_prompt,
)
from tests.support.server import RawResponse


def test_a_team_debate_names_step_agent_and_reason():
    script = ScriptedDebaters(
        'See [step 2] "a made-up line".\nStep: 2\nConfidence: 0.6',
        '[step 1] "a page about 2014"\nReason: Wrong year.\nAgent: websurfer\nStep: 1',
        "Reason: It read an old page.\nStep: 1\nConfidence: 0.9",
    )
    debate = debate_run(
        build_multi_agent_trace(), script.pair, problem="The figure is out of date."
    )

    assert (debate.step, debate.agent, debate.conceded) == (1, "WebSurfer", debate.opener)
    assert debate.turns[-1].reason == "It read an old page."
    assert debate.turns[1].citations == (Citation(1, "quoted", "a page about 2014"),)
    assert "opinion" in repr(debate)
    assert "out of date" in script.prompts[0] and "Planner, WebSurfer" in script.prompts[0]
    assert "“a made-up line” is not in step 2" in script.prompts[1]


def test_citations_are_checked_against_the_trace():
    text = (
        '[step 0] "WE NEED the 2020 … of Oslo". Step 2 says “a page about 2014”. '
        'Step 9 is odd. At step 1 it searched, and step 2 "the answer is 634,293".'
    )
    assert CitationChecker(build_multi_agent_trace()).check_citations(text) == (
        Citation(0, "quoted", "WE NEED the 2020 … of Oslo"),
        Citation(2, "misquoted", "a page about 2014", found_in=1),
        Citation(9, "no_such_step"),
        Citation(1, "named"),
        Citation(2, "quoted", "the answer is 634,293"),
    )


def test_a_step_that_does_not_exist_is_retried_once_and_then_invalid():
    script = ScriptedDebaters("Step: 7", "Step: 0", "Step: 3", "Step: -1", "Step: 0", "Step: 0")
    debate = debate_run(build_multi_agent_trace(), script.pair)

    assert [turn.answer for turn in debate.turns] == [0, None, 0, 0]
    assert "step 7 does not exist" in script.requests[1][-1]["content"]
    assert "step -1 does not exist" in debate.turns[1].fault


def test_no_consensus_keeps_both_positions():
    debate = debate_run(
        build_multi_agent_trace(), ScriptedDebaters(*["Step: 1", "Step: 2"] * 2).pair
    )
    assert debate.blamed_steps == [2, 1]
    assert "step 1 (WebSurfer)" in debate.sentence and "step 2 (Planner)" in debate.sentence


def test_a_run_with_no_step_is_refused():
    with pytest.raises(InputError, match="no step"):
        debate_run(
            car.Trace.from_messages([{"role": "user", "content": "Hi"}]),
            create_constant_debaters("Step: 0"),
        )


@given(st.integers(1, 60), st.integers(0, 3000), st.integers(900, 20_000))
def test_truncation_respects_max_characters_and_reports_every_omission(
    steps, length, max_characters
):
    trace = build_long_trace(steps, length)
    untruncated, fitted = truncate_trace(trace, 10**9), truncate_trace(trace, max_characters)
    visible_steps = set(map(int, re.findall(r"\[step (\d+)\]", fitted.text)))
    gap = re.search(r"steps (\d+) to (\d+) left out", fitted.text)
    omitted_steps = set(range(int(gap[1]), int(gap[2]) + 1)) if gap else set()

    assert len(fitted.text) <= max_characters and not untruncated.note
    assert bool(fitted.note) == (fitted.text != untruncated.text) == ("left out" in fitted.text)
    assert visible_steps | omitted_steps == set(range(steps)) and {0, steps - 1} <= visible_steps
    assert all(f"start{k} " in fitted.text and f"end{k}" in fitted.text for k in visible_steps)


def test_a_smaller_context_window_is_detected_and_reported(serve):
    def handle_request(body):
        if len(get_prompt(body["messages"])) > 12_000:
            return RawResponse(400, {"error": {"message": "the request exceeds the context size"}})
        return "Step: 4"

    url = serve(handle_request).url
    debate = debate_run(build_long_trace(20, 5000), [car.Model(f"openai:{n}", url) for n in "ab"])

    assert debate.step == 4 and "shortened" in debate.notes[0]
    assert debate.notes[0] in debate.material and "characters left out" in debate.material


def test_the_sample_debate_blames_the_refund_call_and_replay_refutes_it(cli):
    cli_result = cli("debate", SAMPLES_DIRECTORY / "refund.jsonl", "--check", "--json")
    result, (check,) = cli_result.json, cli_result.json["checks"]

    assert cli_result.code == 0 and result["scripted"]
    assert get_sample_run().steps[result["step"]].calls[0].name == "issue_refund"
    citation_statuses = [each["status"] for turn in result["turns"] for each in turn["citations"]]
    assert set(citation_statuses) == {"quoted", "named"}
    assert (result["verdict"], check["rescue_redrawn"]["hits"]) == ("refuted", 0)
    assert check["commitment"] == {"step": 3, "status": "committed"}
    assert "This is an opinion" in cli("debate", SAMPLES_DIRECTORY / "refund.jsonl").out


def test_evidence_reaches_the_debaters_only_when_asked_for():
    trace = get_sample_run()
    without_evidence, with_evidence = (
        debate_run(trace, create_scripted_panel(trace).models, evidence=e) for e in (False, True)
    )

    assert "Replay" not in without_evidence.material and "Ledger" not in without_evidence.material
    assert (
        "Step 3 committed this run" in with_evidence.material and "Ledger" in with_evidence.material
    )
    assert (without_evidence.step, with_evidence.step) == (
        5,
        3,
    ) and "evidence" in with_evidence.notes[0]
    assert all(citation.is_valid for turn in with_evidence.turns for citation in turn.citations)


def test_without_a_harness_the_evidence_is_the_ledger_alone():
    call = make_tool_call("delete_order", {"order_id": "ZX-99812"}, "c")
    messages = [{"role": "user", "content": "Delete my order."}, make_assistant_message(None, call)]
    messages.append({"role": "tool", "tool_call_id": "c", "content": "Deleted."})
    debate = debate_run(
        car.Trace.from_messages(messages), create_constant_debaters("Step: 0"), evidence=True
    )
    assert "Ledger, step 0" in debate.material and "no harness" in debate.notes[-1]


def build_planted_failure(error_probabilities, is_failure):
    """Build a five-step failed trace and its harness.

    Step k is wrong with probability `error_probabilities[k]`. In the trace, every listed step is
    wrong.
    """

    def build_action(step, is_wrong):
        return make_assistant_message(
            None, make_tool_call(f"get_{step}", {"wrong": is_wrong}, f"c{step}")
        )

    def sample_action(messages, seed):
        step = sum(message["role"] == "assistant" for message in messages)
        is_wrong = random.Random(seed).random() < error_probabilities.get(step, 0)
        return build_action(step, is_wrong) if step < 5 else "Done."

    def is_success(run):
        return not is_failure({k for k, call in enumerate(run.calls) if call.arguments["wrong"]})

    messages = [{"role": "user", "content": "Go."}]
    for step in range(5):
        result = {"role": "tool", "tool_call_id": f"c{step}", "content": "ok"}
        messages += [build_action(step, step in error_probabilities), result]
    tools = {f"get_{step}": lambda wrong: "ok" for step in range(5)}
    trace = car.Trace.from_messages([*messages, make_assistant_message("Done.")], passed=False)
    return trace, car.Harness(sample_action, tools, is_success)


def check_all_steps(trace, harness):
    return [check_claim(trace, harness, step).verdict for step in range(6)]


def test_replay_confirms_the_planted_step_and_no_other():
    step_verdicts = check_all_steps(*build_planted_failure({2: 0.2}, lambda wrong: 2 in wrong))
    assert step_verdicts == ["refuted", "refuted", "confirmed", "refuted", "refuted", "refuted"]


def test_both_of_two_mistakes_that_fail_only_together_are_confirmed():
    step_verdicts = check_all_steps(
        *build_planted_failure({1: 0.3, 3: 0.3}, lambda wrong: wrong == {1, 3})
    )
    assert [step for step, verdict in enumerate(step_verdicts) if verdict == "confirmed"] == [1, 3]


def test_a_systematic_failure_refutes_any_step():
    check = check_claim(*build_planted_failure({2: 1.0}, lambda wrong: 2 in wrong), 2)
    assert check.verdict == "refuted" and "systematic" in check.sentence


def test_replay_cannot_tell_with_a_model_unlike_the_recorded_one_or_too_few_calls():
    trace, harness = build_planted_failure({2: 0.2}, lambda wrong: 2 in wrong)
    mismatched_check = check_claim(trace, replace(harness, policy=lambda messages: "No idea."), 2)
    capped = check_claim(trace, harness, 2, max_calls=12)

    assert (
        mismatched_check.verdict == "cannot tell"
        and "does not reproduce" in mismatched_check.sentence
    )
    assert (capped.verdict, capped.partial) == ("cannot tell", True)


def test_a_check_needs_a_step_and_a_failed_run():
    with pytest.raises(InputError, match="Step 40 does not exist"):
        check_claim(get_sample_run(), None, 40)
    with pytest.raises(InputError, match="ended on no step"):
        check_claim(
            get_sample_run(), None, debate_run(get_sample_run(), create_constant_debaters("Pass."))
        )
    passing = next(s for s in samples() if s.trace.passed and s.scenario == "refund")
    with pytest.raises(InputError, match="passes the recorded run"):
        check_claim(passing.trace, None, 0)


def build_labelled_trace(step, agent, task):
    labels = {"mistake_step": step, "mistake_agent": agent, "step_of_entry": [None, 0, 1, 2]}
    secrets = {"mistake_reason": "SECRET", "ground_truth": "SECRET"}
    return build_multi_agent_trace(
        task_id=task, label="SECRET", user_brief="SECRET", metadata=labels | secrets
    )


def test_scores_include_baselines_and_prompts_exclude_labels():
    prompts = []

    def stubborn(messages):
        prompts.append(get_prompt(messages))
        return "Step: 1"

    def pliant(messages):
        return "Step: 1" if "opponent" in get_prompt(messages) else "Step: 0"

    labels = [(2, "Websurfer"), (2, "WebSurfer"), (2, "WebSurfer"), (3, "Planner"), (0, "human")]
    runs = [build_labelled_trace(*label, task=str(task)) for task, label in enumerate(labels)]
    scoreboard = score_debate(runs, [stubborn, pliant])

    assert {s.method: (s.step.value, s.agent.value) for s in scoreboard.scores} == {
        "stubborn alone": (0.75, 0.75),
        "pliant alone": (0, 0.25),
        "debate": (0.75, 0.75),
        "a random step": pytest.approx((1 / 3, 5 / 12)),
        "the first step": (0, 0.25),
        "the last step": (0.25, 0.25),
    }
    assert scoreboard.alone[1].debate_gain.difference == 0.75
    assert scoreboard.debate.step.interval == pytest.approx((0.3006, 0.9544), abs=1e-4)
    assert "1 of 5 runs are left out" in scoreboard.remarks[0]
    assert len({p for p in prompts if "opponent" not in p}) == 1
    assert not any("SECRET" in prompt for prompt in prompts)


def test_unlabelled_runs_cannot_be_scored(cli):
    command = (
        "score-debate",
        SAMPLES_DIRECTORY / "refund.jsonl",
        "--model",
        "openai:a",
        "--model",
        "openai:b",
    )
    assert "--labels" in cli(*command).err
    assert "holds no labels" in cli(*command, "--labels", SAMPLES_DIRECTORY / "questions.json").err


def test_scoring_who_and_when(shared, serve, cli, monkeypatch):
    server = serve(lambda body: "Step: 0\nConfidence: 0.5")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    directory = shared / "traces/who_and_when"
    result = cli(
        "score-debate", directory, "--model", "openai:a", "--model", "openai:b", "--json"
    ).json
    methods = {method["method"]: method for method in result["methods"]}
    logs = [json.loads(path.read_bytes()) for path in directory.rglob("*.json")]
    first_step_hits = [
        int(log["mistake_step"]) == (log["history"][0]["role"] == "human") for log in logs
    ]

    assert (result["scored"], result["calls"]) == (len(logs), 3 * len(logs))
    assert methods["debate"]["step"] == methods["the first step"]["step"]
    assert methods["debate"]["step"]["hits"] == sum(first_step_hits)
    prompt_text = "".join(get_prompt(request["messages"]) for request in server.requests)
    assert not any(log["mistake_reason"] in prompt_text for log in logs)


def test_agentrx_labels_point_at_the_labelled_message(shared):
    directory = shared / "traces/tau_bench"
    runs, labels = (
        directory / "agentrx_retail_failed.json",
        directory / "agentrx_retail_labels.json",
    )
    labelled, _ = label_runs(car.load(runs), labels)
    entries = {str(run["task_id"]): run["traj"] for run in json.loads(runs.read_bytes())}
    by_task = {str(label["trajectory_id"]): label for label in json.loads(labels.read_bytes())}

    assert len(labelled) >= 28
    for labelled_run in labelled:
        label, step = (
            by_task[labelled_run.trace.task_id],
            labelled_run.trace.steps[labelled_run.step],
        )
        root = label["root_cause"]["failure_id"]
        number = next(f["step_number"] for f in label["failures"] if f["failure_id"] == root)
        indexes = [m["index"] for m in entries[labelled_run.trace.task_id][step.start : step.end]]
        assert number in indexes and labelled_run.agent is None
