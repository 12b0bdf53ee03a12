"""The one job runner."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

from car_core.errors import CarError
from car_core.jobs.base import Job
from car_core.jobs.lock import JobLock
from car_core.runtime.budget import Budget, UsageTotals
from car_core.runtime.execution import run_blocking
from car_core.runtime.progress import Progress
from car_core.runtime.revisions import are_revisions_current
from car_core.runtime.session import Session
from car_core.runtime.work_cache import WorkCache
from car_core.workspace import Workspace

_WAITING_NOTE = "Waiting for the same job, which is already running"


class JobRun[T]:
    """One execution of a job under a budget. Other threads may read it and call `stop`."""

    def __init__(
        self,
        job: Job[T],
        budget: Budget | None = None,
        workspace: Workspace | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        on_notice: Callable[[str], None] | None = None,
        redraw: bool = False,
    ) -> None:
        """`on_notice` receives the reason for a long wait, such as a retry.

        With `redraw`, stored rollouts and replies are sampled again and replaced.
        """
        self.job, self._workspace, self._on_notice = job, workspace, on_notice
        self._session = Session(
            budget,
            store=workspace,
            on_progress=on_progress,
            on_notice=on_notice,
            redraw=redraw,
            on_checkpoint=self._save_result,
        )
        self._exit_stack = ExitStack()
        self._has_lock = False
        self._revisions: dict[str, str] = {}

    def execute(self) -> T:
        """Run the job in the calling thread and store its result.

        A CarError is raised with the partial result attached, after that result has been stored.
        """
        with self._exit_stack:
            try:
                result = run_blocking(self._session, self._run_job)
            except CarError as error:
                if error.partial is not None:
                    self._save_result(self.job, cast(T, error.partial))
                raise
            self._save_result(self.job, result)
        return result

    def stop(self) -> None:
        self._session.stop()

    @property
    def is_stopped(self) -> bool:
        """True after `stop` or Ctrl-C."""
        return self._session.stop_reason == "stopped"

    @property
    def is_outdated(self) -> bool:
        """True if a file or model that the result depends on has changed since the run ended."""
        workspace = self._workspace
        return workspace is not None and not are_revisions_current(workspace, self._revisions)

    @property
    def spend(self) -> UsageTotals:
        return self._session.spend

    @property
    def retry_reason(self) -> str | None:
        """The latest provider error, while no request has succeeded since."""
        return self._session.retry_reason

    async def _run_job(self, session: Session) -> T:
        if self._workspace is not None and not self._has_lock:
            # A second start of the job waits here, and then finds the first one's responses stored.
            lock = JobLock(self._workspace.directory, self.job.key)
            self._exit_stack.callback(lock.release)
            await session.await_unless_stopped(lock.acquire(self._report_waiting))
            self._has_lock = True  # the session repeats the job if a server's model changes
            self._workspace.require_runs(run.id for run in self.job.runs)
        return await self.job.run(session)

    def _report_waiting(self) -> None:
        self._session.report_progress(lambda: None, note=_WAITING_NOTE)
        if self._on_notice:
            self._on_notice(f"{_WAITING_NOTE}.")

    def _save_result[R](self, job: Job[R], result: R) -> None:
        if self._workspace is not None:
            self._workspace.require_runs(run.id for run in self.job.runs)
            cache = self._session.store or WorkCache(self._workspace)
            with cache.activate():
                job.save(self._workspace, result)
            self._revisions = cache.save_revisions()
