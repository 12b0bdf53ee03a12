"""Every interface that spends can redraw."""

import inspect
import json

import typer

import car_core as car
from car_core.cli import build_app
from tests.support import fault_injection, refund_agent
from tests.support.server import RawResponse


def test_every_function_and_command_with_a_cost_cap_can_redraw():
    functions = filter(inspect.isfunction, (getattr(car, name) for name in car.__all__))
    parameters = {f.__name__: set(inspect.signature(f).parameters) for f in functions}
    for name, command in typer.main.get_command(build_app()).commands.items():
        parameters[f"command {name}"] = {parameter.name for parameter in command.params}
    spending = {name: names for name, names in parameters.items() if "max_cost" in names}
    assert len(spending) > 20
    assert [name for name, names in spending.items() if "redraw" not in names] == []


def test_the_command_line_dates_reused_work_and_redraws_it(cli, serve, tmp_path):
    server = serve(refund_agent.handle_chat_request)
    files = fault_injection.write_replay_files(tmp_path, server.url)
    arguments = ["replay", *files, "--step", 1, "--rollouts", 3]
    assert json.loads(cli(*arguments, "--json").out)["provenance"]["drawn_at"]
    request_count = len(server.requests)
    assert "6 stored rollouts reused · drawn 2" in cli(*arguments).out
    assert "reused" not in cli(*arguments, "--redraw").out
    assert len(server.requests) == 2 * request_count


def test_a_reused_debate_keeps_its_date_until_it_is_redrawn(serve, home):
    server = serve(lambda _: "Answer: yes\nConfidence: 80%")
    arguments = "Does rain wet streets?", [refund_agent.make_model(server)] * 2
    first, reused, redrawn = (
        car.debate_question(*arguments, workspace=home, redraw=redraw).drawn_at
        for redraw in (False, False, True)
    )
    assert first == reused < redrawn


def test_reused_evaluator_beliefs_show_their_date(cli, serve, tmp_path, monkeypatch):
    tokens = [{"token": "A", "logprob": -0.1}, {"token": "B", "logprob": -2.0}]
    choice = {
        "message": {"role": "assistant", "content": "A"},
        "logprobs": {"content": [{**tokens[0], "top_logprobs": tokens}]},
    }
    server = serve(lambda _: RawResponse(200, {"choices": [choice]}))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    car.save(refund_agent.TRACE, tmp_path / "run.jsonl")
    arguments = ["beliefs", tmp_path / "run.jsonl", "--model", "openai:mock"]
    arguments += ["--candidate", "refund", "--candidate", "refuse"]
    assert cli(*arguments).code == 0
    request_count = len(server.requests)
    assert " · drawn 2" in cli(*arguments).out
    assert len(server.requests) == request_count
