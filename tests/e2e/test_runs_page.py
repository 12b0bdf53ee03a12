"""Tests of the Runs page and its index."""

import csv
import io
import re

from playwright.sync_api import expect

from car_core.comparison.alignment import align
from car_core.importers import read_bytes
from car_core.trace import Trace
from car_core.workspace import RunSummary
from pages.shared.aligned import build_alignment_html
from pages.views.runs.index import RunIndex, to_csv
from tests.importers import logs
from tests.importers.logs import make_message, make_tool_call

MARKUP = "<img src=/x.png> ![a](/x.png) **bold**"


def make_trial(task, number, passed):
    promise = "That one cannot be refunded." if passed else f"I promise a refund. {MARKUP}"
    action = make_tool_call("c3", {"parcel": "P2"}, "escalate" if passed else "refund")
    run = logs.make_tau_run(task, number, float(passed))
    run["traj"][-1:] = [make_message("assistant", promise), make_message("user", "Go on")]
    run["traj"].append(make_message("assistant", None, tool_calls=[action]))
    return run


PARCELS_LOG = logs.encode_json_lines(
    [make_trial(1, 0, False), make_trial(1, 1, True), make_trial(2, 0, False)]
)


def build_index(traces):
    return RunIndex({traces[0].source: list(map(RunSummary.from_trace, traces))})


def test_the_index_searches_and_pairs_trials():
    index = build_index(read_bytes(PARCELS_LOG, "parcels.jsonl").traces)
    failed, passed, unpaired = index.runs
    assert index.find_indexes("REFUND task") == [0, 2]
    assert index.find_indexes("谢谢", "Passed", "parcels.jsonl") == [1]
    assert index.find_indexes(file="other") == []
    assert (
        index.list_contrasting_trials(failed),
        index.list_contrasting_trials(passed),
        index.list_contrasting_trials(unpaired),
    ) == (
        [passed],
        [failed],
        [],
    )
    assert index.describe_runs(index.runs) == (
        "2 of 3 runs failed. 1 of the failures has a passing trial to compare with."
    )
    assert list(index.table["Task"]) == [1, 1, 2]


def test_a_run_selection_includes_its_subagents():
    main = Trace([make_message("user", "a")])
    helper = Trace([make_message("user", "b")], parent=main.id)
    inner = Trace([make_message("user", "c")], parent=helper.id)
    index = build_index([main, helper, inner, Trace([make_message("user", "d")])])
    assert index.list_with_subagents(index.runs[:1]) == index.runs[:3]
    assert index.describe_runs(index.runs) == "2 runs, with no recorded outcome."


def test_the_csv_holds_no_formula():
    run = RunSummary.from_trace(Trace([], name='=HYPERLINK("x"), é', task_id="@1"))
    (row,) = csv.DictReader(io.StringIO(to_csv([run]).decode("utf-8-sig")))
    assert (row["title"], row["task_id"]) == ('\'=HYPERLINK("x"), é', "'@1")


def test_long_runs_open_at_their_difference():
    def make_long_run(tool_name):
        turns = [
            make_message("assistant", None, tool_calls=[make_tool_call("c", {"n": n})])
            for n in range(1000)
        ]
        turns[500] = make_message(
            "assistant", None, tool_calls=[make_tool_call("c", {}, tool_name)]
        )
        return Trace([make_message("user", "Go"), *turns], name=MARKUP)

    a, b = make_long_run("refund"), make_long_run("escalate")
    html = build_alignment_html(a, b, align(a, b), ("A", "B"))
    assert "Step 500 " in html and "Step 900 " not in html and "more steps are not shown" in html
    assert "<img" not in html


def upload_file(page, name, data):
    page.get_by_role("button", name="Load").click()
    file = {"name": name, "mimeType": "text/plain", "buffer": data}
    page.locator("input[type=file]").set_input_files(file)


def test_load_compare_export_and_delete(dashboard, page, tmp_path):
    page.goto(dashboard() + "/runs")
    upload_file(page, "notes.txt", b"Dear all")
    expect(page.get_by_role("alert")).to_contain_text("notes.txt is not a trace")
    upload_file(page, "parcels.jsonl", PARCELS_LOG + b'{"task_id": 3, "tr')
    expect(page.get_by_text("Loaded 3 runs (tau-bench).")).to_be_visible()
    expect(page.get_by_text("line 4: skipped. The file is cut off")).to_be_visible()
    expect(page.get_by_text("2 of 3 runs failed.")).to_be_visible()

    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "parcels.jsonl").write_bytes(PARCELS_LOG)
    page.get_by_role("button", name="Load").click()
    page.get_by_placeholder("~/logs").fill(str(tmp_path / "logs"))
    page.get_by_role("button", name="Load from this path").click()
    expect(page.get_by_text("Nothing new was loaded. 3 were here already.")).to_be_visible()

    page.get_by_role("button", name="Side by side").click()
    expect(page.locator(".car-row.first")).to_contain_text(re.compile("refund.*escalate"))
    expect(page).to_have_url(re.compile("view=Side"))
    page.reload()
    expect(page.get_by_text(f"I promise a refund. {MARKUP}")).to_be_visible()
    assert page.locator("img[src*='x.png']").count() == 0

    page.get_by_role("tab", name="All runs").click()
    grid = page.locator(".st-key-runs_table .dvn-scroller")
    grid.click(position={"x": 150, "y": 32 + 28 * 2 + 14}, delay=50)
    expect(page.get_by_role("heading", name="Task 2, trial 0")).to_be_visible()
    page.get_by_role("tab", name="Shared causes").click()
    expect(page.get_by_text("2 failed runs cannot be replayed yet")).to_be_visible()

    page.get_by_placeholder("Search").fill("escalate")
    expect(page.get_by_text("0 of 1 run failed.")).to_be_visible()
    page.get_by_role("button", name="Export").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Whole runs").click()
    (exported,) = read_bytes(download.value.path().read_bytes(), "runs.jsonl").traces
    assert exported.id == read_bytes(PARCELS_LOG, "parcels.jsonl").traces[1].id
    page.keyboard.press("Escape")

    page.get_by_role("button", name="Delete").click()
    page.get_by_role("button", name="Delete 1 run").click()
    expect(page.get_by_text("Deleted 1 run.")).to_be_visible()
    page.get_by_placeholder("Search").fill("")
    expect(page.get_by_text("2 of 2 runs failed.")).to_be_visible()


def test_the_causes_of_many_failures_are_grouped_and_kept(dashboard, page):
    page.goto(dashboard() + "/runs?file=refund.jsonl&q=A-1&view=Shared+causes")
    page.get_by_role("button", name="Find the causes of").click()
    verdict = page.get_by_role(
        "heading", name=re.compile(r"(\d+) of \1 failures were lost at a reply")
    )
    expect(verdict).to_be_visible()
    expect(page.get_by_role("button", name="Stop")).to_have_count(0)
    page.reload()
    expect(verdict).to_be_visible()
    expect(page.get_by_text("scripted agent").first).to_be_visible()
    page.locator(".car-cause a").first.click()
    expect(page.get_by_text("Step 3 committed this run")).to_be_visible()


def test_the_users_runs_sort_before_the_samples():
    runs = [RunSummary.from_trace(Trace([make_message("user", text)])) for text in "abc"]
    assert RunIndex({None: runs}, {runs[0].id}).runs == [runs[1], runs[2], runs[0]]


def test_namesakes_are_separate_and_a_deleted_run_starts_no_job(dashboard, page):
    url = dashboard()
    page.goto(url + "/runs")
    upload_file(page, "results.json", logs.encode_json_lines([make_trial(1, 0, False)]))
    expect(page.get_by_text("Loaded 1 run")).to_be_visible()
    upload_file(page, "results.json", logs.encode_json_lines([make_trial(1, 1, True)]))
    expect(page.get_by_text("Listed as results.json (2).")).to_be_visible()
    page.goto(url + "/runs?q=results.json")
    expect(page.get_by_role("heading", name="1 of 2 runs failed.", exact=True)).to_be_visible()

    other_tab = page.context.new_page()
    other_tab.goto(url)
    expect(other_tab.get_by_role("button", name="Find the cause")).to_be_visible()
    page.goto(url + "/runs?file=refund.jsonl")
    page.get_by_role("button", name="Delete").click()
    page.get_by_role("button", name=re.compile(r"Delete \d+ runs")).click()
    expect(page.get_by_text(re.compile(r"Deleted \d+ runs"))).to_be_visible()
    other_tab.get_by_role("button", name="Find the cause").click()
    expect(other_tab.get_by_text("This run was deleted.")).to_be_visible()
