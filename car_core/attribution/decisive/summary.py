"""Turn the state of a search into a `DecisiveStep`."""

from collections import defaultdict
from dataclasses import replace

from car_core.attribution.decisive.actions import Signature
from car_core.attribution.decisive.model import Probe
from car_core.attribution.decisive.posterior import Posterior
from car_core.attribution.decisive.result import DecisiveStatus, DecisiveStep, RedrawGroup
from car_core.attribution.decisive.search import DecisiveSearch
from car_core.attribution.sampler import RolloutSampler, get_action_text
from car_core.stats.proportions import Rate

_MIN_CONFIDENCE_AFTER_IMPUTATION = 0.25
"""The answer depends on inconclusive rollouts if imputing them leaves it less probable than this.
Imputation is the worst case and costs precision, so the limit is far below that of a verdict."""
_MAX_RESCUE_PROBABILITY = 0.1
"""A step "committed" the run only if a later rescue is less probable than this. The search does
not try to rule one out, so the absence of a passing rollout is not enough."""
_UNSETTLED_CONFIDENCE_EXPONENT = 1.4
"""With few rollouts the posterior rests on the prior and is overconfident. This recalibration is
fitted to `benchmarks/decisive.py stopping --count 50 --seed 1`."""


def summarize_search(search: DecisiveSearch) -> DecisiveStep:
    """Return the result without its redraws and the fields of `Estimate`."""
    posterior, rates = search.posterior, map(search.get_rate, range(search.step_count))
    rescue = tuple(rate if rate.trials or rate.unknown else None for rate in rates)
    step = posterior.best_step if any(rate and rate.trials for rate in rescue) else None
    has_inconclusive = any(probe.passed is None for probe in search.probes)
    imputed = [search.fit_imputed_posterior(passed) for passed in (True, False) if has_inconclusive]
    other_answers = [
        other.best_step
        for other in imputed
        if other.best_step != step and other.get_confidence(step) < _MIN_CONFIDENCE_AFTER_IMPUTATION
    ]
    candidates = tuple(dict.fromkeys([*posterior.candidates, *other_answers]))
    status = _compute_status(search) if len(candidates) == 1 else "unsettled"
    confidence = posterior.get_confidence(step)
    result = DecisiveStep(
        status,
        step,
        candidates,
        confidence**_UNSETTLED_CONFIDENCE_EXPONENT if status == "unsettled" else confidence,
        recoverable_until=_find_recovery_limit(search, step),
        rescue=rescue,
        fitted=tuple(posterior.mean_rates.round(4).tolist()),
        bands=tuple(posterior.compute_bands()),
        step_probabilities=tuple(posterior.probabilities[:-1].round(4).tolist()),
        depends_on_inconclusive=len(candidates) > len(posterior.candidates),
    )
    return result if step is None else _add_drop(result, step, [posterior, *imputed])


def group_redraws(
    search: DecisiveSearch, sampler: RolloutSampler, step: int
) -> tuple[RedrawGroup, ...]:
    """Group the probes from `step` by their first action, largest group first."""
    get_signature = search.matcher.compute_signature
    probes_by_signature: dict[Signature, list[Probe]] = defaultdict(list)
    for probe in sorted(search.probes, key=lambda probe: probe.rollout_index):
        if probe.start == step and probe.actions:
            probes_by_signature[get_signature(probe.actions[0])].append(probe)
    recorded_signature = get_signature(get_action_text(sampler.replayer.trace.steps[step].message))
    groups = []
    for signature, probes in probes_by_signature.items():
        outcomes = [probe.passed for probe in probes]
        unknown_count = outcomes.count(None)
        example = max(probes, key=lambda probe: bool(probe.passed))
        groups.append(
            RedrawGroup(
                sampler.actions[step, example.rollout_index].first_turn,
                signature == recorded_signature,
                Rate(outcomes.count(True), len(probes) - unknown_count, unknown_count, True),
            )
        )
    return tuple(sorted(groups, key=lambda group: -group.size))


def _compute_status(search: DecisiveSearch) -> DecisiveStatus:
    step = search.posterior.best_step
    if search.list_missing_confirmations():
        return "unsettled"
    if step is not None:
        return "decisive" if search.is_reproduced(step) else "not_reproduced"
    return "systematic" if _find_recovery_limit(search, None) is None else "gradual"


def _find_recovery_limit(search: DecisiveSearch, step: int | None) -> int | None:
    """Return the last step that rescues, if it is after `step` and a rollout from there passed."""
    first_step = 0 if step is None else step + 1
    last_step = search.posterior.estimate_last_rescue_step()
    has_rescue = any(probe.passed and probe.start >= first_step for probe in search.probes)
    return last_step if has_rescue and last_step is not None and last_step >= first_step else None


def _add_drop(result: DecisiveStep, step: int, posteriors: list[Posterior]) -> DecisiveStep:
    """Set the drop at `step`, with an interval that spans those of all `posteriors`."""
    lows, highs = zip(*(p.compute_drop_interval(step) for p in posteriors), strict=True)
    before, after = result.fitted[step : step + 2]
    return replace(
        result,
        drop=round(before - after, 4),
        interval=(min(lows), max(highs)),
        pass_before=before,
        pass_after=after,
        is_commitment=result.recoverable_until is None
        and all(
            p.compute_rescue_probability(step + 1) < _MAX_RESCUE_PROBABILITY for p in posteriors
        ),
    )
