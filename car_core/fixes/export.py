"""Export a tested fix as a pytest file."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from car_core.comparison.variants import Variant
from car_core.errors import InputError, format_validation_error
from car_core.fixes.results import FixResult, RunTrial, Start
from car_core.harness.writes import list_task_trials
from car_core.stats.proportions import Rate
from car_core.trace import Trace, to_json
from car_core.trace.native import from_record, to_record
from car_core.trace.redaction import Redactor

DEFAULT_FALSE_ALARM_RATE = 0.01
TARGET_MISS_RATE = 0.01
MAX_CHECK_ROLLOUTS = 200
_GUARD_REPEATS = 10


@dataclass(frozen=True)
class Check:
    """One test: replay each of `runs` `repeats` times, and require `needed` passes in total."""

    name: str
    runs: tuple[int, ...]
    repeats: int
    needed: int
    assumed: float
    """The fixed agent's pass rate that the false-alarm rate assumes."""


@dataclass(frozen=True)
class Suite:
    """The data embedded in an exported pytest file."""

    fix: str
    checks: tuple[Check, ...]
    starts: tuple[Start, ...]
    runs: tuple[dict[str, Any], ...]
    """One for each of `starts`, followed by any that only the outcome rule reads."""
    variant: Variant | None = None
    is_code: bool = False
    miss: float = 1.0
    """An upper bound on the probability that the first check passes without the fix."""

    @classmethod
    def parse(cls, text: str) -> Suite:
        from pydantic import TypeAdapter, ValidationError

        try:
            return TypeAdapter(cls).validate_json(text)
        except ValidationError as error:
            raise InputError(
                f"The test's data is damaged ({format_validation_error(error)}). Export it again."
            ) from None

    @property
    def traces(self) -> list[Trace]:
        runs: list[Trace] = []
        runs += [replace(from_record(record), siblings=lambda: runs) for record in self.runs]
        return runs


def build_suite(
    result: FixResult,
    runs: Sequence[Trace],
    false_alarm: float = DEFAULT_FALSE_ALARM_RATE,
    mask: bool = True,
) -> Suite:
    """Build the suite.

    Half of `false_alarm` goes to the failed runs; the passed runs share the rest.
    """
    trial = result.final
    if not 0 < false_alarm < 0.5:
        raise InputError(f"The false-alarm rate must be between 0 and 0.5, got {false_alarm}.")
    if result.verdict not in ("works", "unguarded") or result.partial:
        raise InputError("Only a fix that was shown to help can be exported. Test it to the end.")
    by_id = {run.id: run for run in runs}
    if missing_titles := [run.title for run in trial.runs if run.run_id not in by_id]:
        raise InputError(f"The fix was tested on “{missing_titles[0]}” too. Pass the same runs.")
    failure_check, miss_rate = _build_failure_check(trial.runs, false_alarm / 2)
    guards = []
    for run_index, run in enumerate(trial.runs):
        if not run.had_passed:
            continue
        low = run.fixed_rate.interval[0]
        alpha = false_alarm / 2 / max(trial.on_passed.runs, 1)
        for repeats in (_GUARD_REPEATS, 2 * _GUARD_REPEATS, 4 * _GUARD_REPEATS):
            if required_passes := _compute_required_passes(repeats, low, alpha):
                name = f"still passes: run {run_index}"  # a title can quote a customer
                guards.append(Check(name, (run_index,), repeats, required_passes, low))
                break
    tested_runs = [by_id[run.run_id] for run in trial.runs]
    # The reference rule also accepts the writes of a task's passing trials.
    other_trials = (other for run in tested_runs for other in list_task_trials(run))
    embedded_runs = {run.id: run for run in (*tested_runs, *other_trials)}
    suite = Suite(
        trial.fix,
        (failure_check, *guards),
        tuple(run.start for run in trial.runs),
        tuple(to_record(run) for run in embedded_runs.values()),
        trial.variant,
        trial.is_code,
        miss_rate,
    )
    return Redactor(suite, mask=mask).redact(suite)


def _build_failure_check(runs: Sequence[RunTrial], alpha: float) -> tuple[Check, float]:
    """Return the check with the fewest repeats that detects the fix, and its miss rate.

    Each pass rate is taken at the unfavourable end of its interval. Runs differ in difficulty, so
    their total varies less than the binomial used here (Hoeffding, 1956).
    """
    from scipy.special import bdtrc

    failed_runs = {run_index: run for run_index, run in enumerate(runs) if not run.had_passed}
    low = Rate.from_outcomes(
        [result for run in failed_runs.values() for result in run.fixed]
    ).interval[0]
    high = Rate.from_outcomes(
        [r for run in failed_runs.values() for r in run.control + run.again]
    ).interval[1]
    for repeats in range(1, max(MAX_CHECK_ROLLOUTS // len(failed_runs), 1) + 1):
        total = repeats * len(failed_runs)
        required_passes = _compute_required_passes(total, low, alpha)
        miss_rate = float(bdtrc(required_passes - 1, total, high))
        if miss_rate <= TARGET_MISS_RATE:
            break
    if miss_rate > 0.5:
        raise InputError(
            "The fix's gain is measured too loosely for a test that fails without it. "
            "Test the fix with more rollouts, then export."
        )
    return Check(
        "the failure is fixed", tuple(failed_runs), repeats, required_passes, low
    ), miss_rate


def _compute_required_passes(trials: int, probability: float, alpha: float) -> int:
    """Return the largest pass count that is not reached with probability at most `alpha`."""
    from scipy.special import bdtr

    return int((bdtr(range(trials), trials, probability) <= alpha).sum())


_TEMPLATE = '''\
"""Checks that an agent's failure stays fixed. Written by CAR Workbench.

It replays recorded runs with your harness, so it fails until the harness has the fix.

    pytest THIS_FILE                           the agent as it is
    CAR_APPLY_FIX=1 pytest THIS_FILE           with the fix applied for you
    CAR_HARNESS=other.toml pytest THIS_FILE    another harness; CAR_SEED gives fresh draws

False alarms: with the fix in place, at most {false_alarm} of sessions have a failing test.
Misses: without it, the first test passes at most {miss} of the time.
Both assume pass rates no less favourable than the ends of their measured 95% intervals.
A test also fails if too many of its rollouts are inconclusive, for example during an outage.
One session draws {rollouts} rollouts. The recorded conversations are at the end of this file.
{masking}
"""

import os

import pytest

from car_core.api.comparison import replay_check

# The fix: {fix}
HARNESS = os.environ.get("CAR_HARNESS", {harness})
CHECKS = [
{checks}]


@pytest.mark.parametrize("check", range(len(CHECKS)), ids=CHECKS)
def test_agent(check):
    passes, needed = replay_check(
        SUITE,
        check,
        HARNESS,
        apply_fix=os.environ.get("CAR_APPLY_FIX") == "1",
        seed=int(os.environ.get("CAR_SEED", "0")),
    )
    assert passes.hits >= needed, f"{{passes.hits}} of {{passes.trials}} passed; {{needed}} must"


SUITE = r"""
{suite}
"""
'''


def generate_pytest_source(
    result: FixResult,
    runs: Sequence[Trace],
    harness: str | None,
    false_alarm: float = DEFAULT_FALSE_ALARM_RATE,
    mask: bool = True,
) -> str:
    """Return the pytest file's source. `harness` is a path, or None for the sample's harness."""
    suite = build_suite(result, runs, false_alarm, mask)
    return _TEMPLATE.format(
        false_alarm=f"{false_alarm * 100:g}%",
        miss=f"{max(math.ceil(suite.miss * 100), 1)}%",
        rollouts=sum(check.repeats * len(check.runs) for check in suite.checks),
        masking="Credentials, e-mail addresses and card numbers "
        f"are {'' if mask else 'NOT '}masked.",
        fix=repr(suite.fix),
        harness=repr(harness),
        checks="".join(f"    {check.name!r},\n" for check in suite.checks),
        # JSON never has three bare quotes in a row, so no text can end the string early.
        suite=json.dumps(json.loads(to_json(suite)), indent=1),
    )
