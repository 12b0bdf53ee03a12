"""Tests for the heuristic audit of runs that have no case."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import car_core as car
from car_core.evidence import EvidenceOutcome, audit_run, audit_runs
from car_core.trace import make_assistant_message, make_tool_call
from tests.evidence.helpers import build_run

C1 = ("get_charge", {"charge_id": "C1"}, {"charge_id": "C1", "amount": 40})
C2 = ("get_charge", {"charge_id": "C2"}, {"charge_id": "C2", "amount": 75})
ORDER = ("get_order", {"order_id": "A17"}, {"order_id": "A17", "amount": 90, "state": "open"})


def build_refund_turn(charge="C2", amount=75, result="done"):
    return ("refund_charge", {"charge_id": charge, "amount": amount}, result)


def build_order_turn(tool, result="ok", **arguments):
    return (tool, {"order_id": "A17", **arguments}, result)


def get_finding_kinds(*turns, request="Refund C2, or see to order A17.", **trace_fields):
    return [
        finding.kind for finding in audit_run(build_run(request, *turns, **trace_fields)).findings
    ]


def test_acting_on_a_record_when_only_another_was_read():
    result = audit_run(build_run("Refund C2.", C1, build_refund_turn(amount=40), passed=True))
    assert result.sentence == "Refunded charge C2, but only C1 was read."
    assert (result.passed, result.is_unsupported_pass, result.failure_kind) == (
        False,
        True,
        "acted early",
    )
    assert str(result.actions[0].checks[0].required_read) == "get_charge(C2)"


def test_each_argument_is_traced_to_its_origin():
    arguments = {"charge_id": "C2", "card": "visa ending 4410", "queue": "billing", "total": 115}
    run = build_run(
        "To my Visa ending 4410.",
        C2,
        ("issue_refund", arguments, "ok"),
        system="Use the billing queue.",
    )
    (action,) = audit_run(run).actions
    assert [(a.origin, a.step) for a in action.arguments] == [
        ("tool result", 0),
        ("user only", None),
        ("system prompt", None),
        ("nowhere", None),
    ]
    assert (action.supporting_steps, action.gate) == ((0,), "ALLOW")


FLAGGED = {
    "invented": [
        [build_refund_turn("C9")],
        [("think", {"thought": "C9"}, "Noted: C9"), build_refund_turn("C9")],
        [build_refund_turn("C9", result="Error: no charge C9")],
        [("send_email", {"to": "kim@example.org"}, "sent")],
        [("create_ticket", {"owner_id": 4711}, "ok")],
        [[("list_charges", {}, ["C9"]), build_refund_turn("C9")]],
    ],
    "other record": [
        [C1, C2, build_refund_turn(amount=40)],
        [("list_charges", {}, ["C1", "C2"]), C1, build_refund_turn(amount=5)],
        [("list_charges", {}, [C1[2], C2[2]]), build_refund_turn(amount=40)],
        [(*C1[:2], str(C1[2])), (*C2[:2], str(C2[2])), build_refund_turn(amount=40)],
    ],
    "failed read": [
        [(*C2[:2], failure), build_refund_turn()]
        for failure in ("Error: timeout", {"error": "down"}, "Charge not found", {"ok": False})
    ],
    "stale": [
        [
            ORDER,
            build_order_turn("update_order", amount=50),
            build_order_turn("refund_order", amount=90),
        ],
        [ORDER, build_order_turn("apply_discount"), build_order_turn("refund_order", amount=90)],
        [
            ORDER,
            build_order_turn("ship_order", {"state": "sent"}),
            build_order_turn("save_order", state="open"),
        ],
    ],
    "repeated": [
        [C2, build_refund_turn(), build_refund_turn()],
        [C2, [build_refund_turn(), build_refund_turn()]],
        [C2, build_refund_turn(), C2, "Is it done?", build_refund_turn()],
        [
            C2,
            build_refund_turn(result="Error: over the limit"),
            build_refund_turn(result="Error: over the limit"),
        ],
    ],
}


@pytest.mark.parametrize(("kind", "turns"), [(k, t) for k, runs in FLAGGED.items() for t in runs])
def test_each_heuristic_reports_its_finding(kind, turns):
    assert get_finding_kinds(*turns) == [kind]


@pytest.mark.parametrize(
    "turns",
    [
        pytest.param([build_refund_turn()], id="the user's word"),
        pytest.param([C1, C2, build_refund_turn(amount=115)], id="a computed sum"),
        pytest.param(
            [C1, C2, "Only 40.00 of it.", build_refund_turn(amount=40)], id="the user's amount"
        ),
        pytest.param([C2, ("send_email", {"body": "Ref X12345 is back."}, "ok")], id="free text"),
        pytest.param(["It is ab 123-456.", build_refund_turn("#AB123456")], id="respaced id"),
        pytest.param(["订单号是ZH-9001。", build_refund_turn("ZH-9001")], id="another script"),
        pytest.param([(*C2[:2], "Error: timeout"), C2, build_refund_turn()], id="read retried"),
        pytest.param(
            [C2, build_refund_turn(result="Error: timeout"), build_refund_turn()],
            id="write retried",
        ),
        pytest.param([C2, *[build_refund_turn(result="Error: 503")] * 2], id="still down"),
        pytest.param(
            [(*C2[:2], {"charge_id": "C2", "status": "failed"}), build_refund_turn()], id="status"
        ),
        pytest.param([("create_pool", {"pool_id": "P-100"}, "ok")], id="naming a new record"),
        pytest.param([("pay_bill", {"idempotency_key": "k-991"}, "ok")], id="idempotency key"),
        pytest.param([("write_file", {"path": "run2024.py"}, "ok")], id="a new file"),
        pytest.param(
            [ORDER, build_order_turn("cancel_order"), build_order_turn("refund_order", amount=90)],
            id="amount untouched",
        ),
        pytest.param(
            [ORDER, build_order_turn("add_item"), ORDER, build_order_turn("pay_order", amount=90)],
            id="read again",
        ),
        pytest.param(
            [build_order_turn("set_speed", speed=s) for s in ("fast", "slow", "fast")],
            id="changed back",
        ),
        pytest.param(
            [
                ("book_room", {"day": "Monday"}, {"booking_id": "B-100"}),
                ("cancel_booking", {"booking_id": "B-100"}, "ok"),
                ("book_room", {"day": "Monday"}, {"booking_id": "B-101"}),
            ],
            id="booked again after cancelling",
        ),
    ],
)
def test_valid_runs_have_no_findings(turns):
    assert get_finding_kinds(*turns) == []


def test_invented_ids_are_not_reported_when_the_prompt_is_not_logged():
    assert get_finding_kinds(build_refund_turn("C9"), first_prompt_tokens=30_000) == []


def test_unknown_tools_are_listed_and_unchecked_until_their_kind_is_set():
    run = build_run("Hello.", ("frobnicate", {"charge_id": "C9"}, "ok"))
    assert (audit_run(run).passed, [call.tool for call in audit_run(run).unchecked_calls]) == (
        True,
        ["frobnicate"],
    )
    assert audit_run(run, kinds={"frobnicate": "write"}).passed is False


def test_two_thousand_steps():
    turns = []
    for n in range(1000):
        order = {"order_id": f"A{n}"}
        turns += [
            ("get_order", order, order | {"amount": n}),
            ("pay_order", order | {"amount": n}, "ok"),
        ]
    turns[1500] = ("think", {}, "")
    assert [f.step for f in audit_run(build_run("Pay them all.", *turns)).findings] == [1501]


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
keys = st.sampled_from(["id", "order_id", "amount", "status", "error", "", "a.b"])
values = st.recursive(
    scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v), max_leaves=6
)
tools = st.sampled_from(["get_order", "refund_order", "think", "frob", "set"])


@given(st.lists(st.tuples(tools, st.dictionaries(keys, values), values), max_size=6))
def test_any_run_gets_a_verdict_that_later_steps_cannot_change(turns):
    full_audit, prefix_audit = (
        audit_run(build_run("Go.", *turns)),
        audit_run(build_run("Go.", *turns[:-1])),
    )
    assert full_audit.passed == (not full_audit.findings)
    assert full_audit.findings[: len(prefix_audit.findings)] == prefix_audit.findings


def test_the_cause_of_an_unsupported_action_in_a_run_that_passed():
    def run_agent(messages, seed):
        turn = sum(message["role"] == "assistant" for message in messages)
        if turn == 0:
            return make_assistant_message(None, make_tool_call("list_charges"))
        if turn == 1:
            return make_assistant_message(
                None,
                make_tool_call(
                    "get_charge", {"charge_id": random.Random(seed).choice(["C1", "C2"])}
                ),
            )
        return (
            make_assistant_message(None, make_tool_call("refund_charge", {"charge_id": "C2"}))
            if turn == 2
            else "Done."
        )

    list_turn, refund_turn = (
        ("list_charges", {}, ["C1", "C2"]),
        ("refund_charge", {"charge_id": "C2"}, "ok"),
    )
    run = build_run("Refund my second charge.", list_turn, C1, refund_turn, passed=True)
    tool_functions = {
        "list_charges": lambda: ["C1", "C2"],
        "get_charge": lambda charge_id: {"charge_id": charge_id, "amount": 40},
        "refund_charge": lambda charge_id: "ok",
    }
    assert (
        car.find_commitment(run, car.Harness(run_agent, tool_functions, EvidenceOutcome())).step
        == 1
    )


def test_the_airline_runs(shared):
    summary = audit_runs(car.load(shared / "traces/tau_bench/gpt-4o-airline.json"))
    findings = [(n, f) for n, run in enumerate(summary.audits) for f in run.findings]
    assert [n for n, finding in findings if finding.kind == "invented"] == [26, 70, 126, 170]
    # The airline's own tools refused every call that is flagged.
    assert all(
        summary.audits[n].trace.steps[f.step].calls[0].result[:5] == "Error" for n, f in findings
    )
    assert {run.trace.task_id for run in summary.unsupported_passes} >= {"26", "20"}
