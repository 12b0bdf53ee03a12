"""Browser test of the verdict on an agent that can recover."""

from playwright.sync_api import expect

from car_core.scenarios import samples


def test_the_decisive_step_is_selected_marked_and_offered_as_a_fix(dashboard, page):
    trace = next(sample.trace for sample in samples() if sample.scenario == "recovery")
    page.goto(f"{dashboard()}?run={trace.id}")
    page.get_by_role("button", name="Find the cause").click()
    expect(page.get_by_text("Step 1 lost this run")).to_be_visible()
    expect(page.get_by_role("button", name="Redraw result")).to_be_visible()
    page.reload()
    expect(page.locator(".car-redraw").first).to_contain_text("open_export(q3-final)")
    expect(page.locator(".car-step", has_text="◆ cause")).to_contain_text("open_export")
    expect(page.locator(".car-step", has_text="last chance")).to_contain_text("check_region")
    page.get_by_text("Test a fix", exact=True).click()
    page.get_by_role("combobox", name="Fixes to test").click()
    expect(page.get_by_text("At step 1, force open_export(q3-final)")).to_be_visible()
