"""Read agent logs of any supported format into traces."""

from car_core.importers.formats import FORMAT_NAMES
from car_core.importers.loading import ImportResult, load, read_bytes, read_files, read_path
from car_core.importers.warnings import missing_prompt_share

__all__ = [
    "FORMAT_NAMES",
    "ImportResult",
    "load",
    "missing_prompt_share",
    "read_bytes",
    "read_files",
    "read_path",
]
