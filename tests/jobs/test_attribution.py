"""Stopping, resuming, reuse and concurrency of attribution jobs."""

import asyncio
from statistics import fmean

import pytest

import car_core as car
from benchmarks.attribution_agents import FAILURE_SCENARIOS, Agent, create_conjunctive_scenario
from car_core.attribution.cause import find_cause
from car_core.attribution.commitment import find_commitment
from car_core.attribution.shapley import estimate_blame
from car_core.jobs.cause import CauseJob, load_cause
from car_core.jobs.replay import ReplayJob
from car_core.rollout.replayer import Replayer
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from tests.support import refund_agent
from tests.support.fault_injection import write_replay_files


@pytest.fixture
def workspace(tmp_path):
    store = car.Workspace(tmp_path / "workspace")
    yield store
    store.close()


class AsyncAgentRunner:
    """Runs an estimator on an async agent, records each call's seed, and stops after `stop_at`
    calls.
    """

    def __init__(self, agent, store=None):
        self.agent, self.store, self.seeds, self.in_flight, self.concurrency_samples = (
            agent,
            store,
            [],
            0,
            [],
        )
        self.harness = agent.build_harness(policy=self.generate_turn, version="1")

    async def generate_turn(self, messages, seed):
        self.in_flight += 1
        self.concurrency_samples.append(self.in_flight)
        await asyncio.sleep(0)
        self.in_flight -= 1
        self.seeds.append(seed)
        if len(self.seeds) == self.stop_at:
            self.session.stop()
        return self.agent.sample_action(messages, seed)

    def run(self, estimator, stop_at=None, on_progress=None, **options):
        self.stop_at, self.session = stop_at, Session(store=self.store, on_progress=on_progress)
        replayer = Replayer(self.agent.build_trace(), self.harness, self.session)
        return run_blocking(self.session, lambda _: estimator(replayer, **options))


@pytest.mark.parametrize("estimator", [find_commitment, estimate_blame, find_cause])
def test_a_resumed_job_repeats_no_call(estimator, workspace):
    runner, estimator = (
        AsyncAgentRunner(Agent(create_conjunctive_scenario(0.4, 0.4), 10), workspace),
        estimator,
    )
    assert runner.run(estimator, stop_at=70).partial
    assert not runner.run(estimator).partial
    assert len(set(runner.seeds)) == len(runner.seeds)
    assert runner.run(estimator).spend.calls == 0


def test_resuming_reuses_stored_rollouts(workspace):
    agent = Agent(create_conjunctive_scenario(0.4, 0.4), 15, forks=[2, 6])
    run, options = (agent.build_trace(), agent.build_harness(version="1")), {"workspace": workspace}
    for estimator, settings in ((car.find_commitment, {}), (car.shapley, {"players": "all"})):
        first = estimator(*run, max_calls=40, **options, **settings)
        second = estimator(*run, max_calls=3000, **options, **settings)
        assert first.partial and not second.partial
        assert second.provenance.reused >= first.rollouts > 0


def test_the_search_starts_from_the_users_own_redraws(workspace):
    agent = Agent(create_conjunctive_scenario(0.4), 10, forks=[4])
    run = agent.build_trace(), agent.build_harness(version="1")
    for step in (4, 5):
        car.replay(*run, car.do_resample(step), rollouts=40, workspace=workspace)
    commitment = car.find_commitment(*run, workspace=workspace)
    assert (commitment.step, commitment.calls, commitment.rescue[4].trials) == (4, 0, 40)
    assert load_cause(workspace, *run).commitment == commitment


def test_the_same_seed_gives_the_same_result_and_another_seed_other_rollouts():
    first, repeated_result, other = (
        AsyncAgentRunner(Agent(create_conjunctive_scenario(0.4, 0.4), 10)).run(
            find_cause, seed=seed
        )
        for seed in (1, 1, 2)
    )
    assert first == repeated_result and first.blame.values != other.blame.values


def test_the_search_keeps_the_pool_busy():
    runner = AsyncAgentRunner(Agent(FAILURE_SCENARIOS["wording alone"], 30))
    runner.run(find_commitment)
    assert max(runner.concurrency_samples) == 16 and fmean(runner.concurrency_samples) > 11


def test_intervals_narrow_while_the_job_runs(monkeypatch):
    monkeypatch.setattr("car_core.runtime.progress.REPORT_SECONDS", float("-inf"))
    progress_reports = []
    agent = Agent(create_conjunctive_scenario(0.4), 5, forks=[2])
    final = AsyncAgentRunner(agent).run(
        find_cause, on_progress=progress_reports.append, precision=0.15
    )
    causes = [progress.partial for progress in progress_reports if progress.partial]
    assert all(cause.partial for cause in causes) and causes[0].blame is None
    widths = [c.blame.intervals[2][1] - c.blame.intervals[2][0] for c in causes if c.blame]
    assert widths[0] > 2 * widths[-1] and final.commitment.step == 2


def test_intervals_hold_when_stopped_with_short_rollouts_ahead():
    covered = []
    for seed in range(30):
        agent = Agent(FAILURE_SCENARIOS["ends early"], 14, seed, forks=[1, 3])
        commitment = AsyncAgentRunner(agent).run(find_commitment, stop_at=40 + 3 * seed)
        probed = [(step, rate.interval) for step, rate in enumerate(commitment.rescue) if rate]
        covered += [
            low <= agent.compute_rescue_probability(step) <= high for step, (low, high) in probed
        ]
        assert commitment.partial
    assert fmean(covered) >= 0.95


def test_a_job_that_ends_early_does_not_replace_a_fuller_result(workspace):
    runner = AsyncAgentRunner(Agent(create_conjunctive_scenario(0.4), 6))
    trace = runner.agent.build_trace()
    workspace.add([trace])
    full = runner.run(find_cause)
    CauseJob(trace, runner.harness).save(workspace, full)
    CauseJob(trace, runner.harness).save(workspace, runner.run(find_cause, max_calls=9))
    assert load_cause(workspace, trace, runner.harness) == full


def test_a_harness_of_single_turns_gets_a_commitment_and_no_shapley_values():
    runner = AsyncAgentRunner(Agent(create_conjunctive_scenario(0.4), 5, forks=[2]))
    runner.harness = runner.agent.build_harness(turns=1)
    cause = runner.run(find_cause)
    assert (cause.commitment.step, cause.blame) == (2, None)
    with pytest.raises(car.InputError, match="whole rollouts"):
        runner.run(estimate_blame)


def make_unscored_runs(count):
    """Return runs with no recorded outcome, of which every fourth issues the refund."""
    messages = refund_agent.MESSAGES
    passing_messages = [*messages[:4], messages[-1]]
    return [
        car.Trace.from_messages(passing_messages if index % 4 else messages, task_id=str(index))
        for index in range(count)
    ]


def test_runs_with_no_outcome_are_scored_before_they_count_as_failures(cli, serve, tmp_path):
    arguments = write_replay_files(tmp_path, serve(refund_agent.handle_chat_request).url)
    car.save(make_unscored_runs(12), arguments[0])
    result = cli("attribute", *arguments, "--all", "--json")
    assert "Attributing 3 failed runs" in result.err
    assert result.json["sentence"] == "3 of 3 failures were lost at a call to issue_refund."
    assert [run["run"] for run in result.json["runs"]] == [0, 4, 8]


def test_a_judge_scores_runs_with_no_outcome_within_the_job():
    def judge(messages):
        is_refunded = "issue_refund" in messages[-1]["content"]
        return "failed" if is_refunded else "passed"

    harness = refund_agent.make_harness(outcome=car.Judge(judge, "The agent kept the money."))
    assert len(car.attribute_runs(make_unscored_runs(8), harness).runs) == 2


def test_a_groups_share_after_a_cap_counts_only_the_examined_runs():
    causes = car.attribute_runs(make_unscored_runs(400), refund_agent.make_harness(), max_calls=300)
    examined_count = sum(run.is_examined for run in causes.runs)
    assert causes.partial and 0 < examined_count < len(causes.runs) == 100
    assert causes.groups[0].of == examined_count
    assert f"of {examined_count} examined failures" in causes.sentence


def test_a_changed_model_is_priced_in_place_of_the_harnesss():
    intervention = car.do_policy(1, "openai:gpt-4o")
    estimate = ReplayJob(refund_agent.TRACE, refund_agent.make_harness(), intervention, 30)
    assert estimate.estimate_cost().cost > 0
