"""Time every feature through the API, the command line and the dashboard, at two input sizes.

    python -m uv run python benchmarks/features.py

The agent is a function with no latency, so the timings measure only the workbench.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from long_agent import LongAgent, serve_agent
from playwright.sync_api import sync_playwright

import car_core as car

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support.dashboard import run_dashboard

SIZES = {"usual": (30, 200), "ten times": (300, 2000)}
"""(steps in the analysed run, number of ten-step runs in each of two files)."""
PAGES = ("", "runs", "beliefs", "evidence", "compare", "debate", "setup")
AGENT = """
import sys
sys.path.append({folder!r})
from long_agent import LongAgent, page
policy = LongAgent({steps}, {steps} // 2)
"""
HARNESS = """
[policy]
python = "agent.py:policy"
[tools.read_page]
python = "agent.py:page"
[tools.archive_page]
result = "ok"
[[outcome.rules]]
not_called = "delete_page"
"""


def write_inputs(steps, runs):
    car.save(
        car.Trace.from_messages(LongAgent(steps, steps // 2).build_recording(), passed=False), "run"
    )
    for name, rate in (("a", 0.5), ("b", 0.6)):
        details = ({"task_id": str(n), "passed": random.random() < rate} for n in range(runs))
        car.save((car.Trace(LongAgent(10, 5).build_recording(), **d) for d in details), name)
    source = AGENT.format(folder=str(Path(__file__).resolve().parent), steps=steps)
    Path("agent.py").write_text(source, encoding="utf-8")
    Path("h.toml").write_text(HARNESS, encoding="utf-8")


def list_features(middle_step):
    """Map each feature name to its API call and its CLI command (None if it has none)."""
    run, harness = car.load("run")[0], car.load_harness("h.toml")
    fix = car.do_action(middle_step, tool="archive_page", arguments={"page": middle_step})
    debaters = ["openai:one", "openai:two"]
    return {
        "load": (lambda: car.load("a"), "show a"),
        "replay": (
            lambda: car.replay(run, harness, car.do_resample(middle_step), control=True),
            f"replay run --harness h.toml --step {middle_step}",
        ),
        "find the cause": (
            lambda: (car.find_commitment(run, harness), car.shapley(run, harness)),
            "attribute run --harness h.toml",
        ),
        # Resampling every step needs calls quadratic in the step count, so set max_calls.
        "beliefs": (
            lambda: car.track_beliefs(run, harness, max_calls=50_000),
            "beliefs run --harness h.toml --max-calls 50000",
        ),
        "why here": (lambda: car.why_here(run, harness, middle_step), None),
        "test a fix": (lambda: car.try_fix([run], harness, fix), None),
        "evidence": (lambda: car.check_evidence(car.load("a")), "evidence a"),
        "compare": (lambda: car.compare("a", "b"), "compare a b"),
        "debate": (
            lambda: car.debate_run(run, debaters),
            "debate run --model openai:one --model openai:two",
        ),
        "report": (lambda: car.write_report(run, "api.html"), "report run -o cli.html"),
    }


def measure_duration(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return f"{time.perf_counter() - start_time:6.2f} s"


def run_command(line):
    process = subprocess.run([sys.executable, "-m", "car_core", *line.split()], capture_output=True)
    assert process.returncode in (0, 1, 4), process.stderr.decode()


def measure_pages(browser, directory):
    with run_dashboard(directory / "home", "run", "a", "b", "--harness", "h.toml") as url:
        page = browser.new_page(viewport={"width": 1366, "height": 768})

        def visit_page(name):
            page.goto(f"{url}/{name}")
            page.wait_for_selector(".car-headline, .car-heading, .car-empty")
            page.wait_for_selector('[data-test-script-state="notRunning"]', timeout=120_000)

        for name in PAGES:
            print(
                f"  /{name:15} first {measure_duration(visit_page, name)}, "
                f"reloaded {measure_duration(visit_page, name)}"
            )
        page.close()


def main():
    start = Path.cwd()
    for size, (steps, runs) in SIZES.items():
        print(f"{size}: a run of {steps} steps, and files of {runs} runs")
        with tempfile.TemporaryDirectory() as name, serve_agent(1, 0, 0) as url:
            os.chdir(directory := Path(name))
            os.environ.update(CAR_WORKBENCH_HOME=str(directory / "home"), OPENAI_BASE_URL=url)
            write_inputs(steps, runs)
            for feature, (call, line) in list_features(steps // 2).items():
                by_command = f", command {measure_duration(run_command, line)}" if line else ""
                print(f"  {feature:16} API {measure_duration(call)}{by_command}", flush=True)
            with sync_playwright() as playwright:
                measure_pages(
                    playwright.chromium.launch(executable_path=shutil.which("chromium")), directory
                )
            os.chdir(start)


if __name__ == "__main__":
    main()
