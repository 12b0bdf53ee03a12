"""Tests of the restrictions and resource limits that demo mode enforces below the pages."""

import asyncio
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import Future
from contextlib import closing

import pytest
from starlette.responses import PlainTextResponse

import car_core as car
from car_core.api.debate import debate_questions
from car_core.jobs.base import TransientJob
from car_core.models import list_models
from car_core.paths import SAMPLES_DIRECTORY
from car_core.rollout.cost_estimate import NO_COST
from car_core.runtime.budget import Budget
from car_core.scenarios import samples
from car_core.workspace.harnesses import save_harness
from pages.shared import context
from pages.shared.server import SecurityMiddleware
from tests.e2e.test_server import WEBSOCKET_HEADERS, send_request
from tests.support import fault_injection, refund_agent
from tests.support.dashboard import find_free_port
from tests.support.demo import enter_sandbox
from tests.support.visitor import run_concurrent_tours


@pytest.fixture
def session_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with closing(context.DemoSessionPool()) as pool:
        yield pool


def test_the_engine_contacts_no_server_and_opens_no_file(serve, tmp_path):
    server = serve(refund_agent.handle_chat_request)
    log, _, harness = fault_injection.write_replay_files(tmp_path, server.url)
    (tmp_path / "agent.py").write_text("raise SystemExit", encoding="utf-8")
    workspace = car.Workspace(tmp_path)
    forbidden_calls = [
        lambda: fault_injection.replay_with_server(server, 1),
        lambda: list_models("openai", server.url),
        lambda: car.load(log),
        lambda: car.load(SAMPLES_DIRECTORY / ".." / "pyproject.toml"),
        lambda: car.load_harness(harness),
        lambda: car.load_harness(f"{tmp_path / 'agent.py'}:harness"),
        lambda: car.Rule(answer_matches="(a+)+$"),
        lambda: car.load_cases(log),
        lambda: debate_questions(log, [refund_agent.policy, refund_agent.policy]),
        lambda: save_harness(workspace, "mine", ""),
    ]
    for attempt in forbidden_calls:
        with enter_sandbox(tmp_path), pytest.raises(car.CarError, match="The demo cannot"):
            attempt()
    assert not server.requests
    with enter_sandbox(tmp_path):
        assert car.find_commitment(car.load(SAMPLES_DIRECTORY / "refund.jsonl")[0], None).step == 3


def test_io_without_a_check_of_its_own_is_denied(tmp_path):
    (path := tmp_path / "notes.txt").write_text("private", encoding="utf-8")
    (scratch_directory := tmp_path / "scratch").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener, enter_sandbox(tmp_path):
        for operation in [
            path.read_bytes,
            path.unlink,
            lambda: path.rename(scratch_directory / "notes.txt"),
            lambda: list(tmp_path.iterdir()),
            lambda: (tmp_path / "new.txt").write_bytes(b""),
            lambda: sqlite3.connect(tmp_path / "new.db"),
            lambda: subprocess.run([sys.executable, "-V"], check=True),
            lambda: socket.create_connection(listener.getsockname()),
        ]:
            with pytest.raises(car.InputError, match="The demo cannot"):
                operation()
        (scratch_directory / "granted.txt").write_bytes(b"")
        shutil.rmtree(scratch_directory)
    assert path.exists() and not list(tmp_path.glob("new.*"))


def test_the_demo_takes_no_files(cli):
    cli_result = cli(SAMPLES_DIRECTORY / "refund.jsonl", "--demo")
    assert cli_result.code == 2 and "only the samples" in cli_result.err


def test_a_network_demo_accepts_only_its_own_host_names(cli, monkeypatch):
    """No server starts: the command's Streamlit options are passed to the guard directly."""
    streamlit_arguments = []
    monkeypatch.setenv("CAR_WORKBENCH_DEMO", "")
    monkeypatch.setattr("streamlit.net_util.get_internal_ip", lambda: "192.0.2.7")
    monkeypatch.setattr(
        "streamlit.web.cli.main", lambda arguments, **_: streamlit_arguments.extend(arguments[2:])
    )
    assert cli("--demo", "--host", "0.0.0.0").code == 0
    options = dict(argument.removeprefix("--").split("=") for argument in streamlit_arguments)
    assert options["browser.serverAddress"] == "192.0.2.7"

    async def serve_empty_response(scope, receive, send):
        await PlainTextResponse("")(scope, receive, send)

    def get_status(host):
        sent_messages = []
        scope = {"type": "http", "method": "GET", "headers": [(b"host", host.encode())]}
        asyncio.run(
            SecurityMiddleware(serve_empty_response)(
                scope, None, lambda message: asyncio.sleep(0, sent_messages.append(message))
            )
        )
        return sent_messages[0]["status"]

    monkeypatch.setattr("streamlit.get_option", options.get)
    allowed_hosts = ["192.0.2.7:8501", "[2001:db8::1]:8501", socket.gethostname(), "localhost"]
    assert list(map(get_status, [*allowed_hosts, "other.invalid"])) == [200] * 4 + [403]
    monkeypatch.delenv("CAR_WORKBENCH_DEMO")
    assert get_status(allowed_hosts[0]) == 403


def test_each_visitor_has_a_workspace_until_the_idle_timeout(session_pool, monkeypatch):
    first, second = session_pool.get_context("a"), session_pool.get_context("b")
    first.workspace.delete([samples()[0].trace.id])
    assert second.workspace.has_run(samples()[0].trace.id)
    session_pool.remove_idle_sessions()
    assert session_pool.get_context("a") is first

    monkeypatch.setattr(context, "MAX_VISITORS", 2)
    with pytest.raises(car.InputError, match="The demo is full"):
        session_pool.get_context("c")
    monkeypatch.setattr(context, "EVICTION_IDLE_SECONDS", 0)
    session_pool.get_context("c")
    assert first.workspace.directory.exists() and not second.workspace.directory.exists()

    monkeypatch.setattr(context, "IDLE_TIMEOUT_SECONDS", 0)
    session_pool.remove_idle_sessions()
    assert not first.workspace.directory.exists()
    assert session_pool.get_context("a").workspace.has_run(samples()[0].trace.id)


class EndlessJob(TransientJob):
    title = key = ""

    def __init__(self, key):
        self.key = key
        self.budget = Future()

    def estimate_cost(self):
        return NO_COST

    async def run(self, session):
        self.budget.set_result(session.budget)
        while not session.stop_reason:
            await asyncio.sleep(0.01)


def test_jobs_are_limited_in_count_duration_and_cost(session_pool, monkeypatch):
    monkeypatch.setattr(context, "TIME_SLICE_SECONDS", 0.01)
    jobs = session_pool.get_context("a").jobs
    unlimited_budget = Budget(max_calls=10**9, max_cost=None)
    started_jobs = [jobs.start(EndlessJob(job_key), unlimited_budget) for job_key in "ab"]
    assert started_jobs[0].job.budget.result(60) == Budget(context.MAX_CALLS_PER_JOB, 0)
    with pytest.raises(car.InputError, match="Too many jobs"):
        jobs.start(EndlessJob("c"))

    jobs.stop_all()
    monkeypatch.setattr(context, "JOB_TIMEOUT_SECONDS", 0.01)
    assert session_pool.get_context("b").jobs.start(EndlessJob("a")).wait(60)
    monkeypatch.setattr(context, "MAX_BYTES_PER_VISITOR", 1000)
    with pytest.raises(car.InputError, match="workspace is full"):
        session_pool.get_context("b").jobs.start(EndlessJob("a"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs SIGTERM, and 127.0.0.2 on loopback")
def test_twenty_concurrent_visitors_leave_no_files(home, tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    port = find_free_port()
    url = f"http://127.0.0.2:{port}"  # the app treats this as a non-loopback address
    options = "--demo", "--host", "127.0.0.2", "--port", port, "--no-browser"
    with fault_injection.wait_for_dashboard(url, fault_injection.start_cli(home, *options)):
        cookies = {cookie for cookie, _ in run_concurrent_tours(url, 20, ["cause"])}
        assert len(cookies) == 20 == len(list(temporary_directory.rglob("workspace.sqlite-wal")))
        assert send_request(url, "/_stcore/upload_file/a/b", method="PUT").status == 403
        assert send_request(url, "/", {"Host": "other.invalid"}).status == 403
        assert (
            send_request(
                url, "/_stcore/stream", WEBSOCKET_HEADERS | {"Origin": "http://127.0.0.1"}
            ).status
            == 403
        )
    assert not list(temporary_directory.iterdir()) and not home.exists()
