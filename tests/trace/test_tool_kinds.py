"""A tool that may write is never classified as a read or as neutral."""

import json
import random

import pytest

import car_core as car
from car_core.evidence import audit_run
from car_core.evidence.trace_audit import resolve_tool_kinds
from car_core.harness import build_tool_schemas
from car_core.harness_file.editing import with_schemas
from car_core.trace import guess_kind
from tests.evidence.helpers import build_run
from tests.support import refund_agent

NAMES_BY_KIND = {
    "read": "get_refund_status mcp__shop__listOrders mcp__deploy__get_logs web_search look_up_order"
    " find_user_by_name_and_zip calendar_search_events get_deleted_items calculate_refund",
    "write": "compute_instances_delete search_replace check_in_passenger todo_delete mark_as_read"
    " cancel_reservation find_and_delete get_or_create_user get_order_and_refund checkOut"
    " list_archive list_unsubscribe read_write_file todo_write find_by_id_and_refund order_list",
    "neutral": "think calculate TodoWrite",
    "unknown": "bash verify_email shuffle_list get_and_shuffle "
    "compute_instances_scale wait_list_up",
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for kind, names in NAMES_BY_KIND.items() for name in names.split()],
)
def test_tool_kinds_are_guessed_from_names(name, kind):
    assert guess_kind(name) == kind


def test_a_write_verb_at_any_index_in_any_naming_style_makes_a_write():
    rng = random.Random(0)
    other_words = [
        "get",
        "list",
        "search",
        "check",
        "read",
        "compute",
        "todo",
        "think",
        "by",
        "and",
    ]
    verbs = ["delete", "replace", "update", "mark", "clear", "stop", "remove", "send", "unlock"]
    styles = ["_".join, "-".join, ".".join, "__".join, lambda w: "".join(map(str.title, w))]
    for _ in range(2000):
        words = rng.sample(other_words, rng.randint(0, 4))
        words.insert(rng.randint(0, len(words)), rng.choice(verbs))
        name = rng.choice(["", "mcp__shop__"]) + rng.choice(styles)(words)
        assert guess_kind(name) == "write", name


@pytest.mark.parametrize("name", NAMES_BY_KIND["write"].split())
def test_an_invented_id_in_a_write_fails_the_evidence_check(name):
    assert not audit_run(build_run("Hello.", (name, {"record_id": "C9"}, "ok"))).passed


ANNOTATED_TOOLS = [
    {"name": "get_order", "inputSchema": {}, "annotations": {"readOnlyHint": False}},
    {"name": "issue_refund", "inputSchema": {}, "annotations": {"readOnlyHint": True}},
]


def test_annotations_in_a_log_override_names_and_are_not_sent_to_the_model(tmp_path):
    log = {"messages": refund_agent.MESSAGES, "tools": ANNOTATED_TOOLS}
    (path := tmp_path / "log.json").write_text(json.dumps(log), encoding="utf-8")
    (trace,) = car.load(path)
    assert resolve_tool_kinds(trace, (), {}) == {"get_order": "write", "issue_refund": "read"}
    assert "Hint" not in str(build_tool_schemas(trace, refund_agent.make_harness()))


def test_annotations_in_pasted_schemas_set_the_kind():
    tools = with_schemas({}, json.dumps({"tools": ANNOTATED_TOOLS}))
    assert (tools["get_order"].kind, tools["issue_refund"].kind) == ("write", "read")
