"""Run a job whose result has another type than the public function returns."""

from collections.abc import Callable
from typing import cast

from car_core.api.common import WorkspaceLike, run_job
from car_core.errors import CarError
from car_core.jobs.base import Job
from car_core.runtime.budget import Budget


def run_and_convert[T, R](
    job: Job[T],
    convert: Callable[[T], R],
    budget: Budget,
    workspace: WorkspaceLike,
    on_progress: Callable[[R], None] | None = None,
    *,
    redraw: bool,
) -> R:
    """Like `run_job`, with `convert` applied to the final result and to every partial one."""
    try:
        return convert(
            run_job(
                job,
                budget,
                workspace,
                on_progress and (lambda r: on_progress(convert(r))),
                redraw=redraw,
            )
        )
    except CarError as error:
        if error.partial is not None:
            error.partial = convert(cast(T, error.partial))
        raise
