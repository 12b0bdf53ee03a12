"""Load beliefs provided with the data, in an `asv.v1` file or in a side file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from car_core.beliefs.metrics import compute_softmax, to_log_scores
from car_core.beliefs.question import Question, format_trace_location, get_asv_record
from car_core.beliefs.values import GIVEN, Beliefs, Reading
from car_core.errors import InputError
from car_core.importers.documents import read_records
from car_core.importers.source import Source
from car_core.trace import Trace, truncate_text

SUM_TOLERANCE = 0.0101
"""Accepts three probabilities of 0.33. Accepted values are normalized to sum to 1."""

_SIDES = ("before", "after")
_FIELDS = tuple(f"{kind}_{side}" for kind in ("belief", "raw_scores") for side in _SIDES)
_MAX_ABSOLUTE_SCORE = 1e9
_MISSING_BELIEF_MESSAGE = "No belief is given for it. Add one, or score the run with a model."


@dataclass(frozen=True)
class _StepRecord:
    location: str
    fields: Mapping[str, Any]


SideFile = dict[tuple[str, str], _StepRecord]
"""Step records keyed by (trajectory id, step id)."""


def read_side_file(data: bytes, name: str, traces: Sequence[Trace]) -> SideFile:
    """Parse the side file `data`.

    Records for runs outside `traces` are allowed, but at least one record must match a run in
    `traces`.
    """
    source = Source(name)
    records = [(position or "line 1", value) for position, value in read_records(data, source)]
    if source.errors:
        raise InputError(source.errors[0].replace(": skipped.", ":", 1))
    if len(records) == 1 and isinstance(entries := records[0][1], list):
        records = [(f"entry {number}", value) for number, value in enumerate(entries, 1)]
    step_ids = {_get_run_name(trace): set(_get_step_ids(trace)) for trace in traces}
    step_records: SideFile = {}
    for position, value in records:
        location = f"{name}, {position}"
        if not (isinstance(value, dict) and {"trajectory_id", "step_id"} <= value.keys()):
            raise InputError(
                f"{location}: each line needs trajectory_id, step_id, "
                "belief_before and belief_after."
            )
        run, step = key = str(value["trajectory_id"]), str(value["step_id"])
        if key in step_records:
            raise InputError(
                f"{location}: this step already has beliefs, in {step_records[key].location}."
            )
        if run in step_ids and step not in step_ids[run]:
            raise InputError(
                f"{location}: “{truncate_text(run, 40)}” has no step "
                f"“{truncate_text(step, 40)}”. Correct step_id."
            )
        step_records[key] = _StepRecord(location, value)
    if not any(run in step_ids for run, _ in step_records):
        raise InputError(
            f"No line of {name} is about these runs. A trajectory_id must be a run's name, such "
            f"as “{truncate_text(next(iter(step_ids), ''), 60)}”."
        )
    return step_records


def has_beliefs(trace: Trace, side_file: SideFile | None = None) -> bool:
    step_records = _get_step_records(trace, side_file or {})
    return any(
        step_record.fields.get(name) is not None for step_record in step_records for name in _FIELDS
    )


def load_provided_beliefs(
    trace: Trace, question: Question, side_file: SideFile | None = None
) -> Beliefs:
    """Build beliefs from provided values. A `side_file` record overrides the step's own fields."""
    readings = [
        (
            _parse_reading(step_record, "before", question),
            _parse_reading(step_record, "after", question),
        )
        for step_record in _get_step_records(trace, side_file or {})
    ]
    return Beliefs.from_readings(trace, question, GIVEN, "", readings)


def _get_run_name(trace: Trace) -> str:
    return str((get_asv_record(trace) or {}).get("trajectory_id", trace.title))


def _get_embedded_steps(trace: Trace) -> list[Mapping[str, Any]]:
    record = get_asv_record(trace)
    return list(record["steps"]) if record else [{}] * len(trace.steps)


def _get_step_ids(trace: Trace) -> list[str]:
    return [
        str(step.get("step_id", index)) for index, step in enumerate(_get_embedded_steps(trace))
    ]


def _get_step_records(trace: Trace, side_file: SideFile) -> list[_StepRecord]:
    run, location = _get_run_name(trace), format_trace_location(trace)
    return [
        side_file.get((run, name))
        or _StepRecord(f"{location}, step “{truncate_text(name, 40)}”", step)
        for name, step in zip(_get_step_ids(trace), _get_embedded_steps(trace), strict=True)
    ]


def _parse_reading(step_record: _StepRecord, side: str, question: Question) -> Reading:
    belief = _parse_candidate_values(step_record, f"belief_{side}", question)
    scores = _parse_candidate_values(step_record, f"raw_scores_{side}", question)
    if scores is not None and len(scores) < len(question.ids):
        raise InputError(
            f"{step_record.location}: raw_scores_{side} leaves a candidate out. Score each."
        )
    if belief is None:
        return (
            Reading(problem=_MISSING_BELIEF_MESSAGE)
            if scores is None
            else Reading(compute_softmax(scores), scores)
        )
    total = math.fsum(belief.values())
    if any(probability < 0 for probability in belief.values()):
        raise InputError(
            f"{step_record.location}: belief_{side} has a share below 0. Give probabilities."
        )
    if abs(total - 1) > SUM_TOLERANCE:
        raise InputError(
            f"{step_record.location}: belief_{side} sums to {total:.6g}, "
            "not to 1. Correct it, or give "
            f"log scores as raw_scores_{side}."
        )
    belief = {name: belief.get(name, 0) / total for name in question.ids}
    if scores is None:
        return Reading(belief, to_log_scores(belief), flags=("from_beliefs",))
    return Reading(belief, scores)


def _parse_candidate_values(
    step_record: _StepRecord, field: str, question: Question
) -> dict[str, float] | None:
    if (raw_values := step_record.fields.get(field)) is None:
        return None
    ids = question.ids
    if not isinstance(raw_values, dict):
        raise InputError(
            f"{step_record.location}: {field} must map each candidate's id to a number."
        )
    for name, number in raw_values.items():
        if name not in ids:
            raise InputError(
                f"{step_record.location}: {field} names “{truncate_text(name, 40)}”, "
                "which is not a candidate. "
                f"Use: {truncate_text(', '.join(ids), 200)}."
            )
        if type(number) not in (int, float) or not abs(number) <= _MAX_ABSOLUTE_SCORE:
            raise InputError(
                f"{step_record.location}: {field} has no usable number "
                f"for “{truncate_text(name, 40)}”. "
                "Write one, without quotes."
            )
    return {name: float(raw_values[name]) for name in ids if name in raw_values}
