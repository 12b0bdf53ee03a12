"""Trace text is escaped in every page, chart and export, and triggers no browser request."""

import ast
import csv
import re
from contextlib import closing
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

import car_core as car
from car_core import report
from car_core.workspace.harnesses import assign_harness
from tests.report.analyses import SECTION_KINDS, run_all_analyses
from tests.support import markup_injection
from tests.support.dashboard import run_dashboard
from tests.support.server import MockServer
from tests.support.views import PAGES, iterate_views


class CanaryServer(MockServer):
    """Counts requests to the URLs in the injected payloads."""

    request_count = 0

    def verify_request(self, request, client_address):
        self.request_count += 1
        return False


@pytest.fixture(scope="module")
def canary_url():
    with closing(CanaryServer(None)) as server:
        yield server.url.removesuffix("/v1")
        assert server.request_count == 0


@pytest.fixture(scope="module")
def injected_workspace(tmp_path_factory, canary_url):
    directory = tmp_path_factory.mktemp("hostile")
    path, runs = markup_injection.create_injected_runs(directory, canary_url)
    harness, (short, _) = car.load_harness(path), markup_injection.make_payloads(canary_url)
    with closing(car.Workspace(directory / "home")) as workspace:
        run_all_analyses(workspace, runs, harness, 1, f"{short} Wait", rollouts=30)
        assign_harness(workspace, runs[0], str(path), whole_file=True)
        workspace.add([replace(run, model=f"{short}2", source=f"{short}2") for run in runs])
        return directory / "home", report.collect_findings(runs[0], workspace, harness)


@pytest.fixture(scope="module")
def app(injected_workspace):
    with run_dashboard(injected_workspace[0]) as url:
        yield url


@pytest.mark.parametrize("name", PAGES)
def test_every_view_of_a_page_shows_it_as_text(app, injected_workspace, canary_url, page, name):
    requested_urls, texts = [], set()
    page.on("request", lambda request: requested_urls.append(request.url))
    # Bypass the Content Security Policy so that any escaping bug causes a request.
    page.context.new_cdp_session(page).send("Page.setBypassCSP", {"enabled": True})
    page.goto(f"{app}/{name}?run={injected_workspace[1].trace.id}&step=1")
    for clicked_labels in iterate_views(page):
        assert markup_injection.find_injected_markup(page, canary_url) == [], clicked_labels
        texts.add(page.locator("body").inner_text())
    assert sum("<i class=p>" in text for text in texts) > 1
    assert [url for url in requested_urls if not url.startswith((app, "blob:", "data:"))] == []


def test_rollouts_hover_labels_and_the_pages_own_exports_keep_it_as_text(
    app, injected_workspace, canary_url, page
):
    def download_text(button):
        with page.expect_download() as download:
            page.get_by_role("button", name=button).click()
        return download.value.path().read_text(encoding="utf-8-sig")

    query = f"run={injected_workspace[1].trace.id}&step=1"
    page.goto(f"{app}/?{query}&change=Edit+context&rollout=0")
    expect(page.get_by_role("dialog")).to_contain_text("<i class=p>")
    assert markup_injection.find_injected_markup(page, canary_url) == []

    page.goto(f"{app}/beliefs?{query}")
    page.locator(".js-plotly-plot .nsewdrag").first.hover(force=True)
    expect(page.locator(".hoverlayer").first).to_contain_text("<i class=p>")
    assert markup_injection.find_injected_markup(page, canary_url) == []

    page.goto(f"{app}/?{query}&view=Test+a+fix")
    source = ast.parse(download_text("Export as pytest"))
    assert "planted" not in {node.id for node in ast.walk(source) if isinstance(node, ast.Name)}

    page.goto(f"{app}/runs")
    page.get_by_role("button", name="Export").click()
    assert_no_formula(download_text("The table, as CSV"))


def assert_no_formula(table):
    cells = [cell for row in csv.reader(table.splitlines(keepends=True)) for cell in row]
    assert any(cell.startswith("'=$x$") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)


def test_the_html_report_shows_it_as_text(injected_workspace, canary_url, page, tmp_path):
    page.context.new_cdp_session(page).send("Page.setBypassCSP", {"enabled": True})
    page.goto(report.save_report(injected_workspace[1], tmp_path / "report.html").as_uri())
    expect(page.locator(".chart.js-plotly-plot")).to_have_count(3)
    expect(page.locator("section.result")).to_have_count(len(SECTION_KINDS))
    expect(page.locator(".legendtext").first).to_contain_text("<i class=p>")
    assert markup_injection.find_injected_markup(page, canary_url) == []
    page.locator("h1").evaluate("title => title.innerHTML = '<i class=p>'")
    assert markup_injection.find_injected_markup(page, canary_url), (
        "the check itself must see markup"
    )


def test_markdown_and_csv_keep_it_as_text(injected_workspace):
    markdown = report.render_report(injected_workspace[1], "md").decode()
    html = MarkdownIt("commonmark").enable("table").render(markdown)
    assert not re.search("<(img|a|i|script|style)[ >]", html)
    outside_code = re.sub(r"(?s)```text.*?```", "", markdown)
    assert not re.search(r"(?<!\\)\$|http://", outside_code)

    assert_no_formula(report.render_report(injected_workspace[1], "csv").decode("utf-8-sig"))
