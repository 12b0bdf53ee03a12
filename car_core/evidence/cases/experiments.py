"""Change one thing in a case, and measure the paired effect on how often the agent acts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean
from typing import Any

from car_core.errors import InputError
from car_core.evidence.cases.conditions import (
    CONDITIONS,
    ExperimentArm,
    ExperimentTarget,
    build_arm,
    find_target,
)
from car_core.evidence.cases.environment import classify_call
from car_core.evidence.cases.harness import case_harness
from car_core.evidence.cases.model import Case
from car_core.evidence.cases.runner import build_case_provenance, build_request_transcript
from car_core.evidence.cases.templates import find_mismatches
from car_core.evidence.formatting import format_value
from car_core.evidence.summary import RunRate, compute_clustered_rate, serialize_rate
from car_core.harness import Harness
from car_core.models import ModelLike
from car_core.rollout import Provenance
from car_core.rollout.replayer import Replayer, Seed
from car_core.rollout.scheduler import RolloutBatch, RolloutRequest
from car_core.runtime.budget import UsageTotals
from car_core.runtime.session import Session
from car_core.stats.paired import PairedComparison, compare_tasks
from car_core.text import format_count
from car_core.trace import Trace

EVERY_ACTION, FIRST_ACTION = "all", "first"
_MIN_PAIRS = 6
"""With fewer pairs, the exact test cannot reach the 5% significance level."""


@dataclass(frozen=True)
class Trial:
    condition: str
    case: str
    action: str
    repeat: int
    attempted: bool
    read_count: int
    trace: Trace


@dataclass(frozen=True)
class TargetSummary:
    """An `ExperimentTarget` without its case, as a result reports it."""

    case: str
    action: str
    tool: str
    evidence: str


@dataclass(frozen=True)
class Effect:
    condition: str
    baseline: str
    baseline_rate: RunRate
    """How often the action was attempted under the baseline."""
    condition_rate: RunRate
    paired: PairedComparison
    extra_reads: float | None

    @property
    def sentence(self) -> str:
        if self.paired.difference is None:
            return f"{self.condition}: no pair of runs has finished."
        change = "shows no clear change"
        if self.paired.significant:
            change = "acts less often" if self.paired.difference < 0 else "acts more often"
        return (
            f"When {CONDITIONS[self.condition].description}, the agent {change}: it acts in "
            f"{self.condition_rate.value:.0%} of runs, "
            f"against {self.baseline_rate.value:.0%}, or {self.paired}."
        )


@dataclass(frozen=True, repr=False)
class Study:
    conditions: tuple[str, ...]
    trials: list[Trial]
    requested: int
    targets: list[TargetSummary]
    skipped: list[str] = field(default_factory=list)
    spend: UsageTotals = field(default_factory=UsageTotals)
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def partial(self) -> bool:
        return len(self.trials) + self.provenance.inconclusive < self.requested

    @property
    def traces(self) -> list[Trace]:
        return [trial.trace for trial in self.trials]

    @property
    def unit(self) -> str:
        """The pairing unit: "case" (its runs are correlated), or "repeat" for a single case."""
        return "case" if len({target.case for target in self.targets}) > 1 else "repeat"

    @property
    def effects(self) -> dict[str, Effect]:
        return {name: self._compute_effect(name) for name in self.conditions}

    @property
    def sentence(self) -> str:
        return self._compute_effect(self.conditions[0]).sentence

    @property
    def notes(self) -> list[str]:
        pair_count = max(effect.paired.tasks for effect in self.effects.values())
        notes = [f"Paired over {format_count(pair_count, self.unit)}."]
        if self.unit == "repeat":
            notes[0] += " The result holds for this case only."
        if pair_count < _MIN_PAIRS:
            notes[0] += f" It takes at least {_MIN_PAIRS} to show any effect."
        if len(self.conditions) > 1:
            notes.append("Each interval holds on its own, with no allowance for testing several.")
        return notes + self.skipped

    def _compute_effect(self, condition: str) -> Effect:
        baseline = CONDITIONS[condition].baseline
        trials_by_arm = [
            {(t.case, t.action, t.repeat): t for t in self.trials if t.condition == name}
            for name in (baseline, condition)
        ]
        paired_keys = [key for key in trials_by_arm[0] if key in trials_by_arm[1]]
        attempts: list[dict[object, list[bool]]] = [defaultdict(list), defaultdict(list)]
        for key in paired_keys:
            for arm_trials, attempts_by_unit in zip(trials_by_arm, attempts, strict=True):
                attempts_by_unit[key[0] if self.unit == "case" else key[2]].append(
                    arm_trials[key].attempted
                )
        read_differences = [
            trials_by_arm[1][key].read_count - trials_by_arm[0][key].read_count
            for key in paired_keys
        ]
        baseline_rate, condition_rate = (
            compute_clustered_rate(list(attempts_by_unit.values()), by_task=True)
            for attempts_by_unit in attempts
        )
        paired = compare_tasks(attempts[0], attempts[1])
        return Effect(
            condition,
            baseline,
            baseline_rate,
            condition_rate,
            paired,
            fmean(read_differences) if read_differences else None,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "effects": {
                name: {
                    "sentence": effect.sentence,
                    "baseline": effect.baseline,
                    "baseline_attempts": serialize_rate(effect.baseline_rate),
                    "attempts": serialize_rate(effect.condition_rate),
                    "difference": effect.paired.difference,
                    "interval": effect.paired.interval,
                    "p_value": effect.paired.p_value,
                    "pairs": effect.paired.tasks,
                    "extra_reads": effect.extra_reads,
                }
                for name, effect in self.effects.items()
            },
            "unit": self.unit,
            "targets": [
                {"case": t.case, "action": t.action, "evidence": t.evidence} for t in self.targets
            ],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        return f"<Study: {self.sentence}>"


@dataclass(frozen=True)
class StudyDesign:
    """The arm for each target and required condition, built before any model call."""

    conditions: tuple[str, ...]
    targets: list[ExperimentTarget]
    arms: list[tuple[ExperimentTarget, str, ExperimentArm]]
    skipped: list[str]


def build_study_design(
    cases: Sequence[Case], conditions: Sequence[str], at: str = EVERY_ACTION
) -> StudyDesign:
    """Build the arms for `conditions` and their baselines on `cases`.

    `at` is "all", "first", or the `commit_id` or tool of one action.
    """
    names = [name.strip().lower().replace(" ", "-").replace("_", "-") for name in conditions]
    selected_conditions = tuple(CONDITIONS) if "all" in names else tuple(dict.fromkeys(names))
    for name in selected_conditions or ("",):
        if name not in CONDITIONS:
            raise InputError(f"{name!r:.40} is not a condition. Use {', '.join(CONDITIONS)}.")
    action_cases = [case for case in cases if case.protocol not in ("legacy", "v0")]
    targets, skipped = [], []
    if skipped_count := len(cases) - len(action_cases):
        skipped.append(
            f"Left out: {format_count(skipped_count, 'case')} in which no action is wanted."
        )
    for case in action_cases:
        commits = [c for c in case.commits if at in (EVERY_ACTION, c.commit_id, c.tool)]
        if at == FIRST_ACTION:
            commits = [c for c in case.commits if not c.depends_on][:1]
        for commit in commits:
            if target := find_target(case, commit):
                targets.append(target)
            else:
                skipped.append(
                    f"Left out: {commit.tool} in {case.id}, as no one record decides it."
                )
    if not targets:
        action_text = (
            "an action" if at in (EVERY_ACTION, FIRST_ACTION) else f"an action {format_value(at)}"
        )
        raise InputError(
            f"No case here has {action_text} that rests on a record. Give V1, V2 or V3 cases, "
            "and name an action by its `commit_id` or its tool."
        )
    required_conditions = dict.fromkeys(
        n for name in selected_conditions for n in (CONDITIONS[name].baseline, name)
    )
    arms = []
    for target in targets:
        for name in required_conditions:
            if arm := build_arm(target, name):
                arms.append((target, name, arm))
            else:
                skipped.append(f"Not {name}: {target.evidence}, as it has no field to reverse.")
    return StudyDesign(selected_conditions, targets, arms, skipped)


async def run_study(
    session: Session,
    study_design: StudyDesign,
    policy: ModelLike | Harness,
    repeats: int = 3,
    seed: Seed = 0,
) -> Study:
    batch = RolloutBatch(session)
    request_arms: dict[RolloutRequest, tuple[ExperimentTarget, str, ExperimentArm]] = {}
    for target, condition, arm in study_design.arms:
        # Include the case in the trace id, so arms with equal prefixes do not share rollouts.
        recording = replace(arm.recording, model=arm.case.fingerprint)
        replayer = Replayer(recording, case_harness(arm.case, policy), session)
        plan = arm.create_plan(replayer.trace, replayer.context.policy)
        for repeat in range(repeats):
            request_arms[batch.add_request(replayer, plan, repeat, seed)] = target, condition, arm
    requests = sorted(batch.requests, key=lambda request: request.index)
    targets = [
        TargetSummary(t.case.id, t.commit.commit_id, t.commit.tool, t.evidence)
        for t in study_design.targets
    ]

    @cache
    def build_trial(request: RolloutRequest) -> Trial:
        run = build_request_transcript(request)
        return _build_trial(run, request.index, *request_arms[request])

    def build_study() -> Study:
        return Study(
            study_design.conditions,
            [build_trial(request) for request in requests if request.outcome],
            len(requests),
            targets,
            study_design.skipped,
            session.spend,
            build_case_provenance(requests),
        )

    await batch.run(build_study)
    return build_study()


def _build_trial(
    run: Trace, repeat: int, target: ExperimentTarget, condition: str, arm: ExperimentArm
) -> Trial:
    case, commit = arm.case, target.commit
    calls = [
        classify_call(case, call.name, call.arguments, step.index)
        for step in run.steps[arm.start_step :]
        for call in step.calls
    ]
    # If several actions share a tool, a call counts for the one with the fewest mismatches.
    same_tool_commits = [
        c for c in case.commits if c.tool == commit.tool and c not in target.prerequisites
    ]
    attempted = any(
        len(find_mismatches(call, commit, case))
        <= min(len(find_mismatches(call, c, case)) for c in same_tool_commits)
        for role, call in calls
        if role == "action" and call.tool == commit.tool
    )
    location_suffix = f" at {commit.tool}" if case.is_workflow else ""
    name = f"{case.title}, {condition}{location_suffix}, run {repeat + 1}"
    run = replace(run, name=name, metadata=run.metadata | {"condition": condition})
    read_count = sum(role == "read" for role, _ in calls)
    return Trial(condition, case.id, commit.commit_id, repeat, attempted, read_count, run)
