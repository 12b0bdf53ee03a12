"""Describe the JSON keys and enum values of every stored dataclass.

`tests/fixtures/v1/stored_keys.json` lists them as of commit 4d156d5, by JSON path and not by class
name, so that classes can be renamed and moved. `tests/fixtures/workspace_v4/stored_keys.json` lists
those added since. Append to it, and never remove from it.
"""

import pkgutil
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Literal, get_args, get_origin, get_type_hints

from car_core import jobs
from car_core.comparison import Variant
from car_core.fixes.export import Suite
from car_core.jobs.evidence_settings import EvidenceSettings
from car_core.jobs.result_kind import ResultKind
from car_core.models import Model
from car_core.models.base import ModelResponse
from car_core.rollout import Rollout
from car_core.runtime.revisions import RevisionRecord
from car_core.trace import Trace
from car_core.workspace import RunSummary

# Types that are stored without a `ResultKind`.
STORED_TYPES = {
    "trace": Trace,
    "run summary": RunSummary,
    "reply": ModelResponse,
    "rollout": Rollout,
    "variant": Variant,
    "evidence settings": EvidenceSettings,
    "debater": Model,
    "revision record": RevisionRecord,
    "exported suite": Suite,
}
UNSTORED_PATHS = {"trace.siblings", "trace.source_path"}


def list_result_kinds():
    """Return each `ResultKind` that a module or a class of `car_core.jobs` defines."""
    modules = pkgutil.walk_packages(jobs.__path__, f"{jobs.__name__}.")
    values = [value for module in modules for value in vars(import_module(module.name)).values()]
    values += [getattr(value, "result_kind", None) for value in values if isinstance(value, type)]
    return [value for value in values if isinstance(value, ResultKind)]


def iter_stored_keys(annotation, path):
    """Yield `(path, key)` for each field and `(path, "=value")` for each `Literal` value."""
    annotation = getattr(annotation, "__value__", annotation)  # a `type X = ...` alias
    if is_dataclass(annotation):
        hints = get_type_hints(annotation)
        for field in fields(annotation):
            if (field_path := f"{path}.{field.name}") not in UNSTORED_PATHS:
                yield path, field.name
                yield from iter_stored_keys(hints[field.name], field_path)
    elif get_origin(annotation) is Literal:
        for value in get_args(annotation):
            yield path, f"={value}"
    else:
        for argument in get_args(annotation):
            yield from iter_stored_keys(argument, path)


def describe_stored_keys():
    """Return the keys and enum values at each JSON path."""
    keys_by_path = {}
    stored_types = STORED_TYPES | {kind.name: kind.result_type for kind in list_result_kinds()}
    for name, stored_type in stored_types.items():
        for path, key in dict.fromkeys(iter_stored_keys(stored_type, name)):
            keys_by_path.setdefault(path, []).append(key)
    return keys_by_path
