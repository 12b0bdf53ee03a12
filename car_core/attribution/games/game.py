"""A cooperative game whose coalition values can only be sampled, at a cost."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from car_core.stats.proportions import Interval

DEFAULT_PRECISION = 0.05
"""The interval half-width at which sampling stops."""

Coalition = frozenset[int]
"""The players held as recorded. The others are resampled or removed."""


@dataclass(frozen=True)
class CoalitionSample:
    """One sample of a coalition."""

    value: float | None
    """From 0 to 1, such as 1 for a failure. None where the sample was inconclusive."""
    cost: float
    """The cost of first computing the sample, even if it was now read from a cache."""
    repeated: frozenset[int] = frozenset()
    """Players outside the coalition that happened to act as recorded. They act in their order."""
    reworded: frozenset[int] = frozenset()
    """The members of `repeated` whose text differed from the recording."""
    differences: Mapping[int, frozenset[str]] = field(default_factory=dict)
    """For resampled players that differ at most in wording: the words added or missing."""
    unreached: frozenset[int] = frozenset()
    """Players in the coalition that never got to act."""


@dataclass(frozen=True)
class Game:
    player_count: int
    sample_coalition: Callable[[Coalition, int], Awaitable[CoalitionSample | None]]
    """Returns the independent sample `index` of a coalition, or None once the job has ended."""
    estimate_cost: Callable[[Coalition], float]
    """Returns the expected cost of one sample of a coalition."""
    get_max_concurrency: Callable[[], int] = lambda: 1
    """Returns the maximum number of concurrent samples."""
    suspects: frozenset[int] = frozenset()
    """Players known to matter, which screening must keep."""
    can_afford: Callable[[Coalition, int, float], bool] = lambda coalition, index, pending_cost: (
        True
    )
    """Returns whether the caller's budget allows a sample, given the cost of the pending ones."""
    pilot_samples: Sequence[CoalitionSample] = ()
    """Samples of the empty coalition that are already paid for."""
    sample_actions: Callable[[int, range], Awaitable[list[CoalitionSample]]] | None = None
    """Resamples only one player's action with all earlier ones held, at a cost of 1 per index."""


@dataclass(frozen=True)
class ShapleyEstimate:
    """One Shapley value per player, with 95% intervals."""

    values: tuple[float, ...]
    intervals: tuple[Interval, ...]
    method: str
    samples: int = 0
    inconclusive: int = 0
    cost: float = 0.0
    cost_needed: int = 0
    """The estimated additional cost to reach the requested precision; 0 once reached."""
    screened_out: tuple[int, ...] = ()
    """Players that showed no effect, and were then mostly held."""
    margin: float = 1.0
    """The largest interval half-width among the suspects; 1 until screening is complete."""


ProgressCallback = Callable[[Callable[[], ShapleyEstimate], float], None]
"""Called after each sample with a getter of the current estimate and the fraction done."""
