"""Every later release must read trace files of format version 2, and keep version 1 ids."""

import json
from contextlib import closing
from dataclasses import asdict

import car_core as car
from car_core.trace.redaction import redact_traces
from tests.compatibility.make_fixtures import FIXTURES_DIRECTORY

DIRECTORY = FIXTURES_DIRECTORY / "trace_v2"


def test_each_step_has_its_stored_request():
    requests = {
        run.id: [asdict(run.get_request(step.index)) for step in run.steps]
        for run in car.load(DIRECTORY / "runs.jsonl")
    }
    assert requests == json.loads((DIRECTORY / "expected.json").read_text())


def test_importing_a_log_again_keeps_its_id_and_its_rollouts(tmp_path):
    """`anthropic_v1.jsonl` is what release 0.1 imported from `anthropic_log.json`."""
    (old_run,) = car.load(DIRECTORY / "anthropic_v1.jsonl")
    (new_run,) = car.load(DIRECTORY / "anthropic_log.json")
    assert new_run.id == old_run.id

    harness = car.Harness(lambda messages: "No.", outcome=lambda run: True, version="1")
    with closing(car.Workspace(tmp_path)) as workspace:
        workspace.add([old_run])
        car.replay(old_run, harness, car.do_resample(1), rollouts=3, workspace=workspace)
        workspace.add([new_run])
        stored_run = workspace.load_trace(new_run.id)
        assert stored_run.get_request(1) == new_run.get_request(1)
        result = car.replay(
            stored_run, harness, car.do_resample(1), rollouts=3, max_calls=0, workspace=workspace
        )
    assert [rollout.reused for rollout in result.rollouts] == [True] * 3


def test_a_redacted_export_keeps_the_requests_but_no_image():
    runs = car.load(DIRECTORY / "runs.jsonl")
    trimmed_run, _, run_with_image = redact_traces(runs)
    assert trimmed_run.get_request(4) == runs[0].get_request(4)
    assert "content_parts" in runs[2].messages[1]
    assert run_with_image.messages[1] == {"role": "user", "content": "Refund this.\n[image]"}
