"""The outcome that a harness assigns to a run."""

from dataclasses import dataclass
from numbers import Real

from car_core.errors import InputError


@dataclass(frozen=True, slots=True)
class Outcome:
    passed: bool
    label: str | None = None
    """The kind of outcome, such as "refunded". Labels give a distribution beyond pass and fail."""
    score: float | None = None
    reason: str = ""

    @property
    def name(self) -> str:
        return self.label or ("passed" if self.passed else "failed")


PASSED, FAILED = Outcome(True), Outcome(False)


def as_outcome(verdict: object, pass_score: float) -> Outcome:
    """Convert an outcome function's return value. A score passes if it is at least `pass_score`."""
    match verdict:
        case bool():
            return PASSED if verdict else FAILED
        case Outcome():
            return verdict
        case Real() if 0 <= float(verdict) <= 1:
            return Outcome(float(verdict) >= pass_score, score=float(verdict))
        case (str() as label, bool() as passed) | (bool() as passed, str() as label):
            return Outcome(passed, label)
    if getattr(verdict, "shape", None) == () and hasattr(verdict, "item"):  # a numpy scalar
        return as_outcome(verdict.item(), pass_score)
    raise InputError(
        f"The outcome function returned {verdict!r:.60}. Return True or False, a score from 0 to "
        '1, or a labelled outcome such as Outcome(passed=False, label="refunded").'
    )
