"""Group runs into sides. A side is the runs of one configuration."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from car_core.comparison.variants import Variant
from car_core.errors import InputError
from car_core.rollout import Provenance
from car_core.text import format_count
from car_core.trace import Trace, as_text, truncate_text
from car_core.trace.model import LOGGED_METADATA_KEY

MAX_SIDES = 12
PROBLEM_FIELD = "inconclusive_reason"
"""The metadata field that says why a run has no outcome."""
_EXTENSION_PATTERN = re.compile(r"(\.(jsonl?|ndjson|eval|traj|gz|zst|zip))+$")
_TRACE_FIELDS = ("model", "source", "task_id", "trial", "name", "label")


@dataclass(frozen=True)
class Side:
    name: str
    runs: Sequence[Trace]
    """A run whose `passed` is None is inconclusive."""
    pending: Sequence[Trace] = ()
    """A placeholder for each planned run that has not finished."""
    provenance: Provenance | None = None
    variant: Variant | None = None
    """The variant that produced the runs, if they were run now."""


def get_field_value(run: Trace, field: str) -> str | None:
    """Look up `field` as a `Trace` attribute, a sampling setting, or a dotted metadata path."""
    value: object
    if field in _TRACE_FIELDS and getattr(run, field) is not None:
        value = getattr(run, field)
    elif field in (details := _merge_metadata(run)):
        value = details[field]
    else:
        value = details
        for key in field.removeprefix("metadata.").split("."):
            value = value.get(key) if isinstance(value, dict) else None
    if field == "tag" and value is None:
        return get_field_value(run, "tags")
    if isinstance(value, list):
        value = ", ".join(map(as_text, value))
    return None if value in (None, "") else as_text(value)


def _merge_metadata(run: Trace) -> dict[str, Any]:
    logged_labels = run.metadata.get(LOGGED_METADATA_KEY)
    return (logged_labels if isinstance(logged_labels, dict) else {}) | run.settings | run.metadata


def find_varying_fields(runs: Sequence[Trace]) -> dict[str, int]:
    """Return the fields that can split or pair `runs`, with their distinct value counts."""
    names = dict.fromkeys(["model", "source", "trial", "name"])
    for run in runs:
        for key, value in _merge_metadata(run).items():
            if isinstance(value, str | int | float) or key == "tags":
                names[key] = None
    counts = {name: len({get_field_value(run, name) for run in runs} - {None}) for name in names}
    return {name: count for name, count in counts.items() if count > 1}


def split_runs(runs: Sequence[Trace], field: str) -> list[Side]:
    """Return one side per value of `field`, in order of first appearance."""
    groups: dict[str, list[Trace]] = defaultdict(list)
    for run in runs:
        groups[get_field_value(run, field) or f"(no {field})"].append(run)
    if not 2 <= len(groups) <= MAX_SIDES:
        usable_fields = [
            name for name, count in find_varying_fields(runs).items() if count <= MAX_SIDES
        ]
        advice = (
            f"Split by one of: {', '.join(usable_fields)}."
            if usable_fields
            else "Add a second file."
        )
        raise InputError(
            f"Splitting by {field} gives {format_count(len(groups), 'group')}, "
            f"and a comparison takes 2 to {MAX_SIDES}. {advice}"
        )
    return deduplicate_side_names(
        [Side(truncate_text(name, 60), members) for name, members in groups.items()]
    )


def deduplicate_side_names(sides: Sequence[Side]) -> list[Side]:
    names = deduplicate_names([side.name for side in sides])
    return [replace(side, name=name) for side, name in zip(sides, names, strict=True)]


def deduplicate_names(names: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names, 1)]


def derive_side_names(paths: Sequence[str]) -> list[str]:
    """Return each file name without extensions, prefixed by its directory if names collide."""
    pure_paths = [PurePath(path) for path in paths]
    names = [
        _EXTENSION_PATTERN.sub("", pure_path.name) or str(pure_path) for pure_path in pure_paths
    ]
    return [
        f"{pure_path.parent.name}/{name}"
        if names.count(name) > 1 and pure_path.parent.name
        else name
        for pure_path, name in zip(pure_paths, names, strict=True)
    ]
