"""Find the background job that a view shows, when its inputs are no longer in the widgets."""

from collections.abc import Callable
from typing import Any

from car_core.jobs.base import Job
from pages.shared.state import get_app_context


def find_job_key(matches: Callable[[Job[Any]], bool]) -> str:
    """Return the key of the newest running job that `matches`, else of the newest finished one.

    Return "", which is no job's key, if there is neither.
    """
    runs = get_app_context().jobs.list_runs(Job)  # type: ignore[type-abstract]
    matching_runs = (run for run in runs if matches(run.job))
    run = max(matching_runs, key=lambda run: run.is_running, default=None)
    return run.job.key if run else ""
