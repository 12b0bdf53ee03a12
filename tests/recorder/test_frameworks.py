"""Record agents of real frameworks against a loopback server, then replay them."""

import asyncio
import json
import random
from typing import Literal

import openai
import pytest

import car_core as car
from car_core.trace import make_assistant_message, make_tool_call
from tests.support.server import RawResponse

REQUEST = "I need a refund for order A17."
NO_REFUND = car.Rules([car.Rule(not_called="refund")])
PER_CALL_FIELDS = ("seed", "stream", "stream_options", "prompt_cache_key", "cache_control")


def make_call(name, **arguments):
    compact_json = json.dumps(arguments, separators=(",", ":"))
    return make_assistant_message(None, make_tool_call(name, compact_json))


def build_responder(policy):
    """Serve `policy(body, generator)` in the API of each request. Unseeded draws count up."""
    seeds = iter(range(10**6))

    def respond(body):
        seed = body.get("seed", next(seeds))
        message = policy(body, random.Random(seed))
        message = make_assistant_message(message) if isinstance(message, str) else message
        calls = message.get("tool_calls", ())
        for call in calls:
            call["id"] = f"call_{seed}"
        envelope = {"id": f"r{seed}", "model": body["model"]}
        if "messages" in body:
            finish_reason = "tool_calls" if calls else "stop"
            choice = {"index": 0, "message": message, "finish_reason": finish_reason}
            return RawResponse(
                200, envelope | {"object": "chat.completion", "created": 1, "choices": [choice]}
            )
        items = [{"type": "reasoning", "id": f"rs_{seed}", "summary": [], "encrypted_content": "e"}]
        if message["content"]:
            text = {"type": "output_text", "text": message["content"], "annotations": []}
            fields = {"type": "message", "role": "assistant", "status": "completed"}
            items.append(fields | {"id": f"msg_{seed}", "content": [text]})
        for call in calls:
            fields = {"type": "function_call", "id": f"fc_{seed}", "call_id": call["id"]}
            items.append(fields | call["function"])
        return RawResponse(200, envelope | {"status": "completed", "output": items})

    return respond


def get_prompt(body):
    return body.get("instructions") or body["messages"][0]["content"]


def create_harness(server, provider="openai", model="large", **fields):
    policy = car.Model(f"{provider}:{model}", base_url=server.url)
    return car.Harness(policy, outcome=NO_REFUND, simulator=False, **fields)


def assert_redraws_send_recorded_bodies(server, run, harness, recorded_bodies):
    def strip_per_call_fields(body):
        return {key: value for key, value in body.items() if key not in PER_CALL_FIELDS}

    assert len(run.steps) == len(recorded_bodies)
    for step_index, recorded_body in enumerate(recorded_bodies):
        server.requests.clear()
        car.replay(run, harness, car.do_resample(step_index), rollouts=1)
        assert strip_per_call_fields(server.requests[0]) == strip_per_call_fields(recorded_body)


def act_as_support_team(body, generator):
    prompt, history = get_prompt(body), json.dumps(body.get("input") or body["messages"])
    if "Triage" in prompt:
        if "days old" not in history:
            return make_call("lookup_order", order_id="A17")
        return make_call(generator.choice(["transfer_to_sales", "transfer_to_billing"]))
    if "sales" in prompt and "Refunded" not in history:
        return make_call("refund", order_id="A17")
    return "It is refunded." if "sales" in prompt else "It is too late for a refund."


def record_support_team(server, path, api, attempt_count):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def lookup_order(order_id: str) -> str:
        """Look up an order."""
        return f"Order {order_id} is 80 days old."

    @agents.function_tool
    def refund(order_id: str) -> str:
        """Refund an order."""
        return "Refunded."

    async def run_attempts():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="none") as client:
            car.record(client, path)
            model_type = {
                "openai": agents.OpenAIChatCompletionsModel,
                "openai-responses": agents.OpenAIResponsesModel,
            }[api]
            settings = agents.ModelSettings(reasoning={"effort": "low"}, max_tokens=900)
            sales, billing = (
                agents.Agent(
                    name,
                    instructions=f"You are the {name} agent.",
                    tools=[refund],
                    model=model_type("small", client),
                    model_settings=settings,
                )
                for name in ("sales", "billing")
            )
            triage = agents.Agent(
                "triage",
                instructions="Triage the request.",
                tools=[lookup_order],
                handoffs=[sales, billing],
                model=model_type("large", client),
                model_settings=agents.ModelSettings(temperature=0.3, tool_choice="required"),
            )
            for _ in range(attempt_count):
                await agents.Runner.run(triage, REQUEST)

    asyncio.run(run_attempts())
    return car.load(path)


@pytest.mark.parametrize("api", ["openai", "openai-responses"])
def test_a_handoff_is_one_run_and_the_decisive_step(api, serve, tmp_path):
    server = serve(build_responder(act_as_support_team))
    runs = record_support_team(server, tmp_path / "runs.jsonl", api, attempt_count=6)
    assert len(runs) == 6
    index, run = next((i, run) for i, run in enumerate(runs) if not NO_REFUND(run).passed)
    assert [run.get_request(k).agent for k in range(4)] == [None, None, "sales", "sales"]

    start = sum(len(earlier_run.steps) for earlier_run in runs[:index])
    harness = create_harness(server, api)
    assert_redraws_send_recorded_bodies(server, run, harness, server.requests[start : start + 4])
    result = car.find_decisive_step(run, harness)
    assert (result.status, result.step) == ("decisive", 1)
    billing_body = next(body for body in server.requests if "billing" in get_prompt(body))
    assert billing_body["model"] == "small" and len(billing_body["tools"]) == 1

    server.requests.clear()
    car.replay(run, harness, car.do_policy(2, f"{api}:large"), rollouts=1, control=False)
    assert {body["model"] for body in server.requests} == {"large"}


def test_a_handoff_to_an_unrecorded_agent_withholds_the_verdict(serve, tmp_path):
    def choose_sales(body, generator):
        generator.choice = lambda options: options[0]
        return act_as_support_team(body, generator)

    server = serve(build_responder(choose_sales))
    (run,) = record_support_team(server, tmp_path / "runs.jsonl", "openai", attempt_count=1)
    result = car.find_decisive_step(run, create_harness(server))
    assert result.status == "not_faithful" and "transfer_to_billing" in result.sentence


def act_as_graph(body, generator):
    prompt, last_text = get_prompt(body), body["messages"][-1]["content"]
    if "Route" in prompt:
        return generator.choice(["orders", "faq"])
    if "Rewrite" in prompt:
        return f"Dear customer: {last_text}"
    if "questions" in prompt:
        return "Refunds are possible for 30 days."
    if last_text == "Refunded.":
        return "The order is refunded."
    page = int(last_text[5]) if last_text.startswith("Page") else 0
    return make_call("read_page", page=page + 1) if page < 3 else make_call("refund", order="A17")


def record_graph(server, path, attempt_count):
    from langchain_core.messages import HumanMessage, SystemMessage, trim_messages
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    @tool
    def read_page(page: int) -> str:
        """Read a page of the order's file."""
        return f"Page {page} of the file."

    @tool
    def refund(order: str) -> str:
        """Refund an order."""
        return "Refunded."

    class State(MessagesState):
        route: Literal["orders", "faq"]

    model = ChatOpenAI(model="large", base_url=server.url, api_key="none", temperature=0.7)
    car.record(model.root_client, path)

    def route(state):
        reply = model.invoke([SystemMessage("Route to orders or faq."), *state["messages"]])
        return {"route": reply.content}

    def handle_order(state):
        request, *history = state["messages"]
        recent = trim_messages(history, max_tokens=4, token_counter=len, strategy="last")
        worker = model.bind_tools([read_page, refund], parallel_tool_calls=False)
        return {"messages": [worker.invoke([SystemMessage("Handle orders."), request, *recent])]}

    def answer_question(state):
        return {
            "messages": [model.invoke([SystemMessage("Answer questions."), *state["messages"]])]
        }

    def write(state):
        draft = HumanMessage(f"Draft: {state['messages'][-1].content}")
        return {"messages": [model.invoke([SystemMessage("Rewrite it."), draft], stop=["END"])]}

    graph = StateGraph(State)
    nodes = {"router": route, "orders": handle_order, "faq": answer_question, "writer": write}
    for name, node in (nodes | {"tools": ToolNode([read_page, refund])}).items():
        graph.add_node(name, node)
    graph.add_conditional_edges("router", lambda state: state["route"])
    graph.add_conditional_edges("orders", tools_condition, {"tools": "tools", "__end__": "writer"})
    for source, target in [(START, "router"), ("tools", "orders"), ("faq", "writer")]:
        graph.add_edge(source, target)
    for _ in range(attempt_count):
        graph.compile().invoke({"messages": [HumanMessage(REQUEST)]})
    return car.load(path)


def test_graph_nodes_are_agents_of_one_run(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    server = serve(build_responder(act_as_graph))
    runs = record_graph(server, tmp_path / "runs.jsonl", attempt_count=4)
    assert len(runs) == 4
    index, run = next((i, run) for i, run in enumerate(runs) if run.calls)
    assert [run.get_request(k).agent for k in range(7)] == ["router", *["orders"] * 5, "writer"]

    recorded_bodies = list(server.requests)
    start = sum(len(earlier_run.steps) for earlier_run in runs[:index])
    harness = create_harness(server)
    assert_redraws_send_recorded_bodies(server, run, harness, recorded_bodies[start : start + 7])

    server.requests.clear()
    experiment = car.replay(run, harness, car.do_action(0, "faq"), rollouts=1)
    assert experiment.rollouts[0].turns[-1]["content"] == (
        "Dear customer: Draft: Refunds are possible for 30 days."
    )
    writer_bodies = [body for body in server.requests if "Rewrite" in get_prompt(body)]
    assert writer_bodies and not any("tools" in body for body in writer_bodies)
    result = car.find_decisive_step(run, harness)
    assert (result.status, result.step) == ("decisive", 0)


def test_an_output_tool_ends_the_run(serve, tmp_path):
    from pydantic import BaseModel
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def act(body, generator):
        if body["messages"][-1]["role"] == "user":
            return make_call("lookup_order", order_id="A17")
        return make_call("final_result", is_refunded="seed" not in body or generator.random() < 0.3)

    class Decision(BaseModel):
        is_refunded: bool

    server, path = serve(build_responder(act)), tmp_path / "runs.jsonl"

    async def run_agent():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="none") as client:
            provider = OpenAIProvider(openai_client=car.record(client, path))
            model = OpenAIChatModel("large", provider=provider)
            agent = Agent(model, output_type=Decision, instructions="Decide on the refund.")

            @agent.tool_plain
            def lookup_order(order_id: str) -> str:
                """Look up an order."""
                return f"Order {order_id} is 80 days old."

            await agent.run(REQUEST, model_settings={"max_tokens": 500})

    asyncio.run(run_agent())
    (run,) = car.load(path)
    rule = car.Rule(called="final_result", arguments={"is_refunded": False})
    harness = car.Harness(car.Model("openai:large", base_url=server.url), outcome=car.Rules([rule]))
    assert_redraws_send_recorded_bodies(server, run, harness, list(server.requests))

    rollouts = car.replay(run, harness, car.do_resample(1), rollouts=10).rollouts
    assert {(rollout.calls, rollout.passed) for rollout in rollouts} == {(1, True), (1, False)}
    result = car.find_decisive_step(run, harness)
    assert (result.status, result.step) == ("decisive", 1)
