"""Tests of the Debate page."""

import json
import re
import threading

from playwright.sync_api import expect

from car_core.debate import Citation, Debate, Turn
from pages.views.debate.turns import build_turns_html
from tests.debate.debaters import get_turn_index


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def test_the_sample_debate_is_refuted_by_replay(dashboard, page):
    url = dashboard()
    page.goto(f"{url}/debate")
    click_button(page, "Run the scripted debate")
    expect(page.get_by_text("Both debaters blame step 5")).to_be_visible()
    expect(page.get_by_text("Scripted debaters, not models")).to_be_visible()
    expect(page.get_by_text("This is an opinion")).to_be_visible()
    expect(page.locator(".debate-turn")).to_have_count(4)
    expect(page.locator(".debate-turn").last).to_contain_text("concedes")

    click_button(page, "Check by replay")
    check = page.locator(".debate-check")
    expect(check).to_contain_text("Refuted by replay: step 5")
    expect(check).to_contain_text("rescues 0 of 40")
    expect(check).to_contain_text("already lost at step 3")
    expect(page.get_by_text("This is an opinion")).to_have_count(0)

    page.get_by_role("link", name="✓ step 5").first.click()
    expect(page.get_by_role("option", selected=True)).to_contain_text("issue_refund")

    page.goto(f"{url}/debate?on=Batch")
    click_button(page, "Run the scripted debate")
    expect(page.get_by_text(re.compile("over 12 questions"))).to_be_visible()
    expect(page.locator(".js-plotly-plot")).to_have_count(4)
    click_button(page, "Delete")
    click_button(page, "Delete the batch")
    expect(page.get_by_text("Run the scripted debate on the sample")).to_be_visible()


def test_turns_arrive_one_by_one_and_no_consensus_shows_both(dashboard, page, serve, tmp_path):
    resume_event = threading.Event()

    def handle_request(body):
        if get_turn_index(body["messages"]) == 1:
            resume_event.wait(60)
        return f"<b>bold</b>\nAnswer: {'yes' if body['model'] == 'ayes' else 'no'}"

    page.goto(dashboard(env={"OPENAI_BASE_URL": serve(handle_request).url}) + "/debate?on=Question")
    click_button(page, "Choose two models")
    for tab, name in (("First debater", "ayes"), ("Second debater", "noes")):
        page.get_by_role("tab", name=tab).click()
        form = page.get_by_role("tabpanel", name=tab)
        form.get_by_role("combobox", name="Server").click()
        page.get_by_role("option", name="OpenAI or compatible").click()
        expect(form.get_by_placeholder("From OPENAI_BASE_URL")).to_be_visible()
        form.get_by_role("combobox", name="Model").fill(name)
        page.keyboard.press("Enter")
    click_button(page, "Use these models")
    expect(page.get_by_text("openai:ayes against openai:noes")).to_be_visible()
    page.get_by_role("textbox", name="Question").fill("Does rain wet the street?")
    click_button(page, "Start the debate")

    expect(page.get_by_text("Turn 2 has not arrived")).to_be_visible()
    expect(page.locator(".debate-turn")).to_have_count(1)
    resume_event.set()
    expected_sentence = "No consensus: openai:ayes answers yes and openai:noes answers no."
    expect(page.get_by_text(expected_sentence)).to_be_visible()
    expect(page.locator(".debate-turn").last).to_contain_text("<b>bold</b>")

    file = tmp_path / "mine.json"
    file.write_text(json.dumps([{"question": "So?", "answer": "no"}]), encoding="utf-8")
    page.get_by_text("Batch", exact=True).click()
    click_button(page, "Questions")
    page.locator("input[type=file]").set_input_files(file)
    expect(page.get_by_text("mine.json: 1 question")).to_be_visible()
    page.keyboard.press("Escape")
    click_button(page, "Start the debate")
    expect(page.get_by_text(re.compile(r"over 1 question\."))).to_be_visible()


def test_model_output_is_html_escaped():
    markup = '"><img src=x>'
    citations = Citation(1, "misquoted", markup), Citation(9, "no_such_step")
    turn = Turn(0, markup, 1, agent=markup, citations=citations)
    html = build_turns_html(Debate("key", "run", markup, (markup, "b"), 0, (turn,)), "run")

    assert "<img" not in html
    assert "step=1" in html and "step=9" not in html
