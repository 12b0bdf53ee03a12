"""The stored form of a harness comparison: its runs, from which the statistics are recomputed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from car_core.comparison.comparing import compare_sides
from car_core.comparison.pairing import PAIR_BY_TASK_ID
from car_core.comparison.results import Comparison
from car_core.comparison.sides import Side
from car_core.comparison.variants import Variant
from car_core.rollout import Provenance
from car_core.runtime.budget import UsageTotals
from car_core.trace import Trace
from car_core.trace.native import from_record, to_record


@dataclass(frozen=True)
class StoredSide:
    name: str
    runs: list[dict[str, Any]]
    pending: list[dict[str, Any]]
    provenance: Provenance | None
    variant: Variant | None = None

    @classmethod
    def from_side(cls, side: Side) -> StoredSide:
        runs, pending = [*map(to_record, side.runs)], [*map(to_record, side.pending)]
        return cls(side.name, runs, pending, side.provenance, side.variant)

    def to_side(self) -> Side:
        runs: list[Trace] = []
        runs += [replace(from_record(record), siblings=lambda: runs) for record in self.runs]
        pending = list(map(from_record, self.pending))
        return Side(self.name, runs, pending, self.provenance, self.variant)

    def count_scored_runs(self) -> int:
        return sum(record.get("passed") is not None for record in self.runs)


@dataclass(frozen=True)
class StoredComparison:
    sides: list[StoredSide]
    spend: UsageTotals
    run_ids: list[str] = field(default_factory=list)
    """The ids of the task runs. Deleting any of them deletes this comparison."""

    @classmethod
    def from_comparison(cls, comparison: Comparison, tasks: Sequence[Trace]) -> StoredComparison:
        sides = list(map(StoredSide.from_side, comparison.sides))
        return cls(sides, comparison.spend, [task.id for task in tasks])

    @cached_property
    def comparison(self) -> Comparison:
        return compare_sides([side.to_side() for side in self.sides], PAIR_BY_TASK_ID, self.spend)
