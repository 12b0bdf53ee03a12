"""`Cause`: the attribution results of one run, and which of them gives the verdict."""

from dataclasses import dataclass, field, replace

from car_core.attribution.decisive import DecisiveStep, RedrawGroup
from car_core.attribution.results import Blame, Commitment
from car_core.runtime.budget import UsageTotals

type Verdict = DecisiveStep | Commitment

_STATUSES_WITH_STEP = ("decisive", "committed")


@dataclass(frozen=True, repr=False)
class Cause:
    """At least one of `decisive` and `commitment` is set."""

    decisive: DecisiveStep | None = None
    """None if only `find_commitment` has run, or the results were stored by release 0.1."""
    commitment: Commitment | None = None
    """None while the decisive-step search runs."""
    blame: Blame | None = None
    """None until the verdict is found, and where it leaves no step to blame."""
    spend: UsageTotals = field(default_factory=UsageTotals)
    is_commitment_requested: bool = False
    """If False, `commitment` only reuses rollouts, and an unsettled one is not unfinished work."""

    @property
    def verdict(self) -> Verdict:
        """The result that gives the headline, the step marks and the curve."""
        decisive, commitment = self.decisive, self.commitment
        if decisive is None:
            assert commitment is not None
            return commitment
        if commitment is None or commitment.status != "committed" or decisive.status != "decisive":
            return decisive
        assert decisive.step is not None and commitment.step is not None
        if commitment.step > decisive.step:
            return replace(decisive, recoverable_until=commitment.step, is_commitment=False)
        if commitment.step == decisive.step and commitment.answer_to_blame:
            return commitment
        if commitment.step == decisive.step and decisive.recoverable_until is None:
            return replace(decisive, is_commitment=True)
        return decisive

    @property
    def step(self) -> int | None:
        """The step that the verdict names. None while it is unsettled."""
        verdict = self.verdict
        return verdict.step if verdict.status in _STATUSES_WITH_STEP else None

    @property
    def status(self) -> str:
        """The verdict's status as exported JSON spells it: "committed" if a step is named."""
        return self.verdict.status if self.step is None else "committed"

    @property
    def step_label(self) -> str:
        return "decisive step" if self.decisive else "point of commitment"

    @property
    def commitment_step(self) -> int | None:
        """The best estimate of the point of commitment, once the verdict has settled."""
        verdict = self.verdict
        if isinstance(verdict, Commitment) or verdict.is_commitment:
            return self.step
        return verdict.recoverable_until if verdict.status in ("decisive", "gradual") else None

    @property
    def commitment_range(self) -> tuple[int, int] | None:
        """The first and last step that could be the point of commitment, if they differ."""
        step, commitment = self.commitment_step, self.commitment
        if step is None or commitment is None:
            return None
        if step == self.step:
            return commitment.step_range if self.verdict is commitment else None
        steps = {
            step,
            *(k for k in commitment.step_range or commitment.candidates if k is not None),
        }
        return (min(steps), max(steps)) if len(steps) > 1 else None

    @property
    def commitment_sentence(self) -> str:
        """Locates the point of commitment. Empty if that is unknown, or is the verdict's step."""
        if self.commitment_step in (None, self.step):
            return ""
        location = f"about step {self.commitment_step}"
        if step_range := self.commitment_range:
            location = f"between steps {step_range[0]} and {step_range[1]}"
        return f"The point of commitment, the last step that still rescues the run, is {location}."

    @property
    def redraws(self) -> tuple[RedrawGroup, ...]:
        """The rollouts from `step`, grouped by their first action."""
        return self.decisive.redraws if self.decisive and self.step is not None else ()

    @property
    def alternative(self) -> RedrawGroup | None:
        """The group of `redraws` with the most passes among those that are not as recorded."""
        groups = (group for group in self.redraws if group.passes.hits and not group.is_recorded)
        return max(groups, key=lambda group: group.passes.hits, default=None)

    @property
    def notes(self) -> list[str]:
        verdict = self.verdict
        return [*verdict.notes, *verdict.provenance.problem_sentences]

    @property
    def blocking_problem(self) -> str | None:
        """Why most rollouts were inconclusive, if so: more calls would not settle the verdict."""
        provenance = self.verdict.provenance
        if not self.verdict.partial or provenance.inconclusive < provenance.rollouts / 2:
            return None
        return max(provenance.problems, key=provenance.problems.__getitem__, default=None)

    @property
    def partial(self) -> bool:
        return any(result.partial for result in self._requested_results)

    @property
    def calls_needed(self) -> int:
        if self.blocking_problem:
            return 0
        return sum(result.calls_needed for result in self._requested_results)

    @property
    def sentence(self) -> str:
        return self.verdict.sentence

    @property
    def _requested_results(self) -> list[Verdict | Blame]:
        has_commitment = self.is_commitment_requested or self.decisive is None
        results = (self.decisive, self.commitment if has_commitment else None, self.blame)
        return [result for result in results if result]

    def __repr__(self) -> str:
        return f"<Cause: {self.sentence}>"


def as_cause(result: Cause | Verdict) -> Cause:
    if isinstance(result, Cause):
        return result
    if isinstance(result, DecisiveStep):
        return Cause(result, spend=result.spend)
    return Cause(commitment=result, spend=result.spend)
