"""Test the claim that a step caused the failure, by replay."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from car_core.attribution.costs import estimate_decisive_calls
from car_core.attribution.decisive import DecisiveStep
from car_core.attribution.decisive.result import MIN_DECISIVE_DROP
from car_core.attribution.results import Commitment, format_steps
from car_core.attribution.sampler import RolloutSampler
from car_core.attribution.verdict import Cause
from car_core.rollout import Plan, Provenance, Rollout, compute_outcome_rate
from car_core.rollout.replayer import Replayer
from car_core.runtime.budget import UsageTotals
from car_core.stats.proportions import Rate, compute_difference_interval

Verdict = Literal["confirmed", "refuted", "cannot tell"]

CLAIM_CHECK_ROLLOUTS = 40
"""With 0 rescues in this many rollouts, the interval is below the default threshold of 10%."""
_UNTESTABLE_STATUSES = ("not_reproduced", "not_faithful")


@dataclass(frozen=True, repr=False)
class ClaimCheck:
    step: int
    commitment: Commitment
    """The point of commitment, derived from the rollouts of the search for `decisive`."""
    redrawn: Rate = field(default_factory=Rate)
    """The pass rate when `step` is resampled."""
    kept: Rate = field(default_factory=Rate)
    """The pass rate when `step` is fixed and the later steps are resampled."""
    alone: Rate | None = None
    """The pass rate when `step` is resampled and the later steps up to the cause are forced.

    None unless `step` precedes the step of `cause`.
    """
    provenance: Provenance = field(default_factory=Provenance)
    spend: UsageTotals = field(default_factory=UsageTotals)
    partial: bool = False
    decisive: DecisiveStep | None = None
    """Estimated independently of the claim. None in a check stored by release 0.1."""

    @property
    def cause(self) -> Cause:
        return Cause(self.decisive, self.commitment)

    @property
    def verdict(self) -> Verdict:
        return self._judgement[0]

    @property
    def headline(self) -> str:
        if self.verdict == "cannot tell":
            return f"Replay cannot tell whether step {self.step} caused the failure."
        verb = "caused" if self.verdict == "confirmed" else "did not cause"
        return f"{self.verdict.capitalize()} by replay: step {self.step} {verb} the failure."

    @property
    def explanation(self) -> str:
        return self._judgement[1]

    @property
    def sentence(self) -> str:
        return f"{self.headline} {self.explanation}"

    @property
    def remarks(self) -> list[str]:
        return list(dict.fromkeys([*self.cause.verdict.notes, *self.provenance.problem_sentences]))

    @property
    def _judgement(self) -> tuple[Verdict, str]:
        redrawn = self.redrawn
        if self.cause.status in _UNTESTABLE_STATUSES:
            return "cannot tell", self.cause.sentence
        if self.partial:
            return "cannot tell", "The replay is not finished."
        if 3 * redrawn.unknown > redrawn.trials or not self.kept.trials:
            return "cannot tell", "Too many rollouts were inconclusive."
        rescue_text = f"Redrawing it rescues {redrawn.hits} of {redrawn.trials} runs, {redrawn}"
        verdict, reason = self._compute_verdict()
        return verdict, f"{rescue_text}; keeping it, {self.kept}. {reason}".strip()

    def _compute_verdict(self) -> tuple[Verdict, str]:
        cause, step = self.cause, self.step
        answer = cause.verdict
        if isinstance(answer, Commitment) and answer.step == step and answer.answer_to_blame:
            return "cannot tell", answer.headline
        if cause.step == step:
            if isinstance(answer, Commitment):
                return "confirmed", "It is the last step whose redraw rescues the run."
            return "confirmed", "It is the decisive step: no other lowered the pass rate more."
        effect_low, effect_high = compute_difference_interval(self.kept, self.redrawn)
        min_rescue_rate = self.commitment.threshold + (answer.baseline.value or 0)
        # Rollouts that repeat the cause may still recover, which is not to the credit of `step`.
        min_alone_rate = min_rescue_rate
        if isinstance(answer, DecisiveStep) and answer.step is not None:
            min_alone_rate = max(min_rescue_rate, answer.bands[answer.step + 1][1])
        # If the model never reproduces the failure, any late step would appear causal.
        is_reproduced = self.redrawn.hits < self.redrawn.trials or cause.step is not None
        matters_alone = self.alone is not None and self.alone.interval[0] > min_alone_rate
        if is_reproduced and (effect_low > 0 or matters_alone):
            if cause.step is not None:
                return "confirmed", f"It shares the blame with step {cause.step}."
            return "confirmed", ""
        candidate_steps = sorted(k for k in answer.candidates if k is not None)
        is_later = step > max(candidate_steps, default=-1)
        is_already_lost = is_later and (self.redrawn.value or 0) < min_rescue_rate
        if is_already_lost and cause.status == "gradual":
            return "refuted", "The run was already lost, gradually, before this step."
        if is_already_lost and not candidate_steps:
            return "refuted", "No step rescues this run: the failure is systematic."
        if is_already_lost:
            suffix = ", or from the start" if None in answer.candidates else ""
            location = format_steps(candidate_steps, "or")
            return "refuted", f"The run was already lost at {location}{suffix}."
        if is_later and cause.step is not None and self._has_negligible_drop():
            return "refuted", f"The run was lost earlier, at step {cause.step}."
        is_harmless = self.alone is not None and (self.alone.value or 0) < min_alone_rate
        is_effect_small = effect_high < self.kept.interval[0] - min_rescue_rate / 2
        if is_harmless and step not in candidate_steps and is_effect_small:
            return "refuted", f"The run was lost later, at {format_steps(candidate_steps, 'or')}."
        return "cannot tell", f"The rollouts do not settle its share. {answer.headline}"

    def _has_negligible_drop(self) -> bool:
        """True if both the fitted curve and the two arms put the drop below a decisive one."""
        measured_drop = (self.redrawn.value or 0) - (self.kept.value or 0)
        return (
            self.decisive is not None
            and self.decisive.drops[self.step] < MIN_DECISIVE_DROP / 2
            and measured_drop < MIN_DECISIVE_DROP
        )

    def __repr__(self) -> str:
        return f"<ClaimCheck: {self.sentence}>"


def estimate_check_calls(replayer: Replayer, steps: Sequence[int]) -> int:
    calls_per_step = (
        replayer.estimate_calls_per_rollout(k) + replayer.estimate_calls_per_rollout(k + 1)
        for k in steps
    )
    return estimate_decisive_calls(replayer) + CLAIM_CHECK_ROLLOUTS * sum(calls_per_step)


async def find_verdict_quietly(sampler: RolloutSampler) -> Cause:
    """Find the decisive step.

    Report progress but not partial results, which are not the calling job's results.
    """
    from car_core.attribution.cause import VerdictFinder  # lazy: imports numpy

    def report_progress(_: object, fraction: float | None = None, note: str = "") -> None:
        sampler.session.report_progress(lambda: None, fraction and fraction / 2, note)

    return await VerdictFinder(sampler).run(report_progress)


async def check_steps(replayer: Replayer, steps: Sequence[int], seed: int = 0) -> list[ClaimCheck]:
    """Find the decisive step once, then check each of `steps` with a fixed rollout count."""
    for step in steps:
        replayer.trace.get_step(step)
    session, sampler = replayer.session, RolloutSampler(replayer, seed)
    get_usage = sampler.start_usage_tracking()
    cause = await find_verdict_quietly(sampler)
    assert cause.commitment is not None
    answer = cause.verdict
    checks: list[ClaimCheck] = []

    async def sample_rollouts(plan: Plan) -> list[Rollout]:
        def report_progress() -> None:
            session.report_progress(
                lambda: checks[:] or None, 0.5 + len(checks) / len(steps) / 2, "Testing the claim"
            )

        return await sampler.collect_rollouts(
            ((plan, index) for index in range(CLAIM_CHECK_ROLLOUTS)), report_progress
        )

    for step in steps:
        plans = [Plan(step), Plan(step + 1)]
        if answer.step is not None and step < answer.step:
            plans.append(Plan(step, frozenset(range(step + 1, answer.step + 1))))
        arms = [
            await sample_rollouts(plan)
            for plan in plans
            if cause.status not in _UNTESTABLE_STATUSES
        ]
        partial = any(
            sum(r.status != "cut_off" for r in arm) < CLAIM_CHECK_ROLLOUTS for arm in arms
        )
        rates = [compute_outcome_rate(arm, True, sequential=partial) for arm in arms] or [
            Rate(),
            Rate(),
        ]
        provenance = (
            sampler.build_provenance(r for arm in arms for r in arm) if arms else answer.provenance
        )
        alone = rates[2] if len(rates) > 2 else None
        checks.append(
            ClaimCheck(
                step,
                cause.commitment,
                rates[0],
                rates[1],
                alone,
                provenance,
                get_usage(),
                partial,
                cause.decisive,
            )
        )
    return checks
