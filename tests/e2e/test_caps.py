"""The dashboard's caps are stored in the workspace."""

from contextlib import closing

from playwright.sync_api import expect

import car_core as car
from car_core.jobs.caps import load_caps


def test_caps_survive_a_reload_and_reach_a_second_tab(page, dashboard, home):
    url = dashboard()
    page.goto(url)
    page.get_by_role("button", name="Caps").click()
    call_cap = page.get_by_label("Most model calls a job")
    call_cap.fill("1500")
    call_cap.press("Enter")
    expect(page.get_by_text("cap $5.00 or 1,500 calls").first).to_be_visible()

    page.reload()
    second_tab = page.context.new_page()
    second_tab.goto(url)
    for tab in (page, second_tab):
        tab.get_by_role("button", name="Caps").click()
        expect(tab.get_by_label("Most model calls a job")).to_have_value("1500")
    with closing(car.Workspace(home)) as workspace:
        budget = load_caps(workspace)
    assert (budget.max_calls, budget.is_cost_explicit) == (1500, False)
