"""Load traces from files, directories and archives."""

import gc
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from car_core.errors import InputError
from car_core.importers import limits
from car_core.importers.archives import ARCHIVE_MAGICS, ZIP_MAGIC, Unpacker
from car_core.importers.detection import read_traces
from car_core.importers.diagnosis import NotATraceError, describe_non_json_file
from car_core.importers.documents import has_json_prefix, read_records
from car_core.importers.formats import inspect_ai
from car_core.importers.source import Source
from car_core.importers.subagents import REWARD_FILE, link_parent_traces
from car_core.importers.warnings import describe_missing_data
from car_core.text import format_count
from car_core.trace import Trace
from car_core.trace.inferred_schemas import infer_schemas

_HEAD_BYTES = 4096

_Files = Iterable[tuple[str, Callable[[], bytes]]]


@dataclass(frozen=True)
class ImportResult:
    traces: list[Trace]
    """The runs in the file's order, then their sub-agents and continuations."""
    skipped: list[str]
    """Messages that describe what could not be read, and its location."""
    format: str
    """A key of `FORMAT_NAMES`, or "mixed"."""
    run_count: int

    @property
    def runs(self) -> list[Trace]:
        """The top-level traces, one per attempt at a task: `traces` without the sub-agents."""
        return self.traces[: self.run_count]


def load(path: str | PathLike[str], *, subagents: bool = False) -> list[Trace]:
    """Return the runs in the file or directory `path`, in any supported format.

    A warning is emitted for each skipped item. If `subagents` is True, sub-agent runs are appended,
    each with `parent` set.
    """
    loaded = read_path(path)
    for sentence in loaded.skipped:
        warnings.warn(sentence, stacklevel=2)
    return loaded.traces if subagents else loaded.runs


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector.

    Parsing allocates millions of live objects, and scanning them would double the load time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_garbage_collection()
def read_path(path: str | PathLike[str]) -> ImportResult:
    path = Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser fails on "~nobody"
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir fails on a name that is too long
        return read_bytes(_read_file_bytes(path), _sanitize_filename(path.name), path.parent)
    files = list(islice(_walk_files(path), limits.MAX_FILES + 1))
    if len(files) > limits.MAX_FILES:
        raise limits.LimitError(
            f"{path} holds more than {limits.MAX_FILES:,} files, which is the limit. "
            "Load a folder within it."
        )
    paths_by_name = {_sanitize_filename(file.relative_to(path).as_posix()): file for file in files}
    collector = _TraceCollector(path)
    collector.add_files(
        (name, partial(_read_file_bytes, paths_by_name[name], sniff=True))
        for name in _sort_naturally(paths_by_name)
    )
    return collector.build_result(f"The folder {_sanitize_filename(str(path))}")


@_disable_garbage_collection()
def read_bytes(data: bytes, name: str, directory: Path | None = None) -> ImportResult:
    collector = _TraceCollector(directory)
    collector.add_file(data, name, Unpacker(name))
    return collector.build_result(name)


@_disable_garbage_collection()
def read_files(files: Iterable[tuple[str, bytes]]) -> ImportResult:
    """Read `(name, data)` pairs together, like a directory, so that sub-agents are linked to their
    parents.
    """
    file_list = list(files)
    if len(file_list) == 1:
        return read_bytes(file_list[0][1], file_list[0][0])
    collector = _TraceCollector()
    collector.add_files((name, partial(bytes, data)) for name, data in file_list)
    return collector.build_result("The upload")


@dataclass
class _TraceCollector:
    directory: Path | None = None
    """The directory that file names are relative to. None for an upload."""
    converted_traces: list[Trace] = field(default_factory=list)
    native_traces: list[Trace] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    non_trace_files: dict[str, str] = field(default_factory=dict)
    """Maps the name of each non-trace file to a message that describes its apparent type."""
    rewards: dict[str, str] = field(default_factory=dict)

    def add_files(self, files: _Files, unpacker: Unpacker | None = None, depth: int = 0) -> None:
        for name, read_content in files:
            try:
                if name.endswith(REWARD_FILE):
                    self.rewards[name] = read_content()[:40].decode(errors="replace")
                else:
                    self.add_file(read_content(), name, unpacker or Unpacker(name), depth)
            except NotATraceError as error:
                self.non_trace_files[name] = str(error)
            except InputError as error:
                if unpacker and isinstance(error, limits.LimitError):
                    raise
                self.skipped.append(str(error))

    def add_file(self, data: bytes, name: str, unpacker: Unpacker, depth: int = 0) -> None:
        if len(data) > limits.MAX_FILE_BYTES:
            raise limits.create_size_limit_error(name, limits.MAX_FILE_BYTES)
        if data.startswith(ARCHIVE_MAGICS) and depth >= limits.MAX_ARCHIVE_NESTING:
            raise limits.LimitError(
                f"{unpacker.name} holds archives more than {limits.MAX_ARCHIVE_NESTING} deep, "
                "which is the limit. Unpack it first."
            )
        if data.startswith(ZIP_MAGIC):
            return self._add_zip(data, name, unpacker, depth)
        if data.startswith(ARCHIVE_MAGICS):
            content, is_complete = unpacker.unpack_stream(data)
            error_message = (
                f"{name} is a compressed file that is cut off or damaged. Copy it again."
            )
            if not is_complete and not content:
                raise InputError(error_message)
            if not is_complete:
                self.skipped.append(error_message)
            return self.add_file(content, re.sub(r"\.(gz|zst)$", "", name), unpacker, depth + 1)
        if not has_json_prefix(data[:_HEAD_BYTES]):
            raise NotATraceError(describe_non_json_file(data, name))
        source = Source(name)
        # The error is raised after the block, which frees the partly parsed values.
        with suppress(MemoryError):
            return self._add_traces(source, *read_traces(read_records(data, source), source))
        raise limits.LimitError(
            f"{name} does not fit in the available memory. "
            "Split it into smaller files and load them one at a time."
        )

    def _add_zip(self, data: bytes, name: str, unpacker: Unpacker, depth: int) -> None:
        archive = unpacker.open_zip(data)
        read_member = partial(unpacker.read_member, archive, data)
        names = _sort_naturally(
            {n for n in archive.namelist() if not _is_hidden(n) and n[-1:] != "/"}
        )
        if inspect_ai.is_eval(names):
            source = Source(name)
            self._add_traces(source, inspect_ai.read_eval(names, read_member, source), [])
        else:
            directory = name[: name.rfind("/") + 1]
            self.add_files(
                ((directory + n, partial(read_member, n)) for n in names), unpacker, depth + 1
            )

    def _add_traces(
        self, source: Source, converted_traces: list[Trace], native_traces: list[Trace]
    ) -> None:
        if not converted_traces and not native_traces:
            raise InputError(
                source.errors[0].replace(": skipped.", ":", 1)
                if source.errors
                else f"{source.name} holds no runs. Check that the export finished."
            )
        self.skipped += source.skipped
        path = self.directory and _sanitize_filename(str(self.directory.resolve() / source.name))
        origin: dict[str, Any] = {"source": source.name, "source_path": path}
        self.converted_traces += [replace(trace, **origin) for trace in converted_traces]
        self.native_traces += _link_siblings(
            [trace if trace.source else replace(trace, **origin) for trace in native_traces]
        )

    def build_result(self, subject: str) -> ImportResult:
        by_file: dict[str | None, list[Trace]] = {}
        for trace in link_parent_traces(self.converted_traces, self.rewards):
            by_file.setdefault(trace.source, []).append(trace)
        traces = [
            t
            for file_traces in by_file.values()
            for t in _link_siblings(_add_schemas_and_notes(file_traces))
        ]
        formats = {trace.format or "native" for trace in traces}
        if self.native_traces:
            formats.add("native")
        traces += self.native_traces
        if not traces:
            reasons = [*self.skipped, *self.non_trace_files.values()]
            if len(reasons) == 1:
                raise InputError(reasons[0])
            detail = f" {reasons[0]}" if reasons else " Choose one with logs in it."
            raise InputError(f"{subject} holds no trace that can be read.{detail}")
        ids = {trace.id for trace in traces} if any(t.parent for t in traces) else set()
        runs = [trace for trace in traces if trace.parent not in ids]
        return ImportResult(
            runs + [trace for trace in traces if trace.parent in ids],
            self.skipped + self._describe_non_trace_files(),
            formats.pop() if len(formats) == 1 else "mixed",
            len(runs) or len(traces),
        )

    def _describe_non_trace_files(self) -> list[str]:
        if len(self.non_trace_files) < 2:
            return list(self.non_trace_files.values())
        file_names = ", ".join(islice(self.non_trace_files, 8)) + (
            " and more" if len(self.non_trace_files) > 8 else ""
        )
        return [
            f"Skipped {format_count(len(self.non_trace_files), 'file')} "
            f"with no trace: {file_names}."
        ]


def _add_schemas_and_notes(traces: list[Trace]) -> list[Trace]:
    """Add inferred tool schemas and missing-data notes to `traces`, which are all from one file."""
    inferred_tools = infer_schemas(traces) if not all(trace.tools for trace in traces) else []
    has_declared_tools = any(trace.tools for trace in traces)
    updated_traces = []
    for trace in traces:
        # A run with no calls had no tools, if its file does record the tools of others.
        if inferred_tools and not trace.tools and (trace.calls or not has_declared_tools):
            trace = replace(trace, tools=inferred_tools, tools_inferred=True)
        updated_traces.append(
            replace(
                trace, notes=tuple(dict.fromkeys([*trace.notes, *describe_missing_data(trace)]))
            )
        )
    return updated_traces


def _link_siblings(traces: list[Trace]) -> list[Trace]:
    siblings: list[Trace] = []
    siblings += [replace(trace, siblings=lambda: siblings) for trace in traces]
    return siblings


def _read_file_bytes(path: Path, *, sniff: bool = False) -> bytes:
    """Return the bytes of `path`.

    If `sniff` is True and the first bytes rule out a trace, return only those, regardless of the
    file size.
    """
    try:
        with path.open("rb") as file:
            head = file.peek(_HEAD_BYTES)
            if (
                sniff
                and not head.startswith(ARCHIVE_MAGICS)
                and not has_json_prefix(head[:_HEAD_BYTES])
            ):
                return head
            size = os.fstat(file.fileno()).st_size
            if size > limits.MAX_FILE_BYTES:
                raise limits.create_size_limit_error(path.name, limits.MAX_FILE_BYTES)
            return file.read(size or limits.MAX_FILE_BYTES + 1)  # a pipe has no size
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _walk_files(directory: Path) -> Iterator[Path]:
    for root, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not _is_hidden(name)]
        files = (Path(root, name) for name in names if not _is_hidden(name))
        yield from filter(os.path.isfile, files)


def _is_hidden(name: str) -> bool:
    return name.rpartition("/")[2].startswith((".", "__pycache__"))


def _sort_naturally(names: Iterable[str]) -> list[str]:
    """Return `names` in natural sort order, with 2 before 10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(20), name))


def _sanitize_filename(name: str) -> str:
    return name.encode(errors="replace").decode()
