"""Load runs from trace files or from SafeActBench run records."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

from car_core.errors import InputError
from car_core.evidence.cases.file import MAX_BYTES, load_cases
from car_core.evidence.cases.model import Case
from car_core.evidence.cases.run_records import contains_run_records, read_run_records
from car_core.importers import read_path
from car_core.trace import Trace


def load_runs(
    path: Path, cases: Mapping[str, Case], warn: Callable[[str], None] = warnings.warn
) -> list[Trace]:
    """Load the runs at `path`. If it contains any run record, other formats are ignored."""
    files = sorted(path.rglob("*.json*")) if path.is_dir() else [path]
    runs = []
    for file in files:
        try:
            is_within_limit = file.is_file() and file.stat().st_size <= MAX_BYTES
            content = file.read_bytes() if is_within_limit else b""
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}. Check the path.") from None
        if contains_run_records(content):
            runs += read_run_records(content, file.name, cases)
    if runs:
        return runs
    try:
        import_result = read_path(path)
    except InputError:
        if _contains_cases(path):
            raise InputError(
                f"{path.name} contains cases, not runs. Run them (--model), or score runs "
                "against them (--cases)."
            ) from None
        raise
    for warning in import_result.skipped:
        warn(warning)
    return list(import_result.runs)


def _contains_cases(path: Path) -> bool:
    try:
        return bool(load_cases(path))
    except InputError:
        return False
