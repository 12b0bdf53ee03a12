"""The step metrics of Agent Step Value (Zhang and Li, 2026). All logarithms are natural."""

import math
from collections.abc import Collection, Mapping

Distribution = Mapping[str, float]
"""A probability, or a log score, for each candidate's id."""

SMOOTHING = 1e-6
MIN_PROBABILITY = 1e-12


def compute_log_sum_exp(scores: Collection[float]) -> float:
    max_score = max(scores)
    return max_score + math.log(sum(math.exp(score - max_score) for score in scores))


def compute_softmax(scores: Distribution) -> dict[str, float]:
    total = compute_log_sum_exp(scores.values())
    return {name: math.exp(score - total) for name, score in scores.items()}


def to_log_scores(belief: Distribution) -> dict[str, float]:
    """Convert `belief` to log-probabilities, for use where raw scores are unavailable."""
    return {
        name: math.log(max(probability, MIN_PROBABILITY)) for name, probability in belief.items()
    }


def compute_entropy(belief: Distribution) -> float:
    return -sum(
        probability * math.log(probability) for probability in belief.values() if probability > 0
    )


def compute_surprise(before: Distribution, after: Distribution) -> float:
    """Return KL(after ‖ before). Both are mixed with a uniform distribution to keep it finite."""
    uniform, belief_weight = SMOOTHING / len(before), 1 - SMOOTHING
    pairs = (
        (belief_weight * before[name] + uniform, belief_weight * after[name] + uniform)
        for name in before
    )
    return max(0.0, sum(new * math.log(new / old) for old, new in pairs))


def compute_margin(scores: Distribution, name: str | None) -> float | None:
    """Return the log-odds of candidate `name` against all others, or None if undefined."""
    if name is None or name not in scores or len(scores) < 2:
        return None
    return scores[name] - compute_log_sum_exp(
        [s for other_name, s in scores.items() if other_name != name]
    )
