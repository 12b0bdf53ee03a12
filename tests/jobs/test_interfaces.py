"""Every job stores the same result through each interface, however it ends."""

import os
import signal
import threading
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python

import car_core as car
from car_core.jobs.manager import JobManager
from car_core.jobs.runner import JobRun
from tests.support.interfaces import Inputs
from tests.support.server import RawResponse

FEATURES = [
    feature
    for path in sorted(Path(__file__).with_name("features").glob("*.py"))
    for feature in import_module(f"tests.jobs.features.{path.stem}").FEATURES
]


class InterruptingModel:
    """Answers `feature.interrupt_after` requests, then ends the job as `ending` says."""

    def __init__(self, feature, ending):
        self.feature, self.ending = feature, ending
        self.reset(stop_job=None)

    def reset(self, stop_job):
        self.stop_job, self.request_count, self.job_ended = stop_job, 0, threading.Event()

    def __call__(self, body):
        self.request_count += 1
        if self.ending == "complete" or self.request_count <= self.feature.interrupt_after:
            return self.feature.respond(body)
        if self.ending == "stop":
            job_ended = self.job_ended
            if self.request_count == self.feature.interrupt_after + 1:
                self.stop_job()
            job_ended.wait(60)
        return RawResponse(401, {"error": {"message": "The key was revoked."}})


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def drop_timestamps(value):
    if isinstance(value, dict):
        return {key: drop_timestamps(v) for key, v in value.items() if not key.endswith("_at")}
    return list(map(drop_timestamps, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("ending", ["complete", "stop", "provider error"])
@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.name)
def test_each_interface_stores_the_same_result(feature, ending, serve, cli, tmp_path, monkeypatch):
    model = InterruptingModel(feature, ending)
    inputs = Inputs.write(tmp_path / "inputs", serve(model).url)
    monkeypatch.setenv("OPENAI_BASE_URL", inputs.url)
    background_runs = []

    def record_run(manager, run, execute=JobManager._execute):
        background_runs.append(run)
        execute(manager, run)

    monkeypatch.setattr(JobManager, "_execute", record_run)

    def use_runner():
        job = feature.create_job(inputs)
        with closing(car.Workspace()) as workspace, suppress(car.ProviderError):
            workspace.add(job.runs)
            JobRun(job, workspace=workspace).execute()

    def use_api():
        with suppress(KeyboardInterrupt, car.ProviderError):
            feature.call_api(inputs, workspace=os.environ["CAR_WORKBENCH_HOME"])

    def use_command():
        result = cli(*feature.get_command(inputs))
        assert result.code in {"complete": (0, 1), "stop": (4,), "provider error": (3,)}[ending]

    def use_page():
        feature.start_on_page(inputs)
        assert background_runs and all(run.wait(120) for run in background_runs)

    def stop_background_runs():
        for run in background_runs:
            run.stop()

    interfaces = {
        "runner": (use_runner, press_ctrl_c),
        "api": feature.call_api and (use_api, press_ctrl_c),
        "command": feature.get_command and (use_command, press_ctrl_c),
        "page": feature.start_on_page and (use_page, stop_background_runs),
    }
    results = {}
    for name in filter(interfaces.get, interfaces):
        use_interface, stop_job = interfaces[name]
        monkeypatch.setenv("CAR_WORKBENCH_HOME", str(tmp_path / name))
        model.reset(stop_job)
        use_interface()
        model.job_ended.set()
        with closing(car.Workspace()) as workspace:
            result = feature.create_job(inputs).load(workspace)
        assert result is not None, f"the {name} stored no result"
        assert ending == "complete" or model.request_count > feature.interrupt_after
        results[name] = drop_timestamps(to_jsonable_python(result, fallback=lambda _: None))
    assert results == dict.fromkeys(results, results["runner"])
