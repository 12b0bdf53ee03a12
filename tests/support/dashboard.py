"""Start the real dashboard on loopback."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def run_dashboard(data_directory, *arguments, env=None):
    """Start the dashboard in a subprocess and yield its URL."""
    port = find_free_port()
    command = [sys.executable, "-m", "car_core", *map(str, arguments), "--port", str(port)]
    environment = {**os.environ, "CAR_WORKBENCH_HOME": str(data_directory), **(env or {})}
    process = subprocess.Popen(
        [*command, "--no-browser"], env=environment, stdout=subprocess.DEVNULL
    )
    url = f"http://127.0.0.1:{port}"
    try:
        for _ in range(1200):
            assert process.poll() is None, "the dashboard exited"
            try:
                urllib.request.urlopen(f"{url}/_stcore/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.05)
        yield url
    finally:
        process.kill()
        process.wait()
