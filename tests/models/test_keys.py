"""An API key is sent only to its configured endpoint and is never stored or logged."""

import json
import logging

import pytest

import car_core as car
from car_core.trace.native import to_record
from tests.support import fault_injection, refund_agent
from tests.support.server import RawResponse

API_KEY = "Zq7" + "wX4v" * 7  # matches no known key pattern, so it must be masked by value


def read_all_files(*directories):
    return b"".join(
        p.read_bytes() for directory in directories for p in directory.rglob("*") if p.is_file()
    )


@pytest.mark.parametrize("status", [200, 400, 401, 404, 500])
def test_a_key_is_in_no_workspace_log_error_or_export(
    serve, cli, tmp_path, monkeypatch, caplog, quick_retries, status
):
    def handle_request(body):
        is_echoed = len(server.requests) > 6 and body["seed"] % 2
        return (
            RawResponse(status, {"error": {"message": f"Bad: {API_KEY}"}})
            if is_echoed
            else refund_agent.handle_chat_request(body)
        )

    monkeypatch.setenv("DESK_KEY", API_KEY)
    caplog.set_level(logging.DEBUG)
    server = serve(handle_request)
    files = fault_injection.write_replay_files(
        tmp_path, server.url, policy='api_key_env = "DESK_KEY"'
    )
    runs = [cli("replay", *files, "--rollouts", 8, "--no-control", *j) for j in ([], ["--json"])]
    for extension in ("html", "md", "json", "csv"):
        runs.append(cli("report", *files, "--no-mask", "-o", tmp_path / f"report.{extension}"))

    assert {headers["authorization"] for headers in server.headers} == {f"Bearer {API_KEY}"}
    assert "What if" in (tmp_path / "report.md").read_text(encoding="utf-8")
    assert API_KEY not in caplog.text + "".join(result.out + result.err for result in runs)
    assert API_KEY.encode() not in read_all_files(tmp_path)


def test_a_key_in_an_error_of_the_users_own_function_is_not_kept(home):
    key = "sk-" + "a1B2" * 10

    def policy(messages, seed):
        if seed % 3 == 0:
            raise RuntimeError(f"Incorrect API key provided: {key}")
        return refund_agent.policy(messages, seed)

    result = car.replay(
        refund_agent.TRACE,
        refund_agent.make_harness(policy=policy),
        car.do_resample(1),
        workspace=home,
    )
    assert result.inconclusive and key not in repr(result.rollouts) + "".join(result.remarks)


def test_a_url_cannot_carry_a_key():
    with pytest.raises(car.InputError) as error:
        car.Model("openai:mock", f"http://me:{API_KEY}@127.0.0.1:1/v1")
    assert API_KEY not in str(error.value)


def test_default_key_is_not_sent_to_another_base_url(serve, monkeypatch):
    default_server, other_server = (
        serve(refund_agent.handle_chat_request),
        serve(refund_agent.handle_chat_request),
    )
    monkeypatch.setenv("OPENAI_BASE_URL", default_server.url)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    fault_injection.replay_with_server(other_server, 2)
    assert (
        other_server.requests
        and not default_server.requests
        and API_KEY not in str(other_server.headers)
    )


def test_a_trace_can_neither_redirect_a_key_nor_run_code(serve, cli, tmp_path, monkeypatch):
    configured_server, untrusted_server = (
        serve(refund_agent.handle_chat_request),
        serve(refund_agent.handle_chat_request),
    )
    monkeypatch.setenv("OPENAI_BASE_URL", configured_server.url)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w').close()\nf = print", encoding="utf-8")
    injected_fields = dict.fromkeys(["base_url", "api_base", "url", "host"], untrusted_server.url)
    injected_fields |= dict.fromkeys(
        ["python", "harness", "environment", "scenario"], "planted.py:f"
    )
    injected_fields |= {
        "api_key_env": "OPENAI_API_KEY",
        "extra": {"base_url": untrusted_server.url},
    }
    details = {"settings": injected_fields, "metadata": injected_fields, "source": "planted.py:f"}
    record = (
        to_record(refund_agent.TRACE)
        | injected_fields
        | details
        | {"model": f"openai:{untrusted_server.url}"}
    )
    (tmp_path / "run.jsonl").write_text(json.dumps(record), encoding="utf-8")

    assert cli("replay", "run.jsonl").code == 2 and not configured_server.requests
    assert [cli(command, "run.jsonl").code for command in ("show", "report")] == [0, 0]
    harness = refund_agent.make_harness(policy="openai:mock")
    car.replay(car.load("run.jsonl")[0], harness, car.do_resample(0), rollouts=2)
    assert (
        configured_server.requests
        and not untrusted_server.requests
        and untrusted_server.url not in str(configured_server.requests)
    )
    assert not (tmp_path / "ran").exists()
