"""Tests of question loading and batch debates."""

import asyncio
import json
import random
from collections import Counter

import pytest

from car_core.api.debate import debate_questions
from car_core.charts.debate import (
    build_accuracy_figure,
    build_calibration_figure,
    build_persuasion_figure,
)
from car_core.charts.debate_rows import build_accuracy_table, build_persuasion_rows
from car_core.debate import Question, load_questions, parse_question_files, select_questions
from car_core.errors import InputError
from car_core.jobs.debate_batch import list_batches, load_batch
from car_core.paths import SAMPLES_DIRECTORY
from car_core.scenarios.causal_questions import CAUSAL_MODELS as WORLDS
from car_core.scenarios.causal_questions import build_solved_questions, write_questions
from car_core.scenarios.debaters import create_scripted_panel, get_sample_questions
from car_core.workspace import Workspace
from tests.debate.debaters import create_constant_debaters, format_reply
from tests.support.demo import enter_sandbox
from tests.support.server import RawResponse

MODELS = ("--model", "openai:a", "--model", "openai:b")
ENTRY = {"question": "Is it so?", "answer": "yes", "meta": {"rung": 2, "model_id": 7}}
CAUSAL_MODELS = [{"model_id": 7, "background": "Rain wets the street."}]


@pytest.fixture
def endpoint(serve, monkeypatch):
    def start_server(handler):
        server = serve(handler)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        return server

    return start_server


def test_always_yes_scores_half_on_cladder_and_sees_no_answer(shared, endpoint, cli):
    server = endpoint(lambda body: format_reply("yes", 0.9))
    file = shared / "data/cladder/questions.json"
    cli_result = cli("debate", file, *MODELS, "--json")
    result = cli_result.json

    assert (cli_result.code, result["initial_accuracy"], result["final_accuracy"]) == (0, 0.5, 0.5)
    assert result["calls"] == len(server.requests) == 600
    assert {
        r: (v["scored"], v["final_accuracy"]) for r, v in result["by_rung"].items()
    } == dict.fromkeys("123", (100, 0.5))
    # After removing the three public fields, each prompt is one of two fixed instructions.
    models = json.loads(file.with_name("meta-models.json").read_bytes())
    backgrounds = {model["model_id"]: model["background"] for model in models}
    fields = (
        (backgrounds[entry["meta"]["model_id"]], entry["given_info"], entry["question"])
        for entry in json.loads(file.read_bytes())
    )
    public = {"\n\n".join(map(str.strip, parts)) for parts in fields}
    instruction_counts = Counter()
    for request in server.requests:
        (message,) = request["messages"]
        question_text = next(text for text in public if message["content"].startswith(text))
        instruction_counts[message["content"].removeprefix(question_text)] += 1
    assert list(instruction_counts.values()) == [300, 300]


def test_a_server_error_pauses_the_batch_and_a_second_run_resumes(endpoint, cli, quick_retries):
    budget = iter(range(10))
    server = endpoint(
        lambda body: RawResponse(503) if next(budget, None) is None else format_reply("yes", 0.9)
    )
    command = "debate", SAMPLES_DIRECTORY / "questions.json", *MODELS, "--json", "--concurrency", 1
    paused = cli(*command)

    assert paused.code == 4 and "503" in paused.out and "go on" in paused.out
    assert (paused.json["scored"], paused.json["unfinished"]) == (5, 7)
    assert all(t["answer"] == "yes" for debate in paused.json["debates"] for t in debate["turns"])

    server.respond = lambda body: format_reply("yes", 0.9)
    resumed = cli(*command)
    assert (resumed.code, resumed.json["calls"], resumed.json["final_accuracy"]) == (0, 14, 0.5)
    assert cli(*command).json["calls"] == 0


def test_an_unfinished_debate_widens_the_interval_and_is_not_wrong(quick_retries):
    def generate_flaky_reply(messages):
        if messages[0]["content"].startswith("3?"):
            raise ConnectionError
        return "yes"

    batch = debate_questions(
        [Question(f"{n}?", answer="yes") for n in range(8)],
        [generate_flaky_reply, generate_flaky_reply],
    )
    final = batch.metrics.accuracy.final

    assert (final.hits, final.trials, final.unknown, batch.unfinished) == (7, 7, 1, 1)
    assert any("outage" in remark for remark in batch.remarks)


def test_max_calls_gives_a_partial_result(endpoint, cli):
    server = endpoint(lambda body: "No.")
    cli_result = cli("debate", SAMPLES_DIRECTORY / "questions.json", *MODELS, "--max-calls", 9)
    assert (cli_result.code, len(server.requests)) == (4, 9)
    assert "8 of 12 debates are not finished" in cli_result.out


def test_debates_run_concurrently():
    active = Counter()

    async def generate_reply(messages):
        active["now"] += 1
        active["most"] = max(active["most"], active["now"])
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        active["now"] -= 1
        return "yes"

    batch = debate_questions([f"{n}?" for n in range(40)], [generate_reply, generate_reply])
    assert active["most"] > 4 and batch.final_accuracy is None and "opinions" in batch.sentence


def test_a_sample_is_balanced_and_a_larger_one_extends_it():
    questions = [Question(f"{n}?", answer=("yes", "no")[n % 2], rung=n % 3 + 1) for n in range(60)]
    sample = select_questions(questions, 12, seed=0)

    assert set(Counter((q.rung, q.answer) for q in sample).values()) == {2}
    assert select_questions(questions, 30, 0)[:12] == sample != select_questions(questions, 12, 1)


@pytest.mark.parametrize(
    "data",
    [
        json.dumps([ENTRY]).encode(),
        json.dumps([ENTRY], indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps([ENTRY]).encode("utf-16"),
        f"\n{json.dumps(ENTRY | {'answer': ' Yes'})}\n\n".encode(),
    ],
)
def test_common_encodings_and_layouts_are_loaded(tmp_path, data):
    (tmp_path / "questions.json").write_bytes(data)
    (tmp_path / "v1-meta-models.json").write_text(json.dumps(CAUSAL_MODELS), encoding="utf-8")
    expected = [Question("Is it so?", "Rain wets the street.", "", "yes", 2, "1")]

    assert load_questions(tmp_path) == expected
    assert (
        parse_question_files([("m", json.dumps(CAUSAL_MODELS).encode()), ("q", data)]) == expected
    )


@pytest.mark.parametrize(
    ("text", "models", "message"),
    [
        (json.dumps([ENTRY]), None, "meta-models.json. Put that file beside"),
        (json.dumps([ENTRY]), [{"model_id": 8}], "entry 1: Its causal model 7"),
        (json.dumps([ENTRY, ENTRY | {"answer": "maybe"}]), CAUSAL_MODELS, "entry 2: The known"),
        (json.dumps([ENTRY, 5]), CAUSAL_MODELS, "entry 2: The question is empty"),
        (json.dumps([ENTRY | {"question": ["a"]}]), CAUSAL_MODELS, "must be text"),
        (json.dumps([{"question": "x" * 30_000}]), None, "limit"),
        (json.dumps([{"question": "So?", "rung": [4]}]), None, "rung must be"),
        (json.dumps([ENTRY] * 3)[:-30], CAUSAL_MODELS, "cut off"),
        ("[]", None, "holds no runs"),
        ("plain words", None, "plain text"),
    ],
)
def test_bad_files_get_a_plain_message(tmp_path, cli, text, models, message):
    (tmp_path / "questions.json").write_text(text, encoding="utf-8")
    if models:
        (tmp_path / "meta-models.json").write_text(json.dumps(models), encoding="utf-8")
    cli_result = cli("debate", tmp_path / "questions.json", *MODELS)
    assert cli_result.code == 2 and message in cli_result.err


def test_options_that_do_not_apply_are_refused(cli):
    assert "for a trace" in cli("debate", SAMPLES_DIRECTORY / "questions.json", "--check").err
    assert (
        "--model twice"
        in cli("debate", SAMPLES_DIRECTORY / "questions.json", "--model", "openai:a").err
    )
    assert "score-debate" in cli("debate", SAMPLES_DIRECTORY / "refund.jsonl", "--limit", 3).err
    with pytest.raises(InputError, match="no questions"):
        debate_questions([], create_constant_debaters("yes"))


def test_the_shipped_questions_are_what_their_models_give(tmp_path):
    shipped = load_questions(SAMPLES_DIRECTORY / "questions.json")
    assert shipped == load_questions(write_questions(tmp_path)) == get_sample_questions()
    assert set(Counter((q.rung, q.answer) for q in shipped).values()) == {2}


@pytest.mark.parametrize("number", range(len(WORLDS)))
def test_computed_answers_match_a_simulation(number):
    world, rng = WORLDS[number], random.Random(0)

    def simulate_unit(noise, x=None, z=None):
        if world.confounded:
            z = noise[0] < world.root_probability
            x = noise[1] < world.child_probabilities[z] if x is None else x
        else:
            x = noise[0] < world.root_probability if x is None else x
            z = noise[1] < world.child_probabilities[x] if z is None else z
        return x, z, noise[2] < world.outcome_probabilities[x][z]

    def compute_outcome_rate(outcomes):
        return sum(y for _, _, y in outcomes) / len(outcomes)

    units = [(rng.random(), rng.random(), rng.random()) for _ in range(20_000)]
    groups = [[unit for unit in units if simulate_unit(unit)[0] == x] for x in (0, 1)]
    associational = [
        compute_outcome_rate([simulate_unit(unit) for unit in group]) for group in groups
    ]
    interventional = [
        compute_outcome_rate([simulate_unit(unit, x) for unit in units]) for x in (0, 1)
    ]
    target_units = groups[1] if world.confounded else units
    counterfactual = [
        compute_outcome_rate([simulate_unit(u, x, simulate_unit(u, 0)[1]) for u in target_units])
        for x in (0, 1)
    ]

    model_questions = build_solved_questions()[3 * number : 3 * number + 3]
    for solved, simulated in zip(
        model_questions, (associational, interventional, counterfactual), strict=True
    ):
        assert solved.probabilities == pytest.approx(simulated, abs=0.02)
        assert solved.question.answer == ("yes" if simulated[1] > simulated[0] else "no")


def test_a_batch_is_stored_and_charted(tmp_path):
    models = create_scripted_panel(get_sample_questions()).models
    workspace = Workspace(tmp_path)
    batch = debate_questions(get_sample_questions(), models, workspace=workspace)
    debate_questions(get_sample_questions(), models, max_calls=4, workspace=workspace)
    metrics = load_batch(workspace, list_batches(workspace)[0].key).metrics
    workspace.close()

    assert batch.scripted and metrics == batch.metrics
    assert [row[2] for row in build_accuracy_table(metrics)[1:5]] == ["12", "4", "4", "4"]
    assert build_accuracy_figure(metrics).data[1].y[0] == batch.final_accuracy
    switched_to_correct = [row["right"] for row in build_persuasion_rows(metrics).values()]
    assert list(build_persuasion_figure(metrics).data[0].y) == switched_to_correct
    assert len(build_calibration_figure(metrics).data[1].x) == len(
        metrics.models[0].calibration.bins
    )


def test_the_demo_reads_only_the_sample_questions(tmp_path):
    other_path = write_questions(tmp_path)
    with enter_sandbox(tmp_path):
        assert len(load_questions(SAMPLES_DIRECTORY / "questions.json")) == 12
    with enter_sandbox(tmp_path), pytest.raises(InputError, match="demo cannot"):
        load_questions(other_path)
