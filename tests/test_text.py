"""Tests of English inflection."""

from car_core.text import format_count, inflect


def test_only_a_count_of_one_takes_the_singular():
    assert [format_count(n, "run") for n in (0, 1, 1200)] == ["0 runs", "1 run", "1,200 runs"]
    assert [inflect(n, "was", "were") for n in (1, 2)] == ["was", "were"]
