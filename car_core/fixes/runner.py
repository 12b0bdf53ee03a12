"""Test fixes against the unchanged agent, on runs that failed and on runs that passed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from car_core.comparison.configurations import Baseline, resolve_task_harness
from car_core.comparison.variants import Variant, as_storable_variant
from car_core.errors import InputError
from car_core.fixes.application import Fix, FixArms, build_fix_arms, get_fix_title
from car_core.fixes.results import Example, FixResult, RunTrial, Start, Trial
from car_core.fixes.selection import get_write_tools
from car_core.harness import Harness
from car_core.models import Model
from car_core.rollout import CostEstimate, Plan
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import RolloutBatch, RolloutRequest, estimate_total_cost
from car_core.runtime.session import Session
from car_core.trace import Trace


def build_arms(
    session: Session, runs: Sequence[Trace], harness: Baseline, fixes: Sequence[Fix]
) -> list[list[FixArms | None]]:
    if not fixes:
        raise InputError("There is no fix to test. Give an intervention or a variant.")
    for fix in fixes:
        get_fix_title(fix)
        if isinstance(fix, Variant):
            fix.check(resolve_task_harness(runs[0], harness, harness), runs)
    controls = [Replayer(run, resolve_task_harness(run, harness, harness), session) for run in runs]
    pairs = list(zip(runs, controls, strict=True))
    return [[build_fix_arms(fix, *pair, controls[0]) for pair in pairs] for fix in fixes]


def estimate_fixes_cost(
    runs: Sequence[Trace], harness: Baseline, fixes: Sequence[Fix], rollouts: int, confirm: bool
) -> CostEstimate:
    """Return an upper cost estimate. Fixes share controls, and at most one is confirmed."""
    arms_by_run = [list(filter(None, arms)) for arms in build_arms(Session(), runs, harness, fixes)]
    rounds = [arms_by_run, arms_by_run[:1] if confirm or len(fixes) > 1 else []]
    work = []
    for trials in rounds:
        all_arms = list(chain.from_iterable(trials))
        controls = {(arms.control, arms.control_plan.start_step) for arms in all_arms}
        work += [(replayer, start_step, 2 * rollouts) for replayer, start_step in controls]
        work += [(arms.fixed, arms.fixed_plan.start_step, rollouts) for arms in all_arms]
    return estimate_total_cost(work)


async def try_fixes(
    session: Session,
    runs: Sequence[Trace],
    harness: Baseline,
    fixes: Sequence[Fix],
    rollouts: int,
    seed: int = 0,
    *,
    confirm: bool = False,
) -> FixResult:
    """Test `fixes` on `runs`. An intervention is assumed to be made for the first run.

    The best of several fixes is retested on new rollouts. `confirm` also retests a single fix, for
    when it was selected after trying others.
    """
    if rollouts < 1:
        raise InputError(f"`rollouts` must be at least 1, got {rollouts}.")
    arms_by_run = build_arms(session, runs, harness, fixes)
    had_passed = [
        await _check_recording_passed(run, resolve_task_harness(run, harness, harness), session)
        for run in runs
    ]
    if all(had_passed):
        raise InputError(
            "Every one of these runs passed, so there is nothing to fix. Add a failure."
        )

    def create_round(name: str, fix_indices: Iterable[int]) -> _TrialRound:
        candidates = [(fixes[n], arms_by_run[n]) for n in fix_indices]
        return _TrialRound(session, runs, had_passed, candidates, rollouts, f"fix/{seed}/{name}")

    def build_result(
        trials: tuple[Trial, ...], second_round: _TrialRound | None = None
    ) -> FixResult:
        calls_needed = (second_round or first_round).batch.calls_needed
        return FixResult(
            trials,
            second_round.build_trials()[0] if second_round else None,
            session.spend,
            calls_needed,
        )

    first_round = create_round("first", range(len(fixes)))
    await first_round.batch.run(
        lambda: build_result(first_round.build_trials()), "Testing against the control"
    )
    first_result = build_result(first_round.build_trials())
    is_promising = first_result.best.helps and first_result.best.verdict != "breaks"
    if first_result.partial or not is_promising or not (confirm or len(fixes) > 1):
        return first_result
    second_round = create_round(
        f"confirm/{first_result.best.fix}", [first_result.trials.index(first_result.best)]
    )
    await second_round.batch.run(
        lambda: build_result(first_result.trials, second_round), "Confirming the best fix"
    )
    return build_result(first_result.trials, second_round)


async def _check_recording_passed(run: Trace, harness: Harness, session: Session) -> bool:
    """Return whether `run` passed, preferring the harness's rule to the log if it is free."""
    if run.steps and (run.passed is None or callable(harness.scorer)):
        passed = (await Replayer(run, harness, session).score_recording()).passed
        return bool(run.passed if passed is None else passed)
    return bool(run.passed)


@dataclass(frozen=True)
class _ArmRequests:
    control: list[RolloutRequest]
    second_control: list[RolloutRequest]
    fixed: list[RolloutRequest]


class _TrialRound:
    """One round of trials. It has its own seeds, so it reuses no rollout that suggested the fix."""

    def __init__(
        self,
        session: Session,
        runs: Sequence[Trace],
        had_passed: Sequence[bool],
        candidates: Sequence[tuple[Fix, Sequence[FixArms | None]]],
        rollouts: int,
        seed: str,
    ) -> None:
        self.batch, self._runs, self._had_passed = RolloutBatch(session), runs, had_passed
        requests_by_arm: dict[tuple[Replayer, str, str], list[RolloutRequest]] = {}

        def get_arm_requests(replayer: Replayer, plan: Plan, name: str) -> list[RolloutRequest]:
            if (key := (replayer, plan.key, name)) not in requests_by_arm:
                add = self.batch.add_request
                requests_by_arm[key] = [
                    add(replayer, plan, n, f"{seed}/{name}") for n in range(rollouts)
                ]
            return requests_by_arm[key]

        def build_requests(arms: FixArms, fix_index: int) -> _ArmRequests:
            control, second_control = (
                get_arm_requests(arms.control, arms.control_plan, n) for n in ("control", "again")
            )
            return _ArmRequests(
                control,
                second_control,
                get_arm_requests(arms.fixed, arms.fixed_plan, f"fixed/{fix_index}"),
            )

        self._candidates = [
            (fix, [build_requests(arms, fix_index) if arms else None for arms in arms_by_run])
            for fix_index, (fix, arms_by_run) in enumerate(candidates)
        ]

    def build_trials(self) -> tuple[Trial, ...]:
        return tuple(self._build_trial(*candidate) for candidate in self._candidates)

    def _build_trial(self, fix: Fix, arms_by_run: Sequence[_ArmRequests | None]) -> Trial:
        entries = list(zip(self._runs, self._had_passed, arms_by_run, strict=True))
        applied_requests = [requests for requests in arms_by_run if requests]
        fixed = [request for requests in applied_requests for request in requests.fixed]
        controls = [
            request
            for requests in applied_requests
            for request in requests.control + requests.second_control
        ]
        policy = fixed[0].plan.policy
        return Trial(
            get_fix_title(fix),
            tuple(
                _build_run_trial(run, has_passed, requests)
                for run, has_passed, requests in entries
                if requests
            ),
            tuple(run.title for run, _, requests in entries if not requests),
            as_storable_variant(fix),
            isinstance(fix, Harness) or not (policy is None or isinstance(policy, Model)),
            any(map(_has_write_call, controls)) and not any(map(_has_write_call, fixed)),
            sum(request.rollout is None for request in controls + fixed),
            RolloutBatch.build_provenance(controls + fixed),
            tuple(run.id for run, _, requests in entries if not requests),
            sum(
                run.passed is (not has_passed) for run, has_passed, requests in entries if requests
            ),
        )


def _has_write_call(request: RolloutRequest) -> bool:
    sampled_messages = request.rollout.messages if request.rollout else []
    return bool(get_write_tools(sampled_messages, request.replayer.harness))


def _build_run_trial(run: Trace, had_passed: bool, requests: _ArmRequests) -> RunTrial:
    arms = requests.control, requests.second_control, requests.fixed
    control, second_control, fixed = (tuple(request.passed for request in arm) for arm in arms)
    start = Start.from_plan(requests.fixed[0].plan)
    trial = RunTrial(run.id, run.title, had_passed, control, second_control, fixed, start)
    expected_outcomes = (True, False) if trial.drop > 0 else (False, True)
    for pair in zip(requests.control, requests.fixed, strict=True):
        if (pair[0].passed, pair[1].passed) == expected_outcomes:
            a, b = (t.replayer.build_transcript(t.plan, t.rollout) for t in pair if t.rollout)
            example = Example(a.messages, b.messages, expected_outcomes[1], (a.opening, b.opening))
            return replace(trial, example=example)
    return trial
