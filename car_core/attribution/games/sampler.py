"""Sample coalitions concurrently within a budget, and store the results in launch order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from car_core.attribution.arrays import BoolArray, FloatArray
from car_core.attribution.games.game import Coalition, CoalitionSample, Game
from car_core.attribution.games.wording import refine_changes
from car_core.runtime.execution import iterate_completed


@dataclass(frozen=True)
class CoalitionDraw:
    """A coalition, with each player's probability of having been excluded from it."""

    resampled: BoolArray
    probabilities: FloatArray
    is_uniform: bool = False
    """True if all coalitions of this size were equally likely."""

    @cached_property
    def coalition(self) -> Coalition:
        return frozenset(np.flatnonzero(~self.resampled).tolist())


@dataclass(frozen=True)
class SampleMatrix:
    """The conclusive samples, with one row per sample and one column per player."""

    values: FloatArray
    resampled: BoolArray
    changed: BoolArray
    """True where the player was resampled and its action differed from the recording."""
    reworded: BoolArray
    probabilities: FloatArray
    is_uniform: BoolArray
    unreached: BoolArray
    action_counts: FloatArray
    """Per player, the (repeats, changes) among the samples of its action alone."""


class CoalitionSampler:
    def __init__(self, game: Game, budget: float) -> None:
        self.game, self.budget = game, budget
        self.draws: list[CoalitionDraw] = []
        self.results: list[CoalitionSample] = []
        self.cost = 0.0
        self.is_stopped = False
        """The job was stopped, or the budget is spent."""
        self._request_counts: Counter[Coalition] = Counter()
        self._actions: list[BoolArray] = []
        self._action_samples: dict[int, list[CoalitionSample]] = defaultdict(list)
        self._action_request_counts: Counter[int] = Counter()

    def add_pilot_samples(self) -> None:
        weights = np.ones(self.game.player_count)
        for sample in self.game.pilot_samples:
            self._add_result(CoalitionDraw(weights > 0, weights, is_uniform=True), sample)
            self.cost += sample.cost

    async def sample_actions(self, player: int, count: int) -> None:
        """Resample only the action of `player`, `count` times."""
        if self.game.sample_actions and not self.is_stopped and self.cost + count <= self.budget:
            first_index = self._action_request_counts[player]
            indices = range(first_index, first_index + count)
            self._action_samples[player] += await self.game.sample_actions(player, indices)
            self._action_request_counts[player] += count
            self.cost += count

    async def sample_draws(
        self, draws: Iterable[CoalitionDraw], on_sample: Callable[[], None]
    ) -> None:
        """Sample `draws`. A sample that is cut off counts as inconclusive, to avoid bias."""

        async def sample_draw(
            draw: CoalitionDraw, coalition: Coalition, index: int
        ) -> tuple[CoalitionDraw, CoalitionSample]:
            result = await self.game.sample_coalition(coalition, index)
            self.is_stopped |= result is None
            return draw, result or CoalitionSample(None, 0)

        def iter_requests() -> Iterator[tuple[CoalitionDraw, Coalition, int]]:
            for draw_index, draw in enumerate(draws):
                coalition = draw.coalition
                index, expected_cost = (
                    self._request_counts[coalition],
                    self.game.estimate_cost(coalition),
                )
                pending_cost = sum(pending_costs.values())
                is_within_budget = self.cost + pending_cost + expected_cost <= self.budget
                if self.is_stopped or not (
                    is_within_budget and self.game.can_afford(coalition, index, pending_cost)
                ):
                    self.is_stopped = True
                    return
                self._request_counts[coalition] += 1
                pending_costs[draw_index] = expected_cost
                yield draw, coalition, index

        pending_costs: dict[int, float] = {}
        finished_results, next_index = {}, 0
        coroutines = (sample_draw(*request) for request in iter_requests())
        async for draw_index, result in iterate_completed(
            coroutines, self.game.get_max_concurrency
        ):
            finished_results[draw_index] = result
            self.cost += result[1].cost
            del pending_costs[draw_index]
            while next_index in finished_results:
                self._add_result(*finished_results.pop(next_index))
                next_index += 1
            on_sample()

    def _add_result(self, draw: CoalitionDraw, sample: CoalitionSample) -> None:
        actions = np.zeros((3, self.game.player_count), dtype=bool)
        for flags, players in zip(
            actions, (sample.repeated, sample.reworded, sample.unreached), strict=True
        ):
            flags[list(players)] = True
        self.draws.append(draw)
        self.results.append(sample)
        self._actions.append(actions)

    @property
    def inconclusive_count(self) -> int:
        return sum(sample.value is None for sample in self.results)

    def build_matrix(self) -> SampleMatrix:
        rows = [row for row, sample in enumerate(self.results) if sample.value is not None]
        shape = len(rows), self.game.player_count
        resampled = np.array([self.draws[row].resampled for row in rows], dtype=bool).reshape(shape)
        actions = np.array([self._actions[row] for row in rows], dtype=bool)
        repeated, reworded, unreached = actions.reshape(shape[0], 3, shape[1]).transpose(1, 0, 2)
        samples = [self.results[row] for row in rows]
        changed, action_counts = resampled & ~repeated, np.zeros((shape[1], 2))
        for player in range(shape[1]):
            player_rows = np.flatnonzero(resampled[:, player])
            flags = _find_changes(
                player, [*(samples[row] for row in player_rows), *self._action_samples[player]]
            )
            changed[player_rows, player], action_flags = np.split(flags, [len(player_rows)])
            action_counts[player] = (~action_flags).sum(), action_flags.sum()
        return SampleMatrix(
            np.array([sample.value for sample in samples], dtype=float),
            resampled,
            changed,
            reworded | (resampled & ~repeated & ~changed),
            np.array([self.draws[row].probabilities for row in rows], dtype=float).reshape(shape),
            np.array([self.draws[row].is_uniform for row in rows], dtype=bool),
            unreached,
            action_counts,
        )

    def compute_inconclusive_shift(self) -> FloatArray:
        """Return how far the inconclusive samples could shift each value in the worst case."""
        is_inconclusive = np.array([sample.value is None for sample in self.results], dtype=float)
        if not is_inconclusive.any():
            return np.zeros(self.game.player_count)
        resampled = np.array([draw.resampled for draw in self.draws])
        shares = [
            is_inconclusive @ side / np.maximum(side.sum(0), 1) for side in (resampled, ~resampled)
        ]
        max_shift: FloatArray = np.maximum(*shares)
        return max_shift


def _find_changes(player: int, samples: list[CoalitionSample]) -> BoolArray:
    """Return whether `player` changed its action in each of `samples`, which resampled it."""
    return refine_changes(
        np.array([player not in sample.repeated for sample in samples], dtype=bool),
        [sample.differences.get(player) for sample in samples],
        np.array([sample.value for sample in samples], dtype=float),
    )
