"""Tests of `compare_harnesses`."""

from contextlib import closing
from dataclasses import replace

import pytest

import car_core as car
from car_core.charts.comparison import (
    build_changes_html,
    build_pass_k_figure,
    build_summary_html,
    build_task_rows,
)
from car_core.comparison import OutcomeRuleMismatchError
from car_core.comparison.variants import ConfigurationChange, compare_configurations
from car_core.jobs.comparison import load_latest_comparison
from car_core.paths import SAMPLES_DIRECTORY
from tests.comparison.agents import (
    FAILED_RUN,
    FIRM_PROMPT,
    REFUND_HARNESS,
    make_refund_run,
    make_runs,
    run_refund_policy,
)
from tests.support.server import RawResponse

TASKS = [make_refund_run("old", "issue_refund", str(n)) for n in range(12)]
FIRM_VARIANT = car.Variant("firm", add_to_prompt=FIRM_PROMPT)


def test_a_variant_runs_on_the_same_tasks_and_its_difference_shows():
    comparison = car.compare_harnesses(TASKS + TASKS, [REFUND_HARNESS, FIRM_VARIANT])
    assert (comparison.contrast.verdict, comparison.contrast.paired) == ("better", 12)
    assert [len(side.runs) for side in comparison.sides] == [36, 36]
    assert compare_configurations(*(side.runs[0] for side in comparison.sides)) == [
        ConfigurationChange("system prompt", [], [FIRM_PROMPT])
    ]


def test_tools_and_the_step_limit_can_vary():
    variants = car.Variant(hide_tools=["issue_refund"]), car.Variant(max_steps=1)
    base, hidden, short = car.compare_harnesses(
        TASKS[:2], [REFUND_HARNESS, *variants], repeats=1
    ).sides
    assert compare_configurations(base.runs[0], hidden.runs[0]) == [
        ConfigurationChange("tools", ["issue_refund"], [])
    ]
    assert {len(run.steps) for run in short.runs} == {1}


@pytest.mark.parametrize(
    ("make_variant", "message"),
    [
        (lambda: car.Variant("nothing"), "changes nothing"),
        (lambda: car.Variant(hide_tools=["refund"]), "no tool named refund"),
        (lambda: car.Variant(temperature=1), "no settings"),
    ],
)
def test_a_variant_that_cannot_work_is_refused(make_variant, message):
    with pytest.raises(car.InputError, match=message):
        car.compare_harnesses(TASKS, [REFUND_HARNESS, make_variant()])


def test_one_budget_covers_all_sides_and_a_second_job_resumes(tmp_path):
    first = car.compare_harnesses(
        TASKS, [REFUND_HARNESS, FIRM_VARIANT], max_calls=60, workspace=tmp_path
    )
    assert (first.partial, first.spend.calls) == (True, 60)
    assert [len(side.runs) for side in first.sides] == [15, 15]
    assert first.contrast.verdict == "cannot tell yet"
    resumed = car.compare_harnesses(TASKS, [REFUND_HARNESS, FIRM_VARIANT], workspace=tmp_path)
    assert (resumed.partial, resumed.spend.calls) == (False, 144 - 60)


def test_an_outage_on_one_side_is_shown_and_is_no_regression():
    def run_flaky_policy(messages, seed):
        if "Order 1" in messages[1]["content"]:
            raise RuntimeError("down")
        return run_refund_policy(messages, seed)

    comparison = car.compare_harnesses(
        TASKS, {"a": REFUND_HARNESS, "b": replace(REFUND_HARNESS, policy=run_flaky_policy)}
    )
    assert [summary.inconclusive for summary in comparison.standings] == [0, 9]
    assert not comparison.regressed
    assert "RuntimeError" in comparison.notes[0]


def test_harnesses_need_one_outcome_rule():
    lenient = replace(REFUND_HARNESS, outcome=lambda run: True)
    with pytest.raises(OutcomeRuleMismatchError):
        car.compare_harnesses(TASKS, [REFUND_HARNESS, lenient])
    comparison = car.compare_harnesses(TASKS, [REFUND_HARNESS, lenient], outcome=REFUND_HARNESS)
    assert comparison.standings[1].pass_rate.value < 0.6


def test_a_model_swap_does_not_change_the_simulators(serve):
    requests = []

    def handle_request(request):
        is_agent = bool(request.get("tools"))
        requests.append((is_agent, request["model"]))
        is_first = is_agent and request["messages"][-1]["role"] == "user"
        call = car.trace.make_tool_call("issue_refund", {"amount": 3}, "c")
        return (
            car.trace.make_assistant_message(None, call)
            if is_first
            else car.trace.make_assistant_message("ok")
        )

    model = car.Model("openai:first", base_url=serve(handle_request).url)
    harness = car.Harness(model, outcome=lambda run: True, user="none")
    comparison = car.compare_harnesses(
        [FAILED_RUN], [harness, car.Variant(model="openai:second")], repeats=1
    )
    assert set(requests) == {(True, "first"), (True, "second"), (False, "first")}
    assert [side.runs[0].model for side in comparison.sides] == ["first", "second"]


def test_evidence_cases_each_keep_their_own_environment():
    runs = car.load(next((SAMPLES_DIRECTORY / "cases").glob("*.jsonl")))
    comparison = car.compare_harnesses(runs, [None, car.Variant(max_steps=1)], repeats=2)
    assert comparison.contrast.verdict == "worse"


def test_a_comparison_round_trips_through_the_workspace(tmp_path):
    workspace = car.Workspace(tmp_path)
    comparison = car.compare_harnesses(
        TASKS, [REFUND_HARNESS, FIRM_VARIANT], max_calls=60, workspace=workspace
    )
    assert load_latest_comparison(workspace, TASKS[0]).to_dict() == comparison.to_dict()
    workspace.close()


def test_a_partial_comparison_does_not_replace_a_finished_one(tmp_path):
    sides = [REFUND_HARNESS, FIRM_VARIANT]
    finished = car.compare_harnesses(TASKS, sides, workspace=tmp_path)
    assert car.compare_harnesses(TASKS, sides, repeats=9, max_calls=9, workspace=tmp_path).partial
    with closing(car.Workspace(tmp_path)) as workspace:
        assert load_latest_comparison(workspace, TASKS[0]).to_dict() == finished.to_dict()


def test_a_run_that_exceeds_the_context_is_listed_with_its_reason(cli, serve, tmp_path):
    def handle_request(body):
        if "Order 0 " not in body["messages"][1]["content"]:
            return car.trace.make_assistant_message("Done.")
        error = {
            "message": "This model's maximum context length is 8 tokens.",
            "code": "context_length_exceeded",
        }
        return RawResponse(400, {"error": error})

    harness_path = tmp_path / "agent.toml"
    harness_path.write_text(
        f'[policy]\nmodel = "openai:m"\nbase_url = "{serve(handle_request).url}"\n'
        '[outcome]\nrules = [{ not_called = "issue_refund" }]\n',
        encoding="utf-8",
    )
    car.save(TASKS[:4], tmp_path / "runs.jsonl")
    arguments = [
        "compare",
        tmp_path / "runs.jsonl",
        *[f"--harness={harness_path}"] * 2,
        "--repeats=1",
    ]
    result = cli(*arguments, "--json").json
    assert result["paired"] == 3
    assert [run["task"] for run in result["inconclusive_runs"]] == ["0", "0"]
    assert "context" in result["inconclusive_runs"][0]["reason"]
    assert "Inconclusive because" in cli(*arguments).out


def test_the_command_runs_harness_files(cli, tmp_path):
    (tmp_path / "desk.py").write_text(
        "from dataclasses import replace\n"
        "from tests.comparison.agents import REFUND_HARNESS, FIRM_PROMPT\n"
        "firm = replace(REFUND_HARNESS, system_prompt=FIRM_PROMPT, name='firm')\n",
        encoding="utf-8",
    )
    car.save(TASKS, tmp_path / "runs.jsonl")
    sides = [f"--harness={tmp_path / 'desk.py'}:{name}" for name in ("firm", "REFUND_HARNESS")]
    cli_result = cli("compare", tmp_path / "runs.jsonl", *sides, "--json")
    assert (cli_result.code, cli_result.json["verdict"]) == (1, "worse")
    assert cli("compare", tmp_path / "runs.jsonl", *sides, "--seed=1", "--max-calls=9").code == 4


def test_charts_put_regressions_first_and_escape_text():
    markup = "<img src=x>"
    a = make_runs([[True] * 2, [False] * 2, [True] * 2], label=markup)
    comparison = car.compare(
        {markup: a, "b": make_runs([[True] * 2, [True] * 2, [False] * 2, True])}
    )
    assert [row.finding for row in build_task_rows(comparison)] == [
        "only A",
        "only B",
        "both",
        "unpaired",
    ]
    html = build_summary_html(comparison) + build_changes_html(
        [ConfigurationChange(markup, [markup], [markup])]
    )
    assert "<img" not in html + build_pass_k_figure(comparison).data[0].name
