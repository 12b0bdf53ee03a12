"""Forcing recorded steps by alignment."""

from dataclasses import replace

import pytest

from car_core.rollout import Plan
from car_core.rollout.alignment import Alignment, Signature, StepPattern
from car_core.rollout.replayer import Replayer
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from car_core.trace import make_assistant_message
from tests.attribution import agents

ALIGNMENT = Alignment(
    (
        StepPattern(Signature(("look_up",)), is_optional=True),
        StepPattern(Signature(("slip",)), (Signature(("care",)),)),
        StepPattern(Signature(("refund",)), (Signature(("escalate",)),)),
        StepPattern(Signature(())),
    ),
    detour_tools=(("look_up",),),
)


def run_proposals(proposals, forced_steps, alignment=ALIGNMENT):
    """Return the tools called in a rollout whose policy proposes `proposals` and then ends."""
    remaining = list(proposals)
    trace = agents.make_recording("look_up", "slip", "refund", make_assistant_message("Done."))
    harness = agents.make_harness(
        lambda messages: agents.make_tool_turn(remaining.pop(0)) if remaining else "Done.",
        lambda run: False,
    )
    session, plan = Session(), Plan(0, frozenset(forced_steps), alignment=alignment)
    rollout = run_blocking(session, lambda _: Replayer(trace, harness, session).run_rollout(plan))
    return [turn["tool_calls"][0]["function"]["name"] for turn in rollout.turns[:-1]]


@pytest.mark.parametrize(
    ("proposals", "forced_steps", "expected"),
    [
        pytest.param("look_up look_up care", {1}, "look_up look_up slip", id="detour"),
        pytest.param("care escalate", {1}, "slip escalate", id="omitted detour"),
        pytest.param("care care", {0}, "look_up care", id="forced optional step"),
        pytest.param("care look_up escalate", {2}, "care look_up refund", id="later step"),
        pytest.param("care", {2}, "care", id="early ending"),
    ],
)
def test_a_forced_step_replaces_only_the_turn_aligned_with_it(proposals, forced_steps, expected):
    assert run_proposals(proposals.split(), forced_steps) == expected.split()


def test_a_step_forced_in_wording_does_not_replace_other_calls():
    steps = list(ALIGNMENT.steps)
    steps[2] = replace(steps[2], required_words=())
    alignment = replace(ALIGNMENT, steps=tuple(steps))
    assert run_proposals(["care", "escalate"], {2}, alignment) == ["care", "escalate"]


def test_the_alignment_is_part_of_the_plan_key():
    plan = Plan(0, frozenset({1}))
    alignments = None, ALIGNMENT, replace(ALIGNMENT, detour_tools=())
    assert len({replace(plan, alignment=alignment).key for alignment in alignments}) == 3
