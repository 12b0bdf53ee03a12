"""The job that imports log files into a workspace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from car_core import importers
from car_core.errors import InputError
from car_core.jobs.base import TransientJob
from car_core.models import JobCancelledError
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.runtime.session import Session
from car_core.text import format_count, inflect
from car_core.trace import compute_hash
from car_core.workspace import Workspace

type Upload = tuple[str, bytes]
"""A file's name and content."""


@dataclass(frozen=True)
class LoadResult:
    sentence: str
    skipped: list[str]
    first_run_id: str
    """The first failed run, or else the first run."""
    first_file_name: str | None
    file_names: set[str | None]


class LoadJob(TransientJob[LoadResult]):
    """Imports `logs`, a path or uploads. It releases them when it ends, so it runs only once."""

    title = "Reading the logs"

    def __init__(self, logs: str | Sequence[Upload], workspace: Workspace) -> None:
        self._batches: list[str | list[Upload]] = (
            [logs] if isinstance(logs, str) else [*_split_namesakes(logs)]
        )
        self._key = compute_hash(
            logs if isinstance(logs, str) else [(name, hash(data)) for name, data in logs]
        )
        self._workspace = workspace

    @property
    def key(self) -> str:
        return f"load/{self._key}"

    def estimate_cost(self) -> CostEstimate:
        return NO_COST

    async def run(self, session: Session) -> LoadResult:
        imports, skipped = self._read_batches()
        if session.stop_reason:
            raise JobCancelledError
        added = [self._workspace.add_runs(loaded.traces) for loaded in imports]
        traces = [trace for loaded in imports for trace in loaded.traces]
        file_names = [name for batch in added for name in batch.file_names]
        index = next((i for i, run in enumerate(imports[0].runs) if run.passed is False), 0)
        sentence = _describe_load(imports, sum(len(batch.new_run_ids) for batch in added))
        renames = {name: t.source for name, t in zip(file_names, traces, strict=True)}
        if new_names := [name for name, source in renames.items() if name != source]:
            suffix = f" and {len(new_names) - 1:,} more" if len(new_names) > 1 else ""
            sentence += f" Listed as {new_names[0]}{suffix}."
        return LoadResult(sentence, skipped, traces[index].id, file_names[index], set(file_names))

    def _read_batches(self) -> tuple[list[importers.ImportResult], list[str]]:
        """Return the imports, and messages about what was skipped. Raise if nothing was read."""
        batches, self._batches = self._batches, []
        imports, errors = [], []
        for batch in batches:
            try:
                imports.append(
                    importers.read_path(batch)
                    if isinstance(batch, str)
                    else importers.read_files(batch)
                )
            except InputError as error:
                errors.append(str(error))
        if not imports:
            raise InputError(" ".join(errors))
        return imports, errors + [message for loaded in imports for message in loaded.skipped]


def _split_namesakes(uploads: Sequence[Upload]) -> list[list[Upload]]:
    """Split `uploads` into batches with distinct names, because the importer groups by name."""
    batches: dict[int, list[Upload]] = {}
    name_counts: Counter[str] = Counter()
    for name, data in uploads:
        name_counts[name] += 1
        batches.setdefault(name_counts[name], []).append((name, data))
    return list(batches.values())


def _describe_load(imports: Sequence[importers.ImportResult], new_count: int) -> str:
    trace_count = sum(len(loaded.traces) for loaded in imports)
    subagent_count = trace_count - sum(loaded.run_count for loaded in imports)
    formats = {loaded.format for loaded in imports}
    format_key = formats.pop() if len(formats) == 1 else "mixed"
    format_name = importers.FORMAT_NAMES.get(format_key, "several formats")
    sentence = (
        f"Loaded {format_count(new_count, 'run')} ({format_name})."
        if new_count
        else "Nothing new was loaded."
    )
    if duplicate_count := trace_count - new_count:
        verb = inflect(duplicate_count, "was", "were")
        return f"{sentence} {duplicate_count:,} {verb} here already."
    if subagent_count:
        return f"{sentence} {subagent_count:,} of them started within another, as a sub-agent does."
    return sentence
