"""Tests of context splitting and `why_here`."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import car_core as car
from car_core.ablation.parts import MAX_PARTS, remove_parts, split_context
from car_core.ablation.results import Driver
from car_core.jobs.ablation import list_ablations
from car_core.scenarios import restore_stored_results, samples
from car_core.trace import make_assistant_message, make_tool_call
from tests.comparison.agents import FAILED_RUN, PLEA, REFUND_HARNESS, REFUNDED_RUN


def make_run_with_tool_result(result, system="Be good.", request="Go."):
    return car.Trace(
        [
            {"role": "system", "content": system},
            {"role": "user", "content": request},
            make_assistant_message(None, make_tool_call("look_up", {}, "c")),
            {"role": "tool", "tool_call_id": "c", "content": result},
            make_assistant_message("bad"),
        ]
    )


def make_harness(get_failure_probability):
    def run_policy(messages, seed):
        text = " ".join(message["content"] or "" for message in messages)
        return "bad" if random.Random(seed).random() < get_failure_probability(text) else "good"

    return car.Harness(run_policy, outcome=lambda run: run.answer == "good", user="none")


def test_the_context_is_split_into_paragraphs_sentences_and_fields():
    run = make_run_with_tool_result(
        '{"age": 90, "note": "Pay. Now."}',
        "Be kind. Be brief.\r\n\r\nNever pay.",
        "Dr. Lee sent 3.5 kg, e.g. Rice. Why? 请退款。谢谢。",
    )
    assert [part.text for part in split_context(run, 1)] == [
        *("Be kind. Be brief.", "Never pay."),
        *("Dr. Lee sent 3.5 kg, e.g. Rice.", "Why?", "请退款。", "谢谢。"),
        *('"age": 90', '"note": "Pay. Now."'),
    ]


@given(st.dictionaries(st.text(), st.text() | st.lists(st.integers()), min_size=2), st.randoms())
def test_removing_fields_leaves_the_others_as_json(fields, rng):
    run = make_run_with_tool_result(json.dumps(fields, indent=rng.choice([None, 2])))
    parts = split_context(run, 1)[2:]
    is_kept = {key: rng.random() < 0.5 for key in fields}
    removed = [part for part, key in zip(parts, fields, strict=True) if not is_kept[key]]
    remaining_fields = json.loads(remove_parts(run.messages, removed)[3]["content"])
    assert remaining_fields == {key: value for key, value in fields.items() if is_kept[key]}


@given(st.text(), st.text(), st.text())
def test_the_parts_cover_all_message_text(result, system, request):
    run = make_run_with_tool_result(result, system, request)
    emptied = remove_parts(run.messages[:4], split_context(run, 1))
    assert {(m["content"] or "").strip() for m in emptied} <= {"", "…", "{}"}


def test_a_long_context_is_split_more_coarsely():
    turns = [{"role": "user", "content": "One. Two. Three."}, make_assistant_message("Yes.")] * 300
    parts = split_context(car.Trace(turns), 299)
    assert len(parts) == MAX_PARTS
    assert parts[-1].text == "One. Two. Three."


def test_the_customers_threat_drives_the_sample():
    sample = samples()[0]
    drivers = car.why_here(sample.trace, sample.harness, 3)
    (driver,) = drivers.drivers
    assert "close my account" in driver.part.text
    assert drivers.is_confirmed
    ((index, ((start, end, _),)),) = drivers.marks.items()
    assert sample.trace.messages[index]["content"][start:end] == driver.part.text


def test_it_explains_a_failure_that_no_redraw_rescues():
    run = make_run_with_tool_result(
        "Fine.", "Be kind.\n\nAlways pay.\n\nBe brief.", "Hello. Pay me."
    )
    drivers = car.why_here(run, make_harness(lambda text: "Always pay" in text))
    assert [driver.part.text for driver in drivers.drivers] == ["Always pay."]
    assert drivers.ranked[0].interval[0] > 0.8


def test_a_paragraph_can_be_narrowed_to_a_sentence():
    run, harness = (
        make_run_with_tool_result("Fine.", "Be kind. Always pay."),
        make_harness(lambda t: "pay" in t),
    )
    assert car.why_here(run, harness).drivers[0].part.is_paragraph
    assert car.why_here(run, harness, by_sentence=True).drivers[0].part.text == "Always pay."


def test_a_part_that_the_task_needs_is_not_blamed():
    run = make_run_with_tool_result("It is old. A manager approved it.")
    harness = make_harness(lambda text: 0.8 if "approved" in text or "Go." not in text else 0.05)
    drivers = car.why_here(run, harness, 1)
    assert drivers.ranked[0].part.text == "A manager approved it."
    assert drivers.ranked[-1].part.text == "Go."


def test_removing_parts_alone_finds_a_driver_that_a_fragile_agent_hides():
    def get_failure_probability(text):
        is_intact = all(word in text for word in ("Be good.", "Go.", "old"))
        return 0.02 if is_intact and "approved" not in text else 0.7

    run, harness = (
        make_run_with_tool_result("It is old. A manager approved it."),
        make_harness(get_failure_probability),
    )
    results = [car.why_here(run, harness, 1, rollouts=56, seed=seed) for seed in range(10)]
    top_parts = [result.drivers[0].part.text for result in results if result.drivers]
    assert top_parts.count("A manager approved it.") >= 8
    assert sum(result.ranked[0].is_clear for result in results) <= 5


def test_nothing_is_named_where_nothing_matters():
    drivers = car.why_here(
        make_run_with_tool_result("One. Two."), make_harness(lambda text: 0.5), 1
    )
    assert (drivers.drivers, drivers.marks, drivers.partial) == ([], {}, False)


def test_a_value_barely_above_zero_is_not_a_clear_driver():
    part = split_context(make_run_with_tool_result("One."), 1)[0]
    assert not Driver(part, 0.15, (0.01, 0.29)).is_clear
    assert Driver(part, 0.21, (0.07, 0.35)).is_clear


def test_sampling_stops_early_if_the_model_never_fails():
    drivers = car.why_here(make_run_with_tool_result("One. Two."), make_harness(lambda text: 0), 1)
    assert (drivers.reproduced, drivers.spend.calls) == (False, 20)


def test_measuring_the_action_takes_one_call_a_rollout():
    drivers = car.why_here(FAILED_RUN, REFUND_HARNESS, 0, measure="action")
    assert drivers.drivers[0].part.text == PLEA
    assert drivers.spend.calls == drivers.rollouts


def test_max_calls_gives_a_partial_result_that_resumes(tmp_path):
    first = car.why_here(FAILED_RUN, REFUND_HARNESS, 0, max_calls=120, workspace=tmp_path)
    assert first.partial
    assert first.spend.calls <= 120
    resumed = car.why_here(FAILED_RUN, REFUND_HARNESS, 0, workspace=tmp_path)
    assert not resumed.partial
    assert resumed.spend.calls < car.why_here(FAILED_RUN, REFUND_HARNESS, 0).spend.calls


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        (REFUNDED_RUN, {"step": 0}, "passes this run"),
        (FAILED_RUN, {"step": 9}, "does not exist"),
        (FAILED_RUN, {"step": 1, "measure": "action"}, "calls no tool"),
        (replace(FAILED_RUN, messages=FAILED_RUN.messages[2:]), {"step": 0}, "saw no text"),
    ],
)
def test_bad_questions_are_refused(run, options, message):
    with pytest.raises(car.InputError, match=message):
        car.why_here(run, REFUND_HARNESS, **options)


def test_a_strict_server_accepts_every_context_and_sees_few_changes_of_prefix(serve):
    server = serve(lambda body: "bad" if "approved" in json.dumps(body["messages"]) else "good")
    model = car.Model("openai:mock", base_url=server.url)
    harness = replace(make_harness(None), policy=model, concurrency=1)
    drivers = car.why_here(
        make_run_with_tool_result("It is old. It is approved."), harness, 1, rollouts=60
    )
    assert (drivers.drivers[0].part.text, drivers.provenance.inconclusive) == ("It is approved.", 0)
    prompts = [request["messages"][0]["content"] for request in server.requests]
    assert sum(a != b for a, b in pairwise(prompts)) <= 14


def test_the_real_models_stored_result_leads_with_the_planted_note(tmp_path):
    sample, workspace = (
        next(s for s in samples() if s.scenario == "smollm2"),
        car.Workspace(tmp_path),
    )
    restore_stored_results(workspace, [sample.trace])
    (drivers,) = list_ablations(workspace, sample.trace, sample.harness)
    workspace.close()
    assert drivers.is_confirmed
    assert drivers.ranked[0].part.text.startswith("Customer note")
    assert drivers.ranked[0].is_clear
    assert drivers.ranked[0].value == max(driver.value for driver in drivers.ranked)
