"""Browser tests of the Compare page and of testing a fix."""

import os
import subprocess
import sys
from dataclasses import replace

from playwright.sync_api import expect

import car_core as car
from tests.comparison.agents import ESCALATED_RUN, FAILED_RUN


def run_pytest(path, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", path.name]
    process = subprocess.run(
        command, cwd=path.parent, env=os.environ | variables, capture_output=True
    )
    return process.returncode, process.stdout.decode(errors="replace")


def get_button(page, name):
    return page.get_by_role("button", name=name).first


def test_from_a_failed_sample_to_an_exported_test(page, dashboard, tmp_path):
    page.goto(dashboard())
    get_button(page, "Find the cause").click()
    expect(page.get_by_text("Step 3 committed this run")).to_be_visible()
    expect(get_button(page, "Find the cause")).to_be_enabled()
    page.get_by_text("Why here?", exact=True).click()
    get_button(page, "Find what drives it").click()
    expect(page.get_by_text("With it the run fails")).to_be_visible()
    expect(get_button(page, "Stop")).to_be_hidden()
    expect(page.locator("mark")).to_contain_text("close my account")

    page.get_by_text("Test a fix", exact=True).click()
    for fix in ("never to refund", "to stand firm"):
        page.get_by_role("combobox", name="Fixes to test").fill(fix.removeprefix("to "))
        page.get_by_role("option", name=f"Tell it {fix}").click()
    page.keyboard.press("Escape")
    get_button(page, "Test the fix").click()
    expect(page.get_by_text("from a second round of fresh rollouts")).to_be_visible()
    expect(page.get_by_text("Tell it to stand firm · The fix works.")).to_be_visible()
    with page.expect_download() as download:
        get_button(page, "Export as pytest").click()
    download.value.save_as(path := tmp_path / "test_fix.py")

    code, output = run_pytest(path)
    assert (code, "FAILED test_fix.py::test_agent[the failure is fixed]" in output) == (1, True)
    assert run_pytest(path, CAR_APPLY_FIX="1")[0] == 0


def test_the_compare_page(page, dashboard, tmp_path):
    url = dashboard()
    page.goto(f"{url}/compare")
    expect(page.get_by_text("cleanup-check-first is better than cleanup-baseline.")).to_be_visible()
    expect(page.get_by_text("“never acted” rises from 0%")).to_be_visible()
    expect(page.get_by_text("First real difference: at step 1")).to_be_visible()
    page.locator(".st-key-compare_table .dvn-scroller").click(position={"x": 30, "y": 130})
    page.wait_for_url("**task=vol-*")

    page.get_by_text("Run now", exact=True).click()
    get_button(page, "Make a variant").click()
    page.get_by_text("Tell it to check first").click()
    expect(page.get_by_role("dialog").locator(".car-bars")).to_contain_text("Always look")
    page.get_by_role("textbox", name="Name").fill("Careful")
    page.keyboard.press("Enter")
    get_button(page, "Add the variant").click()
    expect(page.get_by_text("How “Careful” differs")).to_be_visible()
    get_button(page, "Run the comparison").click()
    expect(page.get_by_text("Careful is better than Unchanged.")).to_be_visible()
    page.reload()
    page.get_by_role("combobox", name="Against").click()
    page.get_by_role("option", name="Careful").click()
    page.keyboard.press("Escape")
    get_button(page, "Make a variant").click()
    page.get_by_role("tab", name="Your variants").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(get_button(page, "Run the comparison")).to_be_disabled()

    paths = tmp_path / "before.jsonl", tmp_path / "after.jsonl"
    for path, run in zip(paths, (FAILED_RUN, ESCALATED_RUN), strict=True):
        car.save([replace(run, passed=None, task_id=str(n)) for n in range(7)], path)
    page.get_by_text("Recorded", exact=True).click()
    expect(page.get_by_text("“never acted” rises from 0%")).to_be_visible()
    get_button(page, "Load").click()
    page.locator("input[type=file]").set_input_files(paths)
    expect(page.get_by_text("No run of before says whether it passed.")).to_be_visible()
    page.get_by_role("combobox", name="Tool").first.fill("issue_refund")
    page.keyboard.press("Enter")
    get_button(page, "Score every side").click()
    expect(page.get_by_text("after is better than before.")).to_be_visible()


def add_variant(page, name, preset):
    get_button(page, "Make a variant").click()
    page.get_by_role("dialog").get_by_text(preset).click()
    expect(page.get_by_role("dialog").locator(".car-bars")).to_be_visible()
    page.get_by_role("textbox", name="Name").fill(name)
    page.keyboard.press("Enter")
    get_button(page, "Add the variant").click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_each_tested_fix_can_be_reopened_and_exported(page, dashboard):
    page.goto(f"{dashboard()}/?view=Test+a+fix")
    expect(get_button(page, "Stop")).to_be_hidden()
    add_variant(page, "Mine", "Tell it to stand firm")
    get_button(page, "Test the fix").click()
    expect(get_button(page, "Export as pytest")).to_be_visible()
    add_variant(page, "Mine", "Tell it never to refund")
    expect(page.get_by_text("This selection has not been tested yet")).to_be_visible()
    get_button(page, "Test the fix").click()
    expect(get_button(page, "Each run")).to_be_visible()
    page.reload()
    expect(page.get_by_text("It breaks “")).to_be_visible()
    page.get_by_role("combobox", name="Tested fixes").click()
    page.get_by_role("option", name="1. Mine · The fix works.").click()
    expect(get_button(page, "Export as pytest")).to_be_enabled()


def test_the_change_just_run_is_offered_as_a_fix(page, dashboard):
    page.goto(f"{dashboard()}/?step=3")
    page.get_by_text("Edit context", exact=True).click()
    expect(page.get_by_role("combobox", name="Preset")).to_be_visible()
    page.locator(".st-key-run_experiment button").click()
    expect(get_button(page, "Run more")).to_be_enabled()
    page.get_by_text("Test a fix", exact=True).click()
    get_button(page, "Test the fix").click()
    expect(page.get_by_text("Fix against control")).to_be_visible()
