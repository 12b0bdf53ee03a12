"""The variants that a user saved for a run. They are inputs of fix tests and comparisons."""

from car_core.comparison.variants import Variant
from car_core.trace import Trace
from car_core.workspace import Workspace

_VARIANT_KIND = "variant"


def save_variant(workspace: Workspace, trace: Trace, variant: Variant) -> None:
    """Store `variant` for `trace`, replacing one with the same title."""
    workspace.save_result(trace.id, _VARIANT_KIND, variant, variant.title)


def load_variants(workspace: Workspace, trace: Trace) -> dict[str, Variant]:
    """Return the variants of `trace` by name, oldest first."""
    entries = workspace.load_results(trace.id, _VARIANT_KIND, Variant)
    return {entry.key: entry.value for entry in reversed(entries)}


def delete_variant(workspace: Workspace, trace: Trace, name: str) -> None:
    workspace.delete_result(trace.id, _VARIANT_KIND, name)
