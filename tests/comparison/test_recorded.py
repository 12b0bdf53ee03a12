"""Tests of `compare` on recorded runs."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import car_core as car
from car_core.comparison import OutcomeRuleMismatchError
from car_core.paths import SAMPLES_DIRECTORY
from car_core.stats import clustered
from tests.comparison.agents import ESCALATED_RUN, FAILED_RUN, make_run, make_runs

SAMPLE_PATHS = sorted((SAMPLES_DIRECTORY / "configurations").glob("*.jsonl"))
task_results = st.lists(
    st.lists(st.sampled_from([True, False, None]), min_size=1, max_size=3), min_size=1
)


def test_published_pass_k_of_gpt_4o(shared):
    (summary,) = car.compare(shared / "traces/tau_bench/gpt-4o-airline.json").standings
    assert [round(s.value, 3) for s in summary.pass_k.values()] == [0.420, 0.273, 0.220, 0.200]


def test_the_airline_pair_has_no_significant_difference(shared, cli):
    names = "gpt-4.1_airline.json", "gpt-4.1-finetuned_airline.json"
    cli_result = cli("compare", *(shared / "traces/tau2_bench" / name for name in names), "--json")
    payload = cli_result.json
    assert (cli_result.code, payload["paired"], payload["only_a"], payload["only_b"]) == (
        0,
        20,
        3,
        6,
    )
    assert payload["verdict"] == "cannot tell yet"
    assert payload["difference"] == pytest.approx(0.15)
    assert "about 150 more tasks" in payload["sentence"]


def test_published_counts_of_570_cases():
    a, b = [True] * 75 + [False] * 59 + [True] * 436, [False] * 75 + [True] * 495
    contrast = car.compare(make_runs(a), make_runs(b)).contrast
    assert (contrast.paired, contrast.only_a, contrast.only_b) == (570, 75, 59)
    assert contrast.difference == pytest.approx(-0.02807, abs=1e-5)
    assert contrast.interval == pytest.approx((-0.068, 0.011), abs=0.005)
    assert contrast.p_value == pytest.approx(0.1949, abs=1e-4)


@pytest.mark.parametrize(("count", "repeats"), [(5, 4), (20, 1), (20, 4), (200, 1)])
def test_equal_harnesses_are_rarely_called_different(count, repeats):
    rng, false_alarm_count = random.Random(0), 0
    for _ in range(600):
        probabilities = [rng.betavariate(0.7, 0.7) for _ in range(count)]
        pairs = [[[rng.random() < p for _ in range(repeats)] for _ in "ab"] for p in probabilities]
        false_alarm_count += clustered.estimate_paired_difference(pairs).sign != 0
    assert false_alarm_count <= 0.05 * 600


def test_repeats_of_one_task_are_not_many_tasks():
    comparison = car.compare(make_runs([[False] * 50] * 3), make_runs([[True] * 50] * 3))
    assert comparison.contrast.verdict == "cannot tell yet"
    assert comparison.standings[1].pass_rate.interval[0] < 0.5


@given(task_results, task_results)
def test_swapping_the_sides_mirrors_the_answer(a, b):
    pairs = list(zip(a, b, strict=False))
    one = clustered.estimate_paired_difference(pairs)
    other = clustered.estimate_paired_difference([pair[::-1] for pair in pairs])
    assert one.sign == -other.sign
    assert one.interval == pytest.approx((-other.interval[1], -other.interval[0]))
    assert one.value is None or one.interval[0] <= one.value <= one.interval[1]
    assert not one.sign or one.p_value < 0.05


@given(task_results)
def test_a_rate_lies_in_its_interval(outcomes):
    proportion = clustered.estimate_proportion(outcomes)
    assert (
        proportion.value is None
        or proportion.interval[0] <= proportion.value <= proportion.interval[1]
    )


def test_multiple_comparisons_use_a_stricter_threshold():
    base, alternative = make_runs([False] * 6 + [True] * 4), make_runs([True] * 10)
    assert car.compare(base, alternative).contrast.verdict == "better"
    assert car.compare(base, alternative, base).contrasts[0].verdict == "cannot tell yet"


def test_unpaired_tasks_are_counted_and_listed():
    contrast = car.compare(
        {"old": make_runs([True] * 4), "new": make_runs([True] * 5, first_task=1)}
    ).contrast
    assert (contrast.paired, contrast.unpaired) == (3, {"old": ["0"], "new": ["4", "5"]})


def test_pairing_falls_back_to_the_opening_message_and_then_to_none():
    def make_side(passed, prefix):
        return [make_run(0, passed, f"{prefix} {n}") for n in range(12)]

    assert car.compare(make_side(False, "Do"), make_side(True, "Do")).pairing.by == "opening"
    unpaired = car.compare(make_side(False, "Do"), make_side(True, "Try"))
    assert (unpaired.is_paired, unpaired.contrast.paired, unpaired.contrast.verdict) == (
        False,
        0,
        "better",
    )
    assert "unpaired" in unpaired.sentence
    assert "unpaired" in unpaired.notes[0]


def test_pairing_by_a_metadata_field():
    a, b = (
        [make_run(0, True, f"{side}{n}", metadata={"ticket": {"id": n}}) for n in range(3)]
        for side in "ab"
    )
    assert car.compare(a, b, pair_by="ticket.id").contrast.paired == 3
    with pytest.raises(car.InputError, match="Pair by one of"):
        car.compare(a, b, pair_by="tiket")


def test_equal_ids_of_different_benchmarks_are_not_paired():
    a, b = (
        [replace(make_run(0, True, f"{s}{n}"), task_id=str(n), user_brief=s) for n in range(4)]
        for s in ("airline", "retail")
    )
    assert not car.compare(a, b).is_paired


def test_one_file_splits_by_model_or_tag():
    runs = make_runs([False] * 8, model="small", metadata={"tags": ["old"]})
    runs += make_runs([True] * 8, model="large", metadata={"tags": ["new"]})
    assert car.compare(runs, split_by="model").sentence.startswith("large is better than small.")
    assert car.compare(runs, split_by="tag").contrast.b == "new"
    with pytest.raises(car.InputError, match="Split by one of: model"):
        car.compare(runs, split_by="colour")


def test_inconclusive_runs_are_not_failures():
    comparison = car.compare(make_runs([True] * 20), make_runs([True] * 8 + [None] * 12))
    summary = comparison.standings[1]
    assert (summary.inconclusive, summary.pass_rate.value) == (12, 1)
    assert summary.pass_rate.interval[0] < 0.4
    assert (comparison.contrast.difference, comparison.regressed) == (0, False)


def test_inconclusive_runs_that_could_reverse_a_verdict_withhold_it():
    comparison = car.compare(
        make_runs([False] * 8 + [True] * 9), make_runs([True] * 8 + [None] * 9)
    )
    assert comparison.contrast.verdict == "cannot tell yet"
    assert "no outcome could still change" in comparison.sentence


def test_files_with_no_outcomes_get_an_offer_and_one_rule_scores_them(cli, tmp_path):
    paths = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    for path, run in zip(paths, (ESCALATED_RUN, FAILED_RUN), strict=True):
        car.save([replace(run, passed=None, task_id=str(n)) for n in range(7)], path)
    refused = cli("compare", *paths)
    assert (refused.code, refused.out) == (2, "")
    assert "Score every side with one rule" in refused.err
    scored = cli("compare", *paths, "--rule", "not_called=issue_refund", "--json")
    assert (scored.code, scored.json["verdict"], scored.json["only_a"]) == (1, "worse", 7)
    assert cli("compare", *paths, "--rule", "colour=red").code == 2


def test_different_outcome_rules_are_refused_until_rescored():
    a, b = make_runs([True] * 3, format="tau_bench"), make_runs([False] * 3, format="tau2_bench")
    with pytest.raises(OutcomeRuleMismatchError, match="tau2-bench"):
        car.compare(a, b)
    assert car.compare(a, b, outcome=lambda run: run.answer == "Done.").contrast.difference == 0


def test_a_judge_that_runs_out_of_budget_leaves_a_partial_result():
    judge = car.Judge(lambda messages: '{"verdict": "passed"}', "Is it done?")
    comparison = car.compare(
        make_runs([None] * 9), make_runs([None] * 9), outcome=judge, max_calls=12
    )
    assert (comparison.partial, comparison.spend.calls) == (True, 12)
    assert comparison.contrast.verdict == "cannot tell yet"


def test_usage_is_compared_where_it_was_recorded():
    from car_core.trace import Usage

    a, b = (make_runs([True] * 8, usage=Usage(tokens, 0)) for tokens in (100, 160))
    comparison = car.compare(a, b)
    assert comparison.standings[1].usage == {"steps": 1, "tokens": 160, "cost": None}
    assert comparison.contrast.usage["tokens"].value == 60


def test_in_the_sample_one_fix_helps_and_one_trades_one_failure_for_another(cli):
    helps, trades = car.compare(*SAMPLE_PATHS).contrasts
    assert (helps.verdict, trades.verdict) == ("better", "cannot tell yet")
    assert {s.label: s.b > s.a for s in trades.shifts} == {
        "acted early": False,
        "never acted": True,
    }
    assert "pass^3" in cli("compare", *SAMPLE_PATHS).out
    assert cli("compare", SAMPLE_PATHS[1], SAMPLE_PATHS[0]).code == 1


def test_files_with_the_same_name_are_named_by_directory(tmp_path):
    paths = [tmp_path / directory / "results.jsonl" for directory in ("old", "new")]
    for path in paths:
        path.parent.mkdir()
        car.save(make_runs([True]), path)
    assert [side.name for side in car.compare(*paths).sides] == ["old/results", "new/results"]
