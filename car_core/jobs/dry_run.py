"""A dry run: a few rollouts that validate a harness and estimate the cost of attribution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from car_core.attribution.costs import estimate_decisive_calls
from car_core.harness import Harness
from car_core.jobs.base import Job
from car_core.jobs.result_kind import ResultKind
from car_core.rollout import CostEstimate, Plan, Provenance, Rollout
from car_core.rollout.plan import DIFFERENT
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import RolloutBatch
from car_core.runtime.budget import UsageTotals
from car_core.runtime.session import Session
from car_core.stats.proportions import Rate
from car_core.trace import Trace, describe_action
from car_core.trace.stored_names import set_stored_name
from car_core.workspace import Workspace

RESAMPLE_COUNT = 9
_SAMPLED_STEP_COUNT = 3
_FULL_ROLLOUT_STEPS = 2
_MIN_MATCH_RATE = 0.5
_SEED = "rehearsal"
"""Part of the keys of stored rollouts."""


@dataclass(frozen=True)
class ResampledTurn:
    step: int
    action: str
    matches: bool
    text_only: bool
    """The recorded turn has no tool call, so any turn without one matches."""


@dataclass(frozen=True)
class DryRunResult:
    resampled_turns: list[ResampledTurn]
    full_rollout: Rollout | None
    """One rollout run to completion, which exercises the tools, the user and the outcome."""
    spend: UsageTotals
    provenance: Provenance
    attribution_estimate: CostEstimate
    partial: bool = False

    def compute_match_rate(self, text_only: bool = False) -> Rate:
        matches = [turn.matches for turn in self.resampled_turns if turn.text_only == text_only]
        return Rate(sum(matches), len(matches))

    @property
    def sentence(self) -> str:
        call_match_rate, text_match_rate = (
            self.compute_match_rate(),
            self.compute_match_rate(text_only=True),
        )
        if call_match_rate.trials:
            return (
                f"{call_match_rate.hits} of {call_match_rate.trials} redraws "
                f"make the recorded calls: {call_match_rate}."
            )
        if text_match_rate.trials:
            return (
                f"{text_match_rate.hits} of {text_match_rate.trials} redraws reply in words, "
                f"as recorded: {text_match_rate}."
            )
        return "No redraw has finished."

    @property
    def warnings(self) -> list[str]:
        warnings = self.provenance.problem_sentences
        call_match_rate = self.compute_match_rate()
        if call_match_rate.value is not None and call_match_rate.value < _MIN_MATCH_RATE:
            warnings.append(
                "This model seldom does what the recorded one did, so it may not reproduce the "
                "failure. Try a closer model, and check the prompt and the schemas."
            )
        return warnings


def build_dry_run_plans(trace: Trace, harness: Harness) -> list[Plan]:
    """Return single-turn plans spread over the run, then one full rollout if it can be scored.

    Steps with tool calls are preferred.
    """
    trace.get_step(0)
    steps = [s.index for s in trace.steps if s.calls] or [s.index for s in trace.steps]
    sampled_steps = [
        steps[(len(steps) - 1) * i // (_SAMPLED_STEP_COUNT - 1)] for i in range(_SAMPLED_STEP_COUNT)
    ]
    plans = [
        Plan(sampled_steps[i * _SAMPLED_STEP_COUNT // RESAMPLE_COUNT], turns=1)
        for i in range(RESAMPLE_COUNT)
    ]
    if harness.outcome is not None and harness.turns != 1:
        plans.append(Plan(max(0, len(trace.steps) - _FULL_ROLLOUT_STEPS)))
    return plans


DRY_RUNS = ResultKind(
    "dry run",
    DryRunResult,
    is_partial=lambda result: result.partial,
    count_samples=lambda result: len(result.resampled_turns),
)


@dataclass(frozen=True, eq=False)
class DryRunJob(Job[DryRunResult]):
    trace: Trace
    harness: Harness

    title = "Testing"

    @cached_property
    def key(self) -> str:
        return f"dry-run/{self.trace.id}/{self.harness.fingerprint}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [self.trace]

    def estimate_cost(self) -> CostEstimate:
        replayer = Replayer(self.trace, self.harness)
        plans = build_dry_run_plans(self.trace, self.harness)
        return replayer.estimate_cost(
            sum(p.turns or replayer.estimate_calls_per_rollout(p.start_step) for p in plans)
        )

    async def run(self, session: Session) -> DryRunResult:
        trace, harness = self.trace, self.harness
        full_replayer = Replayer(trace, harness, session)
        single_turn_replayer = Replayer(trace, replace(harness, outcome=_skip_scoring), session)
        attribution_estimate = full_replayer.estimate_cost(estimate_decisive_calls(full_replayer))
        batch = RolloutBatch(session)
        for index, plan in enumerate(build_dry_run_plans(trace, harness)):
            replayer = single_turn_replayer if plan.turns else full_replayer
            batch.add_request(replayer, plan, index, _SEED)

        def build_result() -> DryRunResult:
            rollouts = [request.rollout for request in batch.requests]
            return DryRunResult(
                [
                    _to_resampled_turn(trace, rollout)
                    for rollout in rollouts[:RESAMPLE_COUNT]
                    if rollout and rollout.status == "completed"
                ],
                next(iter(rollouts[RESAMPLE_COUNT:]), None),
                session.spend,
                full_replayer.build_provenance([rollout for rollout in rollouts if rollout]),
                attribution_estimate,
                partial=None in rollouts,
            )

        await batch.run(build_result)
        return build_result()

    def save(self, workspace: Workspace, result: DryRunResult) -> None:
        DRY_RUNS.save(workspace, self.trace.id, "", result, self.harness)

    def load(self, workspace: Workspace) -> DryRunResult | None:
        return DRY_RUNS.load(workspace, self.trace.id, "", self.harness)


@set_stored_name("_unjudged")
def _skip_scoring(run: Trace) -> bool:
    """A constant outcome function, which avoids judge calls for single-turn rollouts."""
    return True


def _to_resampled_turn(trace: Trace, rollout: Rollout) -> ResampledTurn:
    action, text_only = describe_action(rollout.turns[0], 70), not trace.steps[rollout.keep].calls
    return ResampledTurn(rollout.keep, action, rollout.matches[0] != DIFFERENT, text_only)
