"""Shared fixtures and pytest hooks."""

import json
import os
import shutil
import socket
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from car_core.models.providers import PROVIDERS
from tests.support.dashboard import run_dashboard
from tests.support.server import MockServer

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA_MISSING = "needs the outside data in ../shared"

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Retry browser tests once, because a click can race with a Streamlit rerun."""
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.flaky(reruns=1))


def pytest_sessionfinish(session):
    """With CAR_TEST_NO_SKIPS, fail on any skip but those that a missing `../shared` causes."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if not os.environ.get("CAR_TEST_NO_SKIPS") or reporter is None:
        return
    reporter.ensure_newline()
    for report in reporter.stats.get("skipped", ()):
        if SHARED_DATA_MISSING in str(report.longrepr):
            reporter.write_line(f"Not run, {SHARED_DATA_MISSING}: {report.nodeid}")
        else:
            reporter.write_line(f"CAR_TEST_NO_SKIPS forbids skipping {report.nodeid}", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def unreachable_ollama():
    """Point OLLAMA_HOST at a reserved port, so that no test asks a real server for its models."""
    with socket.socket() as reserved, pytest.MonkeyPatch.context() as patch:
        reserved.bind(("127.0.0.1", 0))
        patch.setenv("OLLAMA_HOST", f"127.0.0.1:{reserved.getsockname()[1]}")
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Isolate each test from the user's data directory, API keys and endpoints."""
    monkeypatch.setenv("CAR_WORKBENCH_HOME", str(tmp_path / "home"))
    key_variables = {provider.key_variable for provider in PROVIDERS.values()}
    url_variables = {p.url_variable for p in PROVIDERS.values() if not p.is_local}
    for name in key_variables | url_variables:
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("car_core.runtime.client.INITIAL_BACKOFF_SECONDS", 0.001)


@pytest.fixture(scope="session")
def shared():
    if not (directory := ROOT.parent / "shared").is_dir():
        pytest.skip(SHARED_DATA_MISSING)
    return directory


def _require_server(url, path, name):
    try:
        urllib.request.urlopen(url + path, timeout=20).close()
    except OSError:
        pytest.skip(f"needs {name} with SmolLM2: run .ci/model-servers start")
    return url


@pytest.fixture(scope="session")
def ollama():
    """The Ollama URL. `smol` is SmolLM2-135M, and `smol-tools` adds a tool template."""
    return _require_server("http://127.0.0.1:11501", "/api/version", "Ollama")


@pytest.fixture(scope="session")
def llama_server():
    """The /v1 URL of llama-server. The model is `smol`."""
    return _require_server("http://127.0.0.1:11502", "/health", "llama-server") + "/v1"


@pytest.fixture
def serve():
    """`serve(respond)` starts a `MockServer`."""
    with ExitStack() as stack:

        def start_server(respond):
            server = MockServer(respond)
            stack.callback(server.close)
            return server

        yield start_server


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """`cli("show", path, "--json")` runs the command in this process."""
    from car_core.cli import main

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return CliResult(int(exit_info.value.code or 0), *capsys.readouterr())

    return run_command


@pytest.fixture(scope="module")
def browser():
    """Per module, as Playwright keeps an event loop running in this thread."""
    from playwright.sync_api import expect, sync_playwright

    executables = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(executables, None)):
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=["--no-sandbox"])
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1366, "height": 768})
    context.set_default_timeout(60_000)
    yield context.new_page()
    context.close()


@pytest.fixture
def dashboard(home):
    """`dashboard(*arguments, env=...)` starts the real command, and gives its URL."""
    with ExitStack() as stack:
        yield lambda *args, env=None: stack.enter_context(run_dashboard(home, *args, env=env))
