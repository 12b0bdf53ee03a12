"""The harness file being edited. Each section of the page changes its own part of it."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from uuid import uuid4

import streamlit as st

from car_core.errors import CarError, InputError
from car_core.harness_file import HarnessFile, build_harness, to_toml
from car_core.harness_file.editing import read_with_absolute_paths
from car_core.harness_file.marking import is_mark_file
from car_core.harness_file.prefill import LoggedTool, list_logged_tools, propose_harness_file
from car_core.scenarios import find_sample
from car_core.trace import Trace
from car_core.workspace.deletion import MARK_PREFIX
from car_core.workspace.harnesses import (
    assign_harness,
    get_assigned_harness,
    get_file_harness,
    group_runs_by_harness,
    list_harness_files,
    save_harness,
)
from pages.shared.state import get_app_context

_MAX_DRAFTS = 8


@dataclass
class HarnessDraft:
    trace: Trace
    file: HarnessFile
    source_path: Path | None = None
    """The path that the draft was read from or last saved to."""
    saved_file: HarnessFile | None = None
    """The contents of `source_path`."""
    load_error: str = ""
    """Why the run's current harness could not be opened for editing."""
    save_count: int = 0
    """Part of the keys of widgets that must show the stored state again after a save."""
    token: str = field(default_factory=lambda: uuid4().hex[:8])

    def build_key(self, *parts: object) -> str:
        """Return a widget key unique to this draft, so that drafts share no widget state."""
        return "-".join(map(str, ("setup", self.token, *parts)))

    @cached_property
    def runs(self) -> list[Trace]:
        """The run, and the others from its file."""
        return [self.trace, *(run for run in self.trace.siblings() if run.id != self.trace.id)]

    @cached_property
    def tools(self) -> list[LoggedTool]:
        return list_logged_tools(self.runs)

    @property
    def is_saved(self) -> bool:
        return self.file == self.saved_file

    @property
    def default_name(self) -> str:
        """A file name that overwrites no other saved harness."""
        if self.source_path in list_harness_files(get_app_context().workspace):
            return self.source_path.stem
        return find_unused_name(self.source_path.stem if self.source_path else self._log_name)

    @property
    def is_for_whole_file(self) -> bool:
        """Whether the run's harness is its file's. With none assigned, True unless a sample."""
        if is_mark_file(self.file):
            return False
        if assigned_path := _get_assigned_harness(self.trace):
            return assigned_path == get_file_harness(get_app_context().workspace, self.trace)
        return find_sample(self.trace) is None

    def save(self, name: str, whole_file: bool) -> None:
        """Validate the harness by building it, save it as `name`, and assign it to the run (or,
        with `whole_file`, its file).

        No other run's harness changes: if `name` is one, a numbered copy is saved.
        """
        if _is_taken(name, excluded_path=self.source_path):
            raise InputError("Another saved harness has this name. Pick a new one.")
        workspace = get_app_context().workspace
        build_harness(self.file, workspace.directory)
        if is_mark_file(self.file):
            whole_file = False
        elif name.startswith(MARK_PREFIX):  # such a file is deleted with its run
            name = find_unused_name(self._log_name)
        if _is_taken(name) and not self.is_saved and self._has_other_users(whole_file):
            name = find_unused_name(name)
        self.source_path = save_harness(workspace, name, to_toml(self.file))
        self.saved_file = self.file.model_copy(deep=True)
        self.save_count += 1
        apply_harness(self.trace, self.source_path, whole_file)
        _cache_draft(self)

    @property
    def _log_name(self) -> str:
        return Path(self.trace.source or "harness").name.partition(".json")[0]

    def _has_other_users(self, whole_file: bool) -> bool:
        """Return True if `source_path` is assigned to a run that this save is not meant for."""
        runs = group_runs_by_harness(get_app_context().workspace).get(str(self.source_path), [])
        return any(
            run.source != self.trace.source or not (whole_file or run.id == self.trace.id)
            for run in runs
        )


def get_draft(trace: Trace) -> HarnessDraft:
    drafts: dict[object, HarnessDraft] = st.session_state.setdefault("setup_drafts", {})
    if (draft := drafts.get(_get_cache_key(trace))) is None:
        _cache_draft(draft := create_draft(trace))
    return draft


def create_draft(trace: Trace) -> HarnessDraft:
    """Create a draft from the run's current harness file, or else from its log."""
    assigned_path, load_error = _get_assigned_harness(trace), ""
    if assigned_path and ".py:" in assigned_path:
        load_error = "This run's harness is written in Python. Saving a file here takes its place."
    elif assigned_path:
        try:
            file = read_with_absolute_paths(Path(assigned_path))
            return HarnessDraft(trace, file, Path(assigned_path), file.model_copy(deep=True))
        except CarError as error:
            load_error = str(error)
    sample = find_sample(trace)
    if sample and (sample_path := sample.path.with_suffix(".toml")).exists():
        return HarnessDraft(trace, read_with_absolute_paths(sample_path), load_error=load_error)
    return HarnessDraft(trace, propose_harness_file(trace), load_error=load_error)


def apply_harness(trace: Trace, path: Path | None, whole_file: bool = False) -> None:
    """Assign the harness at `path` to `trace`.

    If `path` is None, a sample reverts to its own harness.
    """
    assign_harness(get_app_context().workspace, trace, str(path or ""), whole_file)


def find_unused_name(preferred_name: str) -> str:
    stem = preferred_name[:60] if _normalize_name(preferred_name[:60]) else "harness"
    names = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
    return next(name for name in names if not _is_taken(name))


def _is_taken(name: str, excluded_path: Path | None = None) -> bool:
    """Return True if a saved harness has `name`, ignoring case and punctuation, which may map to
    the same file.
    """
    other_paths = (
        path for path in list_harness_files(get_app_context().workspace) if path != excluded_path
    )
    return any(_normalize_name(path.stem) == _normalize_name(name) for path in other_paths)


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _get_assigned_harness(trace: Trace) -> str | None:
    return (
        None
        if get_app_context().is_demo
        else get_assigned_harness(get_app_context().workspace, trace)
    )


def _get_cache_key(trace: Trace) -> object:
    """Return the draft's cache key, which changes when the run's harness is reassigned or its file
    is modified.
    """
    assigned_path = _get_assigned_harness(trace)
    path = Path(assigned_path or "")
    return trace.id, assigned_path, path.is_file() and path.stat().st_mtime_ns


def _cache_draft(draft: HarnessDraft) -> None:
    drafts = st.session_state.setdefault("setup_drafts", {})
    for cache_key in [cache_key for cache_key, other in drafts.items() if other is draft]:
        del drafts[cache_key]
    drafts[_get_cache_key(draft.trace)] = draft
    if len(drafts) > _MAX_DRAFTS:
        del drafts[next(iter(drafts))]
