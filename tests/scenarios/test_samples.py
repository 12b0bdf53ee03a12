"""Tests for the sample runs: regeneration, lookup and expected attribution results."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import car_core as car
from car_core.jobs.cause import load_cause
from car_core.jobs.replay import load_experiments
from car_core.paths import SAMPLES_DIRECTORY
from car_core.scenarios import find_sample, refund, restore_stored_results, samples, smollm2
from car_core.scenarios.recording import run_trials


def get_first_sample(scenario):
    return next(sample for sample in samples() if sample.scenario == scenario)


def test_the_command_regenerates_the_scripted_files(cli, tmp_path):
    result = cli("samples", "--regenerate", tmp_path / "again")
    assert result.code == 0 and "Left out smollm2" in result.err
    generated_files = {
        p.relative_to(tmp_path / "again"): p for p in (tmp_path / "again").rglob("*.json*")
    }
    bundled_paths = {
        s.path.relative_to(SAMPLES_DIRECTORY) for s in samples() if s.scenario != "smollm2"
    }
    assert set(generated_files) == {*bundled_paths, Path("questions.json")}
    for name, path in generated_files.items():
        assert (
            path.read_bytes().splitlines() == (SAMPLES_DIRECTORY / name).read_bytes().splitlines()
        ), name


def test_the_command_lists_the_samples_and_refuses_an_unknown_one(cli):
    first = cli("samples", "--json").json["samples"][0]
    assert (first["name"], first["runs"], first["failed_runs"]) == ("refund", 36, 12)
    for name in ("refnud", "scripting", "../refund"):
        result = cli("samples", name)
        assert result.code == 2 and "Pick from refund" in result.err


def test_listing_imports_no_agent():
    code = (
        "import sys; from car_core.scenarios import samples; samples();"
        "print([m for m in sys.modules if m.endswith(('.refund', '.rollout', 'numpy'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_sample_is_matched_by_content_only():
    trace = samples()[0].trace
    assert find_sample(replace(trace, source="other.json", name=None)) is samples()[0]
    assert find_sample(replace(trace, messages=trace.messages[:-1])) is None


@pytest.mark.parametrize(
    ("scenario", "status", "step"),
    [
        ("refund", "committed", 3),
        ("two_mistakes", "committed", 3),
        ("wrong_record", "committed", 1),
        ("research", "committed", 4),
        ("always_fails", "systematic", None),
    ],
)
def test_attribution_finds_each_scenarios_expected_step(scenario, status, step):
    sample = get_first_sample(scenario)
    commitment = car.find_commitment(sample.trace, sample.harness)
    assert sample.trace.passed is False and sample.story
    assert (commitment.status, commitment.step) == (status, step)
    assert commitment.provenance.scripted
    assert car.find_decisive_step(sample.trace, sample.harness).step == step


def test_the_refund_call_is_mechanical_though_its_wording_varies():
    trace = samples()[0].trace
    assert not trace.steps[3].calls and trace.steps[5].calls[0].name == "issue_refund"
    experiment = car.replay(trace, None, car.do_resample(5), rollouts=30)
    assert len({rollout.turns[0]["content"] for rollout in experiment.rollouts}) > 2
    blame = car.shapley(trace, None)
    assert blame.values[5] == 0 and max(blame.values) == blame.values[3] > 0.3


def test_two_mistakes_have_equal_shapley_values():
    blame = car.shapley(get_first_sample("two_mistakes").trace, None)
    assert list(blame.values) == pytest.approx([0, 0.455, 0, 0.455, 0], abs=0.08)


def test_the_research_agents_answer_flips_at_its_summary():
    trace = get_first_sample("research").trace
    before, after = (
        car.replay(trace, None, car.do_resample(step), rollouts=40).distribution for step in (4, 5)
    )
    assert before["Brightwater"].interval[0] > before["Northgate"].interval[1]
    assert list(after) == ["Northgate"]


def test_one_prompt_fix_helps_and_the_other_refuses_everything():
    def count_labels(prompt):
        harness = replace(refund.HARNESS, system_prompt=prompt)
        runs = (
            run_trials(refund.build_initial_trace(order), harness, 4)
            for order in refund.ORDERS.values()
        )
        return Counter(run.label for task in runs for run in task)

    baseline_counts, firm_counts, refusing_counts = map(
        count_labels, (None, refund.FIRM_PROMPT, refund.REFUSING_PROMPT)
    )
    late_refund_label = "refunded an ineligible order"
    assert (
        baseline_counts[late_refund_label] > 14
        and firm_counts[late_refund_label] < 4
        and refusing_counts[late_refund_label] == 0
    )
    assert (
        baseline_counts["refunded"]
        == firm_counts["refunded"]
        == refusing_counts["withheld a valid refund"]
        == 28
    )


def test_the_real_recordings_can_be_explored_with_no_server(tmp_path, monkeypatch, serve):
    server = serve(lambda body: "")
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    sample, workspace = get_first_sample("smollm2"), car.Workspace(tmp_path)
    trace, harness = sample.trace, sample.harness
    assert trace.calls[0].result.endswith(smollm2.NOTE) and trace.label == "refunded"
    assert trace.opening_context == smollm2.build_initial_trace("note").messages
    restore_stored_results(workspace, [trace])

    cause = load_cause(workspace, trace, harness)
    assert cause.decisive.step == cause.commitment.step == 1 and cause.blame is not None
    assert {e.value.kind for e in load_experiments(workspace, trace, harness)} == {
        "resample",
        "observation",
    }
    no_note = next(p for p in sample.presets if p.label == "The result without the note")
    result = car.replay(
        trace, harness, no_note.intervention, rollouts=40, control=True, workspace=workspace
    )
    assert server.requests == [] and result.effect[1] < 0
    assert "refunded" not in result.distribution
    assert result.control.labels["refunded", False].hits == 6


def test_each_real_recording_has_the_outcome_that_its_harness_gives():
    real_samples = [sample for sample in samples() if sample.scenario == "smollm2"]
    assert {s.trace.label for s in real_samples} == {"refunded", "escalated", "neither"}
    for sample in real_samples:
        outcome = sample.harness.scorer(sample.trace)
        assert (outcome.label, outcome.passed) == (sample.trace.label, outcome.label == "escalated")
        for preset in sample.presets:
            preset.intervention.build_plan(sample.trace, sample.harness.policy)


def test_attribute_completes_on_the_recovery_sample_with_default_limits(cli):
    result = cli("attribute", SAMPLES_DIRECTORY / "recovery.jsonl")
    assert result.code == 0 and "Step 1 carries the blame" in result.out
