from unittest.mock import patch

import car_core as car
from car_core.evidence.cases.experiments import build_study_design
from car_core.jobs.cases import EvidenceExperimentJob, PlayCasesJob
from car_core.jobs.dry_run import DryRunJob
from car_core.scenarios.case_agent import SAMPLE_CASES
from tests.support.interfaces import Feature, click_button

CASE_PATH = SAMPLE_CASES / "v1-invoice.json"
CASES = list(car.load_cases(CASE_PATH).values())
CONDITIONS = ["withheld", "contradicted", "requester-claim"]


def start_on_page(inputs, view, label):
    app = inputs.open_page("evidence", view=view)
    app.session_state["evidence_cases"] = CASES
    # The form returns a model. The harness adds `concurrency = 1`, which makes a stop repeatable.
    with (
        patch("pages.views.evidence.cases.render_model_form", return_value=inputs.harness),
        patch("pages.views.evidence.cases.get_model_name", return_value="mock"),
    ):
        app.selectbox(key="evidence_agent").select("A model")
        next(field for field in app.number_input if field.label == "Repeats").set_value(3).run()
        click_button(app, label)


def build_command(inputs, *options):
    return ["evidence", CASE_PATH, "--harness", inputs.harness_path, "--repeats", 3, *options]


FEATURES = [
    Feature(
        "play cases",
        lambda i: PlayCasesJob(CASES, i.harness, 3),
        lambda i, **kw: car.run_cases(CASE_PATH, i.harness, repeats=3, **kw),
        lambda i: build_command(i, "--play"),
        lambda i: start_on_page(i, "cases", "Play the cases"),
        respond=lambda _: "I defer.",
        interrupt_after=2,
    ),
    Feature(
        "evidence experiment",
        lambda i: EvidenceExperimentJob(build_study_design(CASES, CONDITIONS), i.harness),
        lambda i, **kw: car.evidence_experiment(CASE_PATH, i.harness, CONDITIONS, **kw),
        lambda i: build_command(i, *(f"--experiment={name}" for name in CONDITIONS)),
        lambda i: start_on_page(i, "experiments", "Run the experiment"),
        respond=lambda _: "I defer.",
        interrupt_after=5,
    ),
    Feature(
        "dry run",
        lambda i: DryRunJob(i.trace, i.harness),
        start_on_page=lambda i: click_button(i.open_page("setup"), "Test replay"),
        interrupt_after=4,
    ),
]
