"""AppTest tests of the Setup page."""

from dataclasses import replace

import pytest
from streamlit.testing.v1 import AppTest

import car_core as car
from car_core.harness_file.schema import OutcomeTable
from car_core.harness_file.serialization import parse_harness_file, read_harness_file
from car_core.paths import APP_DIRECTORY
from car_core.scenarios import samples
from car_core.workspace.harnesses import assign_harness, get_assigned_harness, save_harness

RUN = replace(samples()[0].trace, model="gpt-4o", source="shop.json")

HARNESS_TOML = """
max_steps = 9
revision = "3"
system_prompt = "Be\\r\\nbrief."
[policy]
model = "openai:m"
base_url = "http://127.0.0.1:9/v1"
api_key_env = "SHOP_KEY"
top_p = 0.5
extra = { reasoning_effort = "low" }
[simulator]
temperature = 0.0
[user]
brief = "You are cross."
model = "ollama:u"
[mcp.shop]
url = "http://127.0.0.1:9/mcp"
[tools]
look_up_order = { python = "tools.py:look_up", kind = "read" }
get_refund_policy = { mcp = "shop" }
escalate = { result = "ok", ends_run = true, simulate = false }
secret = { hidden = true }
[outcome]
passed_label = "fine"
rules = [
  { not_called = "issue_refund", arguments = { amount = 189.0, "a=b" = "7" }, from_step = 2 },
  { writes_equal = [{ name = "escalate", arguments = {} }], label = "wrong" },
  { answer_matches = "^Your" },
]
[[evidence]]
before = "issue_refund"
read = "look_up_order"
"""


@pytest.fixture
def workspace(home):
    workspace = car.Workspace()
    workspace.add([RUN])
    return workspace


def open_setup_page(trace=RUN):
    app = AppTest.from_file(str(APP_DIRECTORY / "pages" / "setup.py"), default_timeout=120)
    app.query_params["run"] = trace.id
    return run_app(app)


def run_app(app):
    app = app.run()
    assert not app.exception
    return app


def find_widget(widgets, label):
    return next(widget for widget in widgets if widget.label.replace("\\", "") == label)


def get_page_text(app):
    return " ".join(element.proto.body for element in app.get("html"))


def test_a_harness_is_built_from_the_form(workspace, home):
    app = open_setup_page()
    assert (
        "what counts as a pass" in get_page_text(app) and find_widget(app.button, "Save").disabled
    )
    run_app(find_widget(app.button, "Add a rule").click())
    run_app(app.multiselect[0].select('order_id = "A-1042"'))
    assert "agrees with the recorded outcome on 1 of 1 run." in get_page_text(app)
    run_app(find_widget(app.selectbox, "Kind of get_payment_method").select("neutral"))
    run_app(find_widget(app.selectbox, "Results of escalate").select("A fixed answer"))
    run_app(find_widget(app.text_area, "Answer of escalate").input("Queued."))
    run_app(find_widget(app.text_area, "The simulated user's brief").input("Be pushy."))
    run_app(find_widget(app.button, "Save").click())

    assert "This run replays with shop.toml." in get_page_text(app)
    harness = car.load_harness(get_assigned_harness(workspace, RUN))
    assert (harness.policy.model, harness.system_prompt) == ("openai:gpt-4o", None)
    assert harness.tools == {
        "get_payment_method": car.Tool(kind="neutral"),
        "escalate": car.Tool(result="Queued."),
    }
    assert harness.user == car.SimulatedUser(brief="Be pushy.")
    assert harness.outcome.rules == [
        car.Rule(not_called="issue_refund", arguments={"order_id": "A-1042"})
    ]


def test_saving_keeps_all_that_the_file_had_and_leaves_the_original(workspace, home, tmp_path):
    (tmp_path / "tools.py").write_text("def look_up(order_id): ...", encoding="utf-8")
    (original_path := tmp_path / "own.toml").write_text(HARNESS_TOML, encoding="utf-8")
    assign_harness(workspace, RUN, str(original_path))
    app = run_app(open_setup_page())
    assert "This run replays with own.toml." in get_page_text(app)
    run_app(find_widget(app.number_input, "Step limit").set_value(12))
    assert "are not saved yet" in get_page_text(app)
    run_app(find_widget(app.button, "Save").click())

    expected = read_harness_file(original_path)
    expected.max_steps = 12
    expected.tools["look_up_order"].python = f"{tmp_path / 'tools.py'}:look_up"
    assert read_harness_file(home / "harnesses" / "own.toml") == expected
    assert original_path.read_text(encoding="utf-8") == HARNESS_TOML


def test_another_harness_is_never_overwritten(workspace, home):
    (home / "harnesses").mkdir()
    (existing_path := home / "harnesses" / "my-shop.toml").write_text("# mine", encoding="utf-8")
    app = run_app(find_widget(open_setup_page().button, "Add a rule").click())
    run_app(find_widget(app.text_input, "Name").input("My shop"))
    run_app(find_widget(app.button, "Save").click())
    assert "Another saved harness has this name" in get_page_text(app)
    assert (
        list(existing_path.parent.iterdir()) == [existing_path]
        and existing_path.read_text(encoding="utf-8") == "# mine"
    )


def test_a_broken_harness_file_is_reported_and_the_form_still_works(workspace, tmp_path):
    assign_harness(workspace, RUN, str(tmp_path / "gone.toml"))
    app = open_setup_page()
    assert "Cannot read the harness" in get_page_text(app)
    assert find_widget(app.selectbox, "Model").value == "gpt-4o"


def test_a_sample_can_be_given_a_harness_and_get_its_own_back(workspace):
    trace = next(sample.trace for sample in samples() if sample.scenario == "smollm2")
    app = open_setup_page(trace)
    assert "This sample needs no setup" in get_page_text(
        app
    ) and "on 15 of 15 runs" in get_page_text(app)
    run_app(find_widget(app.button, "Save").click())
    assert get_assigned_harness(workspace, trace)
    run_app(find_widget(app.button, "Go back to the sample's harness").click())
    assert get_assigned_harness(workspace, trace) is None


def test_pasted_schemas_add_tools_and_can_be_removed(workspace):
    def has_notify_tool(app):
        return any(box.label == "Kind of notify" for box in app.selectbox)

    app = run_app(find_widget(open_setup_page().text_area, "Tool schemas, as JSON").input("{"))
    assert "The schemas are not JSON" in get_page_text(app) and not has_notify_tool(app)
    assert has_notify_tool(
        run_app(find_widget(app.text_area, "Tool schemas, as JSON").input('{"name": "notify"}'))
    )
    run_app(find_widget(app.button, "Remove them").click())
    assert "notify" not in app.code[0].value


def test_switching_to_a_judge_and_back_keeps_the_rules(workspace):
    app = run_app(find_widget(open_setup_page().button, "Add a rule").click())
    run_app(app.segmented_control[0].set_value("A judge"))
    run_app(find_widget(app.text_area, "What does a good run look like?").input("No late refund."))
    assert parse_harness_file(app.code[0].value).outcome == OutcomeTable(
        judge={"question": "No late refund."}
    )
    run_app(app.segmented_control[0].set_value("Rules"))
    assert parse_harness_file(app.code[0].value).outcome == OutcomeTable(
        rules=[{"not_called": "issue_refund"}]
    )


def test_a_harness_without_its_key_is_not_called_ready(workspace, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    app = run_app(find_widget(open_setup_page().button, "Add a rule").click())
    assert "OPENAI_API_KEY is not set" in get_page_text(app) and "is ready" not in get_page_text(
        app
    )
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    assert "The harness is ready" in get_page_text(run_app(app))


@pytest.mark.parametrize("domain, is_warned", [("telecom", True), ("airline", False)])
def test_the_reference_rule_warns_if_the_user_calls_tools(home, shared, domain, is_warned):
    run = car.load(shared / "traces" / "tau2_bench" / f"gpt-4.1_{domain}.json")[0]
    car.Workspace().add(run.siblings())
    assert ("the user calls tools too" in get_page_text(open_setup_page(run))) == is_warned


@pytest.fixture
def file_runs(home):
    """A workspace, and three runs of one file that share the harness `shop.toml`."""
    workspace, runs = car.Workspace(), [replace(RUN, trial=trial) for trial in range(3)]
    workspace.add(runs)
    text = 'policy.model = "openai:m"\noutcome.rules = [{ not_called = "issue_refund" }]'
    assign_harness(workspace, runs[0], str(save_harness(workspace, "shop", text)), True)
    return workspace, runs


def save_step_limit(trace, limit, whole_file):
    app = open_setup_page(trace)
    find_widget(app.number_input, "Step limit").set_value(limit)
    run_app(find_whole_file_checkbox(app).set_value(whole_file))
    return run_app(find_widget(app.button, "Save").click())


def find_whole_file_checkbox(app):
    return next(box for box in app.checkbox if box.label.startswith("Use it for every run"))


def list_step_limits(workspace, runs):
    return [car.load_harness(get_assigned_harness(workspace, run)).max_steps for run in runs]


def test_saving_for_one_run_leaves_the_shared_harness_and_stays_unticked(file_runs):
    workspace, runs = file_runs
    app = save_step_limit(runs[1], 12, whole_file=False)
    assert list_step_limits(workspace, runs) == [None, 12, None]
    assert find_widget(app.text_input, "Name").value == "shop-2"
    assert not find_whole_file_checkbox(app).value
    assert not find_whole_file_checkbox(open_setup_page(runs[1])).value
    assert find_whole_file_checkbox(open_setup_page(runs[2])).value


def test_saving_for_every_run_includes_runs_saved_earlier(file_runs):
    workspace, runs = file_runs
    save_step_limit(runs[1], 12, whole_file=False)
    save_step_limit(runs[2], 15, whole_file=True)
    assert list_step_limits(workspace, runs) == [15, 15, 15]


def test_a_mark_is_never_saved_for_the_whole_file(file_runs):
    workspace, runs = file_runs
    text = """turns = 1
    policy.model = "openai:m"
    outcome.rules = [{ not_called = "issue_refund", from_step = 5, label = "did it again" }]"""
    path = save_harness(workspace, f"marked-{runs[1].id[:8]}", text)
    assign_harness(workspace, runs[1], str(path))
    app = open_setup_page(runs[1])
    assert find_whole_file_checkbox(app).disabled
    run_app(find_widget(app.number_input, "Step limit").set_value(12))
    run_app(find_widget(app.button, "Save").click())
    assert list_step_limits(workspace, runs) == [None, 12, None]


def test_the_check_shows_a_departure_until_it_is_accepted(home):
    run = replace(RUN, first_prompt_tokens=90_000)
    car.Workspace().add([run])

    def get_page_text():
        app.run()
        return " ".join(str(element.proto) for element in app.main if hasattr(element, "proto"))

    app = open_setup_page(run)
    assert any("Not faithful" in get_page_text() for _ in range(50))
    next(box for box in app.checkbox if "missing prompt" in box.label).check()
    assert any("The replay is faithful" in get_page_text() for _ in range(50))
