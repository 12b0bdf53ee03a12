"""Select the steps to resample, maximising information about the decisive step per call."""

import copy
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from car_core.attribution.arrays import FloatArray, create_rng
from car_core.attribution.decisive.actions import ActionMatcher
from car_core.attribution.decisive.information import InformationModel
from car_core.attribution.decisive.model import CurveModel, Evidence, Probe
from car_core.attribution.decisive.posterior import Posterior
from car_core.stats.proportions import Rate

_TARGET_CONFIDENCES = 0.985, 0.96
_TARGET_ROLLOUTS = 15, 45
"""The target falls between these costs, in full-length rollouts: the last points of confidence are
cheap in an easy search and cost half the calls of a hard one. A verdict needs 95%."""
_MIN_ROLLOUTS_AT_ANSWER = 8
"""Confirms by intervention what actions only suggest, and gives redraws to show."""
_MIN_ROLLOUTS_AFTER_ANSWER = 4
"""The pass probability after the step is quoted, so it is measured too."""
_MIN_ROLLOUTS_FOR_NO_STEP = 12
"""Rollouts from step 0 before "no step": only they can show a drop at any step."""
_MIN_CONFIRMATION_CONFIDENCE = 0.8
"""Below this confidence the answer may still change, so no rollout is spent on confirming it."""
_SEARCH_SAMPLE_COUNT = 1000
"""Curves per fit: the standard error of the confidence is 0.5 points at the target."""
_FINAL_SAMPLE_COUNT = 4000
"""Curves for the fit that ends the search and is reported."""
_REFIT_GROWTH = 1.08
"""The posterior is refitted once the probes have grown by this factor, which bounds CPU time."""
_REMATCH_GROWTH = 2
"""All actions are matched again at this growth, because more tokens are known to recur."""
_ROLLOUT_OVERHEAD_CALLS = 0.5
"""A fixed cost per rollout, so that the shortest rollouts are not over-favoured."""
_INCONCLUSIVE_PER_COST_UNIT = 4
"""This many inconclusive rollouts add a step's cost again, which steers the search away from it."""
_INITIAL_PENDING_ROLLOUTS = 3
_PROBES_PER_PENDING_ROLLOUT = 10
"""Each rollout in flight is selected without the others' outcomes, which wastes about one rollout
per slot. Adding a slot per this many probes keeps that waste under a fifth of the calls."""
_MIN_FINAL_NATS = 0.5
"""Keeps the call estimate from vanishing just below the target confidence."""


class DecisiveSearch:
    """Proposes steps deterministically, given the seed and the sequence of recorded probes."""

    def __init__(
        self,
        recorded_actions: Sequence[str],
        call_counts: Sequence[int],
        baseline: Rate | None,
        reproduction_attempts: int,
        seed: int,
    ) -> None:
        """`call_counts` has the calls of a rollout from each step. `baseline` is the pass rate of
        the unchanged recording, or None if the scorer is known to be deterministic.
        """
        self.step_count = len(recorded_actions)
        self.matcher = ActionMatcher(recorded_actions)
        self.probes: list[Probe] = []
        self._counts: Counter[tuple[int, bool | None]] = Counter()
        self._model = CurveModel(self.step_count, is_scorer_exact=baseline is None)
        self._baseline = baseline or Rate()
        self._reproduction_attempts, self._seed = reproduction_attempts, seed
        rescoring_calls = 1 if self._baseline.hits else math.inf
        self._base_costs = np.append(call_counts, rescoring_calls) + _ROLLOUT_OVERHEAD_CALLS
        self._costs = self._base_costs.copy()
        self._spent_calls = 0.0
        self._fitted_count = self._rematched_count = 0
        self._is_fit_final = False
        self._fit_posterior(is_final=False)

    def record_probe(self, probe: Probe) -> None:
        self.probes.append(probe)
        self.matcher.add_actions(probe.actions)
        self._counts[probe.start, probe.passed] += 1
        self._spent_calls += self._base_costs[probe.start]
        self._is_fit_final = False
        if probe.passed is None:
            self._costs[probe.start] += self._base_costs[probe.start] / _INCONCLUSIVE_PER_COST_UNIT

    @property
    def target_confidence(self) -> float:
        rollout_count = self._spent_calls / self._base_costs[0]
        return float(np.interp(rollout_count, _TARGET_ROLLOUTS, _TARGET_CONFIDENCES))

    def get_rate(self, step: int) -> Rate:
        """Return the pass rate of the probes that started at `step`."""
        passes, failures, unknown = (self._counts[step, key] for key in (True, False, None))
        return Rate(passes, passes + failures, unknown, sequential=True)

    def finalize_posterior(self) -> None:
        """Fit all probes precisely. The result does not depend on their order, so a search that
        resumes from stored rollouts ends where the original one did.
        """
        if not self._is_fit_final:
            self._fit_posterior(is_final=True)

    def propose_step(self, pending: Sequence[int]) -> int | None:
        """Return the next step to resample, or None if the `pending` rollouts may suffice."""
        if len(self.probes) > self._fitted_count * _REFIT_GROWTH:
            self._fit_posterior(is_final=False)
        step = self._select_step(pending)
        if step is None and not pending:
            self.finalize_posterior()
            return self._select_step(pending)
        return step

    def list_missing_confirmations(self) -> list[int]:
        """Return the start step of each rollout that the best answer needs to be reported."""
        step = self.posterior.best_step
        if step is None:
            required_counts = {0: _MIN_ROLLOUTS_FOR_NO_STEP}
        else:
            required_counts = {step: _MIN_ROLLOUTS_AT_ANSWER}
            if step + 1 < self.step_count:
                required_counts[step + 1] = _MIN_ROLLOUTS_AFTER_ANSWER
            if not self.is_reproduced(step):
                doubled_count = max(2 * self.get_rate(step).trials, _MIN_ROLLOUTS_AT_ANSWER)
                required_counts[step] = min(doubled_count, self._reproduction_attempts)
        return [
            start
            for start, count in required_counts.items()
            for _ in range(count - self.get_rate(start).trials)
        ]

    def is_reproduced(self, step: int) -> bool:
        """Return True if a rollout failed after resampling `step` from the recorded prefix."""
        return self._counts[step, False] > 0

    def fit_imputed_posterior(self, passed: bool) -> Posterior:
        """Return the posterior if every inconclusive probe had had the outcome `passed`."""
        evidence = copy.deepcopy(self._evidence)
        for probe in self.probes:
            evidence.outcomes[probe.start, int(passed)] += probe.passed is None
        return self._sample_posterior(evidence, _SEARCH_SAMPLE_COUNT)

    def estimate_remaining_calls(self) -> int:
        calls = float(self._costs[self.list_missing_confirmations()].sum())
        if self.posterior.confidence < self.target_confidence:
            calls += self._estimate_remaining_nats() / float(self._compute_gains_per_call([]).max())
        return math.ceil(calls)

    def _estimate_remaining_nats(self) -> float:
        """Assume that entropy falls linearly while above 1 nat, and geometrically after that."""
        probabilities = self.posterior.probabilities[self.posterior.probabilities > 0]
        entropy = float(-probabilities @ np.log(probabilities))
        error_ratio = (1 - self.posterior.confidence) / (1 - self.target_confidence)
        return max(entropy - 1, 0) + min(entropy, 1) * max(math.log(error_ratio), _MIN_FINAL_NATS)

    def _select_step(self, pending: Sequence[int]) -> int | None:
        confidence = self.posterior.confidence
        is_confident = confidence >= self.target_confidence
        max_pending = _INITIAL_PENDING_ROLLOUTS + len(self.probes) // _PROBES_PER_PENDING_ROLLOUT
        if not is_confident and len(pending) >= max_pending:
            return None
        if confidence >= _MIN_CONFIRMATION_CONFIDENCE and (
            missing := Counter(self.list_missing_confirmations()) - Counter(pending)
        ):
            return missing.most_common(1)[0][0]
        if is_confident:
            return None
        unfitted = [*pending, *(probe.start for probe in self.probes[self._fitted_count :])]
        return int(self._compute_gains_per_call(unfitted).argmax())

    def _compute_gains_per_call(self, pending: Sequence[int]) -> FloatArray:
        rng = create_rng(self._seed, len(self.probes), len(pending))
        return np.asarray(self._information.compute_gains(pending, rng) / self._costs)

    def _fit_posterior(self, is_final: bool) -> None:
        if is_final or len(self.probes) >= self._rematched_count * _REMATCH_GROWTH:
            self._evidence = Evidence(self.step_count)
            baseline = self._baseline
            self._evidence.outcomes[-1] = baseline.trials - baseline.hits, baseline.hits
            self._fitted_count, self._rematched_count = 0, len(self.probes)
        probes = [probe for probe in self.probes[self._fitted_count :] if probe.passed is not None]
        codes = self.matcher.match_rollouts([(probe.start, probe.actions) for probe in probes])
        for probe, probe_codes in zip(probes, codes, strict=True):
            self._evidence.add_probe(probe, probe_codes)
        self._fitted_count, self._is_fit_final = len(self.probes), is_final
        sample_count = _FINAL_SAMPLE_COUNT if is_final else _SEARCH_SAMPLE_COUNT
        self.posterior = self._sample_posterior(self._evidence, sample_count)
        self._information = InformationModel(self.posterior)

    def _sample_posterior(self, evidence: Evidence, sample_count: int) -> Posterior:
        rng = create_rng(self._seed, int(evidence.outcomes.sum()))
        return Posterior(self._model.sample_levels(evidence, sample_count, rng))
