"""Preconditions of attribution: the run failed, and the model can reproduce the failure."""

import itertools
from collections.abc import Callable

from car_core.attribution.costs import get_reproduction_attempts
from car_core.attribution.sampler import RolloutSampler
from car_core.errors import InputError
from car_core.harness import Judge, Rules
from car_core.rollout import Plan, Rollout, compute_outcome_rate
from car_core.rollout.plan import FORCED, IDENTICAL, REWORDED
from car_core.stats.proportions import Rate

NO_VARIATION_NOTE = (
    "Every redraw was the same. If the model runs at temperature 0, give the harness a higher "
    "one; that is a changed policy."
)

_FUTILITY_WINDOW = 20
"""The search stops after this many consecutive rollouts without an outcome."""
_MIN_PASSES_WITHOUT_TOOLS = 2
"""This many passes without a recorded tool justify probing whether the model ever calls one."""
_FREE_SCORER_SAMPLE_SIZES = (5, 30, 200)
"""Cumulative rescorings of the recording per stage. The last stage runs only after a pass."""
_PAID_SCORER_SAMPLE_SIZES = (5, 12, 60)
"""Fewer for a judge or a slow scorer, where each rescoring costs a call or time."""
_PROBED_TOOL_STEPS = 6
"""The attempts to elicit a recorded tool are spread over this many final tool-calling steps."""
_MIN_IDENTICAL_ROLLOUTS = 8
"""Fewer identical rollouts could be coincidence, so the policy is not reported as deterministic."""


async def check_recording(sampler: RolloutSampler, on_rollout: Callable[[], None]) -> Rate:
    """Return the recording's pass rate when rescored. Raise InputError if it is above 50%."""
    scorer, plan = sampler.replayer.harness.scorer, Plan(sampler.step_count)
    is_free = (
        not isinstance(scorer, Judge) and not sampler.session.get_callback(scorer).is_concurrent
    )
    counts = (
        (1,)
        if isinstance(scorer, Rules)
        else _FREE_SCORER_SAMPLE_SIZES
        if is_free
        else _PAID_SCORER_SAMPLE_SIZES
    )
    rate = Rate()
    for stage, count in enumerate(counts):
        if stage == 2 and not rate.hits:
            break
        verdicts = await sampler.collect_rollouts(
            ((plan, index) for index in range(count)), on_rollout
        )
        rate = compute_outcome_rate(verdicts, True, sequential=False)
        _require_scored_rollout(verdicts)
        is_clear = rate.hits == rate.trials == count or stage == len(counts) - 1
        if is_clear and rate.hits > rate.trials / 2:
            raise InputError(
                "The outcome rule passes the recorded run, so there is no failure to explain. "
                "Pick a failed run, or change the rule so that it fails this one."
            )
    return rate


def _require_scored_rollout(verdicts: list[Rollout]) -> None:
    if verdicts and all(verdict.status == "inconclusive" for verdict in verdicts):
        raise InputError(f"The recorded run could not be scored. {verdicts[0].problem}")


def is_futile(rollouts: list[Rollout]) -> bool:
    """Return True if none of the latest `rollouts` has an outcome."""
    recent_rollouts = rollouts[-_FUTILITY_WINDOW:]
    return len(recent_rollouts) == _FUTILITY_WINDOW and all(
        rollout.passed is None for rollout in recent_rollouts
    )


def should_check_tool_use(sampler: RolloutSampler, rollouts: list[Rollout]) -> bool:
    """Return True if the model has called no recorded tool yet, and is a stand-in or has only
    passed without them.
    """
    if sampler.uses_recorded_tools or sampler.build_provenance([]).stand_in:
        return not sampler.uses_recorded_tools
    last_call = max((step.index for step in sampler.replayer.trace.steps if step.calls), default=-1)
    verdicts = [rollout.passed for rollout in rollouts if rollout.keep <= last_call]
    return verdicts.count(True) >= _MIN_PASSES_WITHOUT_TOOLS and False not in verdicts


async def check_recorded_tools_unused(
    sampler: RolloutSampler, on_rollout: Callable[[], None]
) -> bool:
    """Return True if no single-turn resample of a tool-calling step calls a recorded tool."""
    count = get_reproduction_attempts(sampler.replayer)
    tool_steps = [step.index for step in sampler.replayer.trace.steps if step.calls]
    attempt_steps = sorted(
        itertools.islice(itertools.cycle(tool_steps[-_PROBED_TOOL_STEPS:]), count), reverse=True
    )
    plans = (
        (Plan.create_single_turn(step), attempt_steps[:attempt_index].count(step))
        for attempt_index, step in enumerate(attempt_steps)
        if not sampler.uses_recorded_tools
    )
    sampled_count = sum(
        bool(rollout.matches) for rollout in await sampler.collect_rollouts(plans, on_rollout)
    )
    return sampled_count == count and not sampler.uses_recorded_tools


async def check_failure_reproduced(
    sampler: RolloutSampler, step: int, on_rollout: Callable[[], None]
) -> bool:
    """Return False if every attempt had an outcome and none made the mistake at `step` unforced."""

    accepted_match_codes = (
        IDENTICAL + REWORDED if sampler.replayer.trace.steps[step].calls else IDENTICAL
    )

    def has_unforced_failure() -> bool:
        return any(
            _is_unforced_failure(rollout, step, accepted_match_codes)
            for rollout in sampler.resampled_rollouts
        )

    count = get_reproduction_attempts(sampler.replayer)
    requests = itertools.takewhile(
        lambda _: not has_unforced_failure(), ((Plan(step), i) for i in range(count))
    )
    scored_count = sum(
        bool(rollout.outcome) for rollout in await sampler.collect_rollouts(requests, on_rollout)
    )
    return has_unforced_failure() or scored_count < count


def _is_unforced_failure(rollout: Rollout, step: int, accepted_match_codes: str) -> bool:
    if rollout.passed is not False or not rollout.keep <= step < rollout.length:
        return False
    return (
        FORCED not in rollout.matches
        or rollout.matches[step - rollout.keep] in accepted_match_codes
    )


def is_deterministic(sampler: RolloutSampler) -> bool:
    return not sampler.has_variation and sampler.repetition_count >= _MIN_IDENTICAL_ROLLOUTS


def build_outage_notes(rollouts: list[Rollout]) -> list[str]:
    problems = [rollout.problem for rollout in rollouts if rollout.status == "inconclusive"]
    if not problems:
        return []
    return [
        f"{len(problems)} of {len(rollouts)} rollouts were inconclusive. "
        f"{max(problems, key=problems.count)}"
    ]


def build_notes(sampler: RolloutSampler, rollouts: list[Rollout], baseline: Rate) -> list[str]:
    """Return the caveats of a rescue curve. `baseline` is the result of `check_recording`."""
    notes = build_outage_notes(rollouts)
    if baseline.hits:
        notes.append(
            f"Judged again, the unchanged recording passes {baseline}. "
            "Only rescue above that counts."
        )
    if sampler.replayer.harness.turns:
        notes.append("This harness cuts each rollout short, so earlier steps only seem to rescue.")
    return notes


def describe_unreproduced(step: int | None, attempt_count: int) -> str:
    """`step` is the one whose redraws never failed, or None if no recorded tool was called."""
    explanation = (
        f"In {attempt_count} tries it called none of the recorded tools."
        if step is None
        else f"No redraw of step {step} failed, in {attempt_count} tries."
    )
    return f"{explanation} Try the recorded model, or one more like it."
