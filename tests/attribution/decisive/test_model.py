import itertools

import numpy as np
import pytest

from car_core.attribution.decisive import prior
from car_core.attribution.decisive.action_likelihood import compute_action_factor
from car_core.attribution.decisive.model import CurveModel, Evidence
from car_core.attribution.decisive.posterior import Posterior

NO_ROLLOUTS = (0, 0, 0, 0)
LARGE_DROP = 16, 4


def sample_levels(outcomes, count, rng):
    evidence = Evidence(len(outcomes))
    evidence.outcomes[:-1] = outcomes
    return CurveModel(len(outcomes), is_scorer_exact=True).sample_levels(evidence, count, rng)


@pytest.mark.parametrize("step_count", [1, 2, 10, 5000])
def test_the_transition_prior_is_a_distribution(step_count):
    transitions = prior.build_transition_prior(step_count)
    assert transitions.min() >= 0 and np.allclose(transitions.sum(1), 1)


def test_samples_match_the_enumerated_posterior():
    outcomes, rates = [(1, 3), (4, 1)], prior.RATES
    transitions = prior.build_transition_prior(2)
    expected = np.zeros((len(rates),) * 2)
    for levels in itertools.product(range(len(rates)), repeat=2):
        first, second = levels
        weight = prior.SLOPE_PRIOR @ (transitions[:, first, second] * transitions[:, second, 0])
        for level, (failures, passes) in zip(levels, outcomes, strict=True):
            weight *= rates[level] ** passes * (1 - rates[level]) ** failures
        expected[levels] = weight
    levels = sample_levels(outcomes, 50_000, np.random.default_rng(0))
    frequencies = np.zeros_like(expected)
    np.add.at(frequencies, (levels[0], levels[1]), 1 / 50_000)
    assert frequencies == pytest.approx(expected / expected.sum(), abs=0.004)


def test_the_selected_drop_is_unbiased_and_the_confidence_is_calibrated():
    rng, step_count, trial_count = np.random.default_rng(0), 8, 5
    curves = sample_levels(np.zeros((step_count, 2)), 400, rng)
    truth = Posterior(curves)
    confidence_errors, drop_errors = [], []
    for index, curve in enumerate(curves.T):
        passes = rng.binomial(trial_count, prior.RATES[curve[:-1]])
        posterior = Posterior(sample_levels(np.c_[trial_count - passes, passes], 300, rng))
        answer = posterior.best_answer
        confidence_errors.append(posterior.confidence - truth.is_right[answer, index])
        if posterior.best_step is not None:
            drop_errors.append(posterior.drops[answer].mean() - truth.drops[answer, index])
    assert abs(np.mean(confidence_errors)) < 0.06
    assert abs(np.mean(drop_errors)) * prior.LEVEL_SPACING < 0.04


def test_actions_favour_a_drop_only_where_passing_rollouts_deviate():
    assert compute_action_factor(NO_ROLLOUTS, (8, 0, 0, 8), 30)[LARGE_DROP] > 10
    assert compute_action_factor(NO_ROLLOUTS, (8, 0, 8, 0), 30)[LARGE_DROP] < 0.5


def test_actions_of_earlier_rollouts_have_a_bounded_weight():
    assert compute_action_factor(NO_ROLLOUTS, (500, 0, 500, 0), 30)[LARGE_DROP] > 0.1
    assert compute_action_factor(NO_ROLLOUTS, (500, 0, 0, 500), 30).max() < 100


def test_an_action_that_is_never_repeated_is_no_evidence():
    assert compute_action_factor((0, 50, 0, 50), (0, 400, 0, 200), 30) == pytest.approx(1, abs=0.02)
