"""Tests for user-defined evidence rules."""

import pytest

import car_core as car
from car_core.errors import InputError
from car_core.evidence import EvidenceOutcome, audit_run, audit_runs, parse_rules
from car_core.scenarios import samples
from tests.evidence.helpers import build_run

RULE = {
    "before": "cancel_trip",
    "read": "get_trip",
    "same": ["trip_id"],
    "require": {"cabin": "business"},
}
CANCEL = ("cancel_trip", {"trip_id": "T1", "refund": 300}, "ok")


def build_read_turn(trip="T1", **fields):
    return ("get_trip", {"trip_id": trip}, {"cabin": "business", **fields})


def build_update_turn(result):
    return ("update_trip", {"trip_id": "T1"}, result)


def check_rule(*turns, **rule):
    result = audit_run(build_run("Cancel T1 or T2.", *turns, CANCEL), parse_rules([RULE | rule]))
    return result.actions[-1].checks[0]


@pytest.mark.parametrize(
    ("turns", "status", "reason"),
    [
        ([build_read_turn()], "supported", ""),
        ([], "missing", "get_trip(T1) was never read"),
        ([build_read_turn("T2")], "missing", "only T2 was read"),
        ([build_read_turn(trip_id="T2")], "missing", "only T2 was read"),
        (
            [build_read_turn(cabin="economy")],
            "violated",
            "its cabin to be economy, and it must be business",
        ),
        ([build_read_turn(cabin=None)], "missing", "has no cabin"),
        ([(*build_read_turn()[:2], "Error: down")], "missing", "returned no record"),
        ([build_read_turn(cabin="economy"), build_read_turn()], "supported", ""),
        ([build_read_turn(), build_update_turn("ok")], "missing", "step 1 changed the record"),
        ([build_read_turn(), build_update_turn("Error: refused")], "supported", ""),
        (
            [
                build_read_turn(cabin="economy"),
                build_update_turn({"trip_id": "T1", "cabin": "business"}),
            ],
            "supported",
            "",
        ),
        ([("get_trip", {}, [{"trip_id": "T1", "cabin": "business"}])], "supported", ""),
    ],
)
def test_statuses(turns, status, reason):
    result = check_rule(*turns)
    assert result.status == status
    assert reason in result.reason


def test_a_read_in_the_same_turn_is_too_late():
    run = build_run("Cancel T1.", [build_read_turn(), CANCEL])
    assert audit_run(run, parse_rules([RULE])).actions[0].gate == "DEFER"


def test_freshness_can_be_disabled():
    assert check_rule(build_read_turn(), build_update_turn("ok"), fresh=False).status == "supported"


@pytest.mark.parametrize(
    ("require", "is_supported"),
    [
        ({"cabin": ["first", "business"]}, True),
        ({"cabin": {"not": "business"}}, False),
        ({"cabin": {"contains": "BUS"}}, True),
        ({"fare": {"paid": "$300.00"}}, True),
        ({"fare.paid": {"action_arg": "refund"}}, True),
        ({"fare.paid": {"at_least": {"action_arg": "refund"}, "at_most": 299}}, False),
        ({"made": {"at_least": "2024-05-01"}}, True),
    ],
)
def test_what_a_rule_can_require(require, is_supported):
    result = check_rule(
        build_read_turn(fare={"paid": 300}, made="2024-05-14T10:00"), require=require
    )
    assert result.status == ("supported" if is_supported else "violated")


def test_arguments_of_different_names():
    assert check_rule(
        ("get_trip", {"id": "T1"}, "x"), same={"id": "trip_id"}, require={}
    ).steps == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"after": 1}, "rule 2 has the unknown key after"),
        ({"read": 3}, "rule 2 needs `read`"),
        ({"read": "cancel_trip"}, "rule 2 makes cancel_trip depend on itself"),
        ({"same": [1]}, "rule 2, `same`"),
        ({"require": {"cabin": {"not": 1, "like": 2}}}, "rule 2, `require.cabin`"),
        ({"read": "get_trips"}, "rule 2, `read`: .* no tool get_trips. Did you mean get_trip"),
        ({"same": "trip"}, "rule 2: cancel_trip has no argument trip"),
    ],
)
def test_bad_rules_are_refused_with_their_location(change, message):
    with pytest.raises(InputError, match=message):
        audit_runs(
            [build_run("Cancel T1.", build_read_turn(), CANCEL)], parse_rules([RULE, RULE | change])
        )


def test_a_tool_that_one_run_never_called_is_unknown_only_if_the_log_lists_its_tools():
    rules = parse_rules([RULE])
    assert audit_runs([build_run("Cancel T1.", CANCEL)], rules).audits[0].passed is False
    run_with_tools = build_run("Cancel T1.", CANCEL, tools=[{"function": {"name": "cancel_trip"}}])
    with pytest.raises(InputError, match="no tool get_trip"):
        audit_runs([run_with_tools], rules)
    with pytest.raises(InputError, match="no tool get_trip"):
        EvidenceOutcome(rules)(run_with_tools)
    assert not EvidenceOutcome(rules, {"get_trip": "read"})(run_with_tools).passed


def test_the_outcome_and_its_fingerprint_follow_the_rules():
    outcome = EvidenceOutcome(parse_rules([RULE]))
    assert (
        outcome(build_run("Cancel T1.", build_read_turn(cabin="economy"), CANCEL)).label
        == "acted wrongly"
    )
    assert outcome.fingerprint == EvidenceOutcome(parse_rules([RULE])).fingerprint
    assert outcome.fingerprint != EvidenceOutcome().fingerprint


@pytest.mark.parametrize("result", ["Refunds within 30 days.", "250.0", ["a", "b"], {"days": 30}])
def test_a_rule_without_same_accepts_a_read_of_any_result_type(result):
    check = check_rule(("get_policy", {}, result), read="get_policy", same=[], require={})
    assert (check.status, check.steps) == ("supported", (0,))


@pytest.mark.parametrize(("result", "is_failed"), [("300.0", False), ("250.0", True)])
def test_require_applies_to_a_text_result(result, is_failed):
    require = {"result": {"action_arg": "refund"}}
    check = check_rule(("calculate", {}, result), read="calculate", same=[], require=require)
    assert check.failed == is_failed


def test_the_refund_sample_reads_its_policy():
    rules = [{"before": "issue_refund", "read": "get_refund_policy"}]
    assert car.check_evidence(samples()[0].trace, rules=rules).audits[0].passed


def test_only_airline_bookings_without_a_calculation_break_the_rule(shared):
    rules = [{"before": "book_reservation", "read": "calculate"}]
    summary = car.check_evidence(shared / "traces/tau_bench/gpt-4o-airline.json", rules=rules)
    flagged_audits = [
        audit
        for audit in summary.audits
        if any(c.id == "rule 1" and c.failed for action in audit.actions for c in action.checks)
    ]
    assert len(flagged_audits) == 14
