"""Tests of the Beliefs page."""

import re
from dataclasses import replace

from playwright.sync_api import expect

import car_core as car
from car_core.scenarios import research
from pages.views.beliefs import jobs as beliefs_jobs
from tests.beliefs.helpers import (
    build_belief_fields,
    build_trace,
    build_trajectory,
    get_sample,
    handle_evaluator_request,
    write_jsonl,
)
from tests.comparison.agents import FAILED_RUN, REFUND_HARNESS


def click_center(page, target):
    """Click the centre of `target` by coordinates: Plotly handles events on an overlay."""
    expect(target).to_be_visible()
    box = target.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def test_the_samples_show_their_pivots_and_audit_with_no_key(page, dashboard):
    url, step = dashboard(), research.SUMMARY_STEP
    page.goto(f"{url}/?run={get_sample('research').trace.id}")
    expect(page.get_by_text("Step · replay channel")).to_be_visible()

    page.get_by_role("link", name="Beliefs").click()
    expect(page.get_by_text(f"At step {step} the run turned away from the right")).to_be_visible()
    click_center(page, page.locator(".scatterlayer .trace:has(.textpoint) .point"))
    detail = page.locator(".st-key-belief_step")
    expect(detail).to_contain_text(f"Step {step} · pivot · damage")
    expect(detail.locator(".car-belief-text").first).to_contain_text("Here is my summary")
    expect(page).to_have_url(re.compile(f"step={step}"))

    page.goto(f"{url}/beliefs?run={get_sample('belief_flip').trace.id}&view=channels")
    expect(page.get_by_role("heading", name=re.compile(r"appears in \d+ of 12"))).to_be_visible()
    click_center(page, page.locator(".textpoint").nth(2 * 4 + 1))
    expect(detail).to_contain_text("rationale-128 channel · ollama:smollm2-1.7b")
    expect(detail).to_contain_text("Rationale")
    expect(detail).to_contain_text("State that the evaluator saw")

    page.get_by_text("Across runs").click()
    expect(page.get_by_text("“save_note” steps do the most damage")).to_be_visible()


def test_a_users_own_runs_are_scored_from_the_page(page, dashboard, serve, tmp_path):
    server = serve(handle_evaluator_request)
    car.save([run := build_trace("It is red.", "No, <i>green</i>.")], tmp_path / "run.jsonl")
    asv = write_jsonl(tmp_path / "asv.jsonl", build_trajectory({}))
    url = dashboard(tmp_path / "run.jsonl", asv, env={"OPENAI_BASE_URL": server.url})
    page.goto(f"{url}/beliefs?run={run.id}")
    page.get_by_role("button", name="Candidates").click()
    listing = page.get_by_role("textbox", name="One a line")
    listing.fill("red\nred")
    page.get_by_role("button", name="Freeze").click()
    expect(page.get_by_role("alert")).to_contain_text("Line 2")
    listing.fill("red\ngreen\nblue")
    page.get_by_role("button", name="Freeze").click()
    expect(listing).to_be_hidden()

    page.get_by_role("button", name="Score").click()
    page.get_by_role("combobox", name="Server").click()
    page.get_by_role("option", name="OpenAI or compatible").click()
    expect(page.get_by_placeholder("From OPENAI_BASE_URL")).to_be_visible()
    page.get_by_role("combobox", name="Model").click()
    page.keyboard.type("mock")
    page.keyboard.press("Enter")
    start = page.get_by_role("button", name=re.compile("about 6 calls"))
    expect(start).to_be_visible()
    assert not server.requests
    start.click()
    expect(page.get_by_text("At step 1 the run turned from “red” to “green”.")).to_be_visible()
    expect(page).to_have_url(re.compile("view=steps"))
    page.goto(f"{url}/beliefs?run={run.id}&step=1")
    expect(page.get_by_text("No, <i>green</i>.").first).to_be_visible()

    line = {
        "trajectory_id": "t",
        "step_id": "s0",
        **build_belief_fields((0.2, 0.5, 0.3), (0.7, 0.2, 0.1)),
    }
    page.goto(f"{url}/beliefs?run={car.load(asv)[0].id}")
    page.get_by_role("button", name="Score").click()
    page.get_by_role("tab", name="From a file").click()
    upload = page.get_by_role("tabpanel", name="From a file").locator("input[type=file]")
    upload.set_input_files(write_jsonl(tmp_path / "beliefs.jsonl", line))
    expect(page.get_by_text("from “green” to the right answer, “red”")).to_be_visible()


def test_stored_rollouts_are_counted_again_only_after_new_work(home, monkeypatch):
    workspace, reads = car.Workspace(), []
    workspace.add([FAILED_RUN])
    read = beliefs_jobs.load_or_derive_replay_beliefs
    monkeypatch.setattr(
        beliefs_jobs, "load_or_derive_replay_beliefs", lambda *a: reads.append(a) or read(*a)
    )
    case = beliefs_jobs.BeliefContext.from_trace(
        FAILED_RUN, harness := replace(REFUND_HARNESS, version="1")
    )
    assert (case.load_replay_beliefs(), case.load_replay_beliefs(), len(reads)) == (None, None, 1)
    car.replay(FAILED_RUN, harness, car.do_resample(0), workspace=workspace)
    assert case.load_replay_beliefs().steps[0].before.belief
