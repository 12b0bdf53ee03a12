"""Shapley values of a run's steps."""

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
    create_single_decision_scenario,
)
from benchmarks.shapley_agents import DIVERGING_AGENTS, SINGLE, DivergingAgent, Style
from car_core.attribution import Blame
from car_core.errors import InputError
from tests.attribution import agents


def estimate_agent_blame(agent, **options):
    return car.shapley(agent.build_trace(), agent.build_harness(), **options)


@pytest.mark.parametrize("method", ["screening", "permutations"])
def test_two_steps_that_fail_only_together_get_the_papers_values(method):
    run = agents.make_mistake_scenario([0.3, 0.3], lambda count: count == 2)
    blame = car.shapley(*run, players="all", method=method, max_calls=6000)
    for value, (low, high), expected in zip(
        blame.values, blame.intervals, (0.455, 0.455, 0), strict=True
    ):
        assert low <= expected <= high and value == pytest.approx(expected, abs=0.07)
    assert blame.total == pytest.approx(0.91, abs=0.05) and not blame.partial
    assert blame.sentence.startswith("2 steps share the blame")
    assert TypeAdapter(Blame).validate_json(TypeAdapter(Blame).dump_json(blame)) == blame


def test_permutations_sample_every_prefix_afresh():
    agent = Agent(create_conjunctive_scenario(0.5), 4)
    assert (
        estimate_agent_blame(agent, players="all", method="permutations").calls
        == agent.calls
        == 128 * 10
    )


def test_the_refund_call_is_mechanical_though_its_wording_varies():
    blame = car.shapley(agents.make_refund_run(), agents.make_refund_harness())
    assert 2 in blame.mechanical and 1 not in blame.mechanical
    assert blame.blamed == [1] and blame.values[1] == pytest.approx(0.6, abs=0.07)
    assert (blame.values[2], blame.intervals[2]) == (0, (0, 0)) and "mechanical" in blame.sentence


def test_with_all_players_the_refund_call_shares_the_blame():
    blame = car.shapley(agents.make_refund_run(), agents.make_refund_harness(), players="all")
    assert sorted(blame.blamed) == [1, 2] and not blame.mechanical


@pytest.mark.parametrize("seed", range(3))
def test_a_decision_in_the_wording_of_a_stable_call_is_not_mechanical(seed):
    agent = Agent(
        create_single_decision_scenario(0.5, text_only_forks=(0,)),
        8,
        seed,
        forks=[2, 5],
        deviation_rate=0,
    )
    blame = estimate_agent_blame(agent)
    assert blame.blamed == [2] and 5 in blame.mechanical
    assert blame.values[2] == pytest.approx(0.5, abs=0.08)


def test_a_decision_in_words_is_found_behind_a_later_decision():
    agent = Agent(
        create_conjunctive_scenario(0.4, 0.4, text_only_forks=(0,)),
        7,
        forks=[2, 4],
        deviation_rate=0,
    )
    assert sorted(estimate_agent_blame(agent).blamed) == [2, 4]


def test_intervals_cover_the_values_of_benchmark_agents():
    covered, errors = [], []
    for story in FAILURE_SCENARIOS.values():
        for agent in (Agent(story, 12, seed) for seed in range(2)):
            blame, truth = (
                estimate_agent_blame(agent, players="all"),
                agent.compute_shapley_values(),
            )
            errors += [
                (value - expected) ** 2 for value, expected in zip(blame.values, truth, strict=True)
            ]
            covered += [
                blame.intervals[k][0] <= truth[k] <= blame.intervals[k][1] for k in agent.forks
            ]
    assert fmean(covered) >= 0.88 and fmean(errors) ** 0.5 < 0.034


def test_forced_steps_that_are_never_reached_are_reported():
    blame = estimate_agent_blame(
        Agent(create_conjunctive_scenario(0.3, 0.3, ends_on_divergence=True), 7, forks=[0, 1]),
        players="all",
    )
    assert blame.is_doubtful and blame.unreached_share > 0.25
    assert "decisive step first" in blame.notes[0]


def test_a_model_that_fails_only_when_forced_does_not_reproduce_the_run():
    harness = agents.make_refund_harness(
        lambda messages, seed: agents.generate_refund_turn(messages, seed, 0)
    )
    blame = car.shapley(agents.make_refund_run(), harness)
    assert not blame.reproduced and "does not reproduce" in blame.sentence


def test_an_agent_with_no_decision_gets_no_blame():
    blame = car.shapley(*agents.make_mistake_scenario([0, 1.0], bool))
    assert blame.mechanical == (0, 1, 2) and blame.values == (0, 0, 0) and not blame.partial


def test_outages_widen_the_intervals():
    trace, harness = agents.make_mistake_scenario([0.3, 0.3], lambda count: count == 2)

    def score_flakily(run):
        if "care" in agents.get_tool_names(run) and rng.random() < 0.3:
            raise ValueError("hiccup")
        return harness.outcome(run)

    rng = random.Random(0)
    blame = car.shapley(trace, replace(harness, outcome=score_flakily), players="all")
    low, high = blame.intervals[0]
    assert low < 0.455 < high and high - low > 0.3 and "inconclusive" in blame.notes[0]


@pytest.mark.parametrize("method", ["screening", "permutations"])
@pytest.mark.parametrize("players", ["all", "decisions"])
@pytest.mark.parametrize("max_calls", [0, 5, 150])
def test_a_small_budget_gives_a_partial_result(max_calls, players, method):
    agent = Agent(create_conjunctive_scenario(0.4, 0.4), 12)
    blame = estimate_agent_blame(agent, players=players, method=method, max_calls=max_calls)
    assert blame.partial and blame.calls_needed > 100 and blame.calls == agent.calls <= max_calls
    assert len(blame.values) == len(blame.intervals) == 12 and blame.sentence


@pytest.mark.parametrize("options", [{"players": "some"}, {"method": "magic"}, {"precision": 0}])
def test_bad_settings(options):
    with pytest.raises(InputError, match=next(iter(options))):
        estimate_agent_blame(Agent(create_conjunctive_scenario(0.5), 4), **options)


@pytest.mark.parametrize("name", DIVERGING_AGENTS)
def test_only_the_forks_of_a_diverging_agent_are_blamed(name):
    agent = DivergingAgent(*DIVERGING_AGENTS[name], length=6, seed=4)
    blame = car.shapley(agent.trace, agent.build_harness(), max_calls=1200)
    assert sorted(blame.blamed) == agent.forks and blame.label == "Shapley values"
    assert blame.values == pytest.approx(agent.compute_shapley_values(), abs=0.12)


def test_detours_do_not_turn_mechanical_steps_into_decisions():
    agent = DivergingAgent(SINGLE, Style(detour_rate=0.3), length=6, seed=4)
    blame = car.shapley(agent.trace, agent.build_harness())
    detours = [s.index for s in agent.trace.steps if s.calls and s.calls[0].name == "browse"]
    assert detours and list(blame.detours) == detours and not blame.is_doubtful
    assert {*blame.mechanical, *detours, *agent.forks} == set(range(len(agent.trace.steps)))


def test_freeform_commands_get_shares_in_time_order():
    agent = DivergingAgent(SINGLE, Style(is_freeform=True), length=6, seed=4)
    blame = car.shapley(agent.trace, agent.build_harness())
    assert blame.method == "drops" and blame.blamed == agent.forks
    assert "time order" in blame.sentence and "cannot be aligned" in blame.notes[-1]
    low, high = blame.intervals[agent.forks[0]]
    assert low <= 0.6 <= high and blame.calls == agent.calls


def test_a_second_job_reuses_the_aligned_rollouts(tmp_path):
    agent = DivergingAgent(SINGLE, Style(), length=5, seed=4)
    harness = agent.build_harness()
    first = car.shapley(agent.trace, harness, precision=0.1, workspace=tmp_path)
    second = car.shapley(agent.trace, harness, precision=0.1, workspace=tmp_path, max_calls=5000)
    assert first.calls > 0 and second.calls == 0 and second.values == first.values


@pytest.mark.parametrize("name", ["other tool", "simulated user"])
def test_a_recording_that_opens_with_detours_is_aligned(name):
    agent = DivergingAgent(*DIVERGING_AGENTS[name], length=10, seed=30_000)
    blame = car.shapley(agent.trace, agent.build_harness(), max_calls=2000)
    assert 0 in blame.detours and sorted(blame.blamed) == agent.forks
