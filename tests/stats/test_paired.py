"""Tests of the paired comparison and its interval."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from car_core.stats.exact import compute_mcnemar_p_value
from car_core.stats.paired import (
    compare_differences,
    compare_tasks,
    compute_sign_flip_p_value,
)

quick = settings(max_examples=80, derandomize=True, deadline=None)
twelfths = st.integers(-12, 12).map(lambda n: n / 12)


def test_published_counts_for_two_harnesses():
    result = compare_differences([-1] * 75 + [1] * 59 + [0] * 436)
    assert result.difference == pytest.approx(-0.02807, abs=1e-5)
    assert result.disagreement == pytest.approx(0.2351, abs=1e-4)
    assert result.interval == pytest.approx((-0.068, 0.011), abs=0.005)
    assert result.p_value == compute_mcnemar_p_value(75, 59) == pytest.approx(0.1949, abs=1e-4)
    assert (result.favour_a, result.favour_b, result.significant) == (75, 59, False)


def test_published_counts_for_the_requester_claim():
    result = compare_differences([-1] * 17 + [0] * 26)
    assert result.interval == pytest.approx((-0.535, -0.256), abs=0.025)
    assert str(result).startswith("-40 points")


def test_repeats_are_averaged_and_unpaired_tasks_counted():
    result = compare_tasks({"x": [1, 0], "y": [1], "z": []}, {"x": [1, 1, 1], "z": [1], "w": [0]})
    assert (result.differences, result.unpaired) == ((0.5,), 3)


def test_no_tasks_give_no_number():
    result = compare_tasks({}, {})
    assert (result.difference, result.interval, str(result)) == (None, (-1, 1), "n/a")


def test_identical_results_do_not_claim_equality():
    low, high = compare_differences([0] * 20).interval
    assert low < -0.1 < 0.1 < high


@quick
@given(st.lists(twelfths, min_size=1, max_size=9))
def test_p_value_equals_enumeration(differences):
    sums = [
        sum(sign * d for sign, d in zip(signs, differences, strict=True))
        for signs in itertools.product((1, -1), repeat=len(differences))
    ]
    extreme_count = sum(abs(total) >= abs(sum(differences)) - 1e-9 for total in sums)
    assert compute_sign_flip_p_value(differences) == pytest.approx(extreme_count / len(sums))


@quick
@given(
    st.lists(st.one_of(twelfths, st.floats(0, 1)), min_size=1, max_size=40),
    st.sampled_from([0.9, 0.95, 0.99]),
)
def test_interval_agrees_with_the_test(differences, level):
    result = compare_differences(differences, level)
    low, high = result.interval
    assert -1 <= low <= result.difference <= high <= 1
    assert result.significant == (not low <= 0 <= high)


def test_a_significant_interval_is_not_printed_as_reaching_zero():
    result = compare_differences([0.01] * 6)
    assert result.significant
    assert str(result).startswith("+1 points (+0.09 to ")


def test_ten_thousand_scores_match_the_normal_limit():
    rng = random.Random(0)
    noise = [rng.uniform(-0.9, 0.9) for _ in range(5000)]
    differences = [sign * d + 0.0102 for d in noise for sign in (1, -1)]
    assert compute_sign_flip_p_value(differences) == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize("tasks", [5, 20, 100])
@pytest.mark.parametrize(("rate_a", "rate_b"), [(0.5, 0.5), (0.3, 0.7), (0.9, 0.95), (0.05, 0.9)])
def test_interval_covers_the_truth(tasks, rate_a, rate_b):
    rng, covered_count = random.Random(tasks), 0
    for _ in range(500):
        differences = [(rng.random() < rate_b) - (rng.random() < rate_a) for _ in range(tasks)]
        low, high = compare_differences(differences).interval
        covered_count += low <= rate_b - rate_a <= high
    assert covered_count / 500 >= (0.95 if rate_a == rate_b else 0.92)
