"""Withhold an estimator's verdict if the harness does not replay the recorded agent."""

from dataclasses import replace

from car_core.attribution.results import Estimate
from car_core.rollout.replayer import Replayer


async def withhold_if_unfaithful[T: Estimate](replayer: Replayer, empty_result: T) -> T | None:
    """Return `empty_result` with the check's errors as its notes, or None if there is none.

    Each error adds its message, then its diff and its remedy if it has them.
    """
    report = await replayer.check_fidelity()
    if report.faithful:
        return None
    notes = (text for e in report.errors for text in (e.message, e.diff, e.remedy) if text)
    return replace(empty_result, notes=tuple(notes), provenance=replayer.build_provenance([]))
