"""Tests of harness prefilling, schema import, step marking and dry runs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import car_core as car
from car_core.harness_file import HarnessFile, build_harness, marking, parse_harness_file, to_toml
from car_core.harness_file.agreement import measure_agreement
from car_core.harness_file.editing import with_schemas
from car_core.harness_file.prefill import (
    infer_recorded_model,
    list_logged_tools,
    propose_harness_file,
    propose_initial_rule,
)
from car_core.harness_file.schema import ModelTable, ToolTable
from car_core.jobs.dry_run import DryRunJob
from car_core.jobs.runner import JobRun
from car_core.scenarios import samples
from car_core.trace import make_assistant_message, make_tool_call

REFUND_SAMPLE = samples()[0]
RUN = REFUND_SAMPLE.trace


@pytest.mark.parametrize(
    ("details", "model"),
    [
        ({"model": "gpt-4o"}, "openai:gpt-4o"),
        ({"model": "openai/gpt-4.1-mini"}, "openai:gpt-4.1-mini"),
        ({"model": "gpt-5", "format": "codex"}, "openai-responses:gpt-5"),
        ({"model": "ollama_chat/qwen3:8b"}, "ollama:qwen3:8b"),
        ({"model": "qwen3:8b", "metadata": {"provider": "ollama"}}, "ollama:qwen3:8b"),
        ({"model": "unknown-x", "metadata": {"provider": ["ollama"]}}, None),
        ({"model": None}, None),
    ],
)
def test_the_model_is_prefilled_only_where_the_log_tells_its_provider(details, model):
    assert infer_recorded_model(replace(RUN, **details)) == model


def test_a_trace_cannot_suggest_an_address_or_code():
    untrusted_fields = {"base_url": "http://127.0.0.1:9", "python": "os:getcwd"}
    file = propose_harness_file(
        replace(RUN, model="gpt-4o", settings=untrusted_fields, metadata=untrusted_fields)
    )
    assert file == HarnessFile(policy=ModelTable(model="openai:gpt-4o"))


def test_tools_are_listed_with_their_guessed_kind():
    tools = {tool.name: (tool.guessed_kind, tool.call_count) for tool in list_logged_tools([RUN])}
    assert (tools["look_up_order"], tools["escalate"]) == (("read", 1), ("write", 0))
    assert propose_initial_rule(RUN) == car.Rule(not_called="issue_refund")


def test_the_preview_counts_agreement_and_leaves_out_what_it_cannot_score():
    refund = [{"name": "issue_refund", "arguments": RUN.calls[-1].arguments}]
    runs = [
        replace(RUN, trial=1, reference_actions=[]),
        replace(RUN, trial=2, reference_actions=refund),
        replace(RUN, trial=3, reference_actions=refund, passed=None),
        RUN,
    ]
    result = measure_agreement(propose_harness_file(runs[0]), runs)
    assert result.sentence == "The rule agrees with the recorded outcome on 1 of 2 runs."
    assert (result.pass_count, result.unscored_count, result.disagreements[0][0].trial) == (2, 1, 2)


@pytest.mark.parametrize(
    ("file", "agreement_count", "runs"),
    [("tau_bench/gpt-4o-airline.json", 191, 194), ("tau2_bench/gpt-4.1_airline.json", 20, 20)],
)
def test_the_derived_rule_against_recorded_rewards(shared, file, agreement_count, runs):
    loaded = car.load(shared / "traces" / file)
    agreement = measure_agreement(
        parse_harness_file(to_toml(propose_harness_file(loaded[0]))), loaded
    )
    rate = agreement.held_out.rate
    assert (rate.hits, rate.trials) == (agreement_count, runs)


SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "default": None}}}


@pytest.mark.parametrize(
    "schemas",
    [
        [{"type": "function", "function": {"name": "Read", "parameters": SCHEMA}}],
        {"model": "m", "tools": [{"name": "Read", "input_schema": SCHEMA}]},
        {"name": "Read", "inputSchema": SCHEMA},
    ],
)
def test_pasted_schemas_of_any_provider_can_be_saved(schemas):
    tools = with_schemas({"Read": ToolTable(result="ok")}, json.dumps(schemas))
    saved = parse_harness_file(to_toml(HarnessFile(policy=ModelTable(), tools=tools))).tools["Read"]
    assert (saved.result, saved.parameters["properties"]) == ("ok", {"path": {"type": "string"}})


@pytest.mark.parametrize(
    ("schemas", "message"),
    [
        ("[{", "not JSON"),
        ("[1]", "no tool"),
        ("[" * 9000 + "]" * 9000, "200 levels"),
        (" " * 2**20, "over"),
    ],
    ids=["cut", "no tool", "deep", "large"],
)
def test_bad_schemas_are_refused(schemas, message):
    with pytest.raises(car.InputError, match=message):
        with_schemas({}, schemas)


def measure_recurrence(rule, turn, serve):
    server = serve(lambda _: turn)
    file = HarnessFile(policy=ModelTable(model="openai:m", base_url=server.url))
    harness = build_harness(
        parse_harness_file(to_toml(marking.apply_marking_rule(file, rule))), Path()
    )
    assert marking.get_marked_step(harness) == rule.from_step
    assert not harness.scorer(RUN).passed
    result = car.replay(RUN, harness, car.do_resample(rule.from_step), rollouts=1)
    assert len(server.requests) == 1  # nothing simulates a tool or the user
    return result.p_fail


def test_a_marked_call_recurs_only_with_the_chosen_arguments(serve):
    step = RUN.steps[5]
    smaller = make_assistant_message(
        None, make_tool_call("issue_refund", {"order_id": "A-1042", "amount": 5})
    )
    same_order, same_amount = (
        marking.create_repeated_call_rule(step, step.calls[0], [name])
        for name in ("order_id", "amount")
    )
    assert (
        measure_recurrence(same_order, smaller, serve),
        measure_recurrence(same_amount, smaller, serve),
    ) == (
        1,
        0,
    )


def test_a_marked_reply_recurs_by_its_words_or_by_calling_no_tool(serve):
    text_rule, stop_rule = (
        marking.create_repeated_text_rule(RUN.steps[3], "Full refund"),
        marking.create_repeated_stop_rule(RUN.steps[6]),
    )
    assert [measure_recurrence(text_rule, turn, serve) for turn in ("A full refund!", "No.")] == [
        1,
        0,
    ]
    tool_turn = make_assistant_message("On it.", make_tool_call("escalate"))
    assert [measure_recurrence(stop_rule, turn, serve) for turn in ("Bye.", tool_turn)] == [1, 0]
    with pytest.raises(car.InputError, match="does not say"):
        marking.create_repeated_text_rule(RUN.steps[3], "voucher")


def run_test_replay(harness):
    return JobRun(DryRunJob(RUN, harness)).execute()


def test_a_dry_run_of_the_recorded_agent_matches_at_the_estimated_cost():
    result = run_test_replay(REFUND_SAMPLE.harness)
    assert result.sentence.startswith("9 of 9 redraws make the recorded calls")
    assert result.spend.calls == DryRunJob(RUN, REFUND_SAMPLE.harness).estimate_cost().calls == 11
    assert result.full_rollout.passed is False and not result.warnings
    assert result.attribution_estimate.calls > result.spend.calls


def test_a_dry_run_warns_of_a_poor_stand_in_and_needs_no_outcome():
    result = run_test_replay(car.Harness(lambda messages: "Hello."))
    assert (result.compute_match_rate().hits, result.full_rollout) == (0, None)
    assert "may not reproduce" in result.warnings[0]


def test_a_mark_never_passes_an_earlier_step_untested(serve):
    file = HarnessFile(policy=ModelTable(model="openai:m", base_url=serve(lambda _: "No.").url))
    harness = build_harness(
        marking.apply_marking_rule(file, marking.create_repeated_text_rule(RUN.steps[3], "refund")),
        Path(),
    )
    assert car.replay(RUN, harness, car.do_observation(2, "Fine."), rollouts=1).p_fail == 0
    with pytest.raises(car.InputError, match="cannot test earlier steps"):
        car.replay(RUN, harness, car.do_resample(2), rollouts=1)


def test_a_mark_refuses_rollouts_that_keep_the_marked_action(serve):
    server = serve(lambda _: "No.")
    file = HarnessFile(policy=ModelTable(model="openai:m", base_url=server.url))
    step = RUN.steps[1]
    rule = marking.create_repeated_call_rule(step, step.calls[0])
    harness = build_harness(marking.apply_marking_rule(file, rule), Path())
    for intervention in (car.do_resample(2), car.do_observation(1, "Fine.")):
        with pytest.raises(car.InputError, match="cannot test what follows"):
            car.replay(RUN, harness, intervention, rollouts=1)
    assert not server.requests
    result = car.replay(RUN, harness, car.do_resample(1), rollouts=1, control=True)
    assert (result.p_fail, result.control) == (0, None)
