"""AppTest tests of the Runs page's Shared causes view."""

from pages.shared.context import get_app_context
from tests.support import refund_agent
from tests.support.interfaces import Inputs, click_button


def get_html(app):
    return "".join(element.proto.body for element in app.get("html"))


def find_causes(app):
    click_button(app, "Find the causes of 1 failure")
    assert all(run.wait(120) for run in get_app_context().jobs.list_running())
    return get_html(app.run())


def test_a_refusal_is_forgotten_once_the_rule_is_fixed(serve, tmp_path):
    inputs = Inputs.write(tmp_path, serve(refund_agent.handle_chat_request).url)
    correct_harness = inputs.harness_path.read_text(encoding="utf-8")
    wrong_harness = correct_harness.replace('not_called = "issue_refund"', 'not_called = "other"')
    inputs.harness_path.write_text(wrong_harness, encoding="utf-8")
    app = inputs.open_page("runs", view="Shared causes", file=inputs.trace_path.name)
    assert "could not be attributed" in find_causes(app)

    inputs.harness_path.write_text(correct_harness, encoding="utf-8")
    assert "could not be attributed" not in get_html(app.run())
    assert "was lost at a call to issue_refund" in find_causes(app)
