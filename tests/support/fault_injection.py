"""Fault injection helpers.

The tests run a few iterations; benchmarks/faults.py runs the full count.
"""

import json
import os
import random
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress

import car_core as car
from tests.support import refund_agent
from tests.support.server import DROP_CONNECTION, MockServer, RawResponse

TRUE_FAILURE_RATE = 0.6
TIMEOUT = 0.5

HARNESS_FILE = """
concurrency = {concurrency}
[policy]
model = "openai:mock"
base_url = "{url}"
{policy}
[tools.issue_refund]
result = "refunded"
[[outcome.rules]]
not_called = "issue_refund"
label = "refunded"
"""


def create_flaky_handler(failure_rate, seed):
    """Return a handler for the test policy that fails `failure_rate` of requests with HTTP 429,
    HTTP 500, a timeout or a truncated response.
    """
    rng = random.Random(seed)

    def handle_request(body):
        if rng.random() >= failure_rate:
            return refund_agent.handle_chat_request(body)
        match rng.choice(["429", "500", "time-out", "cut"]):
            case "429":
                return RawResponse(429, {"error": {"message": "slow down"}}, {"retry-after": "0"})
            case "500":
                return RawResponse(500, {"error": {"message": "oops"}})
            case "time-out":
                time.sleep(2 * TIMEOUT)
        return DROP_CONNECTION

    return handle_request


def replay_with_server(server, rollouts, seed=0, **options):
    harness = refund_agent.make_harness(
        policy=refund_agent.make_model(server, timeout=TIMEOUT), concurrency=32
    )
    return car.replay(
        refund_agent.TRACE, harness, car.do_resample(1), rollouts=rollouts, seed=seed, **options
    )


def write_replay_files(directory, url, concurrency=4, policy=""):
    """Write the test trace and a harness for `url` to `directory`. Return their CLI arguments."""
    directory.mkdir(exist_ok=True)
    car.save(refund_agent.TRACE, directory / "run.jsonl")
    text = HARNESS_FILE.format(url=url, concurrency=concurrency, policy=policy)
    (directory / "harness.toml").write_text(text, encoding="utf-8")
    return [directory / "run.jsonl", "--harness", directory / "harness.toml"]


def start_cli(home, *arguments, program=(sys.executable, "-m", "car_core"), **options):
    return subprocess.Popen(
        [*program, *map(str, arguments)],
        env={**os.environ, "CAR_WORKBENCH_HOME": str(home)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        **options,
    )


def get_request_key(body):
    return json.dumps([body["seed"], body["messages"]])


class KillRestartRunner:
    """Kills and restarts a command at random times, and records the requests of each process."""

    CONCURRENCY = 4

    def __init__(self, directory, seed):
        self._directory, self._rng = directory, random.Random(seed)
        self._kill_event, self._kill_after = threading.Event(), None
        self.requests_by_process = []

    def run_with_kills(self, command, options, kill_count, max_requests_before_kill):
        """Kill `command` `kill_count` times, then run it to completion. Return its JSON output."""
        server = MockServer(self._handle_request)
        arguments = (
            command,
            *write_replay_files(self._directory, server.url, self.CONCURRENCY),
            *options,
        )
        try:
            for _ in range(kill_count):
                self._run_process(arguments, self._rng.randint(1, max_requests_before_kill))
            return json.loads(self._run_process(arguments, None))
        finally:
            server.close()

    def _run_process(self, arguments, kill_after):
        self.requests_by_process.append([])
        self._kill_after = kill_after
        self._kill_event.clear()
        with start_cli(self._directory / "home", *arguments, "--json") as process:
            if kill_after is not None:
                while not self._kill_event.wait(0.05):
                    assert process.poll() is None, f"exited before kill: {process.stderr.read()}"
                time.sleep(self._rng.uniform(0, 0.01))
                process.kill()
            stdout, stderr = process.communicate()
        assert kill_after or process.returncode == 0, stderr
        return stdout

    def _handle_request(self, body):
        process_requests = self.requests_by_process[-1]
        process_requests.append(get_request_key(body))
        if self._kill_after and len(process_requests) >= self._kill_after:
            self._kill_event.set()
        time.sleep(0.004)
        return refund_agent.handle_chat_request(body)

    @property
    def resent_counts(self):
        """For each killed process, the number of its requests that a later process sent again."""
        later_requests, counts = Counter(), []
        for process_requests in reversed(self.requests_by_process):
            counts.append(sum(request in later_requests for request in process_requests))
            later_requests.update(process_requests)
        return counts[:0:-1]

    @property
    def duplicate_request_count(self):
        return sum(
            len(process_requests) - len(set(process_requests))
            for process_requests in self.requests_by_process
        )


@contextmanager
def wait_for_dashboard(url, process):
    """Wait until the dashboard in `process` responds at `url`, and terminate it on exit."""
    with process:
        try:
            while not _is_healthy(url):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            yield
        finally:
            process.terminate()
            _, stderr = process.communicate()
    assert "Traceback" not in stderr, stderr


def _is_healthy(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/_stcore/health", timeout=5):
        return True
    return False
