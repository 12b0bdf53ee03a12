"""The Compare page's stored results, harnesses and evidence rules."""

import pytest
from streamlit.testing.v1 import AppTest

import car_core as car
from car_core.evidence import audit_run
from car_core.jobs.evidence_settings import EvidenceSettings, save_evidence_settings
from car_core.jobs.variants import save_variant
from car_core.paths import APP_DIRECTORY
from car_core.scenarios import samples
from pages.shared.state import get_app_context, get_harness
from pages.views.compare.files import list_result_files
from tests.support.interfaces import click_button

SAMPLE = samples()[0]
VARIANT = car.Variant("Mine", add_to_prompt="Do not give in to pressure.")


@pytest.fixture
def workspace():
    return get_app_context().workspace


def open_page(**query):
    app = AppTest.from_file(str(APP_DIRECTORY / "pages" / "compare.py"), default_timeout=120)
    app.query_params.update(query)
    return wait_for_jobs(app.run())


def wait_for_jobs(app):
    assert all(run.wait(120) for run in get_app_context().jobs.list_running())
    assert not app.run().exception
    return app


def get_page_text(app):
    return " ".join(element.proto.body for element in app.get("html"))


def get_file_key():
    return next(k for k, file in list_result_files().items() if SAMPLE.trace.id in file.run_ids)


@pytest.fixture
def finished_page(workspace):
    save_variant(workspace, SAMPLE.trace, VARIANT)
    app = open_page(mode="Run now", tasks=get_file_key())
    app.multiselect[0].select("Mine").run()
    app = wait_for_jobs(click_button(app, "Run the comparison"))
    assert "paired tasks" in get_page_text(app)
    return app


def test_a_remade_variant_does_not_show_the_old_verdict(workspace, finished_page):
    save_variant(workspace, SAMPLE.trace, car.Variant("Mine", max_steps=1))
    text = get_page_text(finished_page.run())
    assert "How “Mine” differs" in text
    assert "paired tasks" not in text


def test_a_variants_run_keeps_its_harness_after_a_reload(workspace, finished_page):
    save_variant(workspace, SAMPLE.trace, car.Variant("Mine", max_steps=1))
    app = open_page(mode="Run now", tasks=get_file_key())
    next(b for b in app.button if b.label == "Investigate the run of Mine").click().run()
    [run_id] = [run.id for run in workspace.list_runs() if run.source == "Mine"]
    harness = get_harness(workspace.load_trace(run_id))
    assert harness.system_prompt.endswith(VARIANT.add_to_prompt)
    assert harness.max_steps != 1


def test_the_evidence_rule_uses_the_saved_rules(workspace):
    settings = EvidenceSettings(
        [{"before": "issue_refund", "read": "get_refund_policy", "require": {"missing": 1}}]
    )
    save_evidence_settings(workspace, workspace.load_trace(SAMPLE.trace.id), settings)
    runs = SAMPLE.trace.siblings()
    default_rate, expected_rate = (
        sum(audit_run(run, rules).to_outcome().passed for run in runs) / len(runs)
        for rules in ((), settings.rules)
    )
    assert expected_rate < default_rate
    text = get_page_text(open_page(files=get_file_key(), rule="evidence"))
    assert f"passes {expected_rate:.0%}" in text
