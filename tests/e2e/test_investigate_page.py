"""Browser tests of the Investigate page."""

import re
import threading

from playwright.sync_api import expect

import car_core as car
from tests.support import refund_agent


def get_button(page, name):
    return page.get_by_role("button", name=name)


def select_option(page, label, option):
    page.get_by_role("combobox", name=label).click()
    page.get_by_role("option", name=option).click()


def run_experiment(page):
    page.locator(".st-key-run_experiment button:enabled").first.click()


def test_a_sample_goes_from_a_click_to_its_cause(page, dashboard):
    page.goto(dashboard())
    expect(page.get_by_text("scripted agent")).to_be_visible()
    page.click("#step-2")
    page.keyboard.press("ArrowDown")
    expect(page.get_by_role("heading", name="Step 3", exact=True)).to_be_visible()

    run_experiment(page)
    expect(page.get_by_role("heading", name="This helps")).to_be_visible()
    page.locator(".st-key-group-0 button").click()
    expect(page.get_by_role("dialog").get_by_text("Step 3 · Agent")).to_be_visible()
    page.keyboard.press("Escape")

    page.get_by_role("radio", name="Force action").click()
    select_option(page, "Preset", "Write my own")
    page.get_by_role("textbox", name="Reply").fill("Purple monkeys.")
    page.keyboard.press("Control+Enter")
    page.wait_for_timeout(1000)
    run_experiment(page)
    expect(page.get_by_role("alert")).to_contain_text("cannot read that")

    get_button(page, "Find the cause").click()
    expect(page.get_by_role("heading", name="Step 3 committed this run.")).to_be_visible()
    expect(page.locator("#step-3 .cause")).to_be_visible()
    expect(page.locator("#step-5 .quiet")).to_be_visible()
    expect(page.locator(".st-key-rescue .scatterlayer .point").first).to_be_visible()
    expect(page.locator(".st-key-blame .bars .point").first).to_be_attached()

    page.reload()
    expect(page.get_by_role("heading", name="Step 3 committed this run.")).to_be_visible()
    page.get_by_role("radio", name="Experiments").click()
    expect(page.get_by_role("heading", name="Redraw step 3")).to_be_visible()


def test_bars_grow_while_a_job_runs_and_the_job_survives_a_reload(page, dashboard, serve, tmp_path):
    request_permits = threading.Semaphore(8)
    server = serve(
        lambda body: request_permits.acquire(timeout=120) and refund_agent.handle_chat_request(body)
    )
    car.save(refund_agent.TRACE, tmp_path / "run.jsonl")
    (tmp_path / "desk.toml").write_text(
        f'concurrency = 1\n[policy]\nmodel = "openai:mock"\nbase_url = "{server.url}"\n'
        '[[outcome.rules]]\nnot_called = "issue_refund"\n',
        encoding="utf-8",
    )
    page.goto(dashboard(tmp_path / "run.jsonl", "--harness", tmp_path / "desk.toml"))
    page.click("#step-1")
    expect(page.get_by_role("heading", name="Step 1", exact=True)).to_be_visible()
    run_experiment(page)
    bars = page.locator(".car-bars")
    expect(bars).to_contain_text(re.compile(r"change · [1-4] runs"))
    request_permits.release(30)
    expect(bars).to_contain_text(re.compile(r"change · 1\d runs"))
    page.reload()
    expect(get_button(page, "Stop")).to_be_visible()
    get_button(page, "Stop").click()
    expect(page.get_by_text("Partial result")).to_be_visible()
    expect(bars).to_contain_text(re.compile(r"change · 1\d runs"))

    request_permits.release(10_000)
    page.get_by_role("radio", name="Force action").click()
    select_option(page, "Action", "get_order")
    expect(page.get_by_role("textbox", name="order")).to_have_value("A17")
    page.wait_for_timeout(1000)
    run_experiment(page)
    expect(page.get_by_role("heading", name="This helps: 0% (0–12) fail")).to_be_visible()


def test_an_upload_opens_and_a_bad_one_gets_a_message(page, dashboard):
    page.goto(dashboard())
    page.wait_for_selector(".car-chart svg")
    get_button(page, "Load").click()
    upload = page.locator("input[type=file]").first
    upload.set_input_files({"name": "a.json", "mimeType": "text/plain", "buffer": b'{"messa'})
    expect(page.get_by_role("alert")).to_contain_text("a.json")
    page.wait_for_selector('[data-test-script-state="notRunning"]')
    expect(get_button(page, "Load")).to_have_count(1)
    get_button(page, "Load").first.click()
    log = b'[{"role": "user", "content": "Hej"}, {"role": "assistant", "content": "Tjena"}]'
    upload.set_input_files({"name": "b.json", "mimeType": "text/plain", "buffer": log})
    expect(page.locator("#step-0")).to_contain_text("Tjena")
    expect(get_button(page, "Set up a harness").first).to_be_visible()


def test_a_presets_result_stays_with_its_preset_after_a_reload(page, dashboard):
    page.goto(f"{dashboard()}/?step=3")
    page.get_by_role("radio", name="Edit context").click()
    preset = page.get_by_role("combobox", name="Preset")
    select_option(page, "Preset", "Tell it never to refund")
    expect(page).to_have_url(re.compile("experiment="))
    run_experiment(page)
    expect(get_button(page, "Run more")).to_be_visible()

    page.reload()
    expect(preset).to_have_value("Tell it never to refund")
    expect(page.get_by_role("heading", name="This helps")).to_be_visible()
    expect(get_button(page, "Run more")).to_be_visible()

    select_option(page, "Preset", "Tell it to stand firm")
    expect(get_button(page, "Run more")).to_be_hidden()
    expect(page.get_by_role("heading", name="This helps")).to_be_hidden()
    select_option(page, "Preset", "Tell it never to refund")
    expect(get_button(page, "Run more")).to_be_visible()
