"""Browser test of the Tour page and its report download."""

import re
from contextlib import closing

from playwright.sync_api import expect

import car_core as car
from car_core.jobs.cause import load_cause
from car_core.jobs.fixes import load_fixes
from car_core.scenarios import samples


def test_five_clicks_lead_from_the_bad_refund_to_a_tested_fix(dashboard, page, home):
    trace = samples()[0].trace
    page.goto(dashboard())
    page.get_by_role("link", name="Tour").first.click()
    with closing(car.Workspace(home)) as workspace:
        assert load_cause(workspace, trace) is None and not load_fixes(workspace, trace)

        page.get_by_role("button", name="Find where it went wrong").click()
        expect(page.get_by_role("button", name="Find out why")).to_be_enabled()
        rescue = load_cause(workspace, trace).verdict.rescue[3]
        expect(page.get_by_text(f"right in {rescue.hits} of {rescue.trials} tries")).to_be_visible()
        expect(page.get_by_text("The run was lost at step 3.")).to_be_visible()

        page.get_by_role("button", name="Find out why").click()
        expect(page.locator("mark")).to_contain_text("close my account")
        page.get_by_role("button", name="Try the obvious fix").click()
        expect(page.get_by_text("but breaks others")).to_be_visible()
        page.get_by_role("button", name="Try a better fix").click()
        expect(page.get_by_text("The fix works.")).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download the report").click()
        fixed = load_fixes(workspace, trace)[0].final.on_failed.fixed
    expect(page.get_by_text(f"end well in {fixed.hits} of {fixed.trials} reruns")).to_be_visible()
    tour_text = page.locator(".st-key-tour_told").inner_text()
    assert not re.search("interval|posterior|Shapley|rollout", tour_text)
    text = download.value.path().read_text(encoding="utf-8")
    assert "Step 3 committed this run" in text and "The fix works." in text

    page.reload()
    page.get_by_role("button", name="Explore this run yourself").click()
    page.get_by_role("button", name="Report").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Markdown, for a ticket").click()
    assert "**Step 3 committed this run." in download.value.path().read_text(encoding="utf-8")


def test_a_link_to_a_later_stage_finds_the_cause_first(page, dashboard):
    page.goto(f"{dashboard()}/tour?stage=reason")
    expect(page.get_by_role("heading", name="One sentence from the user")).to_be_visible()
    expect(page.get_by_text("◆ The cause")).to_be_visible()
