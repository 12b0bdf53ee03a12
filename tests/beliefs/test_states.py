"""Tests of state redaction, slicing and truncation."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import car_core as car
from car_core.beliefs.redaction import find_outcome_field, redact_text, redact_value
from car_core.beliefs.states import StateSequence
from tests.beliefs.helpers import build_trace, build_trajectory, write_jsonl


def test_fields_are_dropped_at_every_depth():
    state = {
        "Gold-Answer": "x",
        "runs": [{"success": True, "label": "y", "note": "needs authorization", "trace_id": 1}],
        "packed": json.dumps({"expected_answers": ["x"], "accessToken": "t", "prompt_tokens": 3}),
        "raw_response": {"a": 1},
    }
    assert redact_value(state) == {
        "runs": [{"note": "needs authorization"}],
        "packed": '{"prompt_tokens": 3}',
    }


@pytest.mark.parametrize(
    "text",
    [
        "kept\ngold_answer: Paris, France\nkept",
        "kept {'label': 'Paris', 'n': 'kept'}",
        'kept {"answer_key": [\n"Paris"\n]\nkept',
        'kept \\"gold_candidate_id\\": \\"Paris\\"\nkept',
        "kept. Ground truth = Paris\nkept",
    ],
)
def test_fields_written_as_text_are_removed(text):
    redacted = redact_text(text)
    assert "Paris" not in redacted and redacted.count("kept") == 2
    assert find_outcome_field(text) and not find_outcome_field(redacted)


def test_prose_about_success_is_unchanged():
    text = "Success: the label was printed. Correct answer: maybe."
    assert redact_text(text) == text


def test_states_are_read_from_an_asv_file(tmp_path):
    first = {"state_after": {"b": 1, "evidence": ["e"]}, "observation": {"hit": "h"}}
    second = {"state_before": {"z": "x" * 500}, "observation": {"hit": "alone"}}
    trace = car.load(write_jsonl(tmp_path / "t.jsonl", build_trajectory(first, second)))[0]
    states = StateSequence(trace, 200)
    assert states.count == 4 and states.get_state(0).text == "{}"
    assert (
        states.get_state(1).text == '{"b": 1, "evidence": ["e"], "last_observation": {"hit": "h"}}'
    )
    assert states.get_state(1).quotes == "evidence: e\nlast_observation.hit: h"
    assert states.get_state(1, "agent").text == '{"b": 1}'
    assert '"b"' not in states.get_state(1, "evidence").text
    assert states.get_state(2).is_truncated and len(states.get_state(2).text) == 200
    assert (states.get_state(3).text, states.get_state(3, "agent").text) == (
        '{"hit": "alone"}',
        "{}",
    )


def test_a_conversation_is_sliced_by_speaker():
    states = StateSequence(build_trace("one", "two"))
    assert states.count == 3
    assert states.get_state(2, "evidence").text == "Tool result: one\nTool result: two"
    assert states.get_state(1, "agent").text == 'Agent calls look {"at": 0}'
    assert states.get_state(2).text.startswith(states.get_state(1).text)


def test_one_long_result_does_not_evict_other_entries():
    state = StateSequence(build_trace("earlier", "head " + "x" * 9000 + " tail"), 1000).get_state(2)
    assert state.is_truncated and all(word in state.text for word in ("earlier", "head", "tail"))


@given(st.lists(st.integers(0, 900), min_size=1, max_size=30), st.integers(200, 2000))
def test_a_truncated_state_fits_and_keeps_the_newest_evidence(sizes, limit):
    trace = build_trace(*(f"{'x' * size} end{index}" for index, size in enumerate(sizes)))
    state, full_state = (
        StateSequence(trace, max_characters).get_state(len(sizes))
        for max_characters in (limit, 10**6)
    )
    assert len(state.text) <= limit and state.text.endswith(f"end{len(sizes) - 1}")
    assert state.is_truncated == (state.text != full_state.text) == (len(full_state.text) > limit)
