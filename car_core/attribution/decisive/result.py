"""The result of the decisive-step estimator. It does not import numpy, so pages load it quickly."""

from dataclasses import dataclass, field
from typing import Literal

from car_core.attribution.results import Estimate, describe_candidates
from car_core.rollout.fidelity.report import NOT_FAITHFUL_HEADLINE
from car_core.stats.proportions import Interval, Rate
from car_core.trace import Message

DecisiveStatus = Literal[
    "decisive", "unsettled", "gradual", "systematic", "not_reproduced", "not_faithful"
]

MIN_DECISIVE_DROP = 0.15
"""If no step lowers the pass probability by this much, no single step is to blame."""
_MIN_QUOTED_CONFIDENCE = 0.2
"""The sentence of an unsettled result omits a best estimate that is less probable than this."""


@dataclass(frozen=True)
class RedrawGroup:
    """The rollouts from the decisive step that began with the same action."""

    action: Message
    """The first turn of one of these rollouts, a passing one if there is any."""
    is_recorded: bool
    """The recorded step took this action too."""
    passes: Rate

    @property
    def size(self) -> int:
        return self.passes.trials + self.passes.unknown


@dataclass(frozen=True, repr=False)
class DecisiveStep(Estimate):
    """The step with the largest drop in pass probability, rescue(k) - rescue(k + 1).

    Probabilities and intervals are posterior ones. They therefore allow for the selection of the
    largest drop, and for a stop that depends on the outcomes.
    """

    status: DecisiveStatus
    step: int | None = None
    """The best estimate, also while unsettled. None where no single step is to blame."""
    candidates: tuple[int | None, ...] = (None,)
    """The 95% credible set of answers, most probable first."""
    confidence: float = 0.0
    """The probability that `step` is right. Drops within 5 points of each other count as equal."""
    drop: float | None = None
    """`pass_before` minus `pass_after`. These three and `interval` are None if `step` is."""
    interval: Interval | None = None
    """The 95% credible interval of `drop`, widened for inconclusive rollouts."""
    pass_before: float | None = None
    pass_after: float | None = None
    recoverable_until: int | None = None
    """Roughly the last step that still rescues the run, if that is later than `step`."""
    is_commitment: bool = False
    """No later step rescues, with high probability, so `step` is also the point of commitment."""
    redraws: tuple[RedrawGroup, ...] = ()
    """The rollouts from `step`, grouped by their first action, largest group first."""
    rescue: tuple[Rate | None, ...] = ()
    """The measured pass rate of the rollouts from each step. None for a step with no rollout."""
    fitted: tuple[float, ...] = ()
    """The posterior mean of the pass probability before each step, and then after the last."""
    bands: tuple[Interval, ...] = ()
    """The 95% credible interval of each value in `fitted`."""
    step_probabilities: tuple[float, ...] = ()
    """Each step's probability of being decisive. The remainder is that of "no step"."""
    baseline: Rate = field(default_factory=Rate)
    """How often the unchanged recording passes when it is scored again."""
    depends_on_inconclusive: bool = False
    """The outcomes that inconclusive rollouts lack could change the answer."""

    @property
    def drops(self) -> tuple[float, ...]:
        """The posterior mean of each step's drop. Negative where the pass probability rose."""
        return tuple(a - b for a, b in zip(self.fitted, self.fitted[1:], strict=False))

    @property
    def headline(self) -> str:
        match self.status:
            case "not_faithful":
                return NOT_FAITHFUL_HEADLINE
            case "not_reproduced":
                return "This model does not reproduce the run."
            case "systematic":
                return "The failure is systematic: no step is to blame."
            case "gradual":
                return "This run was lost gradually: no single step is to blame."
            case "decisive" if self.is_commitment:
                return f"Step {self.step} committed this run."
            case "decisive":
                return f"Step {self.step} lost this run: its {self._describe_drop()}."
        if not self._sum_rescue().trials:
            return "No rollout has an outcome yet."
        if len(self.candidates) > 1:
            return f"Not settled: {describe_candidates(self.candidates)}."
        return "Not settled: the likeliest answer is not confirmed yet."

    @property
    def sentence(self) -> str:
        return " ".join(filter(None, [self.headline, *self._describe_evidence()]))

    def _describe_evidence(self) -> list[str]:
        total = self._sum_rescue()
        match self.status:
            case "not_faithful":
                return list(self.notes[:1])
            case "not_reproduced":
                return ["Its redraws say nothing about the recorded steps, so none is named."]
            case "systematic":
                return [
                    f"Redraws passed {total.hits} of {total.trials} times.",
                    "Try changing the context, a tool's result or the model.",
                ]
            case "gradual":
                return [
                    f"Its chance of passing was {max(self.fitted):.0%} at best, and no step gave "
                    f"away {MIN_DECISIVE_DROP * 100:.0f} points.",
                    self._describe_recovery(),
                    "Compare it with a redraw that passed, and try an instruction or a check that "
                    "makes the agent do the same.",
                ]
            case "decisive" if self.is_commitment:
                return [f"Its {self._describe_drop()}.", self.counts_sentence]
            case "decisive":
                return [self._describe_recovery(), self.counts_sentence]
        return self._describe_remaining_work(total)

    def _describe_remaining_work(self, total: Rate) -> list[str]:
        if self.depends_on_inconclusive:
            return [
                f"{total.unknown} rollouts were inconclusive, which could change the answer.",
                next(iter(self.provenance.problems), ""),
            ]
        sentences = []
        if total.trials and self.confidence >= _MIN_QUOTED_CONFIDENCE:
            answer = "no step" if self.step is None else f"step {self.step}"
            sentences.append(f"The likeliest is {answer} ({self.confidence:.0%} probability).")
        if self.calls_needed:
            sentences.append(f"Settling it should take about {self.calls_needed:,} more calls.")
        return sentences

    def _describe_drop(self) -> str:
        return f"chance of passing fell from {self.pass_before:.0%} to {self.pass_after:.0%}"

    def _describe_recovery(self) -> str:
        if self.recoverable_until is None:
            return ""
        return f"It could still have recovered until about step {self.recoverable_until}."

    @property
    def counts_sentence(self) -> str:
        """The measured passes on either side of `step`."""
        start = self.step or 0
        counts = [
            f"{rate.hits} of {rate.trials} times from step {step}"
            for step, rate in enumerate(self.rescue[start : start + 2], start)
            if rate and rate.trials
        ]
        return f"Redraws passed {' and '.join(counts)}." if counts else ""

    def _sum_rescue(self) -> Rate:
        rates = [rate for rate in self.rescue if rate]
        return Rate(
            sum(rate.hits for rate in rates),
            sum(rate.trials for rate in rates),
            sum(rate.unknown for rate in rates),
        )

    def __repr__(self) -> str:
        return f"<DecisiveStep: {self.sentence}>"
