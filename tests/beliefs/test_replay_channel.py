"""Tests of the replay channel and the belief charts."""

import itertools
from dataclasses import replace
from random import Random

import pytest
from pytest import approx

import car_core as car
from car_core.api.beliefs import audit_channels, track_beliefs
from car_core.beliefs import ChannelAudit
from car_core.charts.beliefs import (
    build_belief_comparison_figure,
    build_belief_figure,
    build_belief_series,
)
from car_core.charts.beliefs_audit import build_channel_figure, build_channel_rows
from car_core.jobs.beliefs import load_or_derive_replay_beliefs
from car_core.jobs.beliefs_results import load_beliefs
from car_core.scenarios import research, restore_stored_results
from car_core.trace import make_assistant_message
from tests.beliefs.helpers import get_sample

RUN = car.Trace.from_messages(
    [{"role": "user", "content": "Colour?"}, make_assistant_message("green")]
)


def build_bernoulli_harness(red_probability):
    def sample_reply(messages, seed):
        return "red" if Random(seed).random() < red_probability else "green"

    return car.Harness(
        sample_reply, outcome=lambda run: (run.answer, run.answer == "red"), version="1"
    )


def test_the_belief_is_the_share_of_resamples_with_half_a_count_added():
    harness = build_bernoulli_harness(0.8)
    failures = car.replay(RUN, harness, car.do_resample(0), rollouts=40).arm.failure.hits
    (step,) = track_beliefs(RUN, harness, rollouts=40).steps
    assert step.before.belief["green"] == approx((failures + 0.5) / 41)
    assert step.after.belief["green"] == approx(40.5 / 41)
    assert step.marks == ["pivot", "damage"]


def test_a_pivot_needs_separated_intervals():
    beliefs = track_beliefs(RUN, build_bernoulli_harness(0.9), rollouts=3)
    assert beliefs.steps[0].before.belief["red"] > 0.5 > beliefs.steps[0].after.belief["red"]
    assert beliefs.steps[0].marks == []


def test_equal_probabilities_rarely_give_a_pivot():
    results = (
        track_beliefs(RUN, build_bernoulli_harness(0.5), rollouts=30, seed=seed)
        for seed in range(100)
    )
    assert sum(bool(result.pivots) for result in results) <= 7


def test_a_run_that_always_fails_moves_nothing():
    beliefs = track_beliefs(RUN, build_bernoulli_harness(0), rollouts=20)
    assert beliefs.question.gold == "passed" and beliefs.steps[0].gold_margin_gain == 0
    assert beliefs.sentence == "The wrong answer, “green”, leads from start to finish."


def test_a_policy_error_is_not_an_outcome():
    def raise_error(messages):
        raise RuntimeError("down")

    beliefs = track_beliefs(
        RUN, replace(build_bernoulli_harness(1), policy=raise_error), rollouts=5
    )
    assert beliefs.steps[0].before.belief is None and "down" in beliefs.problems[0]


def test_listed_candidates_are_found_in_the_last_reply():
    replies = itertools.cycle(["It is dark red.", "Red!", "Red or green", "No idea"])
    harness = car.Harness(lambda messages: next(replies), outcome=lambda run: False)
    beliefs = track_beliefs(RUN, harness, candidates=["red", "dark red", "green"], rollouts=8)
    counts = {name: share.hits for name, share in beliefs.steps[0].before.shares.items()}
    assert counts == {"red": 2, "dark red": 2, "green": 0, "other": 4}
    assert beliefs.steps[0].after.leader == "green"


def test_many_labels_are_merged():
    numbers = itertools.count()
    harness = car.Harness(
        lambda messages: str(next(numbers)), outcome=lambda run: (run.answer, run.answer in "01")
    )
    question = track_beliefs(RUN, harness, rollouts=30).question
    assert len(question.ids) == 10 and question.gold == "0 or 1" and "other" in question.ids


def test_stored_rollouts_are_shown_and_reused(home, serve):
    server = serve(lambda body: "red")
    harness, workspace = (
        replace(build_bernoulli_harness(1), policy=car.Model("openai:m", server.url)),
        car.Workspace(),
    )
    assert load_or_derive_replay_beliefs(workspace, RUN, harness) is None
    car.replay(RUN, harness, car.do_resample(0), rollouts=20, workspace=workspace)
    assert (
        load_or_derive_replay_beliefs(workspace, RUN, harness).pivots and len(server.requests) == 20
    )
    complete_result = track_beliefs(RUN, harness, workspace=workspace)
    assert complete_result.spend.calls == 10 and not complete_result.partial
    capped = track_beliefs(RUN, harness, seed=1, max_calls=4, workspace=workspace)
    assert capped.partial and capped.spend.calls == 4
    assert load_beliefs(workspace, RUN, harness) == [complete_result]
    assert load_beliefs(workspace, RUN, build_bernoulli_harness(1)) == []
    workspace.close()


@pytest.mark.parametrize("seed", range(3))
def test_the_research_sample_pivots_at_its_summary(seed):
    beliefs = track_beliefs(get_sample("research").trace, seed=seed)
    assert [(p.step, p.kind) for p in beliefs.pivots] == [(research.SUMMARY_STEP, "destructive")]
    assert "no second opinion" in beliefs.remarks[-1]


def test_entropy_stays_flat_while_the_belief_flips():
    beliefs = track_beliefs(get_sample("belief_flip").trace, rollouts=400)
    step = beliefs.steps[beliefs.main_pivot.step]
    assert step.type == "save_note" and step.gold_margin_gain < -5
    assert abs(step.entropy_movement) < 0.15 and step.surprise > 2


def test_the_shipped_audit_follows_from_its_stored_replies(home):
    trace, workspace = get_sample("belief_flip").trace, car.Workspace()
    restore_stored_results(workspace, [trace])
    shipped = ChannelAudit.from_results(load_beliefs(workspace, trace))
    model = shipped.results[0].evaluator
    recomputed = audit_channels(trace, model, workspace=workspace, max_calls=0)
    workspace.close()
    assert model == "ollama:smollm2-1.7b" and len(shipped.results) == 13 and not recomputed.partial
    for name, result in recomputed.by_channel.items():
        assert recomputed.get_gains(result) == approx(shipped.get_gains(shipped[name]))
        assert result.scored == len(trace.steps)
    rows = build_channel_rows(shipped)
    assert [row.name for row in rows] == list(shipped.by_channel)
    assert build_channel_figure(shipped).data[0].customdata[1][2] == [2, rows[1].name]


def test_plots_span_each_step_and_keep_text_literal():
    harness = replace(
        build_bernoulli_harness(1), outcome=lambda run: (f"<b>{run.answer}", run.answer == "red")
    )
    beliefs = track_beliefs(RUN, harness)
    line = build_belief_series(beliefs)["<b>red"]
    assert [(point.x, round(point.belief)) for point in line] == [(-0.5, 1), (0.5, 0)]
    figure = build_belief_figure(beliefs, cause_step=0, metrics=True)
    assert "<b>red" not in str(figure.to_dict()) and figure.layout.shapes[0].x0 == 0
    longer = track_beliefs(get_sample("belief_flip").trace, rollouts=5)
    side_by_side_layout = build_belief_comparison_figure({"A": beliefs, "B": longer}).layout
    assert (
        side_by_side_layout.xaxis.range == side_by_side_layout.xaxis2.range
        and side_by_side_layout.xaxis2.anchor == "y"
    )
    overlaid = build_belief_comparison_figure({"A": beliefs, "B": longer}, overlay=True)
    assert {trace.line.dash for trace in overlaid.data} >= {"solid", "dot"}


def test_a_right_answer_that_never_led_can_still_drop():
    beliefs = track_beliefs(RUN, build_bernoulli_harness(0.35), rollouts=100)
    assert beliefs.steps[0].marks == ["drop"]
    assert beliefs.sentence.startswith("At step 0 the right answer, “red”, fell from")


def test_a_leader_change_across_steps_is_not_attributed_to_one():
    def sample_reply(messages, seed):
        return "red" if Random(seed).random() < (1, 0.5)[len(messages) > 1] else "green"

    turns = [*RUN.messages, {"role": "user", "content": "Sure?"}, make_assistant_message("green")]
    harness = car.Harness(sample_reply, outcome=lambda run: False, user="none")
    beliefs = track_beliefs(car.Trace.from_messages(turns), harness, candidates=["red", "green"])
    assert beliefs.sentence == (
        "The lead passes from “red” to “green” between steps 0 and 1; no step is a clear pivot."
    )


def test_unrelated_candidates_metadata_is_ignored():
    run = replace(RUN, metadata={"candidates": [{"content": "a provider's reply"}]})
    assert track_beliefs(run, build_bernoulli_harness(1)).question.ids == ["green", "red"]
