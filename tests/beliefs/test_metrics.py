"""Tests of the step metrics and their aggregation, including the method's worked examples."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from car_core.beliefs import Beliefs, Candidate, Question, Reading, StepValue, summarise_beliefs
from car_core.beliefs.aggregate import compute_bootstrap_interval
from car_core.beliefs.audit import ChannelGap
from car_core.beliefs.metrics import compute_softmax
from car_core.beliefs.prompts import compute_letter_scores
from car_core.errors import InputError


def build_step_value(before, after, gold="a", kind="look"):
    sides = (dict(zip("abcd", scores, strict=False)) for scores in (before, after))
    return StepValue(0, kind, "", *(Reading(compute_softmax(s), s) for s in sides), gold)


def build_beliefs(*steps, channel="direct"):
    question = Question("?", (Candidate("a"), Candidate("b")), "a")
    return Beliefs("id", "run", question, channel, "", list(steps))


def test_a_move_toward_the_gold():
    value = build_step_value(map(math.log, (0.2, 0.5, 0.3)), map(math.log, (0.7, 0.2, 0.1)))
    assert value.entropy_movement == approx(0.227834, abs=1e-6)
    assert value.surprise == approx(0.583813, abs=1e-6)
    assert value.before.compute_margin("a") == approx(-1.386294, abs=1e-6)
    assert value.after.compute_margin("a") == approx(0.847298, abs=1e-6)
    assert value.gold_margin_gain == approx(2.233592, abs=1e-6)
    assert (value.marks, value.pivot.kind) == (["pivot", "repair"], "target-directed")


def test_a_reversal_changes_surprise_but_not_entropy():
    value = build_step_value((0, -20, -20, -20), (-20, 0, -20, -20))
    assert value.entropy_movement == approx(0, abs=1e-9)
    assert value.surprise == approx(15.193578, abs=1e-6)
    assert value.before.compute_margin("a") == approx(18.901388, abs=1e-6)
    assert value.gold_margin_gain == approx(-38.901388, abs=1e-6)
    assert (value.marks, value.pivot.kind) == (["pivot", "damage"], "destructive")


def test_without_gold_only_the_margin_is_missing():
    value = build_step_value((0, -3), (-3, 0), gold=None)
    assert value.gold_margin_gain is None and value.surprise > 2
    assert (value.marks, value.pivot.kind) == (["pivot"], "neutral")
    assert build_step_value([0], [0]).gold_margin_gain is None


def test_a_tie_is_damage_but_no_pivot():
    assert build_step_value((0, -3), (0, 0)).marks == ["damage"]


def test_letters_are_merged_floored_and_flagged():
    scores, flags = compute_letter_scores([("A", -0.5), (" A", -2.0), ("B", -1.5)], ["A", "B", "C"])
    assert list(scores.values()) == approx([-0.298587, -1.5, -20], abs=1e-6)
    assert list(compute_softmax(scores).values()) == approx([0.768776, 0.231224, 0], abs=1e-6)
    assert flags == ["floored"]
    scores, flags = compute_letter_scores(
        [("The", -0.01), ("a", -1), ("B).", -5), ("A", -99)], ["A", "B"]
    )
    assert (scores, flags) == ({"A": -20, "B": -5}, ["weak"])


@pytest.mark.parametrize(
    "top_logprobs", [[("The", -0.1)], [("A", -9999.0)], [("A", None), ("", -1)]]
)
def test_no_usable_letter_gives_no_scores(top_logprobs):
    assert compute_letter_scores(top_logprobs, ["A", "B"]) is None


def test_the_interval_resamples_whole_runs():
    gains = [1, 3], [-1], [-4, -4, -4]
    summary = summarise_beliefs(
        [
            build_beliefs(*(build_step_value((0, 0), (g, 0)) for g in run_gains))
            for run_gains in gains
        ]
    )
    assert (summary.gold_margin_gain, summary.trajectory_mean) == approx((-1.5, -1))
    assert summary.interval == approx((-4, 2))
    assert summary.leave_one_out == approx((-2.5, 0.5))
    assert summary.sign_is_stable is False


def test_one_run_has_no_interval():
    summary = summarise_beliefs([build_beliefs(build_step_value((0, 0), (1, 0)))])
    assert (summary.interval, summary.leave_one_out, summary.sign_is_stable) == (None,) * 3


def test_step_types_are_ranked_by_harm():
    steps = [build_step_value((2, 0), (g, 0), kind="extract") for g in (-2, -4, 2)] + [
        build_step_value((-1, 0), (1, 0))
    ]
    summary = summarise_beliefs([build_beliefs(*steps)])
    worst, best = summary.types
    assert (worst.name, worst.positive, worst.negative, worst.zero) == ("extract", 0, 2, 1)
    assert (worst.mean, worst.median, worst.sd) == approx((-10 / 3, -4, 3.05505), abs=1e-5)
    assert (worst.damage.hits, best.repair.hits) == (2, 1)
    assert summary.sentence.startswith("“extract” steps do the most damage: 2 of 2")


def test_channels_are_never_pooled():
    with pytest.raises(InputError, match="one channel"):
        summarise_beliefs([build_beliefs(), build_beliefs(channel="quote")])


def test_gaps_against_direct():
    gap = ChannelGap.from_gains("quote", [2, -1, 0, 3, None], [-2, -3, 1, 4, 9])
    assert (gap.steps, gap.mean, gap.mean_absolute) == (4, -1, 2)
    assert gap.sign_disagreement.value == approx(1 / 3)


SCORES = st.lists(st.floats(-20, 0), min_size=3, max_size=3)


@given(SCORES, SCORES)
def test_undoing_a_step_undoes_its_value(first, second):
    forward, backward = build_step_value(first, second), build_step_value(second, first)
    assert forward.gold_margin_gain == approx(-backward.gold_margin_gain)
    assert forward.entropy_movement == approx(-backward.entropy_movement)
    assert abs(forward.entropy_movement) <= math.log(3) + 1e-9
    assert forward.damage == backward.repair and forward.surprise >= 0


@given(st.lists(st.floats(-40, 40), min_size=2, max_size=8))
def test_the_interval_lies_within_the_runs(means):
    low, high = compute_bootstrap_interval(means)
    assert min(means) - 1e-9 <= low <= high <= max(means) + 1e-9
