"""Shapley values of any game that can be sampled, independent of agents and models."""

from car_core.attribution.games.estimate import shapley_values
from car_core.attribution.games.game import (
    DEFAULT_PRECISION,
    Coalition,
    CoalitionSample,
    Game,
    ShapleyEstimate,
)

__all__ = [
    "DEFAULT_PRECISION",
    "Coalition",
    "CoalitionSample",
    "Game",
    "ShapleyEstimate",
    "shapley_values",
]
