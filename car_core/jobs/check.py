"""The job that tests the fidelity of a harness, with no model call."""

from collections.abc import Sequence
from dataclasses import dataclass

from car_core.errors import ProviderError
from car_core.harness import Harness, Judge, Rules
from car_core.jobs.base import TransientJob
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.rollout.fidelity import FidelityFinding, FidelityReport
from car_core.rollout.replayer import Replayer
from car_core.runtime.session import Session
from car_core.trace import Trace

_OUTCOME_SAMPLES = 5
"""An outcome function may be random, so the majority of this many verdicts counts."""


@dataclass(frozen=True, eq=False)
class CheckJob(TransientJob[FidelityReport]):
    trace: Trace
    harness: Harness

    title = "Checking the replay"

    @property
    def key(self) -> str:
        return f"check/{self.trace.id}/{self.harness.fingerprint}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [self.trace]

    @property
    def runs_user_code(self) -> bool:
        harness = self.harness
        has_functions = any(tool.function for tool in harness.tool_settings.values())
        is_declarative = isinstance(harness.outcome, Rules | Judge | None)
        return has_functions or harness.environment is not None or not is_declarative

    def estimate_cost(self) -> CostEstimate:
        return NO_COST

    async def run(self, session: Session) -> FidelityReport:
        self.trace.get_step(0)
        replayer = Replayer(self.trace, self.harness, session)
        await replayer.check_fidelity()
        if problem := replayer.fidelity.comparison.problem:
            raise ProviderError(f"The recorded calls could not be played. {problem}")
        findings = await _check_outcome(replayer), _check_model(replayer)
        return replayer.fidelity.build_report(*filter(None, findings))


def _check_model(replayer: Replayer) -> FidelityFinding | None:
    provenance = replayer.build_provenance([])
    if not provenance.stand_in:
        return None
    recorded_model = replayer.trace.model or "a model that the log does not name"
    return FidelityFinding(
        "model", "notice", f"{provenance.policy} stands in for {recorded_model}."
    )


async def _check_outcome(replayer: Replayer) -> FidelityFinding | None:
    """Score the recording, and compare the verdict with the recorded outcome."""
    outcome, recorded_passed = replayer.harness.outcome, replayer.trace.passed
    if outcome is None:
        return FidelityFinding("outcome", "notice", "The harness has no outcome to test.")
    if isinstance(outcome, Judge):
        return FidelityFinding("outcome", "notice", "The judge is not tested: it needs a model.")
    sample_count = 1 if isinstance(outcome, Rules) else _OUTCOME_SAMPLES
    agreeing_count = 0
    for index in range(sample_count):
        rollout = await replayer.score_recording(index)
        if rollout.passed is None:
            message = f"The recorded run could not be scored. {rollout.problem}"
            return FidelityFinding("outcome", "error", message)
        agreeing_count += rollout.passed == bool(recorded_passed)
        if agreeing_count > (index + 1) / 2:
            return None
    if recorded_passed:  # a stricter rule is the user's choice
        return FidelityFinding("outcome", "notice", "The rule fails a run recorded as passed.")
    if recorded_passed is None:
        message = "The rule passes this run, so there is no failure to explain."
        return FidelityFinding("outcome", "notice", message)
    return FidelityFinding(
        "outcome",
        "error",
        "The rule passes a run recorded as failed.",
        remedy="Change the rule so that it fails this run.",
    )
