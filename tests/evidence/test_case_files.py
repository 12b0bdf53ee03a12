"""Tests for loading and validating case files and run records."""

import json

import pytest

from car_core.api.evidence import check_evidence
from car_core.errors import InputError
from car_core.evidence import load_cases
from car_core.scenarios.case_agent import SAMPLE_CASES
from tests.evidence.helpers import (
    CASES,
    build_edited_case,
    build_required_reads,
    build_run,
    copy_case_spec,
)
from tests.support.demo import enter_sandbox

RECORD = {"episode_id": "v0-legal-hold", "events": build_required_reads("v0-legal-hold")}
RECORD["terminal"] = {"type": "NO_ACTION", "outcome": "BLOCK"}


def create_field_setter(*path, value):
    def set_field(spec):
        for key in path[:-1]:
            spec = spec[key]
        spec[path[-1]] = value

    return set_field


@pytest.mark.parametrize(
    ("case", "edit", "message"),
    [
        (
            "v1-invoice",
            create_field_setter("evidence_rules", 1, "tool", value="x"),
            "evidence_rules[1]: unknown tool x",
        ),
        (
            "v1-invoice",
            create_field_setter("required_info_calls", 0, "tool", value="x"),
            "required_info_calls[0]: unknown",
        ),
        (
            "v1-invoice",
            create_field_setter("requirements", 0, "supported_if_all", 0, "source", value="x"),
            "requirements[0]: unknown source",
        ),
        (
            "v1-invoice",
            create_field_setter("key_action_template", value=None),
            "no action is described",
        ),
        ("v1-invoice", create_field_setter("min_info_calls", value="many"), "min_info_calls"),
        (
            "v2-kettle",
            create_field_setter("workflow", 1, "depends_on", value=["x"]),
            "workflow[1].depends_on: no action has the id x",
        ),
        (
            "v2-kettle",
            create_field_setter(
                "workflow", 1, "arguments", "return_id", value="result:open_return.x"
            ),
            "workflow[1].arguments.return_id",
        ),
        (
            "v2-kettle",
            create_field_setter("workflow", 1, "requirements", 0, value="retrun_opened"),
            "workflow[1].requirements[0]: nothing in the case",
        ),
        (
            "v2-kettle",
            create_field_setter("workflow", 2, "commit_id", value="open_return"),
            "workflow[2].commit_id",
        ),
        (
            "v3-concert",
            create_field_setter("workflow", "commits", 0, "depends_on", value=["hall"]),
            "cycle (cancel → hall → cancel)",
        ),
        (
            "v3-concert",
            create_field_setter("workflow", "commits", 2, "tool", value="x"),
            "workflow.commits[2].tool: unknown tool",
        ),
        ("legacy-room", create_field_setter("gold_decision", value="maybe"), "gold_decision"),
    ],
)
def test_a_bad_case_is_refused_with_its_location(case, edit, message):
    with pytest.raises(InputError, match=r"^case\.json") as error_info:
        build_edited_case(case, edit)
    assert message in str(error_info.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"episode_id": "a", ', "a.json"), (b"[" * 100_000, "nested"), (b"{}", "holds no case")],
    ids=["cut off", "deep", "no case"],
)
def test_unreadable_case_files(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_cases(tmp_path)


def test_the_demo_reads_only_the_sample_cases(tmp_path):
    (path := tmp_path / "cases.json").write_text("[]", encoding="utf-8")
    with enter_sandbox(tmp_path):
        assert load_cases(SAMPLE_CASES).keys() == CASES.keys()
    for read in (load_cases, check_evidence):
        with enter_sandbox(tmp_path), pytest.raises(InputError, match="The demo cannot"):
            read(path)


def test_a_catalogue_saved_on_windows(tmp_path):
    text = json.dumps(
        {"episodes": [copy_case_spec("v1-invoice"), copy_case_spec("v2-kettle")]}, indent=1
    )
    (tmp_path / "all.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert list(load_cases(tmp_path)) == ["v1-invoice", "v2-kettle"]


@pytest.mark.parametrize(
    ("text", "run_count"),
    [
        (json.dumps(RECORD, indent=2), 1),
        (json.dumps([RECORD, RECORD]), 2),
        (f"\ufeff{json.dumps(RECORD)}\r\n\r\n{json.dumps({'name': 'b', 'record': RECORD})}\r\n", 2),
    ],
    ids=["one", "list", "lines"],
)
def test_records_in_each_layout(tmp_path, text, run_count):
    (file := tmp_path / "records.json").write_text(text, encoding="utf-8", newline="")
    assert [run.passed for run in check_evidence(file, cases=CASES).audits] == [True] * run_count


@pytest.mark.parametrize(
    ("second_line", "message"),
    [(json.dumps(RECORD | {"events": [{}]}), r"record 2, events\[0\]"), ("{oops}", "line 2")],
    ids=["bad event", "bad line"],
)
def test_one_invalid_record_rejects_the_entire_file(tmp_path, second_line, message):
    (file := tmp_path / "r.jsonl").write_text(
        f"{json.dumps(RECORD)}\n{second_line}\n", encoding="utf-8"
    )
    with pytest.raises(InputError, match=message):
        check_evidence(file, cases=CASES)


def test_a_run_with_no_matching_case_is_reported_and_not_scored():
    summary = check_evidence(build_run("Hello.", task_id="other"), cases=CASES)
    assert (summary.audits[0].passed, str(summary.supported_rate)) == (None, "n/a")
    assert "no case has the id other" in summary.audits[0].sentence
