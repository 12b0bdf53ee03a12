"""A refusal of one run's prompts does not end a batch. A wrong key, model or setting does."""

import json
from dataclasses import replace

import pytest

import car_core as car
from tests.support import fault_injection, refund_agent
from tests.support.server import RawResponse

pytestmark = pytest.mark.usefixtures("quick_retries")

MARKER = "REFUSED-CONTENT"
REFUSALS = {
    "context window": RawResponse(400, {"error": {"code": "context_length_exceeded"}}),
    "content filter": RawResponse(
        403, {"error": {"message": "Your input was flagged", "input": "insufficient balance"}}
    ),
    "blocked by rule 7": RawResponse(403, {"error": {"message": "blocked by rule 7"}}),
    "unsupported character": RawResponse(400, {"error": {"message": "unsupported character"}}),
}


def write_batch(directory, url, refused_index):
    """Write three failed runs, of which one contains MARKER. Return the CLI arguments."""
    arguments = fault_injection.write_replay_files(directory, url)
    runs = []
    for index in range(3):
        system_message, *messages = refund_agent.TRACE.messages
        suffix = f" {MARKER}" if index == refused_index else f" Desk {index}."
        system_message = system_message | {"content": system_message["content"] + suffix}
        runs.append(
            replace(refund_agent.TRACE, messages=[system_message, *messages], task_id=str(index))
        )
    car.save(runs, directory / "batch.jsonl")
    return [directory / "batch.jsonl", *arguments[1:]]


def refuse_marked_prompts(refusal):
    return lambda body: (
        refusal if MARKER in json.dumps(body) else refund_agent.handle_chat_request(body)
    )


@pytest.mark.parametrize(
    ("reason", "refused_index"), [*((reason, 0) for reason in REFUSALS), ("content filter", 1)]
)
def test_attribute_all_lists_a_refused_run_and_attributes_the_others(
    serve, cli, tmp_path, reason, refused_index
):
    server = serve(refuse_marked_prompts(REFUSALS[reason]))
    result = cli("attribute", *write_batch(tmp_path, server.url, refused_index), "--all", "--json")
    assert result.code == 0, result.err
    runs = result.json["runs"]
    assert reason in runs.pop(refused_index)["problem"]
    assert [run["problem"] for run in runs] == ["", ""]
    assert sum(MARKER in json.dumps(body) for body in server.requests) < 60  # its estimate


@pytest.mark.parametrize("reason", REFUSALS)
def test_compare_lists_a_refused_run_and_compares_the_others(serve, cli, tmp_path, reason):
    server = serve(refuse_marked_prompts(REFUSALS[reason]))
    arguments = write_batch(tmp_path, server.url, 0)
    other_harness = tmp_path / "other.toml"
    other_harness.write_text("max_steps = 9\n" + arguments[2].read_text(), encoding="utf-8")
    result = cli("compare", *arguments, "--harness", other_harness)
    assert result.code == 0, result.err
    assert reason in result.out


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (RawResponse(401), "wants a key"),
        (RawResponse(403, {"error": "no access to this model"}), "api_key_env"),
        (RawResponse(404), "does not know the model"),
        (RawResponse(400, {"error": "mock is not a valid model ID"}), "not a valid model ID"),
    ],
)
def test_an_error_for_every_request_ends_the_batch(serve, cli, tmp_path, response, message):
    server = serve(lambda body: response)
    result = cli("attribute", *write_batch(tmp_path, server.url, 0), "--all")
    assert result.code == 3
    assert message in result.err
    assert len(server.requests) <= 2


def test_a_key_that_loses_access_during_a_job_ends_it(serve):
    server = serve(lambda body: "ok" if len(server.requests) < 10 else RawResponse(403))
    with pytest.raises(car.ProviderError, match="status 403"):
        fault_injection.replay_with_server(server, 2000)
    assert len(server.requests) < 200


@pytest.mark.parametrize("command", ["replay", "attribute"])
def test_a_single_refused_run_fails_with_the_reason(serve, cli, tmp_path, command):
    server = serve(lambda body: REFUSALS["context window"])
    result = cli(command, *fault_injection.write_replay_files(tmp_path, server.url))
    assert result.code == 4
    assert "temperature 0" not in result.out
    assert "context window" in result.out + result.err
