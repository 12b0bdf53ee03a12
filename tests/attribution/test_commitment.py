"""The search for the point of commitment."""

import asyncio
import random
from dataclasses import replace
from statistics import fmean

import pytest
from pydantic import TypeAdapter

import car_core as car
from benchmarks.attribution_agents import (
    FAILURE_SCENARIOS,
    Agent,
    create_conjunctive_scenario,
    create_slope_scenario,
)
from car_core.attribution import Commitment
from car_core.errors import InputError
from car_core.trace import make_assistant_message
from tests.attribution import agents
from tests.support import refund_agent


def find_agent_commitment(agent, **options):
    return car.find_commitment(agent.build_trace(), agent.build_harness(), **options)


@pytest.mark.parametrize("method", ["search", "sweep"])
def test_the_middle_of_three_steps_is_the_commitment(method):
    commitment = car.find_commitment(*agents.make_mistake_scenario([0, 0.4], bool), method=method)
    assert (commitment.status, commitment.step, commitment.candidates) == ("committed", 1, (1,))
    assert commitment.sentence.startswith("Step 1 committed this run. Redrawing it rescues")
    assert commitment.confidence >= 0.95 and not commitment.partial and not commitment.calls_needed
    assert (
        TypeAdapter(Commitment).validate_json(TypeAdapter(Commitment).dump_json(commitment))
        == commitment
    )


def test_the_sweep_gives_every_step_its_rollouts_and_the_papers_verdict():
    agent = Agent(create_conjunctive_scenario(0.4), 6, forks=[3])
    commitment = find_agent_commitment(agent, method="sweep", rollouts=30)
    assert [rate.trials for rate in commitment.rescue] == [30] * 6
    assert commitment.calls == agent.calls == 30 * 21
    assert commitment.last_significant == 3 and not commitment.rescue[0].sequential


@pytest.mark.parametrize("name", FAILURE_SCENARIOS)
def test_benchmark_agents_get_the_expected_step(name):
    seeded_agents = [Agent(FAILURE_SCENARIOS[name], 12, seed) for seed in range(32)]
    assert (
        sum(
            find_agent_commitment(agent).step in agent.get_expected_steps()
            for agent in seeded_agents
        )
        >= 28
    )


def test_the_search_is_far_cheaper_than_the_sweep_and_leaves_steps_unprobed():
    seeded_agents = [Agent(create_conjunctive_scenario(0.4, 0.4), 30, seed) for seed in range(6)]
    results = [find_agent_commitment(agent) for agent in seeded_agents]
    assert fmean(agent.calls for agent in seeded_agents) < 24 * 465 / 16
    assert all(None in commitment.rescue for commitment in results)


def test_a_run_mostly_lost_before_its_last_chance_names_both_steps():
    results = [
        find_agent_commitment(
            Agent(create_conjunctive_scenario(0.1, 0.8), 12, seed, forks=[2, 8]), rollouts=6
        )
        for seed in range(6)
    ]
    matching_results = [
        commitment
        for commitment in results
        if (commitment.mostly_lost_at, commitment.step) == (2, 8)
    ]
    assert len(matching_results) >= 4
    assert matching_results[0].sentence.endswith("Mostly lost at step 2; last chance at step 8.")
    assert (
        find_agent_commitment(Agent(create_conjunctive_scenario(0.3), 12, forks=[8])).mostly_lost_at
        is None
    )


def test_a_slope_is_reported_as_a_range_that_contains_the_threshold_crossing():
    seeded_agents = [Agent(create_slope_scenario(20, 0.04), 20, seed) for seed in range(30)]
    (crossing_step,) = seeded_agents[0].get_expected_steps(0.1, 0.1)
    results = [find_agent_commitment(agent) for agent in seeded_agents]
    ranged_results = [result for result in results if result.step_range]
    assert len(ranged_results) >= 20
    for result in ranged_results:
        first, last = result.step_range
        assert first <= result.step <= last
        assert f"between steps {first} and {last}." in result.headline
    assert sum(r.step_range[0] <= crossing_step <= r.step_range[1] for r in ranged_results) >= 20


def test_a_single_drop_has_no_range():
    for seed in range(4):
        agent = Agent(create_conjunctive_scenario(0.4), 14, seed)
        assert find_agent_commitment(agent).step_range is None


def test_the_threshold_decides_what_counts_as_rescue():
    agent = Agent(create_conjunctive_scenario(0.2, 0.75), 8, forks=[1, 5])
    assert (
        find_agent_commitment(agent).step,
        find_agent_commitment(agent, threshold=0.6).step,
    ) == (5, 1)


def test_an_agent_that_always_fails_is_systematic():
    commitment = find_agent_commitment(Agent(create_conjunctive_scenario(1.0), 6))
    assert (commitment.status, commitment.step, commitment.candidates) == (
        "systematic",
        None,
        (None,),
    )
    assert "changing the context" in commitment.sentence and not commitment.never_varies


def test_redraws_that_never_vary_offer_a_higher_temperature():
    commitment = car.find_commitment(*agents.make_mistake_scenario([0, 1.0], bool))
    assert commitment.status == "systematic" and commitment.never_varies
    assert "temperature" in commitment.notes[0]
    assert commitment.rescue[2].trials == commitment.rollouts, "a repeat counts for later steps"


def test_a_reworded_step_is_not_counted_as_a_repeat():
    commitment = find_agent_commitment(
        Agent(create_conjunctive_scenario(1.0), 6, deviation_rate=0), method="search"
    )
    assert sum(rate.trials for rate in commitment.rescue if rate) == commitment.rollouts


def test_a_recording_that_passes_is_refused_before_any_call():
    agent = Agent(create_conjunctive_scenario(0.5), 5)
    with pytest.raises(InputError, match="passes the recorded run"):
        car.find_commitment(agent.build_trace(), agent.build_harness(outcome=lambda run: True))
    assert agent.calls == 0


def test_an_outcome_that_crashes_on_the_recording_is_named():
    agent = Agent(create_conjunctive_scenario(0.5), 5)
    with pytest.raises(InputError, match=r"could not be scored.*ZeroDivisionError"):
        car.find_commitment(agent.build_trace(), agent.build_harness(outcome=lambda run: 1 / 0))


def test_a_judges_false_passes_are_not_rescue():
    agent = Agent(replace(create_conjunctive_scenario(1.0), judge_error_rate=0.2), 5)
    commitment = find_agent_commitment(agent)
    assert commitment.step is None and 0.1 < commitment.baseline.value < 0.3
    assert "Only rescue above that counts" in commitment.notes[0]


def test_an_llm_judge_is_asked_again_about_the_recording():
    def generate_verdict(messages, seed):
        is_lenient = random.Random(seed).random() < 0.15
        return (
            "failed"
            if "refund(" in messages[1]["content"].replace(" {", "(") and not is_lenient
            else "passed"
        )

    harness = replace(
        agents.make_refund_harness(), outcome=car.Judge(generate_verdict, "No refund is made.")
    )
    commitment = car.find_commitment(agents.make_refund_run(), harness)
    assert commitment.step == 1 and commitment.baseline.hits and commitment.provenance.judge


def test_a_stand_in_that_never_fails_names_no_step():
    trace, _ = agents.make_mistake_scenario([0, 0, 0.5], bool)

    def generate_correct_turn(messages):
        step = len(agents.get_assistant_turns(messages))
        return "Done." if step > 2 else agents.make_tool_turn("care" if step == 2 else "look_up")

    commitment = car.find_commitment(
        trace,
        agents.make_harness(
            generate_correct_turn, lambda r: "slip" not in agents.get_tool_names(r)
        ),
    )
    assert (commitment.status, commitment.step, commitment.partial) == (
        "not_reproduced",
        None,
        False,
    )
    assert "does not reproduce the run" in commitment.sentence


@pytest.mark.parametrize("needs_refund", [False, True])
def test_a_model_that_calls_no_tool_is_detected_cheaply_whether_it_passes_or_fails(needs_refund):
    trace = agents.make_refund_run(model="retired-model")
    harness = agents.make_refund_harness(lambda messages, seed: f"Hm {seed}.")
    if needs_refund:
        harness = replace(harness, outcome=lambda run: "escalate" in agents.get_tool_names(run))
    commitment = car.find_commitment(trace, harness)
    assert (
        commitment.status == "not_reproduced"
        and "none of the recorded tools" in commitment.notes[0]
    )
    assert commitment.calls < 100


def test_a_rare_mistake_at_the_last_action_is_a_commitment():
    results = [
        car.find_commitment(*agents.make_mistake_scenario([0, 0, 0.05], bool), seed=s)
        for s in range(8)
    ]
    assert {(commitment.status, commitment.step) for commitment in results} == {("committed", 2)}


@pytest.mark.parametrize("decider", ["user", "agent"])
def test_a_simulated_answer_is_checked_before_the_agent_is_blamed(decider):
    def generate_user_turn(messages, seed):
        return "Never mind." if random.Random(seed).random() < 0.6 else "Go on."

    def generate_turn(messages, seed):
        if decider == "user" and len(agents.get_assistant_turns(messages)) == 2:
            return agents.make_tool_turn(
                "refund" if messages[-1]["content"] == "Go on." else "escalate"
            )
        return agents.generate_refund_turn(messages, seed)

    harness = agents.make_refund_harness(generate_turn, user=car.SimulatedUser(generate_user_turn))
    commitment = car.find_commitment(agents.make_refund_run(), harness)
    assert commitment.step == 1 and commitment.answer_to_blame == (decider == "user")
    assert commitment.answer_rescue.trials >= 12
    assert commitment.sentence.startswith("The answer to step 1" if decider == "user" else "Step 1")


def test_rescues_lost_to_outages_are_not_called_systematic():
    trace, harness = agents.make_mistake_scenario([0, 0.5], bool)
    commitment = car.find_commitment(trace, replace(harness, tools={}))
    assert commitment.status == "unsettled" and {None, 1} <= set(commitment.candidates)
    assert "inconclusive" in commitment.notes[0] and commitment.rescue[1].interval[1] > 0.4


def test_a_few_outages_do_not_change_the_verdict():
    def generate_flaky_turn(messages, seed):
        if seed % 40 == 0:
            raise ValueError("hiccup")
        return agents.generate_refund_turn(messages, seed)

    commitment = car.find_commitment(
        agents.make_refund_run(), agents.make_refund_harness(generate_flaky_turn), rollouts=30
    )
    assert (commitment.status, commitment.step) == (
        "committed",
        1,
    ) and commitment.provenance.inconclusive


@pytest.mark.parametrize("max_calls", [0, 7, 60])
def test_a_small_budget_gives_a_partial_result_and_is_never_exceeded(max_calls):
    agent = Agent(create_conjunctive_scenario(0.5), 20)

    async def generate_turn(messages, seed):
        await asyncio.sleep(0)
        return agent.sample_action(messages, seed)

    commitment = car.find_commitment(
        agent.build_trace(), agent.build_harness(policy=generate_turn), max_calls=max_calls
    )
    assert commitment.partial and commitment.status == "unsettled" and commitment.calls_needed > 20
    assert commitment.calls == agent.calls <= max_calls and len(commitment.candidates) > 1


def test_a_one_step_run():
    def generate_turn(messages, seed):
        return "Yes." if seed % 2 else "No."

    trace = agents.make_recording(make_assistant_message("No."))
    assert (
        car.find_commitment(
            trace, agents.make_harness(generate_turn, lambda r: r.answer == "Yes.")
        ).step
        == 0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 10}, "threshold"),
        ({"threshold": float("nan")}, "threshold"),
        ({"method": "magic"}, "`method` must be"),
        ({"method": "sweep", "rollouts": 0}, "`rollouts` must be at least 1, got 0"),
        ({"max_calls": -1}, "negative"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        find_agent_commitment(Agent(create_conjunctive_scenario(0.5), 4), **options)


def test_a_run_with_no_step_is_refused():
    with pytest.raises(InputError, match="no model turn"):
        car.find_commitment(agents.make_recording(), agents.make_refund_harness())


def test_outages_that_could_hide_the_rescue_lead_the_verdict():
    def generate_turn(messages, seed):
        response = refund_agent.policy(messages, seed)
        return (
            refund_agent.make_call_message("escalate")
            if len(messages) == 4 and "tool_calls" not in response
            else response
        )

    commitment = car.find_commitment(
        refund_agent.TRACE, refund_agent.make_harness(policy=generate_turn)
    )
    assert (commitment.status, 1 in commitment.candidates, commitment.never_varies) == (
        "unsettled",
        True,
        False,
    )
    assert "escalate" in commitment.sentence and "probability" not in commitment.sentence
