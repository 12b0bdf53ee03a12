"""Tests of MCP tools against a local server."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tomli_w

import car_core as car
from car_core.harness import build_tool_schemas
from car_core.harness.mcp import McpServer
from car_core.trace import make_assistant_message, make_tool_call
from tests.support.dashboard import find_free_port

SERVER = str(Path(__file__).with_name("shop_server.py"))


def handle_chat_request(body):
    results = [m["content"] for m in body["messages"] if m["role"] == "tool"]
    if not body.get("tools"):
        return "a simulated result"
    if len(results) == 2:
        return "Done."
    arguments = {"order": "A17"} if not results else {"order": "B22"}
    return make_assistant_message(
        None, make_tool_call(("look_up", "issue_refund")[len(results)], arguments, "c")
    )


RUN = car.Trace.from_messages(
    [
        {"role": "user", "content": "Refund A17."},
        make_assistant_message(None, make_tool_call("look_up", {"order": "A17"}, "a")),
        {"role": "tool", "tool_call_id": "a", "content": "A17 is 90 days old"},
        make_assistant_message(None, make_tool_call("issue_refund", {"order": "A17"}, "b")),
        {"role": "tool", "tool_call_id": "b", "content": "refunded"},
        make_assistant_message("Done."),
    ]
)


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "calls.log").touch()
    return path


@pytest.fixture
def stdio(log):
    return {"command": [sys.executable, SERVER, str(log)]}


@pytest.fixture
def http(log):
    port = find_free_port()
    process = subprocess.Popen([sys.executable, SERVER, str(log), str(port)])
    try:
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield {"url": f"http://127.0.0.1:{port}/mcp"}
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def replay(serve, tmp_path):
    url = serve(handle_chat_request).url

    def run_replay(server, tools, intervention=None, rollouts=3):
        document = {
            "policy": {"model": "openai:m", "base_url": url},
            "mcp": {"shop": server},
            "tools": tools,
            "outcome": {"rules": [{"not_called": "issue_refund"}]},
        }
        (path := tmp_path / "harness.toml").write_text(tomli_w.dumps(document), encoding="utf-8")
        return car.replay(RUN, path, intervention or car.do_resample(0), rollouts=rollouts)

    return run_replay


def get_tool_results(rollout):
    return [message["content"] for message in rollout.messages if message["role"] == "tool"]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_write_tool_is_never_called_under_the_defaults(transport, request, replay, log):
    result = replay(request.getfixturevalue(transport), {"look_up": {"mcp": "shop"}})
    assert result.p_fail == 1  # every rollout asked for the refund
    assert (
        list(map(get_tool_results, result.rollouts))
        == [["A17 is 90 days old", "a simulated result"]] * 3
    )
    assert log.read_text(encoding="utf-8").split().count("look_up") == 4  # with the check
    assert "issue_refund" not in log.read_text(encoding="utf-8")


def test_a_server_that_no_tool_names_is_not_even_started(replay, stdio, log):
    assert get_tool_results(replay(stdio, {}).rollouts[0]) == [
        "A17 is 90 days old",
        "a simulated result",
    ]
    assert log.read_text(encoding="utf-8") == ""


def test_a_named_write_runs_and_only_named_variables_reach_the_server(replay, stdio, monkeypatch):
    monkeypatch.setenv("SHOP_NOTE", " (noted)")
    monkeypatch.setenv("SHOP_OTHER", " (leaked)")
    tools = {"look_up": {"mcp": "shop"}, "issue_refund": {"mcp": "shop"}}
    (rollout,) = replay(stdio | {"env": ["SHOP_NOTE"]}, tools, rollouts=1).rollouts
    assert get_tool_results(rollout) == ["A17 is 90 days old (noted)", "money really sent"]


def test_a_tool_error_reaches_the_agent_under_the_recorded_tool_name(replay, stdio):
    forced = car.do_action(0, tool="mcp__shop__look_up", arguments={"order": "Z9"})
    (rollout,) = replay(stdio, {"mcp__shop__look_up": {"mcp": "shop:look_up"}}, forced, 1).rollouts
    assert rollout.status == "completed" and rollout.messages[1]["is_error"]
    assert "no order Z9" in get_tool_results(rollout)[0]


def test_a_server_crash_makes_the_rollout_inconclusive(replay, stdio):
    forced = car.do_action(0, tool="look_up", arguments={"order": "crash"})
    result = replay(stdio, {"look_up": {"mcp": "shop"}}, forced, rollouts=2)
    assert (result.inconclusive, result.p_fail) == (2, None)
    assert "MCP server shop did not answer" in result.rollouts[0].problem


@pytest.mark.parametrize(
    ("server", "tool", "message"),
    [
        ({"command": ["no-such-program-here"]}, "shop", "Cannot start the MCP server shop"),
        ({"command": [sys.executable, "-c", "exit('no database')"]}, "shop", "no database"),
        ({"command": [sys.executable, "-c", "input(); input()"], "timeout": 0.3}, "shop", "start"),
        ({"command": ["x"], "env": ["SHOP_UNSET"]}, "shop", "needs SHOP_UNSET"),
        ({}, "shop", "either a `command` or a `url`"),
        ({"url": "shop.local"}, "shop", "must begin with http"),
        ({"command": ["x"], "cwd": "nowhere"}, "shop", "There is no folder"),
        ({"command": ["x"]}, "store", r"Add \[mcp.store\]"),
    ],
)
def test_a_misconfigured_server_raises_car_error(replay, server, tool, message):
    with pytest.raises(car.CarError, match=message):
        replay(server, {"look_up": {"mcp": tool}})


def test_a_stopped_server_and_an_unknown_tool_are_named(replay, stdio):
    with pytest.raises(car.ProviderError, match="Cannot reach the MCP server shop"):
        replay({"url": f"http://127.0.0.1:{find_free_port()}/mcp"}, {"look_up": {"mcp": "shop"}})
    with pytest.raises(car.InputError, match="Name one of: look_up, issue_refund"):
        replay(stdio, {"look_up": {"mcp": "shop:find"}})


def test_each_rollout_has_its_own_server_state(replay, stdio):
    result = replay(stdio, {"issue_refund": {"mcp": "shop:refund_once"}}, car.do_resample(1))
    assert list(map(get_tool_results, result.rollouts)) == [["B22"]] * 3


def test_the_prefix_is_applied_to_the_rollouts_server(replay, stdio):
    tools = {name: {"mcp": "shop:refund_once"} for name in ("look_up", "issue_refund")}
    result = replay(stdio, tools, car.do_resample(1), rollouts=2)
    assert list(map(get_tool_results, result.rollouts)) == [["A17 B22"]] * 2


def test_a_write_to_a_shared_http_server_is_refused(replay, http, log):
    tools = {"issue_refund": {"mcp": "shop"}}
    with pytest.raises(car.InputError, match="all rollouts would share the state"):
        replay(http, tools)
    assert "issue_refund" not in log.read_text(encoding="utf-8")
    (rollout,) = replay(http | {"isolated": True}, tools, rollouts=1).rollouts
    assert get_tool_results(rollout)[1] == "money really sent"
    (rollout,) = replay(http, {"issue_refund": {"mcp": "shop:refund_terms"}}, rollouts=1).rollouts
    assert get_tool_results(rollout)[1] == "30 days"  # annotated as read-only


def replay_raw_reply(replay, reply):
    server = {"command": [sys.executable, str(Path(__file__).with_name("raw_mcp_server.py"))]}
    forced = car.do_action(1, tool="reply", arguments=reply)
    return replay(server, {"reply": {"mcp": "shop"}}, forced, 1).rollouts[0]


@pytest.mark.parametrize(
    "reply", [{"result": {"content": 5}}, {"error": {"code": -32603, "message": "Internal error"}}]
)
def test_an_invalid_result_makes_the_rollout_inconclusive(replay, reply):
    rollout = replay_raw_reply(replay, reply)
    assert rollout.status == "inconclusive" and rollout.problem.endswith("Check the server.")


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"content": [{"type": "text", "text": "No order."}], "isError": True}, "No order."),
        (
            {
                "content": [{"type": "resource_link", "name": "order", "uri": "shop://A17"}],
                "structuredContent": {"days": 90},
            },
            '[resource_link: shop://A17]\n{"days": 90}',
        ),
    ],
)
def test_the_agent_receives_the_whole_result(replay, result, expected):
    assert get_tool_results(replay_raw_reply(replay, {"result": result}))[0] == expected


def test_annotations_and_schemas_come_from_the_server(stdio):
    server = McpServer("shop", tuple(stdio["command"]))
    harness = car.Harness(
        "openai:m",
        {"issue_refund": server.get_tool("refund_terms")},
        car.Rules([car.Rule(writes_equal=[])]),
    )
    assert harness.fingerprint and "definitions" not in vars(server)
    assert harness.get_tool_kind("issue_refund") == "read"
    assert harness.scorer(RUN).passed
    [schema] = build_tool_schemas(car.Trace([]), harness)
    assert schema["function"]["parameters"]["required"] == ["order"]
