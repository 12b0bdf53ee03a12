"""The same job, started twice, pays once."""

import threading

import pytest

import car_core as car
from car_core.jobs.lock import JobLock
from car_core.jobs.replay import ReplayJob
from car_core.jobs.runner import JobRun
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from tests.support import fault_injection, refund_agent


def test_two_processes_send_each_request_once(serve, tmp_path, home):
    first_request_received, may_respond = threading.Event(), threading.Event()

    def handle_request(body):
        first_request_received.set()
        may_respond.wait(60)
        return refund_agent.handle_chat_request(body)

    server = serve(handle_request)
    arguments = "replay", *fault_injection.write_replay_files(tmp_path, server.url), "--json"
    with fault_injection.start_cli(home, *arguments) as first_process:
        assert first_request_received.wait(60)
        with fault_injection.start_cli(home, *arguments) as second_process:
            is_waiting = any("Waiting for the same job" in line for line in second_process.stderr)
            may_respond.set()
            second_process.communicate()
        first_process.communicate()
    assert is_waiting
    assert (first_process.returncode, second_process.returncode) == (0, 0)
    assert not list((home / "locks").iterdir())
    request_keys = list(map(fault_injection.get_request_key, server.requests))
    assert len(request_keys) == len(set(request_keys)) >= 30


def test_a_waiting_job_can_be_stopped(home):
    workspace = car.Workspace(home)
    workspace.add([refund_agent.TRACE])
    job = ReplayJob(refund_agent.TRACE, refund_agent.make_harness(), car.do_resample(0), 2)
    lock = JobLock(workspace.directory, job.key)
    run_blocking(Session(), lambda _: lock.acquire(pytest.fail))
    run = JobRun(job, workspace=workspace, on_notice=lambda _: run.stop())
    with pytest.raises(car.CarError, match="Stopped"):
        run.execute()
    lock.release()
    assert not JobRun(job, workspace=workspace).execute().partial
