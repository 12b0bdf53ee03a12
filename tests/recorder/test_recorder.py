"""Recording `openai` and `ollama` clients to native trace files."""

import asyncio
import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import ollama as ollama_library
import openai
import pytest

import car_core as car
from car_core.recorder import recorder
from car_core.trace import make_assistant_message, make_tool_call
from tests.support.server import RawResponse

API_KEY = "sk-made-up-0123456789abcdefghij"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Find an order.",
            "parameters": {"type": "object", "properties": {"order": {"type": "string"}}},
        },
    }
]
REQUEST_MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Grüß dich"},
]


def generate_shop_response(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return f"It says: {last['content']}"
    return make_assistant_message(
        None, make_tool_call("look_up", {"order": last["content"]}, "call_1")
    )


def run_conversation(client, request, result="late", between_calls=lambda: None):
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": request}]
    options = {"model": "m", "tools": TOOLS, "temperature": 0.3}
    messages.append(client.chat.completions.create(messages=messages, **options).choices[0].message)
    between_calls()
    messages.append({"role": "tool", "tool_call_id": "call_1", "content": result})
    return client.chat.completions.create(messages=messages, **options).choices[0].message.content


@pytest.fixture
def path(tmp_path):
    return tmp_path / "logs" / "runs.jsonl"


@pytest.fixture
def client(serve, path):
    with openai.OpenAI(
        base_url=serve(generate_shop_response).url, api_key=API_KEY, max_retries=0
    ) as unrecorded_client:
        yield car.record(unrecorded_client, path)


def test_a_tool_loop_becomes_one_run_that_replays(client, path):
    assert run_conversation(client, "A17") == "It says: late"
    (run,) = car.load(path)
    assert [(c.name, c.arguments, c.result) for c in run.calls] == [
        ("look_up", {"order": "A17"}, "late")
    ]
    assert (run.system_prompt, run.answer, run.tools) == ("Help.", "It says: late", TOOLS)
    assert (run.model, run.settings, run.usage.output_tokens) == ("m", {"temperature": 0.3}, 20)
    policy = car.Model("openai:m", str(client.base_url))
    harness = car.Harness(policy, outcome=lambda run: "late" not in run.answer)
    assert car.replay(run, harness, car.do_resample(0), rollouts=2).p_fail == 1
    assert car.replay(run, harness, car.do_observation(0, "fine"), rollouts=2).p_fail == 0


def test_the_file_is_readable_after_every_call(client, path):
    loaded_runs = []
    run_conversation(client, "A17", between_calls=lambda: loaded_runs.extend(car.load(path)))
    assert [len(run.steps) for run in loaded_runs] == [1]


def test_no_key_or_address_is_written_even_when_a_tool_echoes_the_key(client, path):
    run_conversation(client, "A17", result=f"the environment holds {API_KEY}")
    text = path.read_text(encoding="utf-8")
    assert API_KEY not in text and "127.0.0.1" not in text
    assert "the environment holds [secret]" in text


def test_interleaved_conversations_stay_apart(client, path):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: run_conversation(client, f"order {n}", f"result {n}"), range(18)))
    runs = car.load(path)
    assert sorted((run.request, run.answer) for run in runs) == sorted(
        (f"order {n}", f"It says: result {n}") for n in range(18)
    )


def test_a_block_gives_the_run_its_task_and_outcome(client, path):
    for trial in range(2):
        with car.record_run(7, trial=trial) as run:
            run_conversation(client, "A17")
            run.passed, run.label = bool(trial), "refunded"
    run_conversation(client, "A17")
    assert [(r.task_id, r.trial, r.passed, r.label, len(r.steps)) for r in car.load(path)] == [
        ("7", 0, False, "refunded", 2),
        ("7", 1, True, "refunded", 2),
        (None, None, None, None, 2),
    ]


def test_recording_twice_and_copies_of_the_client_record_once(client, path):
    run_conversation(car.record(client, path).with_options(timeout=30), "A17")
    assert [len(run.steps) for run in car.load(path)] == [2]


def test_earlier_runs_in_the_file_are_kept(client, path):
    car.save(car.Trace.from_messages([*REQUEST_MESSAGES, make_assistant_message("Hello")]), path)
    path.write_bytes(path.read_bytes().rstrip())
    run_conversation(client, "A17")
    assert [run.answer for run in car.load(path)] == ["Hello", "It says: late"]


def test_idle_conversations_are_evicted(client, path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OPEN_RUNS", 2)
    with car.record_run() as run:
        for n in range(5):
            run_conversation(client, f"order {n}")
        assert [len(log.conversations) for log in run._logs.values()] == [2]
    assert [len(run.steps) for run in car.load(path)] == [2] * 5


def test_failed_requests_and_other_endpoints_are_left_out(serve, path):
    url = serve(lambda _: RawResponse(500, {"error": {"message": "down"}})).url
    client = car.record(openai.OpenAI(base_url=url, api_key=API_KEY, max_retries=0), path)
    assert [model.id for model in client.models.list()] == ["mock"]
    with pytest.raises(openai.InternalServerError):
        run_conversation(client, "A17")
    assert path.read_bytes() == b""


def test_recording_error_warns_and_the_agent_continues(client, path):
    path.unlink()
    path.mkdir()
    with pytest.warns(UserWarning, match="was not recorded"):
        assert run_conversation(client, "A17") == "It says: late"


def test_bad_input_is_refused_before_the_agent_starts(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine", encoding="utf-8")
    client = openai.OpenAI(base_url="http://127.0.0.1:9/v1", api_key=API_KEY)
    with pytest.raises(car.InputError, match="not a native trace file"):
        car.record(client, notes)
    with pytest.raises(car.InputError, match="Cannot record to"):
        car.record(client, tmp_path)
    with pytest.raises(car.InputError, match="Cannot record a dict"):
        car.record({}, tmp_path / "runs.jsonl")
    assert notes.read_text(encoding="utf-8") == "mine"


def create_mock_client(path, *bodies, **headers):
    """Return a recorded client whose mock transport sends `bodies` in order, in 7-byte chunks."""
    pending_bodies = list(bodies)

    def handle_request(request):
        body = pending_bodies.pop(0)
        chunks = (body[offset : offset + 7] for offset in range(0, len(body), 7))
        return httpx2.Response(200, headers=headers, content=chunks)

    http = car.record(httpx2.Client(transport=httpx2.MockTransport(handle_request)), path)
    return openai.OpenAI(base_url="http://127.0.0.1:9/v1", api_key=API_KEY, http_client=http)


def test_compressed_stream_of_call_fragments_is_reassembled(path):
    deltas = [
        {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "look_up"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": '{"order": '}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": '"Ä17"}'}}]},
    ]
    events = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas] + ["[DONE]"]
    body = gzip.compress("".join(f"data: {event}\n\n" for event in events).encode())
    client = create_mock_client(path, body, **{"content-encoding": "gzip"})
    assert (
        len(list(client.chat.completions.create(model="m", messages=REQUEST_MESSAGES, stream=True)))
        == 3
    )
    assert car.load(path)[0].calls[0].arguments == {"order": "Ä17"}


def test_responses_chained_by_id_are_one_run(path):
    call = {"type": "function_call", "call_id": "c", "name": "look_up", "arguments": "{}"}
    text = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "No"}],
    }
    bodies = (
        json.dumps({"id": f"r{n}", "output": [o]}).encode() for n, o in enumerate((call, text))
    )
    client = create_mock_client(path, *bodies, **{"content-type": "application/json"})
    client.responses.create(model="m", instructions="Help.", input="Refund?")
    result = {"type": "function_call_output", "call_id": "c", "output": "late"}
    client.responses.create(model="m", previous_response_id="r0", input=[result])
    (run,) = car.load(path)
    assert (run.system_prompt, run.calls[0].result, run.answer) == ("Help.", "late", "No")


def call_chat_api(client, stream):
    return client.chat.completions.create(
        model="smol", messages=REQUEST_MESSAGES, max_tokens=6, stream=stream
    )


def call_responses_api(client, stream):
    return client.responses.create(
        model="smol", input=REQUEST_MESSAGES, max_output_tokens=6, stream=stream
    )


def call_ollama_api(client, stream):
    return client.chat("smol", REQUEST_MESSAGES, options={"num_predict": 6}, stream=stream)


def extract_text(part):
    if hasattr(part, "choices"):
        return "".join((getattr(c, "delta", None) or c.message).content or "" for c in part.choices)
    if hasattr(part, "message"):
        return part.message.content
    return getattr(part, "output_text", None) or getattr(part, "delta", "")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("send_request", "provider"),
    [
        (call_chat_api, "openai"),
        (call_responses_api, "openai-responses"),
        (call_ollama_api, "ollama"),
    ],
)
def test_each_kind_of_client_against_real_ollama(
    ollama, path, send_request, provider, is_async, stream
):
    if send_request is call_ollama_api:
        client = (ollama_library.AsyncClient if is_async else ollama_library.Client)(ollama)
    else:
        client_class = openai.AsyncOpenAI if is_async else openai.OpenAI
        client = client_class(base_url=f"{ollama}/v1", api_key="ollama")
    car.record(client, path)

    async def collect_parts_async():
        async with client:
            answer = await send_request(client, stream)
            return [part async for part in answer] if stream else [answer]

    if is_async:
        parts = asyncio.run(collect_parts_async())
    else:
        parts = list(send_request(client, stream)) if stream else [send_request(client, stream)]
    (run,) = car.load(path)
    assert run.answer == "".join(map(extract_text, parts)) != ""
    assert (run.system_prompt, run.request, run.model) == ("Be brief.", "Grüß dich", "smol")
    assert (run.settings["max_tokens"], run.metadata["provider"]) == (6, provider)


def test_ollamas_calls_are_paired_with_their_results(path):
    import httpx

    call = {"function": {"name": "look_up", "arguments": {"order": "A17"}}}
    replies = [{"thinking": "Hm.", "tool_calls": [call]}, {"content": "Too late."}]

    def handle_request(request):
        message = {"role": "assistant", "content": "", **replies.pop(0)}
        return httpx.Response(200, json={"message": message, "prompt_eval_count": 9})

    client = ollama_library.Client("127.0.0.1:9", transport=httpx.MockTransport(handle_request))
    messages = [
        *REQUEST_MESSAGES,
        car.record(client, path).chat("m", REQUEST_MESSAGES, tools=TOOLS).message,
    ]
    client.chat("m", [*messages, {"role": "tool", "tool_name": "look_up", "content": "90 days"}])
    (run,) = car.load(path)
    assert (run.calls[0].arguments, run.calls[0].result) == ({"order": "A17"}, "90 days")
    assert (run.steps[0].reasoning, run.answer, run.first_prompt_tokens) == ("Hm.", "Too late.", 9)
    assert run.tools[0]["function"]["name"] == "look_up"


def test_a_stream_that_is_dropped_early_keeps_what_was_read(ollama, path):
    client = car.record(openai.OpenAI(base_url=f"{ollama}/v1", api_key="ollama"), path)
    with call_chat_api(client, stream=True) as stream:
        first = extract_text(next(stream))
    assert first and car.load(path)[0].answer.startswith(first)
