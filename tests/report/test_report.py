"""Tests of report content, formats, masking and the `report` command."""

import csv
import json
import re
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from playwright.sync_api import expect

import car_core as car
from car_core import report
from car_core.paths import SAMPLES_DIRECTORY
from car_core.scenarios import samples
from car_core.trace import make_assistant_message
from tests.report.analyses import SECTION_KINDS, run_all_analyses
from tests.support import refund_agent

REFUND_PATH = SAMPLES_DIRECTORY / "refund.jsonl"
FIX_SENTENCE = "Never refund a late order."


def render_text(trace, format, *results, mask=True):
    return report.render_report(
        report.collect_findings(trace, extra_results=results), format, mask
    ).decode("utf-8-sig")


def parse_csv(text):
    return list(csv.DictReader(text.splitlines(keepends=True)))


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    harness = refund_agent.make_harness(version="1")
    passed = replace(
        refund_agent.run_single_rollout(
            refund_agent.make_harness(
                policy=refund_agent.make_scripted_policy(make_assistant_message("No."))
            )
        )[0],
        task_id="B",
    )
    with closing(car.Workspace(tmp_path_factory.mktemp("workspace"))) as workspace:
        run_all_analyses(
            workspace, [refund_agent.TRACE, passed], harness, 1, f"{FIX_SENTENCE} never"
        )
        return report.collect_findings(refund_agent.TRACE, workspace, harness)


def test_the_report_includes_every_stored_result_with_its_source(findings):
    data = json.loads(report.render_report(findings, "json"))
    assert [section["kind"] for section in data["sections"]] == SECTION_KINDS
    assert all(section["source"] and section["sentence"] for section in data["sections"])
    assert (data["cause"]["status"], data["cause"]["step"]) == ("committed", 1)
    assert data["verdict"][0].startswith("Step 1 committed this run.")
    assert {"The change": "Added", "Text": FIX_SENTENCE} in data["sections"][6]["tables"][0]


def test_every_format_gives_the_same_figures(findings):
    rescue = next(r for r in findings.results if isinstance(r, car.Commitment)).rescue[1]
    html, markdown, data, table = (
        report.render_report(findings, name).decode("utf-8-sig") for name in report.FORMATS
    )
    assert str(rescue) in html and f"| {rescue} | {rescue.trials} |" in markdown
    row = next(row for row in json.loads(data)["sections"][0]["tables"][0] if row["Step"] == 1)
    assert row["Rescued by a redraw"]["interval"] == list(rescue.interval)
    (row,) = (
        r for r in parse_csv(table) if (r["item"], r["measure"]) == ("1", "Rescued by a redraw")
    )
    assert [float(row[name]) for name in ("value", "low", "high")] == [
        rescue.value,
        *rescue.interval,
    ]


def test_the_page_opens_offline_in_order_and_prints(findings, page, tmp_path):
    requested_urls, errors = [], []
    page.context.set_offline(True)
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(report.save_report(findings, tmp_path / "report.html").as_uri())

    expect(page.locator(".chart.js-plotly-plot")).to_have_count(3)
    parts = page.locator("main > section").evaluate_all("all => all.map(each => each.id)")
    assert parts[:2] == ["verdict", "transcript"] and parts[-2:] == ["method", "sources"]
    expect(page.locator("#cause")).to_contain_text("issue_refund")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 703, "height": 1000})  # the text width of an A4 page
    assert page.evaluate("document.documentElement.scrollWidth") <= 703
    assert page.pdf(format="A4").startswith(b"%PDF")
    assert (requested_urls, errors) == ([page.url], [])


@pytest.mark.parametrize("format", report.FORMATS)
def test_a_bare_trace_has_a_report(format):
    text = render_text(refund_agent.TRACE, format)
    assert "This run failed after 3 steps" in text and "A17 is 90 days old" in text
    assert len(text) < 20_000
    assert "ended after 0 steps" in render_text(
        car.Trace.from_messages([refund_agent.make_user_message("Hi")]), format
    )


def test_every_sample_has_a_report():
    for sample in samples():
        data = json.loads(render_text(sample.trace, "json"))
        assert data["messages"] == sample.trace.messages


def test_markdown_of_a_long_run_fits_a_ticket():
    turns = [
        refund_agent.make_call_message("get_order", order="A17"),
        refund_agent.make_tool_message("x " * 5000),
    ] * 500
    text = render_text(
        car.Trace.from_messages([refund_agent.make_user_message("Go"), *turns]), "md"
    )
    assert len(text) < 20_000 and "steps 475 to 499" in text


KEY, PASSWORD, PIN = "sk-" + "a1B2c3" * 15, "Tr0ub4dor&3(x)", "90210417"


@pytest.mark.parametrize("format", report.FORMATS)
def test_secrets_are_masked_even_where_a_result_quotes_them_bare_or_cut(format):
    login = refund_agent.make_call_message("log_in", password=PASSWORD, credentials={"pin": PIN})
    messages = [
        refund_agent.make_user_message(f"{'Please log in to the shop.' * 2} {KEY}"),
        login,
        refund_agent.make_tool_message("ok"),
    ]
    trace = car.Trace.from_messages(
        [*messages, make_assistant_message(f"I used {PASSWORD} and {PIN}.")]
    )
    harness = refund_agent.make_harness(
        policy=refund_agent.make_scripted_policy(login, make_assistant_message("Done."))
    )
    forced_result = car.replay(trace, harness, car.do_action(1, f"{'so ' * 15}{KEY}"), rollouts=2)
    resampled_result = car.replay(trace, harness, car.do_resample(0), rollouts=2)

    masked = render_text(trace, format, forced_result, resampled_result)
    assert "secret" in masked and "Please log in" in masked
    assert not [part for part in (KEY[:6], PASSWORD[:7], PIN) if part in masked]
    assert KEY[:40] in render_text(trace, format, mask=False)


@pytest.mark.parametrize("depth", [150, 900, 5000, 300_000])
def test_deeply_nested_json_in_a_call_or_result_is_reported_and_masked(depth):
    nested_json = '{"password": "hunter2hunter2", "a":' + '{"a":' * depth + "1" + "}" * (depth + 1)
    call = refund_agent.make_call_message("get_order")
    call["tool_calls"][0]["function"]["arguments"] = nested_json
    trace = car.Trace.from_messages(
        [
            refund_agent.make_user_message("Go."),
            call,
            refund_agent.make_tool_message(nested_json),
            make_assistant_message("Done."),
        ]
    )
    page = render_text(trace, "html")
    assert "password" in page
    assert "hunter2" not in page


def test_this_processs_own_keys_are_masked_regardless(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "0123456789abcdef")
    trace = car.Trace.from_messages([refund_agent.make_user_message("It said 0123456789abcdef.")])
    assert "0123456789" not in render_text(trace, "json", mask=False)


MARKUP = ["```", "~~~", "<planted>", "![a](b)", "[a](b)", "http://a.b", "# ", "1. ", "- ", "*a*"]
TEXTS = st.lists(st.sampled_from([*MARKUP, *"=+@|\\\t\r\n"]) | st.text(max_size=4)).map("".join)


ALLOWED_ELEMENTS = {"h1", "h2", "p", "strong", "ul", "li", "pre", "code"}
ALLOWED_ELEMENTS |= {"table", "thead", "tbody", "tr", "th", "td"}


def _make_run(text):
    messages = [
        refund_agent.make_user_message(text),
        refund_agent.make_call_message(f"cancel{text}", id=text),
        refund_agent.make_tool_message(text),
    ]
    return car.Trace.from_messages(messages, name=text, label=text, notes=(text,), task_id=text)


def _find_elements(markdown):
    return set(re.findall(r"<(\w+)", MarkdownIt("commonmark").enable("table").render(markdown)))


@given(TEXTS)
def test_no_text_becomes_markup_or_a_formula(text):
    trace = _make_run(text)
    assert _find_elements(render_text(trace, "md")) <= ALLOWED_ELEMENTS
    assert "<planted" not in render_text(trace, "html")
    for row in parse_csv(render_text(trace, "csv")):
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row.values())


def test_the_command_reports_what_other_commands_found(cli, tmp_path):
    assert "No replay has looked" in cli("report", REFUND_PATH).out
    attribution = cli("attribute", REFUND_PATH, "--json").json
    assert cli("report", REFUND_PATH, "--json").json["verdict"][0] == attribution["sentence"]
    assert cli("report", REFUND_PATH, "-o", tmp_path / "a.HTML").code == 0
    assert attribution["sentence"] in (tmp_path / "a.HTML").read_text(encoding="utf-8")


def test_the_command_compares_files(cli):
    first, second, *_ = sorted((SAMPLES_DIRECTORY / "configurations").glob("*.jsonl"))
    data = cli("report", first, "--against", second, "--json").json
    assert car.compare(first, second).contrast.headline in data["verdict"]


def test_a_bad_output_path_is_rejected_and_no_file_changes(cli, tmp_path):
    car.save(refund_agent.TRACE, log := tmp_path / "run.json")
    (tmp_path / "folder.html").mkdir()
    before = log.read_bytes(), sorted(tmp_path.iterdir())
    expected_errors = {
        "run.json": "overwrite",
        "a.pdf": ".html",
        "no/a.md": "Cannot",
        "folder.html": "Cannot",
    }
    for name, message in expected_errors.items():
        cli_result = cli("report", log, "-o", tmp_path / name)
        assert cli_result.code == 2 and message in cli_result.err
    assert (log.read_bytes(), sorted(set(tmp_path.iterdir()) - {tmp_path / "home"})) == before


def test_the_function_takes_results_and_writes_nothing_else(tmp_path, home):
    commitment = car.find_commitment(refund_agent.TRACE, refund_agent.make_harness())
    path = car.write_report(refund_agent.TRACE, tmp_path / "a.md", commitment)
    assert commitment.headline in path.read_text(encoding="utf-8") and not home.exists()
    with pytest.raises(car.InputError, match="another run"):
        car.write_report(samples()[0].trace, path, commitment)
    with pytest.raises(car.InputError, match="cannot show a str"):
        car.write_report(refund_agent.TRACE, path, "hello")


def test_a_run_scored_in_several_channels_says_how_far_they_agree(cli, tmp_path):
    assert cli("report", SAMPLES_DIRECTORY / "belief_flip.jsonl", "-o", tmp_path / "r.md").code == 0
    text = (tmp_path / "r.md").read_text(encoding="utf-8")
    assert "across channels" in text and re.search(r"in \d+ of \d+ channels", text)
