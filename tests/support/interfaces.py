"""What `tests/jobs/test_interfaces.py` needs to know about a feature."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from streamlit.testing.v1 import AppTest

import car_core as car
from car_core.paths import APP_DIRECTORY
from car_core.workspace.harnesses import assign_harness
from tests.support import refund_agent
from tests.support.fault_injection import write_replay_files


@dataclass(frozen=True)
class Inputs:
    """The refund agent's trace file and harness file, with the harness's model at `url`."""

    directory: Path
    url: str
    trace_path: Path
    harness_path: Path

    @classmethod
    def write(cls, directory, url):
        trace_path, _, harness_path = write_replay_files(directory, url, concurrency=1)
        return cls(directory, url, Path(trace_path), Path(harness_path))

    @property
    def trace(self):
        return car.load(self.trace_path)[0]

    @property
    def harness(self):
        return car.load_harness(self.harness_path)

    @property
    def arguments(self):
        return [self.trace_path, "--harness", self.harness_path]

    def open_page(self, name, **query):
        """Load the run into the dashboard's workspace with its harness, and open a page on it."""
        workspace = car.Workspace()
        workspace.add([self.trace])
        assign_harness(workspace, self.trace, str(self.harness_path))
        workspace.close()
        app = AppTest.from_file(str(APP_DIRECTORY / "pages" / f"{name}.py"), default_timeout=120)
        app.query_params.update({"run": self.trace.id, **query})
        return app.run()


@dataclass(frozen=True)
class Feature:
    """One job, and how each interface that offers it starts it with the same inputs."""

    name: str
    create_job: Callable
    """`create_job(inputs)`. The test reads the stored result with its `load`."""
    call_api: Callable | None = None
    """`call_api(inputs, workspace=...)`"""
    get_command: Callable | None = None
    """`get_command(inputs)` returns the command's arguments."""
    start_on_page: Callable | None = None
    """`start_on_page(inputs)` opens the page and clicks what starts the job."""
    respond: Callable = refund_agent.handle_chat_request
    """The mock model. It must be a function of the request alone."""
    interrupt_after: int = 12
    """How many requests succeed before the stop or the provider error."""


def click_button(app, label):
    next(button for button in app.button if button.label.startswith(label)).click().run()
    assert not app.exception
    return app
