"""The application context: a workspace and its jobs.

In the demo, each visitor has a separate one.
"""

import shutil
import threading
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from time import monotonic
from typing import Any
from uuid import uuid4

import streamlit as st

from car_core.demo import is_demo
from car_core.errors import InputError
from car_core.jobs.base import Job
from car_core.jobs.manager import BackgroundRun, JobManager
from car_core.runtime.budget import Budget
from car_core.runtime.progress import Progress
from car_core.scenarios.installation import add_samples, update_samples
from car_core.workspace import Workspace, get_data_directory

VISITOR_COOKIE = "car_visitor"

MAX_VISITORS = 50
IDLE_TIMEOUT_SECONDS = 30 * 60
EVICTION_IDLE_SECONDS = 5 * 60
"""When the demo is full, a new visitor evicts a session that has been idle this long."""
MAX_JOBS_PER_VISITOR = 2
MAX_CALLS_PER_JOB = 20_000
JOB_TIMEOUT_SECONDS = 120
TIME_SLICE_SECONDS = 2
"""The maximum time that a job blocks the next one. After that they run concurrently."""
MAX_BYTES_PER_VISITOR = 100_000_000


@dataclass
class AppContext:
    workspace: Workspace
    jobs: JobManager
    is_demo: bool = False


def get_app_context() -> AppContext:
    if not is_demo():
        return _get_shared_context(str(get_data_directory()))
    # Without cookies, the workspace lasts as long as the tab's connection.
    visitor_id = st.context.cookies.get(VISITOR_COOKIE)
    return DEMO_SESSION_POOL.get_context(
        visitor_id or st.session_state.setdefault("visitor", uuid4().hex)
    )


@st.cache_resource(show_spinner=False)
def _get_shared_context(directory: str) -> AppContext:
    workspace = Workspace(directory)
    update_samples(workspace)
    return AppContext(workspace, JobManager(workspace))


class BoundedJobs(JobManager):
    """Limits a demo visitor's jobs in number, calls, duration and storage, at zero cost."""

    def __init__(self, workspace: Workspace, scheduler_lock: threading.Lock) -> None:
        super().__init__(workspace, MAX_JOBS_PER_VISITOR)
        self._directory, self._scheduler_lock = workspace.directory, scheduler_lock

    def start[T](
        self, job: Job[T], budget: Budget | None = None, redraw: bool = False
    ) -> BackgroundRun[T]:
        if sum(file.stat().st_size for file in self._directory.iterdir()) > MAX_BYTES_PER_VISITOR:
            raise InputError("Your demo workspace is full. Install the workbench to go on.")
        requested_calls = (
            MAX_CALLS_PER_JOB if budget is None or budget.max_calls is None else budget.max_calls
        )
        return super().start(job, Budget(min(requested_calls, MAX_CALLS_PER_JOB), 0), redraw)

    def _execute(self, run: BackgroundRun[Any]) -> None:
        """Start `run` when the scheduler lock is free, and stop it on timeout.

        Scripted agents are CPU-bound, so many concurrent jobs would starve page rendering.
        """
        run.progress = Progress(note="Waiting for other visitors' jobs")
        with self._scheduler_lock:
            threading.Thread(target=run.execute_and_report, daemon=True).start()
            run.wait(TIME_SLICE_SECONDS)
        if not run.wait(JOB_TIMEOUT_SECONDS):
            run.stop()


class DemoSessionPool:
    """The demo's sessions. Each workspace is a copy of a template, in a temporary directory."""

    def __init__(self) -> None:
        self._lock, self._scheduler_lock = threading.Lock(), threading.Lock()
        self._directory: Path | None = None
        self._contexts: dict[str, AppContext] = {}
        self._last_seen: dict[str, float] = {}

    def get_context(self, visitor_id: str) -> AppContext:
        with self._lock:
            if visitor_id not in self._contexts:
                self._create_session(visitor_id)
            self._last_seen[visitor_id] = monotonic()
            return self._contexts[visitor_id]

    def remove_idle_sessions(self) -> None:
        with self._lock:
            for visitor_id in self._list_idle_visitors(IDLE_TIMEOUT_SECONDS):
                self._remove_session(visitor_id)

    def close(self) -> None:
        with self._lock:
            for visitor_id in list(self._contexts):
                self._remove_session(visitor_id)
            if self._directory:
                shutil.rmtree(self._directory, ignore_errors=True)
            self._directory = None

    def _create_session(self, visitor_id: str) -> None:
        if len(self._contexts) >= MAX_VISITORS:
            if not (idle_visitors := self._list_idle_visitors(EVICTION_IDLE_SECONDS)):
                raise InputError("The demo is full. Try again in a few minutes.")
            self._remove_session(idle_visitors[0])
        if self._directory is None:
            directory = Path(mkdtemp(prefix="car-workbench-demo-"))
            with closing(Workspace(directory / "samples")) as template:
                add_samples(template)
            self._directory = directory
        visitor_directory = shutil.copytree(
            self._directory / "samples", self._directory / uuid4().hex
        )
        workspace = Workspace(visitor_directory)
        self._contexts[visitor_id] = AppContext(
            workspace, BoundedJobs(workspace, self._scheduler_lock), is_demo=True
        )

    def _list_idle_visitors(self, seconds: float) -> list[str]:
        """Return the ids of visitors idle for at least `seconds`, longest idle first."""
        idle_visitors = (
            visitor_id
            for visitor_id, last_seen in self._last_seen.items()
            if monotonic() - last_seen >= seconds
        )
        return sorted(idle_visitors, key=self._last_seen.__getitem__)

    def _remove_session(self, visitor_id: str) -> None:
        context = self._contexts.pop(visitor_id)
        del self._last_seen[visitor_id]
        context.jobs.stop_all()
        context.workspace.close()
        shutil.rmtree(context.workspace.directory, ignore_errors=True)


DEMO_SESSION_POOL = DemoSessionPool()
