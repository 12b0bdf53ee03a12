"""Time the Runs page in Chromium with 10,000 runs loaded.

python benchmarks/runs.py [--runs N]
"""

import argparse
import shutil
import statistics
import tempfile
import time
from contextlib import closing

from playwright.sync_api import sync_playwright

from car_core.importers import read_bytes
from car_core.workspace import Workspace
from tests.importers import logs
from tests.support.dashboard import run_dashboard


def measure_until_visible(action, locator):
    start = time.perf_counter()
    action()
    while not locator.is_visible():  # Playwright's waits use backoff, which would distort timing
        time.sleep(0.005)
    return time.perf_counter() - start


def measure_runs_page(page, url, count):
    def report(label, times):
        print(f"{label:<26} {statistics.median(times) * 1000:6.0f} ms")

    def search(task):
        box = page.get_by_placeholder("Search")
        box.fill(f"task {task},")
        box.press("Enter")

    def click(row):
        grid = page.locator(".st-key-runs_table .dvn-scroller")
        grid.click(position={"x": 150, "y": 46 + 28 * row})

    all_runs_label = page.get_by_text(f"of {count:,} runs failed")
    ready = page.get_by_role("button", name="Investigate")
    report(
        "first visit",
        [measure_until_visible(lambda: page.goto(f"{url}/runs?file=many.jsonl"), ready)],
    )
    report("reload", [measure_until_visible(page.reload, ready) for _ in range(3)])
    titles = {row: f"Task {1000 + row // 4}, trial {row % 4}" for row in (2, 5, 7, 9, 11)}
    headings = {row: page.get_by_role("heading", name=title) for row, title in titles.items()}
    report(
        "click a row",
        [measure_until_visible(lambda r=r: click(r), locator) for r, locator in headings.items()],
    )
    filter_times, reset_times = [], []
    for task in range(1001, 1006):
        filter_times.append(
            measure_until_visible(
                lambda task=task: search(task), page.get_by_text("of 4 runs failed")
            )
        )
        reset_times.append(measure_until_visible(lambda: search(""), all_runs_label))
    report("search, down to 4 runs", filter_times)
    report("search, back to all runs", reset_times)


def main(count):
    runs = (
        logs.make_tau_run(1000 + index // 4, index % 4, index % 3 > 0) for index in range(count)
    )
    with tempfile.TemporaryDirectory() as home:
        start = time.perf_counter()
        with closing(Workspace(home)) as workspace:
            workspace.add(read_bytes(logs.encode_json_lines(runs), "many.jsonl").traces)
        print(f"{f'load {count:,} runs':<26} {(time.perf_counter() - start) * 1000:6.0f} ms")
        with run_dashboard(home) as url, sync_playwright() as playwright:
            path = shutil.which("chromium")
            browser = playwright.chromium.launch(executable_path=path, args=["--no-sandbox"])
            measure_runs_page(browser.new_page(viewport={"width": 1366, "height": 768}), url, count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    main(parser.parse_args().runs)
