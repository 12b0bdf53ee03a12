"""Browser test of a dialog that is open when a background job finishes."""

import threading

from playwright.sync_api import expect

from tests.support import fault_injection, refund_agent


def test_a_finishing_job_leaves_a_dialog_open(page, dashboard, serve, tmp_path):
    may_respond = threading.Event()
    server = serve(lambda body: may_respond.wait(60) and refund_agent.handle_chat_request(body))
    page.goto(f"{dashboard(*fault_injection.write_replay_files(tmp_path, server.url))}/compare")
    page.get_by_text("Run now", exact=True).click()
    open_button = page.get_by_role("button", name="Make a variant")
    prompt = page.get_by_role("textbox", name="System prompt")
    open_button.click()
    prompt.fill("Refund never.")
    prompt.blur()
    page.get_by_role("button", name="Add the variant").click()
    page.get_by_role("button", name="Run the comparison").click()
    expect(progress_bar := page.locator(".car-progress")).to_be_visible()

    open_button.click()
    prompt.fill("An unsaved prompt")
    may_respond.set()
    expect(progress_bar).to_have_count(0)
    page.wait_for_timeout(1000)
    expect(prompt).to_have_value("An unsaved prompt", timeout=1000)
    page.get_by_role("dialog").get_by_role("button", name="Close").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.get_by_role("button", name="Redraw result")).to_be_visible()
