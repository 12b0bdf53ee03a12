"""The SQLite store."""

from car_core.workspace.results import StoredResult
from car_core.workspace.store import Workspace, get_data_directory
from car_core.workspace.summary import RunSummary

__all__ = ["RunSummary", "StoredResult", "Workspace", "get_data_directory"]
