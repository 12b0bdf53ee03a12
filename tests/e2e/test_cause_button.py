"""AppTest tests of the "Find the cause" button and its caption."""

import threading

import pytest
from streamlit.testing.v1 import AppTest

import car_core as car
from car_core.attribution.verdict import Cause
from car_core.paths import APP_DIRECTORY
from pages.shared.context import get_app_context
from tests.support import refund_agent
from tests.support.interfaces import Inputs, click_button
from tests.support.server import RawResponse


def get_html(app):
    return "".join(element.proto.body for element in app.get("html"))


def wait_for_jobs():
    assert all(run.wait(120) for run in get_app_context().jobs.list_running())


@pytest.fixture
def inputs(serve, tmp_path):
    return Inputs.write(tmp_path, serve(refund_agent.handle_chat_request).url)


def test_the_button_is_enabled_if_the_job_finishes_during_the_script_run(
    serve, tmp_path, monkeypatch
):
    can_respond = threading.Event()
    server = serve(lambda body: can_respond.wait(120) and refund_agent.handle_chat_request(body))
    app = Inputs.write(tmp_path, server.url).open_page("investigate")

    def finish_job():
        can_respond.set()
        wait_for_jobs()

    # The page calls this function after the button and before the verdict.
    monkeypatch.setattr("pages.shared.evidence_outcome.render_outcome_notice", finish_job)
    click_button(app, "Find the cause")
    assert not next(button for button in app.button if button.label == "Find the cause").disabled


def test_a_rerun_with_the_previous_query_string_keeps_the_decisive_step(inputs):
    app = click_button(inputs.open_page("investigate"), "Find the cause")
    wait_for_jobs()
    assert app.run().session_state["step"] == 1
    app.query_params["step"] = "0"
    assert app.run().session_state["step"] == 1
    app.query_params["step"] = "2"
    assert app.run().session_state["step"] == 2


def test_the_redraw_button_does_not_displace_the_find_button(inputs):
    app = click_button(inputs.open_page("investigate"), "Find the cause")
    wait_for_jobs()
    labels = [button.label for button in app.run().button]
    assert labels[:2] == ["Redraw result", "Find the cause"]
    assert "fitted drop of" in get_html(app)


def test_the_caption_quotes_calls_needed_above_the_initial_estimate(inputs, monkeypatch):
    app = click_button(inputs.open_page("investigate"), "Find the cause")
    wait_for_jobs()
    monkeypatch.setattr(Cause, "partial", True)
    monkeypatch.setattr(Cause, "calls_needed", 90_000)
    assert "going on takes about 90,000 calls" in get_html(app.run())


def test_an_error_before_the_first_rollout_is_shown_without_a_verdict(serve, tmp_path):
    inputs = Inputs.write(tmp_path, serve(lambda body: RawResponse(401)).url)
    app = click_button(inputs.open_page("investigate"), "Find the cause")
    wait_for_jobs()
    html = get_html(app.run())
    assert "status 401" in html and "This run failed." in html
    assert "Settling it" not in html and "Partial result" not in html


def test_a_passed_run_does_not_suggest_finding_the_cause():
    runs = car.load(APP_DIRECTORY / "sample_traces" / "recovery.jsonl")
    app = AppTest.from_file(str(APP_DIRECTORY / "pages" / "investigate.py"), default_timeout=120)
    app.query_params["run"] = next(run.id for run in runs if run.passed)
    html = get_html(app.run())
    assert "recorded as passed" in html and "press Find the cause" not in html
