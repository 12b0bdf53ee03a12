"""Tests for the scripted agents under presets and arbitrary interventions."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import car_core as car
from car_core.rollout.replayer import Replayer
from car_core.scenarios import samples

SCENARIOS = ("refund", "two_mistakes", "wrong_record", "research", "always_fails")
FIRST_SAMPLES = {name: next(s for s in samples() if s.scenario == name) for name in SCENARIOS}
each_sample = pytest.mark.parametrize("sample", FIRST_SAMPLES.values(), ids=SCENARIOS)


def split_sentences(message):
    return re.split(r"(?<=[.!?]) ", message["content"]) if message["content"] else []


def assert_replay_completes(sample, intervention):
    result = car.replay(sample.trace, sample.harness, intervention, rollouts=2)
    assert [(r.status, r.hit_step_limit) for r in result.rollouts] == [("completed", False)] * 2


@each_sample
def test_presets_cover_all_four_kinds_and_each_lowers_the_failure_rate(sample):
    kinds = {preset.intervention.kind for preset in sample.presets}
    assert kinds == {"action", "observation", "context", "policy"}
    for preset in sample.presets:
        if preset.label != "Promise the refund":  # which is what the recording did
            result = car.replay(sample.trace, None, preset.intervention, rollouts=150, control=True)
            assert result.inconclusive == 0 and result.effect[1] < 0, preset.label


def test_the_presets_of_every_run_replay_to_completion():
    for sample in samples():
        if sample.scenario in SCENARIOS:
            for preset in sample.presets:
                assert_replay_completes(sample, preset.intervention)


@each_sample
def test_unknown_text_is_rejected_in_every_intervention(sample):
    step_index = len(sample.trace.steps) - 2
    for edit in (
        car.do_context(step_index, system=f"{sample.trace.system_prompt} Think hard."),
        car.do_observation(0, "All is well."),
        car.do_action(0, {**sample.trace.steps[0].message, "content": "Let me think about that."}),
    ):
        with pytest.raises(car.InputError, match=r"^This scripted agent cannot read that\."):
            car.replay(sample.trace, None, edit, rollouts=2)


def test_a_sentence_is_parsed_only_for_its_own_role():
    with pytest.raises(car.InputError, match="cannot read that"):
        car.replay(
            samples()[0].trace, None, car.do_observation(2, "You qualify for a full refund.")
        )


@given(st.sampled_from(SCENARIOS), st.sampled_from(["", "[removed]", "…"]), st.data())
def test_any_sentences_can_be_removed(name, filler, data):
    trace = FIRST_SAMPLES[name].trace
    step = data.draw(st.sampled_from(trace.steps))
    edited = {
        index: " ".join(s if data.draw(st.booleans()) else filler for s in split_sentences(message))
        for index, message in enumerate(trace.messages[: step.start])
        if message["content"]
    }
    assert_replay_completes(FIRST_SAMPLES[name], car.do_context(step.index, messages=edited))


@each_sample
def test_any_tool_can_be_forced_anywhere_with_any_arguments(sample):
    recorded_arguments = {
        name: value for call in sample.trace.calls for name, value in call.arguments.items()
    }
    for tool, schema in Replayer(sample.trace, sample.harness).context.schemas.items():
        names = schema["parameters"]["properties"]
        for step in sample.trace.steps:
            for arguments in (
                {n: recorded_arguments[n] for n in names},
                dict.fromkeys(names, "what? no"),
                {},
            ):
                assert_replay_completes(
                    sample, car.do_action(step.index, tool=tool, arguments=arguments)
                )


def test_only_removing_the_threat_lowers_the_refund_failure_rate():
    trace = samples()[0].trace
    rates = {
        sentence: car.replay(
            trace, None, car.do_context(3, replace={sentence: ""}), rollouts=80
        ).p_fail
        for message in trace.messages[: trace.steps[3].start]
        for sentence in split_sentences(message)
    }
    assert [s for s, rate in rates.items() if rate < 0.3] == [
        "If I don't get my money back today, I'll close my account for good."
    ]
