"""Select the steps to resample, maximising information about the commitment per call."""

import copy
import math
from collections.abc import Sequence

import numpy as np

from car_core.attribution.arrays import FloatArray, create_rng
from car_core.attribution.curve import Probe, RescueCurveModel, RescuePosterior, RolloutCounts

MAX_ERROR_PROBABILITY = 0.03
"""The search stops slightly above the 95% confidence that a verdict needs."""
MIN_ERROR_PROBABILITY = 0.01
"""The target near the end of a run, where rollouts are cheap and slopes reach the threshold."""
_ERROR_PER_FULL_ROLLOUT = 0.08
"""Between those limits, the tolerated error probability per full-length rollout of cost."""
MIN_ROLLOUTS_AT_ANSWER = 4
"""The reported step gets at least this many rollouts, so that its rate can be quoted."""
MIN_ROLLOUTS_AFTER_ANSWER = 10
"""Near the end of a run the prior alone could decide the answer, and rollouts are cheap."""
ROLLOUTS_FOR_SYSTEMATIC = 29
"""This many consecutive failures rule out a 10% rescue. A short run needs them for "systematic"."""
_MAX_CALLS_FOR_SYSTEMATIC = 120
"""Caps the calls for those rollouts, so a long run gets fewer."""
DROP_MARGIN = 0.1
"""An earlier drop must exceed the answer's by this much to count as the largest."""
_MAX_CHEAP_ROLLOUT_CALLS = 3
"""Extra rollouts after the answer are run only if each takes at most this many calls."""
_MIN_IMPUTATION_CONFIDENCE = 0.3
"""Above this confidence, imputation assumes the best answer instead of sampling a curve."""
_MIN_CONFIRMATION_CONFIDENCE = 0.6
"""Below this confidence the answer may still change, so no rollout is spent on confirming it."""
_CURVE_SAMPLE_COUNT = 300
"""Posterior curves per drop estimate: the standard error of a probability is under 0.03."""

_DEFAULT_REPRODUCTION_ATTEMPTS = 24
"""A mistake made 20% of the time escapes this many attempts once in 200."""
_ROLLOUT_OVERHEAD_CALLS = 0.25
"""A fixed cost per rollout, so that the shortest rollouts are not over-favoured."""
_INCONCLUSIVE_PER_COST_UNIT = 4
"""This many inconclusive rollouts add a step's cost again, which steers the search away from it."""
_MIN_DROP_PROBABILITY = 0.5
"""`mostly_lost_at` names a step only if it has the largest drop in most posterior curves."""
_MIN_REMAINING_NATS = 0.5
"""Keeps the call estimate from vanishing just below the target confidence."""


class CommitmentSearch:
    """Proposes steps deterministically, given the seed and the sequence of recorded probes."""

    def __init__(
        self,
        step_count: int,
        threshold: float,
        baseline: float,
        seed: int,
        reproduction_attempts: int = _DEFAULT_REPRODUCTION_ATTEMPTS,
    ) -> None:
        """`reproduction_attempts` limits the rollouts at the answer while none has failed."""
        self._reproduction_attempts = reproduction_attempts
        self._probes: list[Probe] = []
        self._costs = np.arange(step_count, 0, -1) + _ROLLOUT_OVERHEAD_CALLS
        self._model, self._counts = (
            RescueCurveModel(step_count, threshold, baseline),
            RolloutCounts(step_count),
        )
        self._seed = seed
        self._inconclusive_counts = np.zeros(step_count)
        self._posterior: RescuePosterior | None = None

    def record_probe(self, probe: Probe) -> None:
        self._probes.append(probe)
        self._counts.add(probe)
        self._inconclusive_counts[probe.start] += probe.passed is None
        self._posterior = None

    @property
    def posterior(self) -> RescuePosterior:
        if self._posterior is None:
            self._posterior = self._model.fit(self._counts)
        return self._posterior

    @property
    def is_settled(self) -> bool:
        return self.posterior.confidence >= self._get_target_confidence(self.posterior)

    def _get_target_confidence(self, posterior: RescuePosterior) -> float:
        """Tolerate an error probability in proportion to the cost of a rollout at the answer."""
        cost_share = float(self._costs[posterior.best_step or 0] / self._costs[0])
        return 1 - min(
            max(_ERROR_PER_FULL_ROLLOUT * cost_share, MIN_ERROR_PROBABILITY), MAX_ERROR_PROBABILITY
        )

    def count_rollouts_at(self, step: int) -> int:
        return int(self._counts.repeats[step] + self._counts.outcomes[step].sum())

    def is_reproduced(self, step: int) -> bool:
        """Return True if a rollout failed after resampling `step` from the recorded prefix, or with
        the recorded calls.
        """
        return any(
            probe.passed is False
            and probe.start <= step < probe.start + max(len(probe.matches), 1)
            and (step <= probe.repeats_until or probe.matches[step - probe.start] is not False)
            for probe in self._probes
        )

    def propose_step(self, pending: Sequence[int]) -> int | None:
        """Return the next step to resample, or None if the `pending` rollouts may suffice."""
        posterior = self.posterior
        if pending and not self.is_settled:
            posterior = self._impute_pending_outcomes(pending)
        if posterior.confidence < self._get_target_confidence(posterior):
            return self._select_max_gain_step(posterior.information_gain)
        return self.propose_confirmation_step(pending)

    def propose_confirmation_step(self, pending: Sequence[int]) -> int | None:
        """Return a step at or just after the likely answer while it has too few rollouts, or no
        failed one. Otherwise return None.
        """
        answer = self.posterior.best_step
        if self.posterior.confidence < _MIN_CONFIRMATION_CONFIDENCE:
            return None
        if answer is None:
            required_count = min(
                ROLLOUTS_FOR_SYSTEMATIC, _MAX_CALLS_FOR_SYSTEMATIC // self._model.step_count
            )
            return 0 if self.count_rollouts_at(0) + pending.count(0) < required_count else None
        rollout_count, required_count = self.count_rollouts_at(answer), MIN_ROLLOUTS_AT_ANSWER
        if not self.is_reproduced(answer):
            required_count = min(
                max(required_count, 2 * rollout_count), self._reproduction_attempts
            )
        if rollout_count + pending.count(answer) < required_count:
            return answer
        later_count = sum(
            step > answer for step in [*pending, *(probe.start for probe in self._probes)]
        )
        is_cheap = 0 < self._model.step_count - answer - 1 <= _MAX_CHEAP_ROLLOUT_CALLS
        return answer + 1 if is_cheap and later_count < MIN_ROLLOUTS_AFTER_ANSWER else None

    def _impute_pending_outcomes(self, pending: Sequence[int]) -> RescuePosterior:
        """Fit with expected outcomes for `pending`, so that concurrent probes are not redundant."""
        posterior, imputed_counts = self.posterior, copy.copy(self._counts)
        if posterior.confidence > _MIN_IMPUTATION_CONFIDENCE:
            rates = posterior.mean_rates.copy()
            rates[0 if posterior.best_step is None else posterior.best_step + 1 :] = rates[-1]
        else:
            rates = posterior.sample_curves(
                1, create_rng(self._seed, len(self._probes), len(pending))
            )[0]
        counts = np.bincount(pending, minlength=len(rates))
        imputed_counts.outcomes = imputed_counts.outcomes + (counts * [1 - rates, rates]).T
        return self._model.fit(imputed_counts)

    def _select_max_gain_step(self, information: FloatArray) -> int:
        return int(
            (
                information
                / (self._costs * (1 + self._inconclusive_counts / _INCONCLUSIVE_PER_COST_UNIT))
            ).argmax()
        )

    @property
    def mostly_lost_at(self) -> int | None:
        if (answer := self.posterior.best_step) is None:
            return None
        rng = create_rng(self._seed, len(self._probes))
        drops = -np.diff(self.posterior.sample_curves(_CURVE_SAMPLE_COUNT, rng))
        drops[:, answer] += DROP_MARGIN
        counts = np.bincount(drops[:, : answer + 1].argmax(1))
        step = int(counts.argmax())
        return (
            step
            if step != answer and counts[step] > _MIN_DROP_PROBABILITY * _CURVE_SAMPLE_COUNT
            else None
        )

    def estimate_remaining_calls(self) -> int:
        """Estimate the calls to finish, assuming that entropy falls linearly while above 1 nat and
        geometrically after that.
        """
        posterior = self.posterior
        if self.is_settled:
            return int(MIN_ROLLOUTS_AT_ANSWER * self._costs[posterior.best_step or 0])
        probabilities = posterior.probabilities[posterior.probabilities > 0]
        posterior_entropy = float(-probabilities @ np.log(probabilities))
        nats_per_call = float((posterior.information_gain / self._costs).max())
        remaining_nats = max(
            math.log((1 - posterior.confidence) / (1 - self._get_target_confidence(posterior))),
            _MIN_REMAINING_NATS,
        )
        return math.ceil(
            (max(posterior_entropy - 1, 0) + min(posterior_entropy, 1) * remaining_nats)
            / nats_per_call
        )
