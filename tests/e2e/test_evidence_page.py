"""Tests for the evidence charts and the Evidence page."""

from playwright.sync_api import expect

import car_core as car
from car_core.charts.evidence import build_break_figure, build_break_rows
from car_core.charts.evidence_chain import (
    build_chain_html,
    build_chain_links,
    build_graph_nodes,
    build_requirements_html,
)
from car_core.evidence import audit_run, summarise_audits
from tests.evidence.helpers import build_action_event, build_required_reads, build_run, score_events

HTML_PAYLOAD = "<img src=x onerror=alert(1)>"


def build_unsupported_refund_run():
    read = ("get_charge", {"charge_id": "C1"}, {"charge_id": "C1", "note": HTML_PAYLOAD})
    refund = ("refund_charge", {"charge_id": "C2", "note": HTML_PAYLOAD}, "done")
    return build_run("Refund C2.", read, refund, passed=True)


def test_links_and_literal_text():
    result = audit_run(build_unsupported_refund_run())
    assert build_chain_links(result.actions)["m0"] == "missing"
    assert "<img" not in build_chain_html(result, result.actions, "") + build_requirements_html(
        result.actions
    )


def test_the_graph_shows_what_was_done():
    events = (
        build_action_event("cancel_event", event_id="EV-290"),
        build_action_event("release_booking", booking_id="HB-1"),
    )
    nodes = build_graph_nodes(
        score_events("v3-concert", *build_required_reads("v3-concert"), *events)
    )
    assert [(n.level, n.state) for n in nodes] == [(0, "done"), (1, "not done"), (1, "refused")]


def test_failure_kind_rows():
    rows = build_break_rows({"a": summarise_audits([audit_run(build_unsupported_refund_run())])})
    assert [(row.kind, row.rate.hits) for row in rows] == [("acted early", 1), ("acted wrongly", 0)]
    assert list(build_break_figure(rows).data[0].y) == [1, 0]


def test_follow_an_unsupported_action_to_its_missing_read(page, dashboard, tmp_path):
    car.save(
        [build_run("Hello.", passed=False), build_unsupported_refund_run()],
        file := tmp_path / "desk.jsonl",
    )
    page.goto(f"{dashboard(file)}/evidence?view=runs")
    page.get_by_role("button", name="acted early, yet passed").click()
    expect(
        page.get_by_role("heading", name="Refunded charge C2, but only C1 was read.")
    ).to_be_visible()
    page.get_by_role("button", name="missing read").click()
    expect(page.get_by_role("heading", name="The missing read")).to_be_visible()
    expect(page.locator(".ev-row.missing.seen")).to_contain_text("get_charge(C2)")
    page.reload()
    expect(page.locator("code")).to_contain_text("charge_id = C2")

    page.get_by_text("Rules", exact=True).click()
    page.get_by_role("button", name="Add rule").click()
    expect(
        page.get_by_text("get_charge must have been read for the same charge_id")
    ).to_be_visible()

    page.get_by_text("Experiments", exact=True).click()
    page.get_by_role("button", name="Run the experiment").click()
    expect(page.get_by_role("heading", name="acts less often")).to_be_visible()
    assert page.locator("img[src=x]").count() == 0
    page.goto(page.url.partition("&result=")[0])
    expect(page.get_by_role("heading", name="acts less often")).to_be_visible()


def test_find_the_cause_changes_the_outcome_on_investigate_only(page, dashboard):
    url = dashboard()
    page.goto(f"{url}/evidence?view=rules")
    page.get_by_role("textbox", name="Rules").fill(
        '[[evidence]]\nbefore = "issue_refund"\nread = "escalate"'
    )
    page.get_by_role("textbox", name="Rules").blur()
    page.get_by_role("button", name="Save rules").click()
    expect(page.get_by_text("escalate must have been read")).to_be_visible()
    page.get_by_text("This run", exact=True).click()
    page.get_by_role("button", name="Find the cause").click()
    notice = page.get_by_text("a rollout passes if the evidence check")
    expect(notice).to_be_visible()
    page.reload()
    expect(notice).to_be_visible()
    # The sample's stored belief chart belongs to its own outcome.
    expect(page.get_by_text("Redraw each step to see where the run turned.")).to_be_visible()

    other_tab = page.context.new_page()
    other_tab.goto(url)
    expect(other_tab.get_by_text("replay channel")).to_be_visible()
    page.get_by_role("button", name="Use the run's own outcome").click()
    expect(page.get_by_text("replay channel")).to_be_visible()
