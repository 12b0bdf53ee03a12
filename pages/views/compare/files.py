"""List and select the loaded result files that can be sides of a comparison."""

import posixpath
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import streamlit as st

from car_core.comparison.sides import deduplicate_names, derive_side_names
from car_core.scenarios import samples
from car_core.trace import compute_hash
from car_core.workspace import RunSummary
from car_core.workspace.files import LoadedFile
from pages.shared.state import get_app_context

SAMPLE_SCENARIO = "configurations"

_MAX_RECENT_FILES = 20


@dataclass(frozen=True)
class RunProfile:
    """The tools, requests and task ids of some runs, used to guess whether others share their
    agent.
    """

    tools: frozenset[str]
    requests: frozenset[str]
    task_ids: frozenset[tuple[str | None, str]]

    @classmethod
    def from_runs(cls, runs: Sequence[RunSummary]) -> RunProfile:
        return cls(
            frozenset(tool for run in runs for tool in run.tools),
            frozenset(run.request for run in runs if run.request),
            frozenset((run.format, run.task_id) for run in runs if run.task_id is not None),
        )

    def is_similar_to(self, other: RunProfile) -> bool:
        """Compare requests, then tools, then task ids.

        Ids are last because every benchmark numbers from 0.
        """
        if self.requests & other.requests:
            return True
        if self.tools and other.tools:
            return 2 * len(self.tools & other.tools) > min(len(self.tools), len(other.tools))
        return bool(self.task_ids & other.task_ids)


@dataclass(frozen=True)
class ResultFile:
    name: str
    source: str
    file_numbers: tuple[int, ...]
    """The numbers of the workspace files that this entry consists of."""
    runs: Sequence[RunSummary]
    scenario: str | None
    """The scenario name if this is a sample file, else None."""

    @cached_property
    def run_ids(self) -> tuple[str, ...]:
        return tuple(run.id for run in self.runs)

    @cached_property
    def profile(self) -> RunProfile:
        return RunProfile.from_runs(self.runs)

    def is_comparable_to(self, other: ResultFile) -> bool:
        """Return True if the profiles are similar and neither file has all runs of the other."""
        run_ids, other_run_ids = set(self.run_ids), set(other.run_ids)
        return not (
            run_ids <= other_run_ids or other_run_ids <= run_ids
        ) and self.profile.is_similar_to(other.profile)

    @cached_property
    def key(self) -> str:
        return compute_hash(self.source, self.run_ids)[:8]


def list_result_files() -> dict[str, ResultFile]:
    """Return the result files by key, in load order, plus each directory of several files."""
    workspace = get_app_context().workspace
    top_level_runs = {run.id: run for run in workspace.list_runs() if run.parent is None}
    loaded_files = [
        file
        for file in workspace.list_files()
        if not top_level_runs.keys().isdisjoint(file.run_ids)
    ]
    entries = [(file.source or "runs", [file]) for file in loaded_files]
    name_counts = Counter(file.original_name for file in loaded_files)
    short_names = derive_side_names([source for source, _ in entries])
    # Files that were loaded under one name keep the names that the other pages show.
    names = [
        file.source if file.source and name_counts[file.original_name] > 1 else short_name
        for file, short_name in zip(loaded_files, short_names, strict=True)
    ]
    files_by_directory: dict[str, list[LoadedFile]] = {}
    for file in loaded_files:
        files_by_directory.setdefault(posixpath.dirname(file.source or ""), []).append(file)
    for directory, parts in files_by_directory.items():
        if directory and len(parts) > 1:
            names.append(f"{directory}/")
            entries.append((f"{directory}/", parts))
    scenarios = {sample.trace.id: sample.scenario for sample in samples()}
    result_files = []
    for name, (source, parts) in zip(deduplicate_names(names), entries, strict=True):
        runs = [
            top_level_runs[run_id]
            for part in parts
            for run_id in part.run_ids
            if run_id in top_level_runs
        ]
        numbers = tuple(part.number for part in parts)
        result_files.append(ResultFile(name, source, numbers, runs, scenarios.get(runs[0].id)))
    return {file.key: file for file in result_files}


def get_default_selection(files: dict[str, ResultFile]) -> list[str]:
    """Return the keys of the user's last two comparable files, else the last, else the sample's."""
    user_files = [file for file in files.values() if file.scenario is None][-_MAX_RECENT_FILES:]
    pairs = ([a, b] for b, a in combinations(reversed(user_files), 2) if a.is_comparable_to(b))
    selected_files = next(pairs, user_files[-1:]) or [
        file for file in files.values() if file.scenario == SAMPLE_SCENARIO
    ]
    return [file.key for file in selected_files]


def find_unrelated_files(selected_files: Sequence[ResultFile]) -> list[ResultFile]:
    """Return the files dissimilar to the file that most others resemble.

    The later file wins a tie.
    """
    dissimilar_groups = (
        [
            other
            for other in selected_files
            if other is not file and not other.profile.is_similar_to(file.profile)
        ]
        for file in reversed(selected_files)
    )
    return min(dissimilar_groups, key=len, default=[])


def format_file_label(file: ResultFile) -> str:
    return f"{file.name} · {len(file.run_ids):,}"


def clear_view_params() -> None:
    """Remove the query parameters that apply only to the previously selected files."""
    for name in ("split", "pair", "rule", "task", "side"):
        st.query_params.pop(name, None)


def select_loaded_files(sources: Collection[str | None], files: dict[str, ResultFile]) -> None:
    """Select the files loaded from `sources`.

    A single file is added to the selected files comparable to it.
    """
    keys = list(
        {file.source: key for key, file in files.items() if file.source in sources}.values()
    )
    selected_keys = st.query_params.get("files", "").split(",") if len(keys) == 1 else []
    user_files = (
        files[key] for key in selected_keys if key in files and files[key].scenario is None
    )
    retained_keys = [file.key for file in user_files if file.is_comparable_to(files[keys[0]])]
    clear_view_params()
    st.query_params.update(files=",".join([*retained_keys, *keys]), tasks="".join(keys[:1]))
