"""Tests of storing and reusing runs and rollouts in a workspace."""

import threading
from dataclasses import replace
from functools import partial
from types import ModuleType

import pytest

import car_core as car
from car_core.jobs.manager import JobManager
from car_core.jobs.replay import ReplayJob, load_experiments
from car_core.trace import Usage
from tests.support.refund_agent import (
    MESSAGES,
    TRACE,
    handle_chat_request,
    make_harness,
    make_model,
    make_user_message,
    policy,
)


def replay_in_workspace(agent, home, **options):
    return car.replay(TRACE, agent, car.do_resample(1), workspace=home, **options)


def test_more_rollouts_add_to_those_stored(serve, home):
    agent = make_harness(policy=make_model(server := serve(handle_chat_request)))
    first, extended = (
        replay_in_workspace(agent, home, rollouts=10),
        replay_in_workspace(agent, home, rollouts=20),
    )
    assert [r.messages for r in extended.rollouts[:10]] == [r.messages for r in first.rollouts]
    assert extended.provenance.reused == 10
    assert len(server.requests) == sum(rollout.calls for rollout in extended.rollouts)
    assert len({request["seed"] for request in server.requests}) == len(server.requests)


def test_a_new_outcome_rescores_stored_rollouts_without_model_calls(serve, home):
    policy_model = make_model(serve(handle_chat_request))
    before = replay_in_workspace(make_harness(policy=policy_model), home)
    after = replay_in_workspace(
        make_harness(policy=policy_model, outcome=car.Rules([car.Rule("issue_refund")])), home
    )
    assert after.calls == 0
    assert [r.passed for r in after.rollouts] == [not r.passed for r in before.rollouts]


def test_nothing_is_reused_for_another_model_setting_or_function(serve, home):
    server = serve(handle_chat_request)
    agents = [
        make_harness(policy=make_model(server)),
        make_harness(policy=make_model(server, temperature=1)),
        make_harness(policy=make_model(server), system_prompt="Be brief."),
        *(make_harness(policy=lambda messages, text=text: text) for text in ("a", "b")),
    ]
    assert [replay_in_workspace(agent, home).provenance.reused for agent in agents] == [0] * 5


def test_a_budget_gives_a_partial_result_that_a_rerun_completes(serve, home):
    agent = make_harness(policy=make_model(server := serve(handle_chat_request)))
    partial = replay_in_workspace(agent, home, max_calls=17)
    assert len(server.requests) == 17
    assert partial.partial and partial.calls_needed > 0
    completed = replay_in_workspace(agent, home)
    assert not completed.partial
    assert len(server.requests) == sum(rollout.calls for rollout in completed.rollouts)


def test_the_store_holds_no_copy_of_the_prefix(home):
    trace = car.Trace.from_messages([MESSAGES[0], make_user_message("x" * 100_000), *MESSAGES[2:]])
    workspace = car.Workspace(home)
    car.replay(trace, make_harness(), car.do_resample(1), rollouts=50, workspace=workspace)
    assert 0 < len(workspace.dump([trace.id])) < 100_000


def test_results_persist_after_reopening_and_are_deleted_with_their_run(home):
    workspace, agent = car.Workspace(home), make_harness()
    assert workspace.add([TRACE]) == [TRACE.id] and workspace.add([TRACE]) == []
    experiment = replay_in_workspace(agent, workspace, control=True)
    workspace.close()

    workspace = car.Workspace(home)
    assert workspace.load_trace(TRACE.id) == TRACE
    assert [saved.value for saved in load_experiments(workspace, TRACE, agent)] == [experiment]
    workspace.delete([TRACE.id])
    assert (workspace.list_runs(), workspace.dump([TRACE.id])) == ([], b"")


def test_a_stopped_job_keeps_its_finished_rollouts(serve):
    stalled, release = threading.Event(), threading.Event()

    def handle_request(body):
        if len(server.requests) > 5:
            stalled.set()
            release.wait(60)
        return policy(body["messages"], 0)

    server = serve(handle_request)
    agent = make_harness(policy=make_model(server), concurrency=1)
    job = JobManager().start(ReplayJob(TRACE, agent, car.do_resample(2), 50))
    assert stalled.wait(60)
    job.stop()
    assert job.wait(60) and job.error is None
    release.set()
    assert job.result.partial and job.result.arm.failure.trials == 5


def test_files_that_share_a_run_each_keep_it(home):
    def make_traces(source, *requests):
        return [
            car.Trace.from_messages([make_user_message(text)], source=source) for text in requests
        ]

    workspace = car.Workspace(home)
    workspace.add(make_traces("a", "x"))
    workspace.add(all_traces := make_traces("a", "x", "x", "y"))
    workspace.add(make_traces("a", "y"))
    workspace.add(make_traces("b", "x", "z"))
    assert len(workspace.list_runs()) == 3
    assert [(f.source, len(f.run_ids)) for f in workspace.list_files()] == [("a", 3), ("b", 2)]
    assert workspace.load_trace(all_traces[0].id).siblings() == all_traces


def test_a_functions_rollouts_are_reused_until_its_prompt_changes(home):
    prompt, prompts = "a", []

    def return_prompt(messages):
        prompts.append(prompt)
        return prompt

    agent = make_harness(policy=return_prompt)
    assert [replay_in_workspace(agent, home).calls for _ in range(2)] == [30, 0]
    prompt = "b"
    assert replay_in_workspace(agent, home).calls == 30


NOTEBOOK = """
LIMIT, BANNED, calls, log = 100, ["a"], 0, []
config.SIZE = 1

class Helper:
    LONGEST = 5
    def say(self, word="no"):
        return word[: self.LONGEST]

def agent(helper, messages):
    global calls
    calls += 1
    log.append(messages)
    return " ".join(f"{LIMIT} {config.SIZE} {helper.say()} {word}" for word in BANNED)
"""


@pytest.mark.parametrize(
    "edit, is_reused",
    [
        ("calls = 0; log.clear()", True),
        ("config.UNUSED = 2", True),
        ("LIMIT = 200", False),
        ("BANNED.append('b')", False),
        ("config.SIZE = 2", False),
        ("Helper.LONGEST = 1", False),
        ("Helper.say.__defaults__ = ('yes',)", False),
    ],
)
def test_notebook_edits_change_the_fingerprint_but_accumulators_do_not(home, edit, is_reused):
    namespace = {"__name__": "__main__", "config": ModuleType("config")}
    exec(NOTEBOOK, namespace)
    agent = make_harness(policy=partial(namespace["agent"], namespace["Helper"]()))
    assert [replay_in_workspace(agent, home).calls for _ in range(2)] == [30, 0]
    exec(edit, namespace)
    assert replay_in_workspace(agent, home).calls == (0 if is_reused else 30)


def test_a_runs_own_file_corrects_its_details_and_another_only_adds(home):
    def make_schemas(description):
        return [{"type": "function", "function": {"name": "f", "description": description}}]

    first = replace(
        TRACE, source="a", tools=make_schemas(""), tools_inferred=True, notes=("Inferred.",)
    )
    second_connection, workspace = car.Workspace(home), car.Workspace(home)
    workspace.add([replace(first, label="old", metadata={"team": "x"})])
    assert (
        second_connection.list_runs()[0].label
        == second_connection.load_trace(TRACE.id).label
        == "old"
    )

    other = replace(TRACE, source="b", label="b", score=0.2, tools=make_schemas("Real."))
    assert workspace.add([other]) == workspace.add([replace(first, label="new")]) == []
    assert [run.label for run in second_connection.list_runs()] == ["new"]
    expected = replace(other, source="a", label="new", metadata={"team": "x"})
    assert second_connection.load_trace(TRACE.id) == expected


def test_a_deleted_run_is_not_left_in_the_workspaces_files(home):
    private = car.Trace.from_messages(
        [MESSAGES[0], make_user_message("Card 4000-1234"), *MESSAGES[2:]]
    )
    workspace = car.Workspace(home)
    workspace.add([TRACE, private])

    def read_workspace_bytes():
        return b"".join(path.read_bytes() for path in workspace.directory.iterdir())

    assert b"4000-1234" in read_workspace_bytes()
    workspace.delete([private.id])
    assert b"4000-1234" not in read_workspace_bytes()


def test_identical_conversations_keep_their_per_file_metadata(home):
    def make_trace(source, tag, cost):
        return replace(TRACE, source=source, metadata={"tag": tag}, usage=Usage(9, 1, 0, cost))

    workspace = car.Workspace(home)
    workspace.add([make_trace("a", "old", 1.0), make_trace("a", "typo", 2.0)])
    workspace.add(other := [replace(TRACE, source="b")])
    workspace.add(corrected := [make_trace("a", "old", 1.0), make_trace("a", "new", 2.0)])
    assert len(workspace.list_runs()) == 1
    assert [workspace.load_file_runs(file.number) for file in workspace.list_files()] == [
        other,
        corrected,
    ]
