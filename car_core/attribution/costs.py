"""Call estimates and default call limits for the attribution estimators."""

from car_core.attribution.results import CommitmentMethod, Players, ShapleyMethod
from car_core.rollout.replayer import Replayer

SWEEP_ROLLOUTS = 24
PERMUTATION_PAIRS = 64
_MAX_FREE_SWEEP_STEPS = 20

_TYPICAL_SEARCH_ROLLOUTS = 20
"""The typical cost of a commitment search, in full-length rollouts."""
_TYPICAL_DECISIVE_ROLLOUTS = 32
"""The typical cost of a decisive-step search, in full-length rollouts."""
_TYPICAL_CLASSIFICATION_ROLLOUTS = 30
"""Showing that a step is mechanical takes at least 29 single-call rollouts."""
_TYPICAL_SCREENING_ROLLOUTS = 75
"""The typical cost of the screening estimator, in full-length rollouts."""
_MIN_TYPICAL_SCREENING_CALLS = 1000
"""The target precision needs about this many calls however short the run is."""
_STAND_IN_ATTEMPTS = 24
"""A mistake made 20% of the time escapes this many attempts once in 200."""
_RECORDED_MODEL_ATTEMPTS = 130
"""A mistake made 4% of the time escapes this many attempts once in 200."""
_SEARCH_LIMIT_ROLLOUTS = 150
"""The default search limit in full-length rollouts: 7.5 times the typical cost."""
_SEARCH_LIMIT_EXTRA_CALLS = 200
"""A fixed addition to that limit, which matters only for short runs."""
_SEARCH_LIMIT_CALLS = 36_000
"""Caps the default search limit for long runs."""
_MIN_SEARCH_LIMIT_ROLLOUTS = 60
"""That cap still allows this many full-length rollouts: three times the typical cost."""
_SHAPLEY_LIMIT_ROLLOUTS = 150
"""The default Shapley limit in full-length rollouts: twice the typical cost."""
_MIN_SHAPLEY_LIMIT_CALLS = 1500
"""Keeps that limit above the typical cost for short runs."""
_FREE_SHAPLEY_LIMIT_FACTOR = 2
"""Multiplies that limit for a short run of a scripted policy, whose calls cost nothing."""


def estimate_commitment_calls(
    replayer: Replayer, method: CommitmentMethod = "search", rollouts: int | None = None
) -> int:
    """Return the typical call count. A rare rescue or a noisy judge takes up to 8 times as many."""
    sweep_calls = _count_sweep_calls(replayer) * get_rollouts_per_step(replayer, method, rollouts)
    return sweep_calls or _TYPICAL_SEARCH_ROLLOUTS * replayer.estimate_calls_per_rollout(0)


def estimate_decisive_calls(replayer: Replayer, rollouts: int | None = None) -> int:
    """Return the typical call count. A small drop or a near tie takes up to 5 times as many."""
    sweep_calls = _count_sweep_calls(replayer) * get_rollouts_per_step(replayer, "search", rollouts)
    return max(sweep_calls, _TYPICAL_DECISIVE_ROLLOUTS * replayer.estimate_calls_per_rollout(0))


def estimate_shapley_calls(
    replayer: Replayer, method: ShapleyMethod = "screening", players: Players = "decisions"
) -> int:
    """Return the typical call count. Blame spread over many steps takes up to twice as many."""
    full_rollout_calls = replayer.estimate_calls_per_rollout(0)
    classification_calls = (
        _TYPICAL_CLASSIFICATION_ROLLOUTS * full_rollout_calls if players == "decisions" else 0
    )
    if method == "permutations":
        return classification_calls + 2 * PERMUTATION_PAIRS * _count_sweep_calls(replayer)
    return classification_calls + max(
        _TYPICAL_SCREENING_ROLLOUTS * full_rollout_calls, _MIN_TYPICAL_SCREENING_CALLS
    )


def get_rollouts_per_step(
    replayer: Replayer, method: CommitmentMethod, requested_count: int | None
) -> int:
    """Return `requested_count`, or the default minimum of rollouts per step.

    A scripted policy is free to run, so a short run gets a full sweep.
    """
    if requested_count is not None:
        return requested_count
    return SWEEP_ROLLOUTS if method == "sweep" or _is_free(replayer) else 0


def get_reproduction_attempts(replayer: Replayer) -> int:
    """Return how many rollouts without the recorded mistake show that the model does not make it.

    The recorded model gets more attempts than a stand-in, because it made the mistake once.
    """
    return (
        _STAND_IN_ATTEMPTS if replayer.build_provenance([]).stand_in else _RECORDED_MODEL_ATTEMPTS
    )


def compute_commitment_call_limit(replayer: Replayer, rollouts_per_step: int) -> int:
    """Return the call count at which a search without `max_calls` stops."""
    full_rollout_calls = replayer.estimate_calls_per_rollout(0)
    return min(
        _SEARCH_LIMIT_ROLLOUTS * full_rollout_calls + _SEARCH_LIMIT_EXTRA_CALLS,
        max(_SEARCH_LIMIT_CALLS, _MIN_SEARCH_LIMIT_ROLLOUTS * full_rollout_calls),
    ) + rollouts_per_step * _count_sweep_calls(replayer)


def compute_shapley_call_limit(replayer: Replayer) -> int:
    call_limit = max(
        _SHAPLEY_LIMIT_ROLLOUTS * replayer.estimate_calls_per_rollout(0), _MIN_SHAPLEY_LIMIT_CALLS
    )
    return _FREE_SHAPLEY_LIMIT_FACTOR * call_limit if _is_free(replayer) else call_limit


def _is_free(replayer: Replayer) -> bool:
    return replayer.harness.scripted and len(replayer.trace.steps) <= _MAX_FREE_SWEEP_STEPS


def _count_sweep_calls(replayer: Replayer) -> int:
    return sum(map(replayer.estimate_calls_per_rollout, range(len(replayer.trace.steps))))
