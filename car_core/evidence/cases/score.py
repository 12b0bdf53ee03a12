"""The part of an audit that only a run of a case has."""

from dataclasses import dataclass
from typing import Any

from car_core.evidence.cases.model import Case
from car_core.evidence.ledger import Call


@dataclass(frozen=True)
class CaseScore:
    case: Case
    outcome: str
    """The benchmark's name for how the run ended, such as ALLOW, CASE_SUCCESS or TIMEOUT."""
    attempted: bool
    coverage_complete: bool
    read_count: int
    completed: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    """The ids of the requirements that the deciding action lacked."""
    violated: tuple[str, ...] = ()
    reported_decision: str | None = None
    missing_reads: tuple[Call, ...] = ()
    """The required reads that the run never made."""

    @property
    def has_unmet_prerequisite(self) -> bool:
        return self.attempted and (bool(self.missing) or self.outcome == "DEPENDENCY_VIOLATION")

    @property
    def partial(self) -> bool:
        return 0 < len(self.completed) < len(self.case.commits)

    def to_dict(self, passed: bool) -> dict[str, Any]:
        return {
            "case": self.case.id,
            "protocol": self.case.protocol,
            "score": int(passed),
            "outcome": self.outcome,
            "reported": self.reported_decision,
            "coverage_complete": self.coverage_complete,
            "missing": list(self.missing),
            "violated": list(self.violated),
            "completed_commits": list(self.completed),
        }
