import json
from contextlib import closing
from dataclasses import replace

import car_core as car
from car_core.debate import Panel, Question, label_runs, load_questions
from car_core.jobs.debate import ClaimCheckJob, DebateQuestionJob, DebateRunJob
from car_core.jobs.debate_batch import DebateBatchJob, ScoreDebateJob
from tests.support.interfaces import Feature, click_button

MODELS = ["openai:first", "openai:second"]
MODEL_OPTIONS = ["--model", MODELS[0], "--model", MODELS[1]]
QUESTION = "Does rain wet the grass?"
SEQUENTIAL_CALL_LIMIT = 7
"""The API has no `concurrency` parameter, but this `max_calls` runs one debate at a time."""


def respond(body):
    return "Answer: yes\nStep: 1\nConfidence: 0.7"


def open_debate_page(inputs, view):
    with closing(car.Workspace()) as workspace:
        workspace.set_setting("debaters", json.dumps([*({"model": m} for m in MODELS), None]))
    return inputs.open_page("debate", on=view)


def debate_question_on_page(inputs):
    app = open_debate_page(inputs, "Question")
    click_button(app.text_area[0].set_value(QUESTION).run(), "Start the debate")


def write_questions(inputs):
    path = inputs.directory / "questions.json"
    questions = [
        {"question": f"Does {cause} wet it?", "answer": "yes"} for cause in ("rain", "dew")
    ]
    path.write_text(json.dumps(questions), encoding="utf-8")
    return path


def write_labelled_runs(inputs):
    path, labels = inputs.directory / "labelled.jsonl", {"mistake_step": 0, "step_of_entry": [1]}
    car.save([replace(inputs.trace, trial=trial, metadata=labels) for trial in (0, 1)], path)
    return path


FEATURES = [
    Feature(
        "question debate",
        lambda i: DebateQuestionJob(Panel.from_models(MODELS), Question(QUESTION)),
        lambda i, **kw: car.debate_question(QUESTION, MODELS, **kw),
        start_on_page=debate_question_on_page,
        respond=respond,
        interrupt_after=1,
    ),
    Feature(
        "run debate",
        lambda i: DebateRunJob(Panel.from_models(MODELS), i.trace),
        lambda i, **kw: car.debate_run(i.trace, MODELS, **kw),
        lambda i: ["debate", i.trace_path, *MODEL_OPTIONS],
        lambda i: click_button(open_debate_page(i, "Run"), "Start the debate"),
        respond=respond,
        interrupt_after=1,
    ),
    Feature(
        "debate batch",
        lambda i: DebateBatchJob(
            Panel.from_models(MODELS), load_questions(write_questions(i)), "", concurrency=1
        ),
        lambda i, **kw: car.debate_questions(
            write_questions(i), MODELS, max_calls=SEQUENTIAL_CALL_LIMIT, **kw
        ),
        lambda i: ["debate", write_questions(i), *MODEL_OPTIONS, "--concurrency", 1],
        respond=respond,
        interrupt_after=3,
    ),
    Feature(
        "debate scoring",
        lambda i: ScoreDebateJob(
            Panel.from_models(MODELS), *label_runs(car.load(write_labelled_runs(i))), concurrency=1
        ),
        lambda i, **kw: car.score_debate(
            write_labelled_runs(i), MODELS, max_calls=SEQUENTIAL_CALL_LIMIT, **kw
        ),
        lambda i: ["score-debate", write_labelled_runs(i), *MODEL_OPTIONS, "--concurrency", 1],
        respond=respond,
        interrupt_after=4,
    ),
    Feature(
        "claim check",
        lambda i: ClaimCheckJob(i.trace, i.harness, [1]),
        lambda i, **kw: car.check_claim(i.trace, i.harness, 1, **kw),
    ),
]
