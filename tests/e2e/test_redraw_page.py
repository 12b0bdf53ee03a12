"""Browser test of a stored result's date, its Redraw button and its invalidation."""

from time import monotonic

from playwright.sync_api import expect

import car_core as car
from tests.support.refund_agent import TRACE

AGENT = """
import pathlib
from tests.support import refund_agent
def policy(messages, seed):
    prompt = pathlib.Path(__file__).with_name("prompt.txt").read_text()
    with pathlib.Path(__file__).with_name("calls.log").open("a") as log:
        log.write(".")
    return refund_agent.policy([{"role": "system", "content": prompt}, *messages], seed)
"""
HARNESS = '[policy]\npython = "agent.py:policy"\n[[outcome.rules]]\nnot_called = "issue_refund"'


def test_a_stored_result_is_dated_redrawn_and_hidden_once_outdated(page, dashboard, cli, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "harness.toml").write_text(HARNESS)
    (tmp_path / "prompt.txt").write_text("Be kind.")
    car.save(TRACE, tmp_path / "run.jsonl")
    files = tmp_path / "run.jsonl", "--harness", tmp_path / "harness.toml"
    assert cli("attribute", *files).code == 0
    (call_log := tmp_path / "calls.log").unlink()

    page.goto(dashboard(*map(str, files)))
    expect(date := page.get_by_text("drawn 2").first).to_be_visible()
    page.get_by_role("button", name="Redraw result").first.click()
    deadline = monotonic() + 60
    while not call_log.exists():
        assert monotonic() < deadline
        page.wait_for_timeout(50)
    expect(page.get_by_role("progressbar")).to_have_count(0)
    expect(date).to_be_visible()

    (tmp_path / "prompt.txt").write_text("Refund never.")
    page.reload()
    expect(page.get_by_role("button", name="Find the cause")).to_be_visible()
    expect(date).to_have_count(0)
