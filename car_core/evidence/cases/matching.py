"""Find the case of a recorded run, and audit the run against it."""

from collections.abc import Mapping

from car_core.evidence.cases.environment import get_embedded_case
from car_core.evidence.cases.model import Case
from car_core.evidence.cases.run_records import RUN_RECORD_FORMAT
from car_core.evidence.cases.scoring import audit_case
from car_core.evidence.formatting import format_value
from car_core.evidence.results import Audit
from car_core.trace import Trace


def audit_against_cases(trace: Trace, cases: Mapping[str, Case] | None) -> Audit | None:
    """Audit `trace` against its case in `cases`, or else against its embedded case.

    A run that has no case is unscored if `cases` is given or it is a run record. For any other
    run, return None.
    """
    if case := _find_matching_case(trace, cases or {}) or get_embedded_case(trace):
        return audit_case(trace, case)
    if cases is None and trace.format != RUN_RECORD_FORMAT:
        return None
    criterion = (
        "fits this run" if trace.task_id is None else f"has the id {format_value(trace.task_id)}"
    )
    return Audit(trace, None, f"Not scored: no case {criterion}.")


def _find_matching_case(trace: Trace, cases: Mapping[str, Case]) -> Case | None:
    """Return the case with the trace's id, or else the only case whose goal its request quotes."""
    for name in (trace.task_id, trace.metadata.get("episode_id"), trace.metadata.get("case_id")):
        if isinstance(name, str) and name in cases:
            return cases[name]
    quoted_cases = [case for case in cases.values() if case.goal and case.goal in trace.request]
    return quoted_cases[0] if len(quoted_cases) == 1 and get_embedded_case(trace) is None else None
