"""Background jobs. Each runs in its own thread, and outlives the page that started it."""

import logging
import threading
import uuid
from typing import Any, cast

from car_core.errors import CarError, InputError
from car_core.jobs.base import Job
from car_core.jobs.runner import JobRun
from car_core.runtime.budget import Budget
from car_core.runtime.progress import Progress
from car_core.workspace import Workspace

_MAX_FINISHED_RUNS = 200

logger = logging.getLogger(__name__)


class BackgroundRun[T](JobRun[T]):
    """A job run that keeps its progress, result and error for another thread to poll."""

    def __init__(
        self, job: Job[T], budget: Budget | None, workspace: Workspace | None, redraw: bool = False
    ) -> None:
        super().__init__(job, budget, workspace, self._set_progress, redraw=redraw)
        self.id = uuid.uuid4().hex[:8]
        self.progress = Progress()
        self.error: str | None = None
        self._done = threading.Event()

    @property
    def is_running(self) -> bool:
        return not self._done.is_set()

    @property
    def result(self) -> T | None:
        """The final result, or else the latest partial one. None before there is either."""
        return cast(T | None, self.progress.partial)

    def wait(self, timeout: float | None = None) -> bool:
        return self._done.wait(timeout)

    def execute_and_report(self) -> None:
        """Like `execute`, but the result and any error go to `result` and `error`."""
        try:
            self.progress = Progress(self.execute(), 1.0)
        except CarError as error:
            self.error = str(error)
            if error.partial is not None:
                self.progress = Progress(error.partial, 1.0)
        except Exception as error:
            logger.exception("The job %r crashed", self.job.title)
            self.error = (
                f"The job met an unexpected {type(error).__name__}. Finished rollouts are kept; "
                "the terminal has the details to report."
            )
        finally:
            self._done.set()

    def _set_progress(self, progress: Progress) -> None:
        self.progress = progress


class JobManager:
    """Tracks the latest run of each job by its key, so that a reloaded page finds it again."""

    def __init__(self, workspace: Workspace | None = None, max_running: int = 16) -> None:
        self._workspace, self._max_running = workspace, max_running
        self._runs: dict[str, BackgroundRun[Any]] = {}
        self._lock = threading.Lock()

    def start[T](
        self, job: Job[T], budget: Budget | None = None, redraw: bool = False
    ) -> BackgroundRun[T]:
        """Start `job` in a thread, or return the run that is in progress under the same key."""
        key = job.key
        with self._lock:
            if (existing_run := self._runs.get(key)) and existing_run.is_running:
                return existing_run
            if len(self.list_running()) >= self._max_running:
                raise InputError("Too many jobs are running. Wait for one, or stop one.")
            self._runs.pop(key, None)
            finished_keys = [key for key, run in self._runs.items() if not run.is_running]
            for expired_key in finished_keys[:-_MAX_FINISHED_RUNS]:
                del self._runs[expired_key]
            run = self._runs[key] = BackgroundRun(job, budget, self._workspace, redraw)
        threading.Thread(target=self._execute, args=(run,), name=job.title, daemon=True).start()
        return run

    def get(self, key: str) -> BackgroundRun[Any] | None:
        """Return the latest run of the job `key`, unless its result is outdated."""
        run = self._runs.get(key)
        return None if run is None or run.is_outdated else run

    def list_runs[T](self, job_type: type[Job[T]]) -> list[BackgroundRun[T]]:
        """Return the running and finished runs of `job_type`, newest first."""
        return [
            run
            for run in reversed([*self._runs.values()])
            if isinstance(run.job, job_type) and not run.is_outdated
        ]

    def list_running(self) -> list[BackgroundRun[Any]]:
        return [run for run in [*self._runs.values()] if run.is_running]

    def stop_all(self) -> None:
        for run in self.list_running():
            run.stop()

    def _execute(self, run: BackgroundRun[Any]) -> None:
        """Called in the run's own thread. A subclass may delay the start."""
        run.execute_and_report()
