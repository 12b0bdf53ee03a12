"""The `show` command, and importing real log files."""

import json

from car_core.importers import read_path
from tests.importers import logs
from tests.importers.checks import assert_valid_trace


def test_every_real_file_has_its_expected_counts(cli, shared):
    entries = json.loads((shared / "traces/expected.json").read_bytes())
    for entry in entries:
        path = shared / "traces" / entry["file"]
        result = cli("show", path, "--json")
        if "runs" not in entry and result.code:
            assert result.code == 2 and "is not a trace" in result.err
            continue
        expected = {k: v for k, v in entry.items() if k not in ("file", "notes")}
        assert {key: result.json[key] for key in expected} == expected, entry["file"]
        assert result.json["skipped"] == []
        for trace in read_path(path).traces:
            assert_valid_trace(trace)
    assert len({entry["format"] for entry in entries}) == 17


def test_one_real_run_reads_the_same_from_two_formats(shared):
    def read_call_keys(name):
        traces = read_path(shared / "traces" / name).traces
        return [[sorted(c.key for c in step.calls) for step in t.steps] for t in traces if t.calls]

    assert read_call_keys("claude_code/etl_bug") == read_call_keys("atif/claude_code_etl_bug.json")
    assert read_call_keys("langchain/graph_state.json") == read_call_keys(
        "langsmith/sql_agent_top_customers.jsonl"
    )
    assert read_call_keys("inspect/generated_refund_desk.eval") == read_call_keys(
        "inspect/generated_refund_desk.json"
    )


def test_show_summarises_lists_and_prints_a_run(cli, tmp_path):
    path = tmp_path / "runs.jsonl"
    run_with_escape = logs.make_tau_run(8, 0, 1.0)
    run_with_escape["traj"][-1]["content"] = "Done\x1b[2J"
    path.write_bytes(logs.encode_json_lines([logs.make_tau_run(), run_with_escape]) + b'{"cut')
    summary = cli("show", path)
    assert summary.code == 0 and "line 3" in summary.err
    assert "2 runs of 2 tasks (tau-bench)" in summary.out and "1 failed, 1 passed" in summary.out
    assert cli("show", path, "--list").out.splitlines()[2].split()[:4] == ["1", "passed", "2", "2"]
    steps = cli("show", path, "--run", 1).out
    assert 'track {"parcel": "P2"}' in steps and "error" in steps and "\x1b" not in steps
    run = cli("show", path, "--run", 0, "--json").json["run"]
    assert run["steps"][0]["calls"][0]["result"] == "In Oslo"
    out_of_range = cli("show", path, "--run", 2)
    assert out_of_range.code == 2 and "from 0 to 1" in out_of_range.err
