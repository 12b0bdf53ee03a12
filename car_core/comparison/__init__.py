"""Compare configurations, paired by task."""

from car_core.comparison.comparing import compare_sides
from car_core.comparison.results import Comparison, Contrast
from car_core.comparison.scoring import OutcomeRuleMismatchError
from car_core.comparison.sides import Side, split_runs
from car_core.comparison.variants import Variant

__all__ = [
    "Comparison",
    "Contrast",
    "OutcomeRuleMismatchError",
    "Side",
    "Variant",
    "compare_sides",
    "split_runs",
]
