"""Coding agents' sessions: rewinds, compaction, and sub-agents in files of their own."""

import pytest

from car_core.importers import load, read_bytes, read_files, read_path
from tests.importers import logs
from tests.importers.logs import (
    encode_json,
    encode_json_lines,
    make_claude_line,
    make_codex_line,
    make_message,
)


def import_traces(records):
    return read_bytes(encode_json_lines(records), "session.jsonl").traces


def get_message_texts(trace):
    return [message["content"] for message in trace.messages]


def make_linked_lines(*links, **extra_fields):
    """Build Claude Code lines from "parent>uuid" `links`.

    Odd uuids are user messages, and each message's text is its uuid.
    """
    pairs = (link.split(">") for link in links)
    return [
        make_claude_line(
            uuid,
            parent or None,
            make_message("user" if int(uuid) % 2 else "assistant", uuid),
            **extra_fields,
        )
        for parent, uuid in pairs
    ]


def test_a_turn_written_block_by_block_counts_its_tokens_once():
    (trace,) = import_traces(logs.make_claude_code_log())
    assert (trace.usage.input_tokens, trace.usage.output_tokens) == (20_005, 9)


def test_a_rewound_branch_is_left_out():
    (trace,) = import_traces(make_linked_lines(">1", "1>2", "2>3", "3>4", "2>5", "5>6"))
    assert get_message_texts(trace) == ["1", "2", "5", "6"]
    assert "Left out: 2 lines on branches that were rewound." in trace.notes


@pytest.mark.parametrize("links", [(">1", "1>2", "lost>3", "3>4"), (">1", ">2", ">3", ">4")])
def test_lost_or_absent_links_lose_no_lines(links):
    (trace,) = import_traces(make_linked_lines(*links))
    assert get_message_texts(trace) == ["1", "2", "3", "4"]


def test_after_compaction_the_summary_opens_a_run_of_its_own():
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "b", "parentUuid": None}
    summary = make_linked_lines("b>3", isCompactSummary=True)
    loaded = read_bytes(
        encode_json_lines(
            [*make_linked_lines(">1", "1>2"), boundary, *summary, *make_linked_lines("3>4")]
        ),
        "s.jsonl",
    )
    before, after = loaded.traces
    assert (get_message_texts(before), get_message_texts(after), after.parent) == (
        ["1", "2"],
        ["3", "4"],
        before.id,
    )
    assert loaded.runs == [before]


def test_interleaved_sidechains_are_separated():
    sidechain = make_linked_lines(">11", ">21", "11>12", "21>22", isSidechain=True)
    main, one, two = import_traces(
        [*make_linked_lines(">1", "1>2"), *sidechain, *make_linked_lines("2>3", "3>4")]
    )
    assert (get_message_texts(main), get_message_texts(one), get_message_texts(two)) == (
        list("1234"),
        ["11", "12"],
        ["21", "22"],
    )
    assert one.parent == two.parent == main.id


def make_subagent_session():
    task = {"type": "tool_use", "id": "t", "name": "Task", "input": {"prompt": "Find P1"}}
    result = make_message("user", [{"type": "tool_result", "tool_use_id": "t", "content": "Oslo"}])
    main = [
        *make_linked_lines(">1"),
        make_claude_line("2", "1", make_message("assistant", [task])),
        make_claude_line("3", "2", result, toolUseResult={"agentId": "a1"}),
    ]
    subagent = make_linked_lines(">12", isSidechain=True, agentId="a1")
    return {
        "s1/subagents/agent-a1.jsonl": encode_json_lines(subagent),
        "s1.jsonl": encode_json_lines(main),
    }


def test_subagent_file_gets_parent_and_prompt_from_the_directory(tmp_path):
    for name, data in make_subagent_session().items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    main, subagent = load(tmp_path, subagents=True)
    assert load(tmp_path) == [main]
    assert (subagent.parent, get_message_texts(subagent)) == (main.id, ["Find P1", "12"])
    assert read_files(make_subagent_session().items()).traces == [main, subagent]
    (standalone_trace,) = read_path(tmp_path / "s1.jsonl").traces
    assert any("sub-agents" in note for note in standalone_trace.notes)


def test_codex_compaction_and_rollback():
    def make_item(role, text):
        return make_codex_line("response_item", make_message(role, text, type="message"))

    history = [make_message("user", "Summary"), make_message("assistant", "Noted")]
    before, after = import_traces(
        [
            *logs.make_codex_log(),
            make_item("user", "Oops"),
            make_item("assistant", "Undone"),
            make_codex_line("event_msg", {"type": "thread_rolled_back", "num_turns": 1}),
            make_codex_line("compacted", {"replacement_history": history}),
            make_codex_line("something_new", {}),
            make_item("user", "Go on"),
            make_item("assistant", "Done"),
        ]
    )
    assert before.answer == logs.ANSWER
    assert get_message_texts(after) == [logs.SYSTEM_PROMPT, "Summary", "Noted", "Go on", "Done"]
    assert (len(after.steps), after.parent) == (1, before.id)


def test_atif_merges_split_turns_and_extracts_sidechains():
    def make_step(text, tokens, sidechain=False, **extra_fields):
        extra = {"extra": {"is_sidechain": sidechain}, "metrics": {"prompt_tokens": tokens}}
        return {"source": "agent", "message": text, **extra, **extra_fields}

    log = logs.make_atif_log()
    _, user_step, calls, _ = log["steps"]
    log["steps"] = [
        make_step("Aside", 5, True),
        user_step,
        make_step("On it.", 50),
        calls | make_step("", 50),
    ]
    log["steps"].append(make_step("Done.", 70))
    log["subagent_trajectories"] = [logs.make_atif_log()]
    main, sidechain, embedded = read_bytes(encode_json(log), "t.json").traces
    assert [(s.text, len(s.calls)) for s in main.steps] == [("On it.", 2), ("Done.", 0)]
    assert main.usage.input_tokens == 120
    assert sidechain.answer == "Aside" and sidechain.parent == embedded.parent == main.id


def test_one_atif_result_can_answer_several_calls():
    log = logs.make_atif_log()
    log["steps"][2]["observation"] = {"results": [{"content": "both"}]}
    (trace,) = read_bytes(encode_json(log), "t.json").traces
    assert [call.result for call in trace.calls] == ["", "both"]


def test_files_named_in_a_trace_are_linked_but_never_opened(tmp_path):
    agent = tmp_path / "job" / "fix-bug__x1" / "agent"
    agent.mkdir(parents=True)
    (agent.parent / "verifier").mkdir()
    (agent.parent / "verifier" / "reward.txt").write_bytes(b"0\n")
    continuation_log = logs.make_atif_log()
    for step in continuation_log["steps"][:3]:
        step["is_copied_context"] = True
    (agent / "next.json").write_bytes(encode_json(continuation_log))
    (agent / "first.json").write_bytes(
        encode_json(logs.make_atif_log() | {"continued_trajectory_ref": "next.json"})
    )
    assert len(load(agent / "first.json", subagents=True)) == 1
    first, second = load(tmp_path / "job", subagents=True)
    assert (first.task_id, first.passed) == ("fix-bug", False)
    assert (second.parent, len(second.steps), second.calls) == (first.id, 1, ())
