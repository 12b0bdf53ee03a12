"""The shared HTTP transport and the provider registry."""

import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace

import pytest

import car_core as car
from car_core.models.endpoints import parse_base_url
from car_core.models.providers import PROVIDERS
from tests.support import fault_injection, refund_agent
from tests.support.server import RawResponse

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.fixture
def keep_alive_url():
    """The URL of a server that answers with whitespace for 5 s, and then closes the connection."""

    def send_whitespace(connection):
        with connection, suppress(OSError):
            connection.recv(1 << 16)
            connection.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
            for _ in range(500):
                connection.sendall(b"1\r\n \r\n")
                time.sleep(0.01)

    def accept_connections():
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                threading.Thread(target=send_whitespace, args=(connection,), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_timeout_fires_despite_keep_alive_bytes(keep_alive_url, provider, monkeypatch):
    monkeypatch.setattr("car_core.runtime.client.MAX_ATTEMPTS", 1)
    policy = car.Model(f"{provider}:m", keep_alive_url, timeout=0.2)
    with pytest.raises(car.ProviderError, match=r"timed out after 0\.2 s"):
        refund_agent.run_single_rollout(refund_agent.make_harness(policy=policy))


def test_the_command_line_reports_a_long_retry_without_a_terminal(
    serve, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("car_core.runtime.progress.LONG_RETRY_SECONDS", 0.1)
    responses = [RawResponse(429, {}, {"retry-after": 0.1})] * 2
    server = serve(lambda body: responses.pop() if responses else "No.")
    files = fault_injection.write_replay_files(tmp_path, server.url)
    result = cli("replay", *files, "--rollouts", 2, "--json")
    assert result.err.count("Retrying in 1 s. openai:mock is rate-limited") == 1
    assert result.json


def test_requests_use_the_proxy_from_the_environment(serve, monkeypatch):
    proxy, server = serve(lambda body: "No."), serve(lambda body: "No.")
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
    for no_proxy in ("unrelated.invalid", "127.0.0.1"):
        monkeypatch.setenv("no_proxy", no_proxy)
        fault_injection.replay_with_server(server, 1)
    assert (len(proxy.requests), len(server.requests)) == (1, 1)


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("gpu", "http://gpu:11434"),
        (":5000", "http://127.0.0.1:5000"),
        ("[::1]", "http://[::1]:11434"),
        ("gpu:5000/ollama/", "http://gpu:5000/ollama"),
        ("https://gpu", "https://gpu"),
    ],
)
def test_an_ollama_host_may_omit_its_scheme_and_port(host, expected):
    assert parse_base_url(car.Model("ollama:m", host)).geturl() == expected


def test_one_registry_entry_adds_a_provider(serve, monkeypatch):
    server = serve(refund_agent.handle_chat_request)
    entry = replace(
        PROVIDERS["openai"], prefix="acme", url_variable="ACME_URL", key_variable="ACME_KEY"
    )
    monkeypatch.setitem(PROVIDERS, "acme", entry)
    monkeypatch.setenv("ACME_URL", server.url)
    monkeypatch.setenv("ACME_KEY", "acme-secret")
    monkeypatch.setenv("OPENAI_API_KEY", "openai-secret")
    _, rollout = refund_agent.run_single_rollout(refund_agent.make_harness(policy="acme:m"))
    assert rollout.status == "completed"
    assert {headers["authorization"] for headers in server.headers} == {"Bearer acme-secret"}
