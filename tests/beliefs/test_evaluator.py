"""Tests of the evaluator channels, the channel audit and candidate proposals."""

import json
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from pytest import approx

import car_core as car
from car_core.api.beliefs import audit_channels, propose_candidates, track_beliefs
from car_core.beliefs.channels import list_audit_channel_names
from car_core.errors import InputError, ProviderError
from car_core.jobs.beliefs_results import load_beliefs
from tests.beliefs.helpers import (
    COLOURS,
    FakeEvaluator,
    build_logprobs_response,
    build_trace,
    build_trajectory,
    get_sample,
    handle_evaluator_request,
    is_choice_prompt,
    write_jsonl,
)
from tests.support.server import RawResponse

QUESTION_OPTIONS = {"candidates": COLOURS, "gold": "red"}
RUN = build_trace("It is red.", "A neighbour says green.")


def test_each_state_gets_one_rationale_and_one_choice_prompt():
    evaluator = FakeEvaluator()
    beliefs = track_beliefs(RUN, model=evaluator, **QUESTION_OPTIONS)
    assert beliefs.channel == "rationale-128"
    assert [is_choice_prompt(prompt) for prompt in evaluator.prompts] == [False, True] * 3
    notes_prompt, letter_prompt = evaluator.prompts[-2:]
    assert "\nA. " not in notes_prompt
    order = ["Which colour", "- blue", "A neighbour", "The record is short", "\nA. "]
    assert sorted(order, key=letter_prompt.index) == order
    assert [step.marks for step in beliefs.steps] == [["repair"], ["pivot", "damage"]]
    assert beliefs.steps[1].after.state in letter_prompt
    assert (
        beliefs.sentence
        == "At step 1 the run turned away from the right answer, “red”, to “green”."
    )


def test_no_prompt_holds_the_gold_or_a_planted_secret(tmp_path, serve):
    key = "sk-" + "live0123456789abcdefgh"
    planted = {
        "gold_candidate_id": "PLANTED",
        "deep": [{"Answer-Key": "PLANTED", "db_password": "PLANTED", "success": "PLANTED"}],
        "evidence": f"Prior authorization was refused. Use {key}\ngold_answer: PLANTED",
        "packed": json.dumps({"label": "PLANTED", "url": "ftp://me:PLANTED@host/x"}),
    }
    step = {"state_before": planted, "state_after": planted, "observation": planted}
    server = serve(handle_evaluator_request)
    model, requests_by_gold = car.Model("openai:mock", server.url), {}
    for gold in ("red", "blue"):
        records = [build_trajectory(step | {"label": "PLANTED"}, name=n, gold=gold) for n in "ab"]
        hidden = {"metadata": {"answer": "PLANTED"}, "label": "PLANTED", "user_brief": "PLANTED"}
        chat = build_trace(json.dumps(planted), request=f"Which colour? My key is {key}", **hidden)
        audit_channels(car.load(write_jsonl(tmp_path / "t.jsonl", *records))[0], model)
        audit_channels(chat, model, candidates=COLOURS, gold=gold)
        requests_by_gold[gold] = sorted(json.dumps(request) for request in server.requests)
        server.requests.clear()
    request_text = "".join(requests_by_gold["red"])
    assert "PLANTED" not in request_text and key not in request_text
    assert "Prior authorization was refused" in request_text
    assert requests_by_gold["red"] == requests_by_gold["blue"]


def test_a_prompt_with_a_gold_field_is_not_sent():
    evaluator = FakeEvaluator()
    beliefs = track_beliefs(RUN, model=evaluator, candidates={"a": "gold_answer: a", "b": "other"})
    assert not evaluator.prompts and "`gold_answer` field" in beliefs.problems[0]


def test_a_rationale_that_names_a_letter_is_refused_unless_allowed():
    refused = track_beliefs(RUN, model=FakeEvaluator("Option B fits."), **QUESTION_OPTIONS)
    assert not refused.scored and "“Option B”" in refused.problems[0]
    allowed = track_beliefs(
        RUN, model=FakeEvaluator("Option B fits."), allow_leaks=True, **QUESTION_OPTIONS
    )
    assert allowed.scored == 2 and allowed.steps[0].flags == ["leak"]
    sport = build_trace("x", request="What was the final score?")
    assert (
        track_beliefs(sport, model=FakeEvaluator("No final score yet."), **QUESTION_OPTIONS).scored
        == 1
    )


@pytest.mark.parametrize(
    ("answer", "expected_problem"),
    [
        ("A", "gives no log-probabilities"),
        (
            RawResponse(400, {"error": {"message": "'logprobs' is not supported"}}),
            "no log-probabilities",
        ),
        (build_logprobs_response([("Sorry", -0.1), ("The", -3)]), "it began “Sorry”"),
    ],
)
def test_a_state_that_cannot_be_read_is_unscored_and_never_uniform(serve, answer, expected_problem):
    server = serve(lambda body: answer if body.get("logprobs") else "Notes.")
    beliefs = track_beliefs(RUN, model=car.Model("openai:mock", server.url), **QUESTION_OPTIONS)
    assert all(s.before.belief is s.after.belief is s.surprise is None for s in beliefs.steps)
    assert expected_problem in beliefs.problems[0] and "replay channel" in beliefs.problems[0]
    # A refused request is sent again with no reasoning, and then with no log-probabilities.
    retry_count = 2 if isinstance(answer, RawResponse) else 0
    assert len(server.requests) == (6 if "Sorry" in expected_problem else 2 + retry_count)


def test_a_response_without_logprobs_is_not_cached(serve, home):
    server = serve(lambda body: "A")
    model = car.Model("openai:mock", server.url)
    assert not track_beliefs(RUN, model=model, workspace=home, **QUESTION_OPTIONS).scored
    server.respond = handle_evaluator_request
    assert track_beliefs(RUN, model=model, workspace=home, **QUESTION_OPTIONS).scored == 2


def test_a_wrong_key_ends_the_job(serve):
    server = serve(lambda body: RawResponse(401))
    with pytest.raises(ProviderError, match="key"):
        track_beliefs(RUN, model=car.Model("openai:mock", server.url), **QUESTION_OPTIONS)


def test_max_calls_is_enforced_and_no_request_is_repeated(serve, home):
    server = serve(handle_evaluator_request)
    options = {"model": car.Model("openai:mock", server.url), "workspace": home, **QUESTION_OPTIONS}
    capped = track_beliefs(RUN, max_calls=3, **options)
    assert capped.partial and len(server.requests) == 3
    complete_result = track_beliefs(RUN, **options)
    assert not complete_result.partial and len(server.requests) == 6
    cached_result = track_beliefs(RUN, max_calls=0, **options | {"gold": "green"})
    assert cached_result.steps[1].repair and len(server.requests) == 6
    with closing(car.Workspace(home)) as workspace:
        assert load_beliefs(workspace, RUN) == [cached_result]
    request_settings = [
        (r["temperature"], r["max_tokens"], r.get("top_logprobs")) for r in server.requests
    ]
    assert set(request_settings) == {(0, 128, None), (0, 1, 20)}


def test_states_are_scored_concurrently(serve):
    barrier = threading.Barrier(4, timeout=30)

    def handle_request(body):
        if len(server.requests) > 1:
            barrier.wait()
        return handle_evaluator_request(body)

    server = serve(handle_request)
    model = car.Model("openai:mock", server.url)
    assert (
        track_beliefs(
            build_trace(*"abcd"), model=model, channel="direct", **QUESTION_OPTIONS
        ).scored
        == 4
    )


def test_the_audit_separates_agent_effects_from_evaluator_effects():
    run = replace(RUN, siblings=lambda: [RUN, build_trace("Elsewhere.", request="Another door?")])
    evaluator = FakeEvaluator()
    audit = audit_channels(run, evaluator, **QUESTION_OPTIONS)
    assert list(audit.by_channel) == list_audit_channel_names(3)
    assert len(set(evaluator.prompts)) == len(evaluator.prompts)
    assert audit.sentence == "The drop at step 1 appears in 9 of 11 channels."
    check = audit.main_pivot
    assert not check.holds
    assert set(check.channels) - set(check.turns) == {"direct/agent", "rationale-128/agent"}
    assert audit.get_gains(audit["candidate-only"]) == [0, 0]
    assert any("Another door?" in prompt for prompt in evaluator.prompts)
    assert all(layout.low == approx(layout.high) for layout in audit.layouts)

    biased = audit_channels(
        run, FakeEvaluator("Surely blue."), **QUESTION_OPTIONS, channels=["direct", "rationale-9"]
    )
    assert biased.sentence == "The drop at step 1 appears in 1 of 2 channels."
    assert biased.gaps[0].mean_absolute > 3
    steady = audit_channels(run, FakeEvaluator(), **QUESTION_OPTIONS, channels=["direct", "quote"])
    assert steady.main_pivot.verdict == "The pivot holds in every channel."


def test_first_letter_bias_is_detected_across_layouts(serve):
    def handle_request(body):
        has_evidence = "Tool result" in body["messages"][-1]["content"]
        return build_logprobs_response([("A", -0.1 if has_evidence else -3), ("B", -3), ("C", -3)])

    channels = ["direct", "direct/shift-1", "direct/shift-2"]
    model = car.Model("openai:mock", serve(handle_request).url)
    audit = audit_channels(RUN, model, channels=channels, **QUESTION_OPTIONS)
    assert [audit[name].steps[0].after.leader for name in channels] == COLOURS
    assert audit.layouts[0].low < 0 < audit.layouts[0].high


def test_a_truncated_rationale_is_regenerated_under_a_higher_token_limit(serve):
    def handle_request(body):
        if body.get("logprobs"):
            return handle_evaluator_request(body)
        message = {"role": "assistant", "content": f"Up to {body['max_tokens']}"}
        return RawResponse(200, {"choices": [{"message": message, "finish_reason": "length"}]})

    model = car.Model("openai:mock", serve(handle_request).url)
    audit = audit_channels(
        RUN, model, channels=["rationale-128", "rationale-512"], **QUESTION_OPTIONS
    )
    assert [r.steps[0].after.rationale for r in audit.results] == ["Up to 128", "Up to 512"]


def test_candidates_come_from_the_outcomes_labels():
    beliefs = track_beliefs(get_sample("research").trace, model=FakeEvaluator(), channel="direct")
    assert beliefs.question.gold == "Brightwater" and "Northgate" in beliefs.question.ids
    judged = car.Harness(str, outcome=car.Judge(str, "?", {"red": True, "green": False}))
    assert track_beliefs(RUN, judged, model=FakeEvaluator()).question.ids == ["green", "red"]
    with pytest.raises(InputError, match="no candidate answers"):
        track_beliefs(RUN, model=FakeEvaluator())


def test_a_proposal_has_one_catch_all_and_no_gold():
    answers = {"answers": ["red", "Red", "green", "None of the above"]}
    question = propose_candidates(RUN, lambda messages: f"Here: {json.dumps(answers)}")
    assert [name.lower() for name in question.ids] == ["red", "green", "none of these"]
    assert question.gold is None
    beliefs = track_beliefs(RUN, model=FakeEvaluator(), candidates=question, gold="green")
    assert beliefs.question.gold == "green"
    with pytest.raises(ProviderError, match="proposed no candidates"):
        propose_candidates(RUN, lambda messages: "I cannot.")


@pytest.mark.parametrize("server", ["ollama", "llama_server"])
def test_a_real_server_scores_a_trace(request, server):
    url = request.getfixturevalue(server)
    model = car.Model("ollama:smol" if server == "ollama" else "openai:smol", url)
    channels = ["direct", "rationale-12"]
    audit = audit_channels(
        build_trace("It is red."), model, channels=channels, allow_leaks=True, **QUESTION_OPTIONS
    )
    for result in audit.results:
        (step,) = result.steps
        assert step.scored, result.problems
        assert sum(step.after.belief.values()) == approx(1)
        assert len(set(step.after.belief.values())) == 3 and step.surprise > 0
    assert audit["rationale-12"].steps[0].after.rationale
