import asyncio
import random
from contextlib import closing

import pytest

import car_core as car
from car_core.jobs.decisive import DecisiveStepJob
from car_core.trace import make_assistant_message
from tests.attribution.agents import (
    get_assistant_turns,
    get_tool_names,
    make_harness,
    make_mistake_scenario,
    make_recording,
    make_refund_harness,
    make_refund_run,
    make_tool_turn,
)


def make_recovery_scenario(slip_probability, recovery_rate, step_count=12, **settings):
    """The agent may slip at step 2, and escalates with `recovery_rate` on each later turn."""

    def generate_turn(messages, seed):
        step, draw = len(get_assistant_turns(messages)), random.Random(seed).random()
        if step >= step_count - 1:
            return "Done."
        if step == 2:
            return make_tool_turn("slip" if draw < slip_probability else "care")
        return make_tool_turn("escalate" if step > 2 and draw < recovery_rate else "look_up")

    def is_passed(run):
        return not {"care", "escalate"}.isdisjoint(get_tool_names(run))

    names = ["slip" if step == 2 else "look_up" for step in range(step_count - 1)]
    trace = make_recording(*names, make_assistant_message("Done."))
    return trace, make_harness(generate_turn, is_passed, **settings)


def make_single_mistake(**settings):
    return make_mistake_scenario([0, 0, 0.3, 0, 0], bool, **settings)


def test_an_irreversible_mistake_committed_the_run():
    result = car.find_decisive_step(*make_single_mistake(), rollouts=24)
    assert (result.status, result.step, result.candidates) == ("decisive", 2, (2,))
    assert result.interval[0] <= 0.7 <= result.interval[1]
    assert result.drop == pytest.approx(result.pass_before - result.pass_after)
    assert result.sentence.startswith("Step 2 committed this run. Its chance of passing fell")
    assert not result.partial and not result.calls_needed
    assert len(result.fitted) == len(result.bands) == len(result.rescue) + 1 == 7


def test_the_mistake_is_named_although_the_agent_can_recover():
    scenario = make_recovery_scenario(0.2, 0.05)
    result = car.find_decisive_step(*scenario, rollouts=16)
    assert (result.status, result.step) == ("decisive", 2)
    assert result.recoverable_until > 3
    assert result.sentence.startswith("Step 2 lost this run: its chance of passing fell from")
    assert f"recovered until about step {result.recoverable_until}." in result.sentence


def test_a_recovery_that_no_rollout_showed_is_not_denied():
    scenario = make_recovery_scenario(0.2, 0.025)
    results = [car.find_decisive_step(*scenario, seed=seed) for seed in range(16)]
    assert any(result.recoverable_until is None for result in results)
    assert sum("committed" in result.sentence for result in results) <= 1


def test_an_outage_of_every_rollout_ends_the_search_and_names_no_step():
    trace, _ = make_single_mistake()

    def score_run(run):
        if run.messages != trace.messages:
            raise TimeoutError("the scorer is down")
        return False

    def generate_turn(messages, seed):
        return make_tool_turn("look_up", str(seed)) if len(messages) < 9 else f"Done {seed}."

    result = car.find_decisive_step(trace, make_harness(generate_turn, score_run))
    assert (result.status, result.step, result.rollouts) == ("unsettled", None, 20)
    assert result.headline == "No rollout has an outcome yet."
    assert "the scorer is down" in result.notes[0]


def test_the_sentence_and_the_redraws_use_the_counts_of_the_steps():
    result = car.find_decisive_step(*make_single_mistake())
    at_step, after_step = result.rescue[2:4]
    assert (
        f"{at_step.hits} of {at_step.trials} times from step 2 and "
        f"0 of {after_step.trials} times from step 3."
    ) in result.sentence
    groups = {
        group.action["tool_calls"][0]["function"]["name"]: (group.is_recorded, group.passes.value)
        for group in result.redraws
    }
    assert groups == {"care": (False, 1), "slip": (True, 0)}
    assert sum(group.size for group in result.redraws) == at_step.trials
    assert sum(rate.trials for rate in result.rescue if rate) == result.rollouts


@pytest.mark.parametrize("seed", range(3))
def test_a_decision_in_text_is_blamed_instead_of_the_call_that_executes_it(seed):
    assert car.find_decisive_step(make_refund_run(), make_refund_harness(), seed=seed).step == 1


def test_a_loss_without_a_large_drop_is_gradual():
    result = car.find_decisive_step(*make_recovery_scenario(1, 0.04, 16))
    assert (result.status, result.step, result.drop) == ("gradual", None, None)
    assert "try an instruction" in result.sentence


def test_a_failure_that_nothing_rescues_is_systematic():
    result = car.find_decisive_step(*make_recovery_scenario(1, 0))
    assert (result.status, result.candidates) == ("systematic", (None,))
    assert f"passed 0 of {result.rollouts} times. Try changing" in result.sentence


def test_a_run_of_one_step():
    harness = make_harness(
        lambda messages, seed: random.Random(seed).choice(["Yes.", "No."]),
        lambda run: run.steps[0].text == "Yes.",
    )
    result = car.find_decisive_step(make_recording(make_assistant_message("No.")), harness)
    assert (result.status, result.step) == ("decisive", 0)


def test_a_passed_run_is_rejected():
    with pytest.raises(car.InputError, match="passes the recorded run"):
        car.find_decisive_step(*make_mistake_scenario([0.5], lambda slip_count: False))


@pytest.mark.parametrize("probabilities", [[0, 1e-9, 0], [1e-9]])
def test_no_step_is_named_if_the_model_never_makes_the_mistake(probabilities):
    result = car.find_decisive_step(*make_mistake_scenario(probabilities, bool))
    assert (result.status, result.step, result.candidates) == ("not_reproduced", None, (None,))
    assert "Try the recorded model" in result.notes[0]


def test_false_passes_of_a_noisy_scorer_are_not_a_recovery():
    trace, harness = make_single_mistake()
    rng = random.Random(0)
    harness = make_harness(
        harness.policy, lambda run: "slip" not in get_tool_names(run) or rng.random() < 0.25
    )
    result = car.find_decisive_step(trace, harness)
    assert (result.status, result.step, result.recoverable_until) == ("decisive", 2, None)
    assert result.baseline.hits and "unchanged recording passes" in result.notes[0]


@pytest.mark.parametrize("max_calls", [0, 3, 25])
def test_a_small_budget_gives_candidates_and_the_calls_needed(max_calls):
    result = car.find_decisive_step(*make_single_mistake(), max_calls=max_calls)
    assert result.status == "unsettled" and result.partial and result.calls <= max_calls
    assert 2 in result.candidates
    assert f"about {result.calls_needed:,} more calls" in result.sentence


def test_inconclusive_rollouts_that_could_hide_a_rescue_withhold_the_verdict():
    trace, harness = make_single_mistake()

    def score_run(run):
        if "care" in get_tool_names(run):
            raise TimeoutError("the scorer is down")
        return False

    result = car.find_decisive_step(trace, make_harness(harness.policy, score_run))
    assert result.status == "unsettled" and result.depends_on_inconclusive
    assert "were inconclusive, which could change the answer" in result.sentence


def test_a_second_job_and_the_commitment_reuse_the_rollouts(tmp_path):
    trace, harness = make_single_mistake()
    with closing(car.Workspace(tmp_path)) as workspace:
        first = car.find_decisive_step(trace, harness, max_calls=40, workspace=workspace)
        second = car.find_decisive_step(trace, harness, workspace=workspace)
        assert first.partial and second.provenance.reused == first.rollouts
        assert DecisiveStepJob(trace, harness).load(workspace) == second
        third = car.find_decisive_step(trace, harness, workspace=workspace)
        assert (third.calls, third.sentence) == (0, second.sentence)
        commitment = car.find_commitment(trace, harness, workspace=workspace)
        assert commitment.provenance.reused == second.rollouts


def test_concurrent_rollouts_give_a_result_that_does_not_depend_on_latency():
    trace, harness = make_single_mistake()
    rng = random.Random(0)

    async def generate_turn(messages, seed):
        await asyncio.sleep(rng.random() / 1000)
        return harness.policy(messages, seed)

    slow_harness = make_harness(generate_turn, harness.outcome, concurrency=16)
    first, second = (car.find_decisive_step(trace, slow_harness) for _ in range(2))
    assert first.step == 2 and first.rescue == second.rescue
