"""The entry point of the Shapley estimators."""

import math

from car_core.attribution.costs import PERMUTATION_PAIRS
from car_core.attribution.games.adaptive import AdaptiveShapley
from car_core.attribution.games.game import (
    DEFAULT_PRECISION,
    Game,
    ProgressCallback,
    ShapleyEstimate,
)
from car_core.attribution.games.permutations import PermutationShapley
from car_core.attribution.results import ShapleyMethod


async def shapley_values(
    game: Game,
    *,
    budget: float = math.inf,
    method: ShapleyMethod = "screening",
    precision: float = DEFAULT_PRECISION,
    seed: int = 0,
    watch: ProgressCallback = lambda shares, fraction: None,
) -> ShapleyEstimate:
    """Estimate what holding each player adds to the value. Values sum to v(all) - v(none).

    `budget` is in the game's cost units. A larger budget requests the same samples, then more.
    """
    if not game.player_count:
        return ShapleyEstimate((), (), method)
    if method == "permutations":
        return await PermutationShapley(game, budget, PERMUTATION_PAIRS, seed).run(watch)
    return await AdaptiveShapley(game, budget, precision, seed).run(watch)
