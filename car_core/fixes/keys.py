"""The key of a stored fix result. The record names and their keys are a stored format."""

from collections.abc import Sequence

from car_core.comparison.configurations import Baseline
from car_core.comparison.variants import Variant, as_storable_variant
from car_core.fixes.application import Fix, get_fix_title
from car_core.fixes.results import Start
from car_core.fixes.runner import build_arms
from car_core.models import Model, compute_fingerprint
from car_core.models.identity import to_hashed_settings
from car_core.runtime.session import Session
from car_core.trace import Trace, compute_hash
from car_core.trace.stored_names import create_hash_record

SUFFIX_SEPARATOR = "+"


def compute_result_key(
    runs: Sequence[Trace], baseline: Baseline, fixes: Sequence[Fix], seed: int
) -> str:
    """Hash the inputs of a fix test.

    What format version 1 left out goes in a suffix: the seed, and the fingerprints of fixes that
    are code.
    """
    records, code_fingerprints = [], []
    for fix, arms_by_run in zip(fixes, build_arms(Session(), runs, baseline, fixes), strict=True):
        applied = [(run, arms) for run, arms in zip(runs, arms_by_run, strict=True) if arms]
        starts = [(run.id, _to_start_record(Start.from_plan(a.fixed_plan))) for run, a in applied]
        variant = as_storable_variant(fix)
        records.append((get_fix_title(fix), variant and _to_variant_record(variant), starts))
        arms = applied[0][1]
        if callable(policy := arms.fixed_plan.policy):
            code_fingerprints.append(compute_fingerprint(policy))
        if variant is None and arms.fixed is not arms.control:
            code_fingerprints.append(arms.fixed.harness.fingerprint)
    suffix = [compute_hash(seed, code_fingerprints)] if seed or code_fingerprints else []
    return SUFFIX_SEPARATOR.join([compute_hash(records), *suffix])


def _to_variant_record(variant: Variant) -> object:
    values = {
        "name": variant.name,
        "model": _to_model_record(variant.model),
        "temperature": _normalize_number(variant.temperature),
        "system_prompt": variant.system_prompt,
        "add_to_prompt": variant.add_to_prompt,
        "hide_tools": variant.hide_tools,
        "describe_tools": variant.describe_tools,
        "max_steps": variant.max_steps,
    }
    return create_hash_record("Variant", values)


def _to_start_record(start: Start) -> object:
    values = {
        "step": start.step,
        "action": start.action,
        "observation": start.observation,
        "context": start.context,
        "model": _to_model_record(start.model),
    }
    return create_hash_record("Start", values)


def _to_model_record(model: str | Model | None) -> object:
    if isinstance(model, Model):
        settings = to_hashed_settings(model).items()
        return create_hash_record(
            "Model", {key: _normalize_number(value) for key, value in settings}
        )
    return model


def _normalize_number(value: object) -> object:
    """Hash 300.0 like 300, because loading a stored variant converts its integers to floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
