"""A search index over the workspace's runs, which also groups the trials of each task."""

import csv
import io
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain

import pandas as pd

from car_core.text import format_count, inflect
from car_core.trace import Trace
from car_core.trace.spreadsheet import escape_csv_cell
from car_core.workspace import RunSummary

OUTCOMES = {"Failed": False, "Passed": True, "Unknown": None}

_OUTCOME_LABELS = {True: "✓ passed", False: "✕ failed", None: "unknown"}
_CSV_FIELDS = (
    *("id", "title", "task_id", "trial", "passed", "label", "model", "steps", "tool_calls"),
    *("tools", "tokens", "cost", "source", "format", "parent"),
)


class RunIndex:
    """Built once per workspace state, so that a search only scans precomputed text."""

    def __init__(
        self,
        listing: Mapping[str | None, list[RunSummary]],
        sample_ids: Container[str] = (),
        original_names: Mapping[str | None, str | None] | None = None,
    ) -> None:
        """`listing` and `original_names` are keyed by each file's unique name."""
        self.listing, self._original_names = listing, original_names or {}
        self.runs = runs = sorted(
            chain.from_iterable(listing.values()), key=lambda run: run.id in sample_ids
        )
        """The user's runs, then the samples. A run is listed once for each file that holds it."""
        self._by_member = {(run.source, run.id): run for run in runs}
        self._run_ids = {run.id for run in runs}
        self.files = list(dict.fromkeys(_get_file_group(run) for run in runs))
        self._search_texts = [_build_search_text(run) for run in runs]
        self._trials: dict[object, list[RunSummary]] = defaultdict(list)
        self._children: dict[str | None, list[RunSummary]] = defaultdict(list)
        self._files_with_pass: dict[object, set[str | None]] = defaultdict(set)
        for run in runs:
            self._children[run.parent].append(run)
            if run.task_id is not None or run.request:
                self._trials[_get_task_key(run)].append(run)
                if run.passed:
                    self._files_with_pass[_get_task_key(run)].add(run.source)

    def get_summary(self, trace: Trace) -> RunSummary:
        return self._by_member[trace.source, trace.id]

    def find_indexes(
        self, query: str = "", outcome: str | None = None, file: str | None = None
    ) -> list[int]:
        """Return the indexes of the runs that contain every word of `query` and match `outcome` and
        `file`.
        """
        indexes: Iterable[int] = range(len(self.runs))
        for word in query.casefold().split():
            indexes = [index for index in indexes if word in self._search_texts[index]]
        if outcome in OUTCOMES:
            indexes = [index for index in indexes if self.runs[index].passed is OUTCOMES[outcome]]
        return [
            index for index in indexes if file is None or _get_file_group(self.runs[index]) == file
        ]

    def list_contrasting_trials(self, run: RunSummary) -> list[RunSummary]:
        """Return the other runs of the same task with the opposite outcome, or all if `run` has no
        outcome.
        """
        trials = [
            trial
            for trial in self._trials.get(_get_task_key(run), ())
            if trial.id != run.id
            and (run.passed is None or trial.passed is (not run.passed))
            and not self._are_namesakes(trial.source, run.source)
        ]
        return sorted(trials, key=lambda trial: trial.source != run.source)

    def has_passing_trial(self, run: RunSummary) -> bool:
        file_names = self._files_with_pass.get(_get_task_key(run), ())
        return run.passed is False and any(
            not self._are_namesakes(file_name, run.source) for file_name in file_names
        )

    def list_with_subagents(self, runs: Iterable[RunSummary]) -> list[RunSummary]:
        """Return `runs`, then their sub-agents. One in several files is taken from its parent's."""
        selected_runs = list(runs)
        members = {(run.source, run.id) for run in selected_runs}
        for run in selected_runs:
            for child in self._children.get(run.id, ()):
                # A file that has its own copy of the parent keeps its sub-agents.
                is_own = child.source == run.source or (child.source, run.id) not in self._by_member
                if is_own and (child.source, child.id) not in members:
                    members.add((child.source, child.id))
                    selected_runs.append(child)
        return selected_runs

    def _are_namesakes(self, file_name: str | None, other_name: str | None) -> bool:
        """Return True for two files that were loaded under one name. They share no trials."""
        names = self._original_names
        return file_name != other_name and names.get(file_name, file_name) == names.get(
            other_name, other_name
        )

    def describe_runs(self, visible_runs: Sequence[RunSummary]) -> str:
        runs = [run for run in visible_runs if run.parent not in self._run_ids] or visible_runs
        failed_count = sum(run.passed is False for run in runs)
        unknown_count = sum(run.passed is None for run in runs)
        if not runs:
            return "No run matches."
        if unknown_count == len(runs):
            return f"{format_count(len(runs), 'run')}, with no recorded outcome."
        summary = f"{failed_count:,} of {format_count(len(runs), 'run')} failed"
        summary += (
            f", and {unknown_count:,} {inflect(unknown_count, 'lacks', 'lack')} an outcome."
            if unknown_count
            else "."
        )
        if paired_count := sum(map(self.has_passing_trial, runs)):
            verb = "has" if paired_count == 1 else "have"
            summary += f" {paired_count:,} of the failures {verb} a passing trial to compare with."
        return summary

    @cached_property
    def table(self) -> pd.DataFrame:
        runs = self.runs
        tasks = [run.task_id or None for run in runs]
        are_ids_numeric = all(len(task) < 16 and task.isdecimal() for task in tasks if task)
        columns = {
            "Run": [("↳ " if run.parent in self._run_ids else "") + run.title for run in runs],
            "Outcome": list(map(_format_outcome, runs)),
            "Task": [int(task) if task and are_ids_numeric else task for task in tasks],
            "Model": [run.model for run in runs],
            "Steps": [run.steps for run in runs],
            "Calls": [run.tool_calls for run in runs],
            "Tools": [", ".join(run.tools[:12]) for run in runs],
            "Tokens": [run.tokens for run in runs],
            "Cost": [run.cost for run in runs],
            "File": [run.source for run in runs],
        }
        return pd.DataFrame(columns).astype({"Tokens": "float", "Cost": "float"})


def to_csv(runs: Iterable[RunSummary]) -> bytes:
    text = io.StringIO()
    rows = ([_format_csv_cell(getattr(run, name)) for name in _CSV_FIELDS] for run in runs)
    csv.writer(text).writerows([_CSV_FIELDS, *rows])
    return text.getvalue().encode("utf-8-sig")


def _format_csv_cell(value: object) -> object:
    return escape_csv_cell(" ".join(value) if isinstance(value, list) else value)


def _get_file_group(run: RunSummary) -> str:
    """Return the file filter's entry for `run`.

    A directory is one entry, since it may hold thousands of files.
    """
    directory, separator, _ = (run.source or "").partition("/")
    return directory + separator or "(no file)"


def _get_task_key(run: RunSummary) -> object:
    """Return the key that groups trials.

    It includes the format, since every benchmark numbers its tasks from 0.
    """
    return (run.format, run.task_id) if run.task_id is not None else run.request


def _format_outcome(run: RunSummary) -> str:
    outcome_text = _OUTCOME_LABELS[run.passed]
    return (
        f"{outcome_text}: {run.label}"
        if run.label and run.label not in outcome_text
        else outcome_text
    )


def _build_search_text(run: RunSummary) -> str:
    words = (run.title, run.request, run.task_id, _format_outcome(run), run.model, run.source)
    return " ".join(filter(None, (*words, run.format, *run.tools))).casefold()
