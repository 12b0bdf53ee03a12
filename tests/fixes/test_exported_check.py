"""An exported test must not pass or skip for a broken agent."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest

import car_core as car
from car_core.fixes.check_runner import InconclusiveCheckError
from car_core.scenarios import samples
from tests.comparison.agents import FAILED_RUN, FIRM_PROMPT, REFUND_HARNESS, REFUNDED_RUN

V1_FILE = Path(__file__).parent.parent / "fixtures" / "v1_extended" / "exported_test.py.txt"


def raise_error(run):
    raise RuntimeError("The database is down.")


def run_first_test(path, harness):
    test_agent = runpy.run_path(str(path))["test_agent"]
    test_agent.__globals__["HARNESS"] = harness
    try:
        test_agent(0)
    except pytest.skip.Exception:
        pytest.fail("The exported test was skipped.")


@pytest.fixture
def exported_file(tmp_path):
    runs, fix = [FAILED_RUN, REFUNDED_RUN], car.Variant(add_to_prompt=FIRM_PROMPT)
    result = car.try_fix(runs, REFUND_HARNESS, fix, rollouts=40)
    return car.export_pytest(result, runs, tmp_path / "test_fix.py", "agent.toml")


def test_inconclusive_rollouts_fail_the_test(exported_file):
    with pytest.raises(InconclusiveCheckError, match="RuntimeError"):
        run_first_test(exported_file, replace(REFUND_HARNESS, outcome=raise_error))


def test_inconclusive_rollouts_fail_a_file_of_format_version_1():
    with pytest.raises(InconclusiveCheckError, match="RuntimeError"):
        run_first_test(V1_FILE, replace(samples()[0].harness, outcome=raise_error))


def test_rules_that_pass_the_recorded_failure_fail_the_test(exported_file):
    lenient_rules = car.Rules([car.Rule(answer_contains="Done")])
    with pytest.raises(car.InputError, match="pass the recorded failure"):
        run_first_test(exported_file, replace(REFUND_HARNESS, outcome=lenient_rules))
