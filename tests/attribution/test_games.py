"""The Shapley estimators and the rescue posterior, on synthetic data."""

import asyncio
import itertools
import random
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from car_core.attribution.curve import Probe, RescueCurveModel, RolloutCounts
from car_core.attribution.games import CoalitionSample, Game, shapley_values


def estimate_shapley(player_count, compute_value, seed=0, **options):
    async def sample_coalition(coalition, index):
        rng = random.Random(f"{seed}{sorted(coalition)}{index}")
        return CoalitionSample(float(rng.random() < compute_value(coalition)), 1)

    return asyncio.run(
        shapley_values(Game(player_count, sample_coalition, lambda _: 1), seed=seed, **options)
    )


def compute_exact_values(player_count, compute_value):
    orders = list(itertools.permutations(range(player_count)))
    predecessors = [
        [frozenset(o[: o.index(player)]) for o in orders] for player in range(player_count)
    ]
    return [
        fmean(compute_value(s | {player}) - compute_value(s) for s in predecessors[player])
        for player in range(player_count)
    ]


@pytest.mark.parametrize("method", ["screening", "permutations"])
def test_intervals_cover_the_exact_values_of_random_games(method):
    covered = []
    for seed in range(25):

        def compute_value(coalition, seed=seed):
            return random.Random(f"{seed}{sorted(coalition)}").random()

        estimate = estimate_shapley(3, compute_value, seed, method=method, budget=600)
        truth = zip(estimate.intervals, compute_exact_values(3, compute_value), strict=True)
        covered += [low <= expected <= high for (low, high), expected in truth]
    assert fmean(covered) >= 0.88


@pytest.mark.parametrize("budget", [40, 180])
@pytest.mark.parametrize(
    "compute_value",
    [
        lambda held: 0.65 + 0.2 * (0 in held) - 0.15 * (1 in held),
        lambda held: (0.6 if 0 in held else 0.05) if {1, 2} <= held else 0.75,
    ],
    ids=["weak and additive", "matters only beside others"],
)
def test_few_noisy_samples_do_not_give_narrow_intervals_around_zero(compute_value, budget):
    truth = compute_exact_values(4, compute_value)
    intervals_by_seed = [
        estimate_shapley(4, compute_value, seed, budget=budget).intervals for seed in range(40)
    ]
    assert fmean(f[n][0] <= truth[n] <= f[n][1] for f in intervals_by_seed for n in (0, 1)) >= 0.85


def test_two_players_among_many_are_found():
    estimate = estimate_shapley(25, lambda held: 0.9 if {4, 17} <= held else 0.1, budget=1500)
    assert set(range(25)) - set(estimate.screened_out) == {4, 17}
    assert [estimate.values[4], estimate.values[17]] == pytest.approx([0.4, 0.4], abs=0.07)


def test_diffuse_value_is_not_screened_out():
    estimate = estimate_shapley(14, lambda held: len(held) / 14, budget=6000)
    assert estimate.method == "regression" and sum(estimate.values) == pytest.approx(1, abs=0.05)
    assert fmean(low <= 1 / 14 <= high for low, high in estimate.intervals) >= 0.85


@settings(max_examples=25)
@given(st.integers(0, 9), st.integers(0, 120), st.integers(0, 99))
def test_cost_is_within_budget_and_values_lie_in_their_intervals(player_count, budget, seed):
    estimate = estimate_shapley(
        player_count, lambda held: 0.2 + 0.6 * (0 in held), seed, budget=budget
    )
    assert estimate.cost <= budget and len(estimate.values) == player_count
    assert all(
        -1 <= lo <= v <= hi <= 1
        for v, (lo, hi) in zip(estimate.values, estimate.intervals, strict=True)
    )


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 6), st.booleans(), st.integers(1, 400))),
    st.floats(0.01, 0.9),
    st.floats(0, 0.6),
)
def test_the_posterior_stays_a_distribution_whatever_the_evidence(
    observations, threshold, baseline
):
    counts = RolloutCounts(6)
    for start, repeats_until, passed, repeat_count in observations[:6]:
        for _ in range(repeat_count):
            counts.add(Probe(start, passed, max(start, repeats_until), [not passed] * (6 - start)))
    posterior = RescueCurveModel(6, threshold, baseline).fit(counts)
    assert (
        posterior.probabilities.sum() == pytest.approx(1)
        and np.isfinite(posterior.information_gain).all()
    )
    assert (
        posterior.get_candidates(0.95)[0] == posterior.best_step and 0 < posterior.confidence <= 1
    )
