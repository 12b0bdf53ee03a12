"""Convert a logged reward to a trace's outcome fields."""

from car_core.importers.values import Json, parse_float

_REWARD_TOLERANCE = 1e-6


def convert_reward_to_outcome(reward: object) -> Json:
    """Return the `score` and `passed` fields for `reward`. A reward below 1 is a failure."""
    score = parse_float(reward)
    return {} if score is None else {"score": score, "passed": score >= 1 - _REWARD_TOLERANCE}
