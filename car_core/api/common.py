"""Workspace handling and job execution for the public functions."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from car_core.jobs.base import Job
from car_core.jobs.runner import JobRun
from car_core.runtime.budget import Budget
from car_core.runtime.progress import Progress
from car_core.workspace import Workspace

WorkspaceLike = Workspace | str | os.PathLike[str] | None


@contextmanager
def open_optional_workspace(workspace: WorkspaceLike) -> Iterator[Workspace | None]:
    if workspace is None or isinstance(workspace, Workspace):
        yield workspace
    else:
        with closing(Workspace(workspace)) as store:
            yield store


def run_job[T](
    job: Job[T],
    budget: Budget,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[T], None] | None = None,
    *,
    redraw: bool = False,
) -> T:
    """Run `job` and return its result. `on_progress` receives partial results.

    A `workspace` gets the job's runs and its result, also after Ctrl-C or a provider error.
    """

    def publish_progress(progress: Progress) -> None:
        if on_progress and progress.partial is not None:
            on_progress(progress.partial)

    with open_optional_workspace(workspace) as store:
        if store is not None:
            store.add(job.runs)
        run = JobRun(job, budget, store, publish_progress if on_progress else None, redraw=redraw)
        result = run.execute()
    if run.is_stopped:
        raise KeyboardInterrupt
    return result
