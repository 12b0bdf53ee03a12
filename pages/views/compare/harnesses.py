"""The harnesses that a comparison or a fix test can choose from."""

from collections.abc import Sequence
from pathlib import Path

from car_core.errors import CarError
from car_core.harness import Harness
from car_core.harness_file import load_harness
from car_core.harness_file.marking import REPEATED_LABEL
from car_core.harness_file.serialization import read_harness_file
from car_core.trace import Trace
from car_core.workspace import RunSummary
from car_core.workspace.harnesses import (
    get_assigned_harness,
    group_runs_by_harness,
    list_harness_files,
)
from pages.shared.state import get_app_context
from pages.views.compare.files import RunProfile


def list_saved_harness_files() -> dict[str, Path]:
    """Return the paths of the harnesses saved on the Setup page, by label, without loading them."""
    paths = () if get_app_context().is_demo else list_harness_files(get_app_context().workspace)
    return {f"Harness {path.stem}": path for path in paths}


def list_alternative_harnesses(trace: Trace) -> dict[str, Path]:
    """Return the saved harnesses that could replace the one assigned to `trace`."""
    workspace = get_app_context().workspace
    assigned_path = get_assigned_harness(workspace, trace)
    if not (
        other_paths := {
            name: path
            for name, path in list_saved_harness_files().items()
            if str(path) != assigned_path
        }
    ):
        return {}
    assigned_runs = group_runs_by_harness(workspace)
    profile = RunProfile.from_runs(workspace.list_file_runs(trace))
    return {
        name: p
        for name, p in other_paths.items()
        if _is_compatible(p, assigned_runs.get(str(p), []), profile)
    }


def _is_compatible(path: Path, assigned_runs: Sequence[RunSummary], profile: RunProfile) -> bool:
    """Match the harness at `path` to `profile` by `assigned_runs`, or else by its tool names."""
    try:
        file = read_harness_file(path)
    except CarError:
        return True  # the error is reported when the harness is selected
    rules = file.outcome.rules if file.outcome else []
    if any(rule.label == REPEATED_LABEL for rule in rules):
        return False
    if assigned_runs:
        return RunProfile.from_runs(assigned_runs).is_similar_to(profile)
    tool_names = {*file.tools, *filter(None, (rule.called or rule.not_called for rule in rules))}
    return not tool_names or not tool_names.isdisjoint(profile.tools)


def load_if_path[T](choice: T | Path) -> T | Harness:
    return load_harness(choice) if isinstance(choice, Path) else choice
