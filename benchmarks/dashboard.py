"""Measure the dashboard's latency in Chromium.

python -m uv run python benchmarks/dashboard.py
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from long_agent import LongAgent, build_harness_toml, serve_agent
from playwright.sync_api import sync_playwright

import car_core as car

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support.dashboard import run_dashboard

# Timed inside the page, from the input to the first frame that shows the answer.
WAIT_UNTIL_SCRIPT = """async ([act, selector, text]) => {
  const began = performance.now();
  eval(act);
  const matches = (element) => new RegExp(text).test(element.textContent);
  const shown = () => [...document.querySelectorAll(selector)].some(matches);
  while (!shown() && performance.now() - began < 60000) await new Promise(requestAnimationFrame);
  return performance.now() - began;
}"""
ARROW_DOWN_SCRIPT = (
    "document.body.dispatchEvent(new KeyboardEvent('keydown', {key: 'ArrowDown', bubbles: true}))"
)


def build_click_script(label):
    return (
        f"[...document.querySelectorAll('button')].find((b) => /{label}/.test(b.innerText)).click()"
    )


def wait_until_idle(page):
    page.wait_for_timeout(400)
    page.wait_for_selector('[data-test-script-state="notRunning"]')


def measure_step_selection(page, first):
    clicks, keys = [], []
    for step in range(first, first + 700, 100):
        for times, action_script, expected_step in (
            (clicks, f"document.getElementById('step-{step}').click()", step),
            (keys, ARROW_DOWN_SCRIPT, step + 1),
        ):
            times.append(
                page.evaluate(
                    WAIT_UNTIL_SCRIPT, [action_script, ".car-heading", f"^Step {expected_step}$"]
                )
            )
            page.wait_for_timeout(230)
    return f"click {statistics.median(clicks):.0f} ms, key {statistics.median(keys):.0f} ms"


def measure_sample_run(page, home):
    start_time = time.perf_counter()
    with run_dashboard(home) as url:
        page.goto(url)
        page.wait_for_selector(".car-step")
        paint = time.perf_counter() - start_time
        page.wait_for_timeout(2000)
        page.click("#step-3")
        wait_until_idle(page)
        bars = page.evaluate(WAIT_UNTIL_SCRIPT, [build_click_script(r"Run\s*$"), ".car-bars", "%"])
        wait_until_idle(page)
        start_time = time.perf_counter()
        page.evaluate(
            WAIT_UNTIL_SCRIPT,
            [build_click_script("Find the cause"), ".car-caption", "% posterior"],
        )
        page.wait_for_selector(".st-key-blame .bars .point")
        return paint, bars / 1000, time.perf_counter() - start_time


def measure_long_run(page, directory):
    with serve_agent(2000, 1000, 0.1) as server:
        trace = car.Trace.from_messages(LongAgent(2000, 1000).build_recording(), passed=False)
        car.save(trace, directory / "long.jsonl")
        (directory / "long.toml").write_text(build_harness_toml(server), encoding="utf-8")
        with run_dashboard(
            directory, directory / "long.jsonl", "--harness", directory / "long.toml"
        ) as url:
            page.goto(url)
            page.wait_for_selector("#step-1999", state="attached")
            page.wait_for_timeout(2000)
            print(f"2,000 steps, idle: {measure_step_selection(page, 100)}")
            page.get_by_role("button", name="Find the cause").click()
            page.get_by_test_id("stMain").get_by_role("button", name="Stop").wait_for()
            page.wait_for_timeout(3000)
            print(f"2,000 steps, during a job: {measure_step_selection(page, 1100)}")


def measure_help_seconds():
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "car_core", "--help"], capture_output=True, check=True)
    return time.perf_counter() - start_time


def main():
    print(f"--help: {statistics.median(measure_help_seconds() for _ in range(5)):.2f} s")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as directory:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def open_page():
            return browser.new_page(viewport={"width": 1366, "height": 768})

        trials = []
        for trial in range(3):
            with open_page() as page:
                trials.append(measure_sample_run(page, Path(directory) / str(trial)))
        paint, bars, cause = map(statistics.median, zip(*trials, strict=True))
        print(f"command to first paint, in a new workspace: {paint:.2f} s")
        print(f"Run to first bars: {bars:.2f} s; Find the cause to both charts: {cause:.2f} s")
        measure_long_run(open_page(), Path(directory))


if __name__ == "__main__":
    main()
