"""Tests of the step alignment of two runs."""

from hypothesis import given
from hypothesis import strategies as st

from car_core.comparison.alignment import align, closest
from car_core.importers import load
from car_core.trace import Trace, make_assistant_message, make_tool_call


def make_run(*turns, result="ok"):
    """Build a run. A turn is reply text or a list of calls, each `name` or `(name, arguments)`."""
    messages = [{"role": "user", "content": "Go"}]
    for turn in turns:
        if isinstance(turn, str):
            messages += [make_assistant_message(turn), {"role": "user", "content": "Yes"}]
        else:
            calls = [make_tool_call(*([call] if isinstance(call, str) else call)) for call in turn]
            messages += [
                make_assistant_message(None, *calls),
                *[{"role": "tool", "content": result}] * len(turn),
            ]
    return Trace(messages)


def get_row_indices(aligned):
    return [(row.a and row.a.index, row.b and row.b.index, row.kind) for row in aligned.rows]


def test_wording_and_neutral_tools_are_no_difference():
    a = make_run("Hello", ["get_order"], [("escalate", {"summary": "She is upset", "level": 2})])
    b = make_run(
        ["get_order"], ["think"], "Hm", [("escalate", {"summary": "An unhappy one", "level": 2.0})]
    )
    assert align(a, b).first_difference is None
    assert (
        align(a, b).sentence()
        == "Both runs make the same calls. They differ only in what they say."
    )
    assert align(a, b, {"think": "write"}).first_difference is not None


def test_the_order_of_reads_is_no_difference_but_that_of_a_read_and_a_write_is():
    serial = make_run(["get_a"], ["get_b"], ["refund"])
    assert align(serial, make_run(["get_b"], ["get_a"], ["refund"])).first_difference is None
    assert align(serial, make_run(["get_b", "get_a"], ["refund"])).first_difference is None
    assert align(serial, make_run(["get_a"], ["refund"], ["get_b"])).first_difference is not None


def test_the_replies_before_the_difference_share_a_row():
    a = make_run("Hi", ["get_order"], "You qualify", ["refund"], "Bye")
    b = make_run(["get_order"], "One moment", ["think"], "You do not", ["escalate"])
    aligned = align(a, b)
    assert get_row_indices(aligned)[aligned.lead_up : aligned.focus + 1] == [
        (None, 1, "reply"),
        (None, 2, "neutral"),
        (2, 3, "reply"),
        (3, 4, "different"),
    ]
    assert (
        aligned.sentence()
        == "First real difference: at step 3 A calls refund, where B calls escalate."
    )


def test_an_extra_read_does_not_hide_the_differing_write():
    a = make_run(["get_order"], [("refund", {"amount": 90})])
    b = make_run(["get_user"], ["get_order"], [("refund", {"amount": 9})])
    assert align(a, b).sentence() == (
        "First real difference: at step 0 B calls get_user, and A does not. First difference in "
        "what they change: at step 1 A calls refund with other arguments than B."
    )


def test_equal_calls_with_other_results_are_pointed_out():
    assert (
        "another result"
        in align(make_run(["get_a"]), make_run(["get_a"], result="down")).sentence()
    )


def test_the_closest_trial_agrees_longest():
    failed, far, near = (
        make_run(["get_a"], ["refund"]),
        make_run(["get_b"]),
        make_run(["get_a"], ["escalate"]),
    )
    assert closest(failed, [far, near]) is near
    assert closest(failed, []) is None


TURNS = st.lists(
    st.just("words")
    | st.lists(st.sampled_from(["get_a", "get_b", "think", "pay"]), min_size=1, max_size=2),
    max_size=8,
)


@given(TURNS, TURNS, TURNS)
def test_each_step_shows_once_in_order_and_a_common_start_never_differs(start, left, right):
    a, b = make_run(*start, *left), make_run(*start, *right)
    aligned = align(a, b)
    assert tuple(row.a for row in aligned.rows if row.a) == a.steps
    assert tuple(row.b for row in aligned.rows if row.b) == b.steps
    differing = [row for row in aligned.rows if row.kind == "different"]
    assert all(step.index >= len(start) for row in differing for step in (row.a, row.b) if step)
    if sorted(c.name for c in a.calls if c.name != "think") != sorted(
        c.name for c in b.calls if c.name != "think"
    ):
        assert differing
    assert aligned.sentence().endswith(".") and align(a, a).focus is None


def test_airline_run_41_against_91_shows_the_promise_and_the_cancellation(shared):
    runs = load(shared / "traces/tau_bench/gpt-4o-airline.json")
    trials = [trace for trace in runs if trace.passed and trace.task_id == runs[41].task_id]
    assert closest(runs[41], trials) is runs[91]
    aligned = align(runs[41], runs[91])
    *_, promise, cancellation = aligned.rows[aligned.lead_up : aligned.focus + 1]
    assert "eligible to cancel" in promise.a.text and "beyond the 24" in promise.b.text
    assert [call.name for call in cancellation.a.calls] == ["cancel_reservation"]
