import itertools
import random

import pytest
from scipy.stats import fisher_exact

from car_core.stats.exact import PassCounts, compute_fisher_p_value, compute_stratified_p_value


@pytest.mark.parametrize("counts", [(13, 22, 4, 20), (0, 3, 0, 3), (2, 2, 5, 5), (1, 9, 7, 8)])
def test_one_stratum_gives_fishers_p_value(counts):
    passes_a, runs_a, passes_b, runs_b = counts
    table = [[passes_a, runs_a - passes_a], [passes_b, runs_b - passes_b]]
    expected = pytest.approx(fisher_exact(table, "greater").pvalue)
    assert compute_fisher_p_value(*counts) == expected
    assert compute_stratified_p_value([PassCounts(*counts)]) == expected


@pytest.mark.parametrize("seed", range(20))
def test_the_stratified_p_value_matches_enumeration(seed):
    rng = random.Random(seed)
    tasks = [
        [[rng.random() < rate for _ in range(rng.randint(1, 3))] for rate in (0.7, 0.4)]
        for _ in range(3)
    ]
    totals_by_task = [list(map(sum, itertools.combinations(a + b, len(b)))) for a, b in tasks]
    totals = list(map(sum, itertools.product(*totals_by_task)))
    observed_total = sum(sum(b) for _, b in tasks)
    expected = sum(total <= observed_total for total in totals) / len(totals)
    strata = [PassCounts(sum(a), len(a), sum(b), len(b)) for a, b in tasks]
    assert compute_stratified_p_value(strata) == pytest.approx(expected)
