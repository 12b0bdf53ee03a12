"""Store harness files in the workspace directory, and assign them to runs."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from car_core.errors import InputError, WorkspaceError
from car_core.trace import Trace
from car_core.workspace.deletion import MARK_PREFIX
from car_core.workspace.scoped_settings import Scope
from car_core.workspace.store import Workspace
from car_core.workspace.summary import RunSummary

_SETTING_KEY = "harness"


def list_harness_files(workspace: Workspace) -> list[Path]:
    return sorted((workspace.directory / "harnesses").glob("*.toml"))


def save_harness(workspace: Workspace, name: str, toml: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", name).strip("-.")[:80]
    if not stem:
        raise InputError("The harness needs a name with a letter or digit in it.")
    path = workspace.directory / "harnesses" / f"{stem}.toml"
    try:
        path.parent.mkdir(exist_ok=True)
        temporary_path = path.with_suffix(".draft")
        temporary_path.write_text(toml, encoding="utf-8")
        temporary_path.replace(path)
    except OSError as error:
        raise WorkspaceError(f"Cannot save {path}: {error.strerror}. Free some space.") from None
    return path


def assign_harness(workspace: Workspace, trace: Trace, path: str, whole_file: bool = False) -> None:
    """Assign the harness file `path` to `trace`. An empty `path` means no harness.

    With `whole_file`, it applies to every run of the same file, except other runs that are marked.
    """
    settings, file_name = workspace.scoped_settings, workspace.find_file(trace)
    if not whole_file or file_name is None:
        settings.set_value(_SETTING_KEY, Scope(file_name, trace.id), path)
        return
    replaced_scopes = [
        scope
        for scope, run_path in settings.list_values(_SETTING_KEY).items()
        if scope.file_name == file_name and not _is_mark(run_path)
    ] + [Scope(file_name, trace.id), Scope(None, trace.id)]
    settings.set_value(_SETTING_KEY, Scope(file_name), path, replacing=replaced_scopes)


def get_assigned_harness(workspace: Workspace, trace: Trace) -> str | None:
    get_path = partial(workspace.scoped_settings.get_value, _SETTING_KEY)
    return _resolve_harness_path(get_path, workspace.find_file(trace), trace.id)


def get_file_harness(workspace: Workspace, trace: Trace) -> str | None:
    """Return the harness path assigned to the whole file of `trace`."""
    scope = Scope(workspace.find_file(trace))
    return workspace.scoped_settings.get_value(_SETTING_KEY, scope) or None


def group_runs_by_harness(workspace: Workspace) -> dict[str | None, list[RunSummary]]:
    """Return the runs assigned to each harness path. The key None lists unassigned runs."""
    paths = workspace.scoped_settings.list_values(_SETTING_KEY)
    runs_by_path: dict[str | None, list[RunSummary]] = {}
    for file_name, runs in workspace.list_runs_by_file().items():
        for run in runs:
            path = _resolve_harness_path(paths.get, file_name, run.id)
            runs_by_path.setdefault(path, []).append(run)
    return runs_by_path


def _resolve_harness_path(
    get_path: Callable[[Scope], str | None], file_name: str | None, run_id: str
) -> str | None:
    """Return the run's harness path, or else its file's. An empty run path means no harness."""
    # The second scope holds an assignment that was made before the run was in any file.
    scopes = Scope(file_name, run_id), Scope(None, run_id), Scope(file_name)
    return next((path for path in map(get_path, scopes) if path is not None), None) or None


def _is_mark(path: str) -> bool:
    return Path(path).name.startswith(MARK_PREFIX)
