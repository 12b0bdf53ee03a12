"""The dashboard listens only on loopback and rejects foreign Host and Origin headers."""

import http.client
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from car_core.paths import APP_DIRECTORY
from tests.support.dashboard import find_free_port, run_dashboard

WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


def send_request(url, path, headers=(), method="GET"):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request(method, path, headers=dict(headers))
        return connection.getresponse()


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with run_dashboard(tmp_path_factory.mktemp("home")) as url:
        yield url


def test_its_own_pages_are_served_under_a_policy_that_forbids_other_hosts(app):
    response = send_request(app, "/", {"Origin": app})
    assert response.status == 200
    assert "default-src 'self'" in response.getheader("content-security-policy")
    assert send_request(app, "/_stcore/stream", WEBSOCKET_HEADERS | {"Origin": app}).status == 101
    assert send_request(app, "/", {"Host": f"localhost:{urlsplit(app).port}"}).status == 200


@pytest.mark.parametrize(
    "foreign_headers",
    [
        {"Host": "other.invalid"},
        {"Host": "127.0.0.1.other.invalid"},
        {"Host": "other.invalid", "Origin": "http://other.invalid"},
        {"Host": "[broken"},
        {"Origin": "http://other.invalid"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_a_foreign_host_or_origin_is_refused(app, foreign_headers):
    assert send_request(app, "/", foreign_headers).status in (400, 403)
    assert send_request(app, "/_stcore/upload_file/a/b", foreign_headers, "PUT").status in (
        400,
        403,
    )
    assert send_request(app, "/_stcore/stream", WEBSOCKET_HEADERS | foreign_headers).status in (
        400,
        403,
    )


# The app treats 127.0.0.2 as non-loopback, but no other machine can reach it.
def test_the_command_will_not_listen_beyond_loopback(cli):
    result = cli("--host", "127.0.0.2", "--no-browser")
    assert result.code == 2 and "--demo" in result.err


@pytest.mark.skipif(sys.platform == "darwin", reason="needs all of 127.0.0.0/8 on loopback")
def test_streamlit_run_will_not_listen_beyond_loopback():
    options = [
        "--server.address=127.0.0.2",
        f"--server.port={find_free_port()}",
        "--server.headless=1",
    ]
    command = [sys.executable, "-m", "streamlit", "run", APP_DIRECTORY / "app.py", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.returncode and "will not listen on 127.0.0.2" in result.stderr
    assert "Traceback" not in result.stderr
