"""Builders that write one small run in each supported log format."""

import io
import json
import zipfile

SYSTEM_PROMPT = "You run the parcel desk."
USER_REQUEST = "Where are parcels P1 and P2? Merci, 谢谢 🙏"
ANSWER = "P1 is in Oslo. P2 is unknown."
SCHEMA = {"type": "object", "properties": {"parcel": {"type": "string"}}, "required": ["parcel"]}
FUNCTION = {"name": "track", "description": "Find a parcel.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [("c1", {"parcel": "P1"}, "In Oslo"), ("c2", {"parcel": "P2"}, "Error: no such parcel")]
MODEL = "model-1"
API_KEY = "sk-not-a-real-key"


def encode_json(value):
    return json.dumps(value, ensure_ascii=False, indent=1).encode()


def encode_json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def create_zip(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_message(role, content, **extra_fields):
    return {"role": role, "content": content, **extra_fields}


def make_tool_call(call_id, arguments, name="track"):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def make_chat_messages():
    return [
        make_message("system", SYSTEM_PROMPT),
        make_message("user", USER_REQUEST),
        {
            "role": "assistant",
            "tool_calls": [make_tool_call(i, arguments) for i, arguments, _ in CALLS],
        },
        *[make_message("tool", result, tool_call_id=i) for i, _, result in CALLS],
        make_message("assistant", ANSWER),
    ]


def make_responses_items():
    return [
        make_message("user", [{"type": "input_text", "text": USER_REQUEST}]),
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
        *[
            {"type": "function_call", "id": "fc_" + i, "call_id": i}
            | make_tool_call(i, arguments)["function"]
            for i, arguments, _ in CALLS
        ],
        *[
            {"type": "function_call_output", "id": "fc_c1", "call_id": i, "output": result}
            for i, _, result in reversed(CALLS)
        ],
        make_message("assistant", [{"type": "output_text", "text": ANSWER}], type="message"),
    ]


def make_anthropic_messages():
    uses = [{"type": "tool_use", "id": i, "name": "track", "input": a} for i, a, _ in CALLS]
    results = [
        {"type": "tool_result", "tool_use_id": i, "content": [{"type": "text", "text": result}]}
        for i, _, result in CALLS
    ]
    return [
        make_message("user", USER_REQUEST),
        make_message(
            "assistant", [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, *uses]
        ),
        make_message("user", results),
        make_message("assistant", [{"type": "text", "text": ANSWER}]),
    ]


def make_langchain_messages():
    calls = [{"id": i, "name": "track", "args": arguments} for i, arguments, _ in CALLS]
    return [
        {"type": "system", "content": SYSTEM_PROMPT},
        {"type": "human", "content": USER_REQUEST},
        {"type": "ai", "content": "", "tool_calls": calls},
        *[{"type": "tool", "content": result, "tool_call_id": i} for i, _, result in CALLS],
        {"type": "ai", "content": ANSWER, "response_metadata": {"model_name": MODEL}},
    ]


def to_langchain_constructor(message):
    name = {"ai": "AI"}.get(message["type"], message["type"].title()) + "Message"
    return {"lc": 1, "type": "constructor", "id": ["langchain", name], "kwargs": message}


def make_genai_messages():
    def make_text_message(role, content):
        return {"role": role, "parts": [{"type": "text", "content": content}]}

    tool_calls = [
        {"type": "tool_call", "id": i, "name": "track", "arguments": a} for i, a, _ in CALLS
    ]
    results = [{"type": "tool_call_response", "id": i, "result": result} for i, _, result in CALLS]
    turns = [{"role": "assistant", "parts": tool_calls}, {"role": "user", "parts": results}]
    return [
        make_text_message("system", SYSTEM_PROMPT),
        make_text_message("user", USER_REQUEST),
        *turns,
        make_text_message("assistant", ANSWER),
    ]


def split_exchanges(history):
    """Return the `(inputs, output)` of each model call in `history`, which ends with the answer."""
    return [(history[:2], history[2]), (history[:-1], history[-1])]


def make_span(span_id, start, attributes, parent=None, trace="t1", end=None, **extra_fields):
    times = {"start_time": start, "end_time": end or start + 0.5}
    ids = {"trace_id": trace, "span_id": span_id, "parent_span_id": parent}
    return {**ids, "name": span_id, **times, "attributes": attributes, **extra_fields}


def make_model_span(span_id, start, inputs, output, parent=None, **extra_fields):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": MODEL,
        "gen_ai.input.messages": json.dumps(inputs),
        "gen_ai.output.messages": json.dumps([output]),
        "gen_ai.tool.definitions": json.dumps([FUNCTION]),
        "http.request.header.authorization": API_KEY,
    }
    return make_span(span_id, start, attributes, parent, **extra_fields)


def make_tool_span(span_id, start, arguments, result, parent=None, name="track", **extra_fields):
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.arguments": json.dumps(arguments),
        "gen_ai.tool.call.result": result,
    }
    return make_span(span_id, start, attributes, parent, **extra_fields)


def make_genai_spans():
    first, second = split_exchanges(make_genai_messages())
    tools = [make_tool_span(i, 2, arguments, result) for i, arguments, result in CALLS]
    return [make_model_span("m2", 3, *second), *tools, make_model_span("m1", 1, *first)]


def flatten_keys(value, prefix):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            k: v for key, item in pairs for k, v in flatten_keys(item, f"{prefix}.{key}").items()
        }
    return {prefix: value}


def make_openinference_spans(history=None):
    def wrap_message(message):
        calls = [{"tool_call": tool_call} for tool_call in message.get("tool_calls", ())]
        return {"message": message | {"tool_calls": calls}}

    def make_attributes(inputs, output):
        llm = {
            "model_name": MODEL,
            "input_messages": list(map(wrap_message, inputs)),
            "output_messages": [wrap_message(output)],
            "tools": [{"tool": {"json_schema": json.dumps(TOOLS[0])}}],
            "invocation_parameters": json.dumps({"temperature": 0.5, "api_key": API_KEY}),
        }
        return {"openinference.span.kind": "LLM", **flatten_keys(llm, "llm")}

    pairs = split_exchanges(history or make_chat_messages())
    return [
        make_span(f"m{index}", index, make_attributes(*pair)) for index, pair in enumerate(pairs, 1)
    ]


def make_otlp_export(spans, batches="resourceSpans", scopes="scopeSpans"):
    def to_otlp_span(span_fields):
        return {
            "traceId": span_fields["trace_id"],
            "spanId": span_fields["span_id"],
            "parentSpanId": span_fields["parent_span_id"] or "",
            "name": span_fields["name"],
            "startTimeUnixNano": str(int((1_700_000_000 + span_fields["start_time"]) * 10**9)),
            "attributes": [
                {"key": key, "value": {"stringValue": value}}
                for key, value in span_fields["attributes"].items()
            ],
        }

    return {batches: [{scopes: [{"spans": list(map(to_otlp_span, spans))}]}]}


def make_tau_run(task=7, trial=0, reward=0.0):
    actions = [{"name": "track", "kwargs": {"parcel": "P1"}}]
    brief = {"instruction": "Ask about two parcels.", "actions": actions, "outputs": ["Oslo"]}
    info = {"task": brief}
    return {
        "task_id": task,
        "reward": reward,
        "info": info,
        "traj": make_chat_messages(),
        "trial": trial,
    }


def make_tau2_log():
    tool_calls = [{"id": i, "name": "track", "arguments": arguments} for i, arguments, _ in CALLS]
    user_call = {"id": "u1", "name": "check_porch", "arguments": {}, "requestor": "user"}
    messages = [
        make_message("assistant", "Hello!"),
        make_message("user", None, tool_calls=[user_call]),
        make_message("tool", "Empty", id="u1", requestor="user"),
        make_message("user", USER_REQUEST),
        make_message(
            "assistant", None, tool_calls=tool_calls, usage={"prompt_tokens": 90}, cost=0.25
        ),
        *[make_message("tool", result, id=i, error=i == "c2") for i, _, result in CALLS],
        make_message("assistant", ANSWER, cost=0.25),
    ]
    criteria = {"actions": [tool_calls[0], user_call], "communicate_info": ["Oslo"]}
    scenario = {"persona": None, "instructions": {"reason_for_call": "Two parcels are late."}}
    return {
        "info": {
            "agent_info": {"llm": MODEL, "llm_args": {"temperature": 0.0, "api_key": API_KEY}},
            "environment_info": {"policy": SYSTEM_PROMPT},
        },
        "tasks": [{"id": "7", "user_scenario": scenario, "evaluation_criteria": criteria}],
        "simulations": [
            {"task_id": "7", "trial": 0, "reward_info": {"reward": 1.0}, "messages": messages}
        ],
    }


def make_inspect_log(score="I"):
    tool_calls = [
        {"id": i, "function": "track", "arguments": arguments} for i, arguments, _ in CALLS
    ]
    messages = [
        make_message("system", "attachment://a1"),
        make_message("user", USER_REQUEST),
        make_message(
            "assistant", [{"type": "reasoning", "reasoning": "Hm."}], tool_calls=tool_calls, id="m1"
        ),
        make_message("tool", CALLS[0][2], tool_call_id="c1"),
        make_message("tool", "", tool_call_id="c2", error={"message": CALLS[1][2]}),
        make_message("assistant", ANSWER),
    ]
    output = {"choices": [{"message": {"id": "m1"}}], "usage": {"input_tokens": 90}}
    events = [
        {"event": "model", "model": MODEL, "tools": [FUNCTION], "output": output},
        {"event": "model", "model": "grader", "tools": [{"name": "grade", "parameters": SCHEMA}]},
    ]
    sample = {"id": 7, "epoch": 1, "messages": messages, "events": events}
    sample |= {"attachments": {"a1": SYSTEM_PROMPT}, "scores": {"match": {"value": score}}}
    header = {"model": MODEL, "model_args": {"api_key": API_KEY}}
    return {"status": "success", "eval": header, "plan": {}, "samples": [sample]}


def make_langfuse_log():
    observations = [
        {
            "id": f"g{index}",
            "traceId": "t1",
            "type": "GENERATION",
            "startTime": f"2026-01-01T00:00:0{index}Z",
            "model": MODEL,
            "input": json.dumps(json.dumps([*inputs, make_message("tool", TOOLS[0])])),
            "output": json.dumps(output),
        }
        for index, (inputs, output) in enumerate(split_exchanges(make_chat_messages()))
    ][::-1]
    trace = {"id": "t1", "observations": observations, "scores": [{"name": "tone", "value": 1}]}
    return {"trace": trace, "observations": observations}


def make_langsmith_log():
    records = []
    for index, (inputs, output) in enumerate(
        split_exchanges(list(map(to_langchain_constructor, make_langchain_messages())))
    ):
        ids = {"id": f"r{index}", "trace_id": "t1", "dotted_order": f"2026{index}"}
        extra = {"invocation_params": {"model": MODEL, "tools": TOOLS, "api_key": API_KEY}}
        records += [
            ids | {"run_type": "llm", "inputs": {"messages": [inputs]}, "extra": extra},
            ids | {"outputs": {"generations": [[{"message": output}]]}},
        ]
    return records


def make_claude_line(uuid, parent, message, **extra_fields):
    ids = {"sessionId": "s1", "uuid": uuid, "parentUuid": parent}
    return {"type": message["role"], **ids, "message": message, **extra_fields}


def make_claude_code_log():
    user_message, turn, results, answer = make_anthropic_messages()
    usage = {"input_tokens": 5, "cache_read_input_tokens": 20_000, "output_tokens": 9}
    thinking_message, first, second = (
        make_message("assistant", [block], id="m1", model=MODEL, usage=usage)
        for block in turn["content"]
    )
    return [
        {"type": "file-history-snapshot", "snapshot": {}},
        make_claude_line("1", None, user_message),
        make_claude_line("2", "1", thinking_message),
        make_claude_line("3", "2", first),
        make_claude_line("4", "3", second),
        make_claude_line("5", "3", make_message("user", results["content"][:1])),
        make_claude_line("6", "4", make_message("user", results["content"][1:])),
        make_claude_line("7", "6", answer | {"id": "m2"}),
    ]


def make_codex_line(kind, payload):
    return {"timestamp": "2026-01-01T00:00:00Z", "type": kind, "payload": payload}


def make_codex_log():
    return [
        make_codex_line("session_meta", {"id": "s1", "base_instructions": {"text": SYSTEM_PROMPT}}),
        make_codex_line("turn_context", {"model": MODEL}),
        make_codex_line("event_msg", {"type": "user_message", "message": USER_REQUEST}),
        make_codex_line("response_item", {"type": "ghost_snapshot"}),
        *[make_codex_line("response_item", item) for item in make_responses_items()],
    ]


def make_atif_log():
    tool_calls = [
        {"tool_call_id": i, "function_name": "track", "arguments": a} for i, a, _ in CALLS
    ]
    results = [{"source_call_id": i, "content": result} for i, _, result in CALLS]
    steps = [
        {"source": "system", "message": SYSTEM_PROMPT},
        {"source": "user", "message": [{"type": "text", "text": USER_REQUEST}]},
        {
            "source": "agent",
            "message": "",
            "tool_calls": tool_calls,
            "observation": {"results": results},
        },
        {"source": "agent", "message": ANSWER},
    ]
    agent = {"name": "desk", "model_name": MODEL, "tool_definitions": TOOLS}
    return {"schema_version": "ATIF-v1.6", "agent": agent, "steps": steps}


def make_swe_agent_log():
    history = make_chat_messages()
    for message in history[3:5]:
        message["tool_call_ids"] = [message.pop("tool_call_id")]
    config = json.dumps({"agent": {"model": {"name": MODEL, "api_key": API_KEY}}})
    info = {"exit_status": "submitted"}
    return {"trajectory": [], "history": history, "info": info, "replay_config": config}


def make_mini_swe_agent_log():
    model = {"model_name": MODEL, "model_kwargs": {"api_key": API_KEY}}
    return {
        "trajectory_format": "mini-swe-agent-1.1",
        "info": {"config": {"model": model}, "exit_status": "Submitted"},
        "messages": [*make_chat_messages(), make_message("exit", "the patch")],
    }


def make_who_and_when_log():
    history = [
        make_message("human", USER_REQUEST),
        make_message("Planner (thought)", "Track both."),
        make_message("Clerk", ANSWER),
    ]
    labels = {"mistake_step": "2", "mistake_agent": "Clerk", "ground_truth": "Both in Bergen"}
    return {"history": history, "question": USER_REQUEST, "question_ID": "q7", **labels}


def encode_event_stream(events):
    return "".join(f"event: x\r\ndata: {json.dumps(event)}\r\n\r\n" for event in events)


def make_http_log():
    user_message, turn, results, answer = make_anthropic_messages()
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 90}}}]
    for index, block in enumerate(turn["content"][1:]):
        text = json.dumps(block["input"])
        events.append({"index": index, "content_block": block | {"input": {}}})
        events += [{"index": index, "delta": {"partial_json": p}} for p in (text[:5], text[5:])]
    body = {
        "model": MODEL,
        "system": SYSTEM_PROMPT,
        "tools": [{"name": "track", "input_schema": SCHEMA}],
    }
    return [
        {
            "request": {"headers": {"x-api-key": API_KEY}, "body": body | {"messages": messages}},
            "response": {"status_code": 200, "body": reply},
        }
        for messages, reply in (
            ([user_message], encode_event_stream(events)),
            ([user_message, turn, results], answer),
        )
    ]


def make_files_by_format():
    """Return file contents by format name. All but Who&When contain the run's two tool calls."""
    request = {"model": MODEL, "api_key": API_KEY}
    return {
        "openai_chat": encode_json(request | {"messages": make_chat_messages(), "tools": TOOLS}),
        "openai_responses": encode_json(
            request
            | {"instructions": SYSTEM_PROMPT, "input": make_responses_items(), "tools": [FUNCTION]}
        ),
        "anthropic": encode_json(make_http_log()),
        "tau_bench": encode_json([make_tau_run()]),
        "tau2_bench": encode_json(make_tau2_log()),
        "who_and_when": encode_json(make_who_and_when_log()),
        "inspect": encode_json(make_inspect_log()),
        "otel_genai": encode_json_lines(
            make_otlp_export([span_fields]) for span_fields in make_genai_spans()
        ),
        "openinference": encode_json(make_openinference_spans()),
        "langfuse": encode_json(make_langfuse_log()),
        "langsmith": encode_json_lines(make_langsmith_log()),
        "langchain": encode_json({"messages": make_langchain_messages()}),
        "claude_code": encode_json_lines(make_claude_code_log()),
        "codex": encode_json_lines(make_codex_log()),
        "atif": encode_json(make_atif_log()),
        "swe_agent": encode_json(make_swe_agent_log()),
        "mini_swe_agent": encode_json(make_mini_swe_agent_log()),
    }
