import itertools
from contextlib import closing
from dataclasses import replace

import pytest

import car_core as car
from car_core.beliefs import Beliefs
from car_core.debate import Panel, Question
from car_core.debate.scoring import LabelledRun
from car_core.errors import CarError, InputError
from car_core.jobs.beliefs import (
    ProposeCandidatesJob,
    ReplayBeliefsBatchJob,
    ReplayBeliefsJob,
    ScoreBeliefsJob,
)
from car_core.jobs.beliefs_results import load_beliefs, load_question
from car_core.jobs.debate import (
    DEBATES,
    QUESTIONS_OWNER,
    DebateQuestionJob,
    load_checks,
    load_debates,
)
from car_core.jobs.debate_batch import ScoreDebateJob, list_batches
from car_core.jobs.runner import JobRun
from car_core.models import ModelResponse
from car_core.scenarios.debaters import get_sample_run
from car_core.trace import extract_json_object, make_assistant_message
from tests.beliefs.helpers import build_trace
from tests.beliefs.test_replay_channel import RUN
from tests.support.server import RawResponse


@pytest.fixture
def workspace(tmp_path):
    with closing(car.Workspace(tmp_path)) as opened_workspace:
        yield opened_workspace


def build_failing_handler(success_count, reply):
    """Return a handler that rejects the API key after `success_count` replies."""
    request_counter = itertools.count()
    return lambda body: (
        reply
        if next(request_counter) < success_count
        else RawResponse(401, {"error": {"message": "Incorrect API key"}})
    )


def build_harness(policy):
    return car.Harness(policy, outcome=lambda run: run.answer == "red", concurrency=1)


def test_the_replay_channel_stores_its_partial_result_after_a_provider_error(serve, workspace):
    harness = build_harness(car.Model("openai:m", serve(build_failing_handler(5, "red")).url))
    with pytest.raises(CarError) as raised:
        car.track_beliefs(RUN, harness, workspace=workspace)
    assert isinstance(raised.value.partial, Beliefs)
    assert raised.value.partial.partial
    assert load_beliefs(workspace, RUN, harness) == [raised.value.partial]


def test_scoring_stores_its_partial_result_after_a_provider_error(workspace):
    trace, call_counter = build_trace("red", "green", "blue"), itertools.count()

    def evaluate_state(messages):
        if next(call_counter) >= 2:
            raise car.ProviderError("The key was revoked.")
        return ModelResponse(make_assistant_message("A"), top_logprobs=[("A", -0.1), ("B", -2.4)])

    with pytest.raises(CarError) as raised:
        car.track_beliefs(
            trace,
            model=evaluate_state,
            channel="direct",
            candidates=["x", "y"],
            workspace=workspace,
        )
    assert raised.value.partial.scored == 1
    assert load_beliefs(workspace, trace) == [raised.value.partial]


def test_a_batch_stores_its_finished_debates_after_a_provider_error(serve, workspace):
    model = car.Model("openai:m", serve(build_failing_handler(2, "Answer: yes")).url)
    with pytest.raises(CarError):
        # A low call limit makes the debates sequential.
        car.debate_questions(["Is A?", "Is B?"], [model, model], max_calls=7, workspace=workspace)
    assert [(listing.finished, listing.questions) for listing in list_batches(workspace)] == [
        (1, 2)
    ]


def test_an_unfinished_debate_does_not_replace_a_finished_one(workspace):
    panel = Panel.from_models([lambda messages: "Answer: yes"] * 2)
    job = DebateQuestionJob(panel, Question("Is A?"))
    debate = JobRun(job, workspace=workspace).execute()
    unfinished_debate = replace(debate, turns=debate.turns[:1])
    job.save(workspace, unfinished_debate)
    DEBATES.save(workspace, QUESTIONS_OWNER, "another job's key", unfinished_debate)
    assert job.load(workspace) == debate
    assert load_debates(workspace, None) == [debate]


def test_a_capped_claim_check_does_not_hide_a_finished_one(workspace):
    trace = get_sample_run()
    check = car.check_claim(trace, None, 1, workspace=workspace)
    assert car.check_claim(trace, None, 1, seed=1, max_calls=20, workspace=workspace).partial
    assert load_checks(workspace, trace, None)[1].sentence == check.sentence


def test_a_scoreboard_and_a_proposal_survive_a_restart(tmp_path):
    panel = Panel.from_models([lambda messages: "Step: 1"] * 2)
    scoring_job = ScoreDebateJob(panel, [LabelledRun(get_sample_run(), 1)])
    proposal_job = ProposeCandidatesJob(RUN, lambda messages: 'Here: {"answers": ["a", "b"]}.')
    with closing(car.Workspace(tmp_path)) as workspace:
        scoreboard = JobRun(scoring_job, workspace=workspace).execute()
        proposal = JobRun(proposal_job, workspace=workspace).execute()
    with closing(car.Workspace(tmp_path)) as workspace:
        assert scoreboard.debate.step.value == 1
        assert scoring_job.load(workspace).scores == scoreboard.scores
        assert proposal_job.load(workspace) == proposal
        assert load_question(workspace, RUN) is None


def test_an_invalid_run_keeps_the_earlier_results_of_a_batch(workspace):
    job = ReplayBeliefsJob(RUN, build_harness(lambda messages: "red"), rollouts=3)
    batch = ReplayBeliefsBatchJob([job, replace(job, rollouts=0, seed=1)])
    with pytest.raises(InputError, match="rollouts must be"):
        JobRun(batch, workspace=workspace).execute()
    assert not job.load(workspace).partial


def test_every_scoring_input_is_part_of_the_key():
    question = car.propose_candidates(RUN, lambda messages: '{"answers": ["a", "b"]}')
    job = ScoreBeliefsJob(car.Model("openai:m"), [(RUN, question)], ["direct"])
    changes = [
        {},
        {"model": car.Model("openai:m", "http://127.0.0.1:1")},
        {"questions": [(RUN, replace(question, gold="a"))]},
        {"channel_names": None},
        {"state_limit": 500},
        {"allow_leaks": True},
    ]
    assert len({replace(job, **change).key for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [('```json\n{"a": {"b": 1}}\n```', {"a": {"b": 1}}), ("none", {}), ("} {", {}), ("{a}", {})],
)
def test_extract_json_object(reply, expected):
    assert extract_json_object(reply) == expected
