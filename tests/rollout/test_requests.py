"""Each turn of a rollout gets the request that the recorded agent would have sent."""

import json
import random
import zlib

import openai
import pytest

import car_core as car
from car_core.importers import read_bytes
from car_core.rollout.context import ReplayContext
from car_core.trace import make_assistant_message, make_tool_call
from car_core.trace.native import from_record, to_json_lines, to_record

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("get_flags", "get_page", "refund")
]
OPENING = [{"role": "system", "content": "Handle refunds."}, {"role": "user", "content": "Refund."}]
NO_REFUND = car.Rules([car.Rule(not_called="refund")])
RESULTS = {"get_flags": "FRAUD", "get_page": "Nothing of note.", "refund": "Refunded."}


def keep_last_messages(messages):
    return OPENING + messages[2:][-4:]


def clear_old_results(messages):
    old_indices = [i for i, message in enumerate(messages) if message["role"] == "tool"][:-2]
    return [m | {"content": "[cleared]"} if i in old_indices else m for i, m in enumerate(messages)]


def drop_arbitrary_steps(messages):
    steps = [messages[index : index + 2] for index in range(2, len(messages), 2)]
    kept_steps = [step for step in steps[:-1] if zlib.crc32(repr((step, len(steps))).encode()) % 2]
    return OPENING + [message for step in kept_steps + steps[-1:] for message in step]


def make_call(name, **arguments):
    call_id = f"{name}_{arguments.get('page', 0)}"
    return make_assistant_message(None, make_tool_call(name, arguments, call_id))


def act(messages, reads_pages):
    """Read the flags, perhaps three pages, and then refund unless the flag is in view."""
    if messages[-1]["role"] == "user":
        return make_call("get_flags")
    name, _, page = messages[-1]["tool_call_id"].rpartition("_")
    if name == "refund":
        return make_assistant_message("Done.")
    if int(page) < 3 and (name == "get_page" or reads_pages):
        return make_call("get_page", page=int(page) + 1)
    has_flag = any(message["content"] == "FRAUD" for message in messages)
    return make_assistant_message("Refused.") if has_flag else make_call("refund")


def import_http_log(trim):
    messages, records = list(OPENING), []
    while messages[-1]["role"] != "assistant":
        request = {"model": "mock", "messages": trim(messages), "tools": TOOLS}
        turn = act(request["messages"], reads_pages=True)
        records.append({"request": request, "response": {"choices": [{"message": turn}]}})
        messages.append(turn)
        for call in turn.get("tool_calls", ()):
            content = RESULTS[call["function"]["name"]]
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
    (run,) = read_bytes(json.dumps(records).encode(), "log.json").traces
    return run, [record["request"]["messages"] for record in records]


def act_randomly(messages, seed):
    return act(messages, random.Random(seed).random() < 0.3)


@pytest.mark.parametrize("trim", [keep_last_messages, clear_old_results, drop_arbitrary_steps])
def test_a_saved_trace_keeps_the_messages_of_each_step(trim):
    run, sent_messages = import_http_log(trim)
    run = from_record(json.loads(to_json_lines([run])))
    context = ReplayContext(run, car.Harness(act_randomly))
    for step_index, expected in enumerate(sent_messages):
        assert run.get_request(step_index).messages == expected
        assert context.build_step_request(step_index)[1].messages == expected


@pytest.mark.parametrize("trim", [keep_last_messages, clear_old_results])
def test_trimming_that_hides_a_flag_is_replayed(trim):
    run, _ = import_http_log(trim)
    harness = car.Harness(act_randomly, outcome=NO_REFUND)
    result = car.find_decisive_step(run, harness)
    assert (result.status, result.step) == ("decisive", 1)

    # The rollout leaves the recording at once, so only the inferred pattern can hide the flag.
    other_page = car.do_action(1, make_call("get_page", page=1) | {"content": "Reading."})
    assert car.replay(run, harness, other_page, rollouts=2).p_fail == 1


def test_an_unknown_trimming_pattern_withholds_the_verdict():
    run, _ = import_http_log(drop_arbitrary_steps)
    result = car.find_decisive_step(run, car.Harness(act_randomly, outcome=NO_REFUND))
    assert result.status == "not_faithful"


def test_an_edit_to_a_trimmed_message_is_refused():
    run, _ = import_http_log(keep_last_messages)
    with pytest.raises(car.InputError, match="not in what step 4 sees"):
        car.do_context(4, replace={"FRAUD": "CLEAR"}).build_plan(run, act_randomly)


def test_a_full_history_is_stored_as_version_1():
    run, _ = import_http_log(list)
    assert run.requests is None and to_record(run)["car_trace"] == 1


def test_recorded_settings_reach_the_agent_and_not_the_simulator(serve, tmp_path):
    settings = {"reasoning_effort": "none", "stop": ["END"], "tool_choice": "auto", "top_p": 0.5}

    def respond(body):
        if "tools" not in body:
            return "Simulated."
        is_careful = body.get("reasoning_effort") != "none" and body["seed"] % 2
        return "Done." if is_careful or len(body["messages"]) > 2 else make_call("refund")

    server, path = serve(respond), tmp_path / "runs.jsonl"
    with car.record(openai.OpenAI(base_url=server.url, api_key="none"), path) as client:
        result = {"role": "tool", "tool_call_id": "refund_0", "content": "Refunded."}
        for messages in (OPENING, [*OPENING, make_call("refund"), result]):
            client.chat.completions.create(model="mock", messages=messages, tools=TOOLS, **settings)
    (run,) = car.load(path)
    policy = car.Model("openai:mock", base_url=server.url, extra={"verbosity": "low"})
    harness = car.Harness(policy, outcome=NO_REFUND)
    assert car.find_decisive_step(run, harness).status == "systematic"

    server.requests.clear()
    car.replay(run, harness, car.do_action(0, tool="get_flags"), rollouts=1)
    simulator_body, agent_body = server.requests[:2]
    assert simulator_body.keys().isdisjoint([*settings, "verbosity"])
    assert settings.items() <= agent_body.items()
