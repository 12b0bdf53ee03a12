"""Run many rollouts of one intervention, optionally with a control arm, and aggregate them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from car_core.errors import InputError
from car_core.models import compute_fingerprint
from car_core.rollout.cost_estimate import CostEstimate, estimate_cost
from car_core.rollout.interventions import Intervention, InterventionKind
from car_core.rollout.plan import (
    FORCED,
    IDENTICAL,
    REWORDED,
    Plan,
    Rollout,
    build_rollout_trace,
    compute_outcome_rate,
    get_message_prefix,
)
from car_core.rollout.provenance import ActionMatch, Provenance, compute_action_matches
from car_core.rollout.replayer import Replayer, Seed
from car_core.rollout.scheduler import (
    MAX_ROLLOUTS,
    RolloutRequest,
    RolloutScheduler,
    list_started_results,
)
from car_core.runtime.budget import UsageTotals
from car_core.stats.proportions import Interval, Rate, compute_difference_interval
from car_core.trace import Message, Trace, compute_action_key, compute_hash, describe_action

RECORDING_PASSES = "The outcome rule passes the recorded run, so there is no failure to rescue."


@dataclass(frozen=True)
class Alternative:
    """Rollouts whose first sampled turn made the same tool calls.

    Text-only turns are grouped by the tools called next, or else by outcome.
    """

    rollouts: list[Rollout]

    @property
    def action(self) -> str:
        turns = _get_sampled_turns(self.rollouts[0])
        if not turns or turns[0].get("tool_calls"):
            return describe_action(turns[0], 110) if turns else "(no further turn)"
        if next_tools := " + ".join(_get_next_tool_names(turns)):
            return f"A reply, then {next_tools}: {describe_action(turns[0], 110)}"
        return describe_action(turns[0], 110)

    @property
    def as_recorded(self) -> bool:
        for rollout in self.rollouts:
            match = rollout.matches.lstrip(FORCED)[:1]
            if match == IDENTICAL or (
                match == REWORDED and compute_action_key(_get_sampled_turns(rollout)[0])
            ):
                return True
        return False

    @property
    def failure(self) -> Rate:
        return compute_outcome_rate(self.rollouts, False, sequential=False)


@dataclass(frozen=True)
class Arm:
    """The rollouts of one plan, in launch order."""

    rollouts: list[Rollout] = field(default_factory=list)
    running: int = 0
    sequential: bool = False
    context: list[Message] | None = None
    """The messages before the rollouts' first step, or None if they are the recorded prefix."""

    @property
    def failure(self) -> Rate:
        return compute_outcome_rate(self.rollouts, False, self.running, sequential=self.sequential)

    @property
    def labels(self) -> dict[tuple[str, bool], Rate]:
        """The rate of each outcome, keyed by (name, passed)."""
        counts = Counter((r.outcome.name, r.outcome.passed) for r in self.rollouts if r.outcome)
        return {label: self.compute_rate(count) for label, count in counts.most_common()}

    def compute_rate(self, count: int) -> Rate:
        failure = self.failure
        return Rate(count, failure.trials, failure.unknown, self.sequential)

    def transcript(self, trace: Trace, rollout: Rollout) -> Trace:
        """Return `rollout` with its prefix as a complete trace. `trace` is the recording."""
        prefix = get_message_prefix(trace, rollout.keep) if self.context is None else self.context
        return build_rollout_trace(trace, prefix + rollout.messages, rollout.outcome)

    def alternatives(self) -> list[Alternative]:
        """Group the rollouts by their first sampled action, largest group first."""
        groups: dict[object, list[Rollout]] = defaultdict(list)
        for rollout in self.rollouts:
            if rollout.status != "cut_off":
                groups[_get_grouping_key(rollout)].append(rollout)
        return [Alternative(group) for group in sorted(groups.values(), key=len, reverse=True)]


def _get_sampled_turns(rollout: Rollout) -> list[Message]:
    return rollout.turns[len(rollout.matches) - len(rollout.matches.lstrip(FORCED)) :]


def _get_next_tool_names(turns: list[Message]) -> tuple[str, ...]:
    calls = next((turn["tool_calls"] for turn in turns if turn.get("tool_calls")), ())
    return tuple(call["function"]["name"] for call in calls)


def _get_grouping_key(rollout: Rollout) -> object:
    """Return the key that groups `rollout` into an `Alternative`.

    Text differs between samples, so a text-only turn is keyed by the next tool calls or the
    outcome.
    """
    turns = _get_sampled_turns(rollout)
    if not turns:
        return None
    return compute_action_key(turns[0]) or (
        _get_next_tool_names(turns) or (rollout.outcome and rollout.outcome.name),
    )


@dataclass(frozen=True)
class Experiment:
    key: str
    """Identifies the intervention and seed. It does not depend on the number of rollouts."""
    kind: InterventionKind
    step: int
    description: str
    requested: int
    arm: Arm
    control: Arm | None = None
    action_match: list[ActionMatch] = field(default_factory=list)
    spend: UsageTotals = field(default_factory=UsageTotals)
    provenance: Provenance = field(default_factory=Provenance)
    partial: bool = False
    """It is still running, was stopped, or ran out of budget."""
    calls_needed: int = 0
    """The estimated number of model calls needed to finish."""
    notes: list[str] = field(default_factory=list)

    @property
    def rollouts(self) -> list[Rollout]:
        return self.arm.rollouts

    @property
    def p_fail(self) -> float | None:
        """The failure rate among rollouts with an outcome, or None if there are none."""
        return self.arm.failure.value

    @property
    def interval(self) -> Interval:
        return self.arm.failure.interval

    @property
    def inconclusive(self) -> int:
        return sum(rollout.status == "inconclusive" for rollout in self.rollouts)

    @property
    def calls(self) -> int:
        return self.spend.calls

    @property
    def distribution(self) -> dict[str, Rate]:
        return {name: rate for (name, _), rate in self.arm.labels.items()}

    @property
    def effect(self) -> Interval | None:
        """The interval of the failure rate minus the control's, or None without a control."""
        return (
            compute_difference_interval(self.control.failure, self.arm.failure)
            if self.control
            else None
        )

    @property
    def sentence(self) -> str:
        failure = self.arm.failure
        if failure.value is None:
            return "No rollout has an outcome yet." if self.partial else "No rollout could finish."
        if self.control is None or self.effect is None or not self.control.failure.trials:
            return f"{failure} of {failure.trials} rollouts fail."
        low, high = self.effect
        verdict = "No clear difference"
        if high < 0 or low > 0:
            verdict = "This helps" if high < 0 else "This makes it worse"
        return f"{verdict}: {failure} fail, against {self.control.failure} unchanged."

    @property
    def remarks(self) -> list[str]:
        """Caveats to display with `sentence`."""
        remarks = self.notes + self.provenance.problem_sentences
        if self.partial:
            remarks.append(
                f"Partial result: finishing takes about {self.calls_needed:,} more calls."
            )
        return remarks

    def __repr__(self) -> str:
        return f"<Experiment: {self.description}. {self.sentence}>"


def compute_experiment_key(replayer: Replayer, intervention: Intervention, seed: Seed = 0) -> str:
    plan = intervention.build_plan(replayer.trace, replayer.context.policy)
    return compute_hash(plan.key, plan.policy and compute_fingerprint(plan.policy), seed)


def estimate_experiment_cost(
    replayer: Replayer, intervention: Intervention, rollouts: int, control: bool
) -> CostEstimate:
    """Price each arm with the model that it uses."""
    policy = intervention.build_plan(replayer.trace, replayer.context.policy).policy
    arm_calls = estimate_experiment_calls(replayer, intervention, rollouts, False)
    estimate = estimate_cost(replayer.context, arm_calls, intervention.step, policy)
    if control:
        total_calls = estimate_experiment_calls(replayer, intervention, rollouts, True)
        estimate += replayer.estimate_cost(total_calls - arm_calls, intervention.step)
    return estimate


def estimate_experiment_calls(
    replayer: Replayer, intervention: Intervention, rollouts: int, control: bool
) -> int:
    first_sampled_step = intervention.step
    if intervention.kind in ("action", "observation"):
        first_sampled_step += 1
    calls_per_rollout = max(1, replayer.estimate_calls_per_rollout(first_sampled_step))
    if control:
        calls_per_rollout += replayer.estimate_calls_per_rollout(intervention.control.start_step)
    return rollouts * calls_per_rollout


async def run_experiment(
    replayer: Replayer,
    intervention: Intervention,
    rollouts: int,
    seed: Seed = 0,
    *,
    control: bool = False,
    sequential: bool = False,
) -> Experiment:
    """Run `rollouts` rollouts of `intervention`, and as many of its control if `control` is set.

    Set `sequential` if `rollouts` was chosen after seeing earlier results, as when extending a run.
    """
    if not 1 <= rollouts <= MAX_ROLLOUTS:
        raise InputError(f"rollouts must be between 1 and {MAX_ROLLOUTS:,}, got {rollouts}.")
    session, trace = replayer.session, replayer.trace
    plans = [intervention.build_plan(trace, replayer.context.policy)]
    if control:
        plans.append(intervention.control)
    key = compute_experiment_key(replayer, intervention, seed)
    notes = await check_recording_fails(replayer)
    requests_by_arm: list[list[RolloutRequest]] = [[] for _ in plans]

    def iter_requests() -> Iterator[RolloutRequest]:
        for index in range(rollouts):
            for plan, requests in zip(plans, requests_by_arm, strict=True):
                requests.append(RolloutRequest(replayer, plan, index, seed))
                yield requests[-1]

    def build_result() -> Experiment:
        launched_by_arm = list(map(list_started_results, requests_by_arm))
        finished_by_arm = [[r for r in arm if r is not None] for arm in launched_by_arm]
        missing_count = rollouts - min(
            sum(r.status != "cut_off" for r in arm) for arm in finished_by_arm
        )
        arms = [
            Arm(
                finished,
                len(arm) - len(finished),
                sequential or missing_count > 0,
                _get_modified_context(replayer, plan),
            )
            for plan, arm, finished in zip(plans, launched_by_arm, finished_by_arm, strict=True)
        ]
        unmodified_arms = (
            finished_by_arm if intervention.kind == "resample" else finished_by_arm[1:]
        )
        return Experiment(
            key,
            intervention.kind,
            intervention.step,
            intervention.description,
            rollouts,
            arms[0],
            arms[1] if control else None,
            compute_action_matches(trace, (rollout for arm in unmodified_arms for rollout in arm)),
            session.spend,
            replayer.build_provenance(
                [rollout for arm in finished_by_arm for rollout in arm], plans[0].policy
            ),
            missing_count > 0,
            estimate_experiment_calls(replayer, intervention, missing_count, control),
            notes + _check_rollouts_vary(intervention, finished_by_arm[0]),
        )

    finished_count = 0
    async for _ in RolloutScheduler(session).iter_completed(iter_requests()):
        finished_count += 1
        session.report_progress(build_result, finished_count / (rollouts * len(plans)))
    return build_result()


def _get_modified_context(replayer: Replayer, plan: Plan) -> list[Message] | None:
    if plan.context is None and replayer.harness.system_prompt is None:
        return None
    return list(
        get_message_prefix(replayer.trace, plan.start_step)
        if plan.context is None
        else plan.context
    )


async def check_recording_fails(replayer: Replayer) -> list[str]:
    """Return a warning if the recording passes. Skipped for a judge, which costs a model call."""
    if callable(replayer.harness.scorer) and (await replayer.score_recording()).passed:
        return [RECORDING_PASSES]
    return []


def _check_rollouts_vary(intervention: Intervention, rollouts: list[Rollout]) -> list[str]:
    """Return a warning if ten or more resampled `rollouts` all have the same actions."""
    rollouts = [rollout for rollout in rollouts if rollout.status == "completed"]
    if intervention.kind != "resample" or len(rollouts) < 10:
        return []
    first_actions = list(map(describe_action, rollouts[0].turns))
    if any(list(map(describe_action, rollout.turns)) != first_actions for rollout in rollouts):
        return []
    return [
        "Every redraw was the same. If the model runs at temperature 0, try a higher one "
        "with a model change; that is a changed policy."
    ]
