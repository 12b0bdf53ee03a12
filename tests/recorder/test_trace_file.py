"""Saved runs survive a full disk, concurrent processes and a killed writer."""

import json
import signal
import subprocess
import sys

import pytest

import car_core as car
from car_core.recorder import trace_file
from car_core.trace import make_assistant_message

pytestmark = pytest.mark.filterwarnings("error")

WRITER = """
import resource, signal, sys
from pathlib import Path
import car_core as car
from car_core.recorder import trace_file

path, name, min_append_bytes, size_limit, handler = sys.argv[1:]
trace_file.MIN_APPEND_BYTES = int(min_append_bytes)
file = trace_file.TraceFile(Path(path))
signal.signal(signal.SIGXFSZ, getattr(signal, handler))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(size_limit),) * 2)
for index in range(10):
    size = 0
    for text in ("first " * 200, "final"):
        run = car.Trace([{"role": "assistant", "content": text}], name=f"{name}{index}")
        size = file.write_revision(run.name, run, size)
"""


@pytest.fixture(params=[1, 10**9], ids=["append", "replace"])
def start_writer(request, tmp_path):
    def start_process(name, size_limit=10**9, handler="SIG_IGN"):
        arguments = [tmp_path / "runs.jsonl", name, request.param, size_limit, handler]
        command = [sys.executable, "-B", "-c", WRITER, *map(str, arguments)]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL)

    return start_process


def test_four_processes_share_one_file(start_writer, tmp_path):
    assert [process.wait() for process in list(map(start_writer, "abcd"))] == [0] * 4
    path = tmp_path / "runs.jsonl"
    assert [run.answer for run in car.load(path)] == ["final"] * 40
    assert [json.loads(line)["car_trace"] for line in path.read_bytes().splitlines()] == [1] * 40


@pytest.mark.parametrize(("handler", "exit_code"), [("SIG_IGN", 1), ("SIG_DFL", -signal.SIGXFSZ)])
def test_failed_or_killed_write_loses_nothing(start_writer, tmp_path, handler, exit_code):
    path = tmp_path / "runs.jsonl"
    car.save([car.Trace([make_assistant_message(f"Run {n}.")]) for n in range(10)], path)
    saved_runs = car.load(path)
    assert start_writer("a", path.stat().st_size + 300, handler).wait() == exit_code
    assert car.load(path) == saved_runs
    assert start_writer("b").wait() == 0
    assert len(car.load(path)) == len(path.read_bytes().splitlines()) == 20


def test_large_file_is_appended_to_and_loads_the_last_revision(tmp_path):
    path = tmp_path / "runs.jsonl"
    car.save(car.Trace([make_assistant_message("x" * trace_file.MIN_APPEND_BYTES)]), path)
    file, size = trace_file.TraceFile(path), 0
    for text in ("first", "final"):
        saved_content = path.read_bytes()
        size = file.write_revision("id", car.Trace([make_assistant_message(text)]), size)
        assert path.read_bytes().startswith(saved_content)
    assert [run.answer for run in car.load(path)[1:]] == ["final"]
