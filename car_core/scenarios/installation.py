"""Add the samples to a workspace, without restoring those that the user deleted."""

from collections.abc import Sequence
from dataclasses import replace

from car_core.scenarios.catalogue import restore_stored_results, samples
from car_core.trace import Trace, compute_hash
from car_core.workspace import Workspace

_HASH_KEY = "installed samples"
_VERSION_1_HASH_KEY = "samples"


def add_samples(workspace: Workspace, traces: Sequence[Trace] | None = None) -> None:
    """Add the sample runs `traces` (default: all), deleted or not, with their bundled results."""
    if traces is None:
        traces = [sample.trace for sample in samples()]
    # Without a path, an upgrade that is installed elsewhere updates the same files.
    workspace.add([replace(trace, source_path=None) for trace in traces])
    restore_stored_results(workspace, traces)


def update_samples(workspace: Workspace) -> None:
    """Add the samples that are not deleted, once for each set of bundled samples."""
    traces = [sample.trace for sample in samples()]
    samples_hash, installed_hash = (
        compute_hash([trace.id for trace in traces]),
        workspace.get_setting(_HASH_KEY),
    )
    if installed_hash == samples_hash:
        return
    if installed_hash is None and workspace.get_setting(_VERSION_1_HASH_KEY):
        # Version 1 did not record deletions, so a sample that is missing counts as deleted.
        workspace.delete(trace.id for trace in traces if not workspace.has_run(trace.id))
    add_samples(workspace, [trace for trace in traces if not workspace.is_deleted(trace.id)])
    workspace.set_setting(_HASH_KEY, samples_hash)
