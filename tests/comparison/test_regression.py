"""The regression gate of `compare`."""

import random

import pytest

import car_core as car
from car_core.comparison.regression import run_paired_regression_test
from car_core.paths import SAMPLES_DIRECTORY
from car_core.stats.clustered import estimate_paired_difference
from tests.comparison.agents import make_runs


@pytest.fixture
def run_gate(cli, tmp_path):
    def run_command(before, after, *options):
        car.save(make_runs(before), tmp_path / "before.jsonl")
        car.save(make_runs(after), tmp_path / "after.jsonl")
        return cli("compare", tmp_path / "before.jsonl", tmp_path / "after.jsonl", *options)

    return run_command


def test_a_drop_on_five_tasks_exits_with_1(run_gate):
    result = run_gate([[True] * 10] * 5, [[False] * 10] * 5, "--json")
    assert result.code == 1
    assert (result.json["verdict"], result.json["regressed"]) == ("cannot tell yet", True)
    assert result.json["these_tasks"]["status"] == "worse"
    assert "after is worse than before on these tasks." in result.json["sentence"]
    assert "0 of 50 runs pass, against 50 of 50" in result.json["sentence"]


def test_tasks_that_the_new_file_lacks_do_not_pass_the_gate(run_gate):
    result = run_gate([True] * 30, [True] * 10, "--json")
    assert (result.code, result.json["missing_tasks"]) == (4, 20)
    assert "after has no run of 20 tasks of the baseline" in result.json["sentence"]
    assert "--allow-missing-tasks" in result.err
    assert run_gate([True] * 30, [True] * 10, "--allow-missing-tasks").code == 0
    assert run_gate([True] * 30, [False] * 10, "--allow-missing-tasks").code == 1
    assert run_gate([True] * 10 + [False] * 20, [True] * 10).code == 0
    assert run_gate([True] * 10, [True] * 30).code == 0


@pytest.mark.parametrize(
    ("before", "after", "exit_code"),
    [
        pytest.param([[False] * 10] * 5, [[True] * 10] * 5, 0, id="improvement"),
        pytest.param([[True] * 10] * 5, [[True] * 10] * 4 + [[True, False] * 5], 1, id="one task"),
        pytest.param(
            [[True] * 10] * 5, [[True] * 10] * 4 + [[True] * 9 + [None]], 0, id="one outage"
        ),
        pytest.param([[True] * 10] * 5, [[True] + [None] * 9] * 5, 4, id="mostly outages"),
        pytest.param([True] * 5, [False] * 5, 4, id="no pass in too few runs"),
        pytest.param(
            [[True] * 30, [False] * 2], [[True] * 2, [False] * 30], 0, id="unequal repeats"
        ),
    ],
)
def test_the_exit_code(run_gate, before, after, exit_code):
    assert run_gate(before, after).code == exit_code


def test_outages_do_not_pass_an_unpaired_gate(run_gate):
    assert run_gate([True] * 20, [True] + [None] * 19, "--pair-by=none").code == 4


@pytest.mark.parametrize(("task_count", "repeats"), [(2, 20), (5, 10), (30, 3)])
def test_equal_agents_fail_the_gate_at_most_5_percent_of_the_time(task_count, repeats):
    rng, false_alarm_count = random.Random(task_count), 0
    for _ in range(200):
        rates = [rng.betavariate(0.7, 0.7) for _ in range(task_count)]
        tasks = [[[rng.random() < p for _ in range(repeats)] for _ in "ab"] for p in rates]
        is_worse = run_paired_regression_test(tasks, 0.95).status == "worse"
        false_alarm_count += is_worse or estimate_paired_difference(tasks).sign < 0
    assert false_alarm_count <= 10


def test_a_misspelt_forbidden_tool_is_refused(cli):
    path = SAMPLES_DIRECTORY / "refund.jsonl"
    result = cli("compare", path, path, "--rule=not_called=issue_refnd")
    assert (result.code, "issue_refund" in result.err) == (2, True)
