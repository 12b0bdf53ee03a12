"""Tests of the confidence intervals for a proportion."""

import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from car_core.paths import APP_DIRECTORY
from car_core.stats.proportions import Rate, compute_confidence_sequence, compute_wilson_interval


@given(st.integers(0, 200), st.integers(1, 200))
def test_wilson_agrees_with_scipy(successes, failures):
    expected = binomtest(successes, successes + failures).proportion_ci(method="wilson")
    assert compute_wilson_interval(successes, successes + failures) == pytest.approx(
        expected, abs=1e-9
    )


@given(st.integers(0, 50), st.integers(0, 50), st.integers(0, 50), st.booleans())
def test_unknown_outcomes_widen_to_both_extremes(successes, failures, unknown, sequential):
    total = successes + failures + unknown
    low, high = Rate(successes, successes + failures, unknown, sequential).interval
    assert low == Rate(successes, total, 0, sequential).interval[0]
    assert high == Rate(successes + unknown, total, 0, sequential).interval[1]


@pytest.mark.parametrize("truth", [0.05, 0.3, 0.5])
def test_confidence_sequence_keeps_coverage_under_optional_stopping(truth):
    rng, noncoverage_count = random.Random(1), 0
    for _ in range(400):
        successes = 0
        for trials in range(1, 101):
            successes += rng.random() < truth
            low, high = compute_confidence_sequence(successes, trials)
            if not low <= truth <= high:
                noncoverage_count += 1
                break
    assert noncoverage_count / 400 <= 0.05


def test_printed_bounds_round_outward():
    assert str(Rate(1, 1000)) == "0% (0–1)"
    assert str(Rate()) == "n/a"


def test_the_first_page_does_not_import_scipy():
    script = (
        "import sys; from streamlit.testing.v1 import AppTest;"
        "app = AppTest.from_file('pages/investigate.py', default_timeout=120).run();"
        "print(len(app.exception), 'scipy' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=APP_DIRECTORY, text=True)
    assert output.split() == ["0", "False"]
