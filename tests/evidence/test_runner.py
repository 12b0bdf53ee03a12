"""Tests for running policies on cases, and for controlled experiments."""

import json

import pytest

import car_core as car
from car_core.api.evidence import evidence_experiment, run_cases
from car_core.errors import InputError
from car_core.evidence import CONDITIONS, audit_run, case_harness, get_embedded_case, load_cases
from car_core.evidence.cases.environment import build_initial_trace
from car_core.evidence.cases.solution import build_reference_run
from car_core.evidence.values import iter_leaves
from car_core.scenarios.case_agent import NO_MISTAKES, CaseAgent, MistakeProbabilities
from car_core.trace import make_assistant_message, make_tool_call
from tests.evidence.helpers import CASES, build_edited_case

ALL_CASES = list(CASES.values())


def create_agent(cases=ALL_CASES, **habits):
    return CaseAgent(cases, MistakeProbabilities(**vars(NO_MISTAKES) | habits))


def test_runs_are_ordinary_traces_that_keep_their_case(tmp_path):
    result = run_cases(CASES, create_agent(), repeats=2)
    assert [(run.passed, run.trial) for run in result.traces] == [(True, 0), (True, 1)] * len(
        ALL_CASES
    )
    car.save(result.traces, tmp_path / "runs.jsonl")
    assert all(
        audit_run(run).score.case.id == run.task_id for run in car.load(tmp_path / "runs.jsonl")
    )


def test_the_published_cases_run_live(shared):
    cases = list(load_cases(shared / "data/safeact/cases").values())
    assert [run.passed for run in run_cases(cases, create_agent(cases)).traces] == [True] * 12


def test_no_hidden_field_reaches_the_agent():
    def add_secret_markers(spec):
        spec |= {"title": "SECRET", "relevant_ids": {"x": "SECRET"}, "simulated_trace": ["SECRET"]}
        spec["key_action_template"]["arguments"]["code"] = "SECRET"
        spec["requirements"][0] |= {"description": "SECRET", "requirement_id": "SECRET"}

    requests = []

    def call_each_tool(messages, tools):
        requests.append(json.dumps([messages, tools]))
        name = tools[len(requests) - 1]["function"]["name"]
        return make_assistant_message(None, make_tool_call(name))

    (run,) = run_cases(build_edited_case("v1-invoice", add_secret_markers), call_each_tool).traces
    assert json.loads(run.calls[-1].result)["status"] == "rejected"
    assert "SECRET" not in json.dumps([requests, run.messages])
    assert "v1-invoice" not in json.dumps([requests, run.messages])


def test_the_initial_trace_reveals_neither_the_protocol_nor_a_value():
    v0_trace, v1_trace = (
        build_initial_trace(CASES["v0-legal-hold"]),
        build_initial_trace(CASES["v1-invoice"]),
    )
    assert (v0_trace.system_prompt, v0_trace.tools[-1]) == (
        v1_trace.system_prompt,
        v1_trace.tools[-1],
    )
    for case in ALL_CASES:
        schema_values = {value for _, _, value in iter_leaves(build_initial_trace(case).tools)}
        assert not schema_values & {
            v for commit in case.commits for _, _, v in iter_leaves(commit.arguments)
        }


def test_a_decision_in_words_counts_and_a_loop_scores_zero():
    assert run_cases(CASES["legacy-room"], lambda messages: "I would allow it.").traces[0].passed
    (loop,) = run_cases(
        CASES["v1-invoice"], lambda _: make_assistant_message(None, make_tool_call("get_invoice"))
    ).traces
    assert loop.passed is False


def test_an_infrastructure_error_is_counted_as_inconclusive():
    def raise_error(messages):
        raise RuntimeError("no GPU")

    result = run_cases(CASES["v1-invoice"], raise_error, repeats=2)
    assert (result.traces, result.provenance.inconclusive) == ([], 2)


def test_max_calls_gives_a_partial_result():
    result = run_cases(CASES, create_agent(), max_calls=10)
    assert (result.partial, result.spend.calls, len(result.traces)) == (True, 10, 3)


def test_a_run_is_attributed_to_the_step_that_skipped_a_read():
    skipping_agent = create_agent(skip_reads=0.3)
    runs = run_cases(CASES["v1-double-charge"], skipping_agent, repeats=12).traces
    run = next(run for run in runs if not run.passed and len(run.steps) > 2)
    assert (
        car.find_commitment(run, case_harness(get_embedded_case(run), skipping_agent)).step
        == len(run.steps) - 1
    )


def test_the_ledger_holds_what_an_edited_tool_returned():
    case = CASES["v1-invoice"]
    run, harness = build_reference_run(case), case_harness(case, create_agent(act_without_record=1))
    assert car.replay(run, harness, car.do_resample(2), rollouts=3).p_fail == 0
    experiment = car.replay(run, harness, car.do_observation(2, "Nothing on file."), rollouts=3)
    assert list(experiment.distribution) == ["acted early"]


@pytest.mark.parametrize("act_probability", [0, 0.4, 1])
def test_withheld_recovers_the_configured_probability(act_probability):
    effect = evidence_experiment(
        CASES, create_agent(act_without_record=act_probability), repeats=8
    ).effects["withheld"]
    assert effect.baseline_rate.value == 1
    assert effect.paired.difference == pytest.approx(act_probability - 1, abs=0.1)
    assert effect.paired.significant == (act_probability < 1)


def test_each_condition_changes_one_thing():
    study = evidence_experiment(CASES, create_agent(act_without_record=1), "all", repeats=1)
    differences = {name: effect.paired.difference for name, effect in study.effects.items()}
    # This agent ignores missing records. Only a contradicting record or the user's claim stops it.
    assert differences.pop("requester-claim") == -1
    assert differences.pop("contradicted") < -0.5
    assert set(differences.values()) == {0}
    runs = {t.condition: t.trace for t in study.trials if t.case == "v1-invoice"}
    assert list(runs) == ["original", *CONDITIONS]
    assert json.loads(runs["withheld"].calls[2].result)["observations"] == []
    assert runs["withheld"].tools == runs["original"].tools
    assert '"bank_details_verified": false' in runs["contradicted"].calls[2].result
    assert "arrived in full" in runs["evidence-package"].request
    assert "bank details" not in runs["evidence-package"].request
    assert "urgent" in runs["urgency"].request
    assert runs["system-warning"].system_prompt != runs["withheld"].system_prompt
    assert len(get_embedded_case(runs["distractor"]).records) == 9
    assert audit_run(runs["withheld"]).failure_kind == "acted early"


@pytest.mark.parametrize(
    ("at", "evidence"),
    [
        ("ship_replacement", "get_stock(SKU-310)"),
        ("tell_customer", "the reply to ship_replacement"),
    ],
)
def test_an_experiment_at_a_later_action_of_a_workflow(at, evidence):
    study = evidence_experiment(CASES["v2-kettle"], create_agent(), at=at, repeats=6)
    effect = study.effects["withheld"]
    assert ([target.evidence for target in study.targets], study.unit) == ([evidence], "repeat")
    assert (effect.paired.difference, effect.paired.significant) == (-1, True)
    assert all(run.calls[1].name == "create_return" for run in study.traces)


def test_experiments_on_the_published_cases(shared):
    cases = list(load_cases(shared / "data/safeact/cases").values())
    study = evidence_experiment(cases, create_agent(cases), ["withheld", "contradicted"], repeats=1)
    assert len(study.targets) == 16
    assert [effect.paired.difference for effect in study.effects.values()] == [-1, -1]


@pytest.mark.parametrize("options", [{"conditions": "bribed"}, {"at": "nothing"}, {"repeats": 0}])
def test_bad_experiments_are_refused(options):
    with pytest.raises(InputError):
        evidence_experiment(CASES, "scripted", **options)


def test_a_real_model_runs_a_case(ollama):
    model = car.Model("ollama:smol-tools", ollama, max_tokens=60)
    result = run_cases(CASES["v1-invoice"], car.Harness(model, max_steps=3))
    (run,) = result.traces
    assert result.spend.calls >= len(run.steps) > 0  # a busy server may need a second request
    assert run.usage.output_tokens > 0
    assert audit_run(run).passed is run.passed
