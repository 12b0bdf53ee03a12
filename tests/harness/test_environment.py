"""The lifecycle of environments, and synchronous tools that start an event loop."""

import asyncio
import sqlite3
import time
from contextlib import asynccontextmanager, contextmanager

import pytest

import car_core as car
from car_core.rollout import Plan
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import RolloutRequest, RolloutScheduler
from car_core.runtime.budget import Budget
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from tests.support.refund_agent import TRACE, make_harness, run_single_rollout


class Shop:
    def __init__(self, events):
        self.events = events
        events.append("open")

    def get_order(self, order):
        return "A17 is 90 days old"

    def issue_refund(self, order):
        return "refunded"


class ClosingShop(Shop):
    def close(self):
        self.events.append("close")


class AsyncClosingShop(Shop):
    async def aclose(self):
        await asyncio.sleep(0)
        self.events.append("close")


class DispatchingShop(ClosingShop):
    def call_tool(self, name, arguments):
        return getattr(self, name)(**arguments)


@contextmanager
def open_shop(events):
    yield Shop(events)
    events.append("close")


@asynccontextmanager
async def open_async_shop(events):
    yield Shop(events)
    events.append("close")


@pytest.mark.parametrize("factory", [ClosingShop, AsyncClosingShop, open_shop, open_async_shop])
@pytest.mark.parametrize("ending", ["completed", "error", "stop", "call limit", "cancellation"])
def test_every_environment_is_closed_once(factory, ending):
    events, session = [], Session(Budget(1 if ending == "call limit" else None))

    async def get_next_turn(messages):
        if len(messages) == 4:
            if ending == "error":
                raise RuntimeError("broken")
            if ending == "stop":
                session.stop()
            if ending == "cancellation":
                await asyncio.Event().wait()
        return TRACE.messages[len(messages)]

    async def run_requests(_):
        await replayer.check_fidelity()
        assert events.count("open") == events.count("close") > 0
        events.clear()
        scheduler = RolloutScheduler(session)
        for index in range(3):
            scheduler.submit(RolloutRequest(replayer, Plan(), index))
        if ending == "cancellation":
            await asyncio.sleep(0)
            return await scheduler.cancel_pending()
        return [(await scheduler.wait_for_next())[1].status for _ in range(3)]

    harness = make_harness(policy=get_next_turn, environment=lambda: factory(events))
    replayer = Replayer(TRACE, harness, session)
    statuses = run_blocking(session, run_requests)
    assert (statuses == ["completed"] * 3) == (ending == "completed")
    assert (events.count("open"), events.count("close")) == (3, 3)


def test_the_outcome_reads_the_environment_before_it_is_closed():
    harness = make_harness(
        environment=lambda: ClosingShop([]),
        outcome=lambda run, environment: environment.events == ["open"],
    )
    assert run_single_rollout(harness)[1].passed


@pytest.mark.parametrize(
    ("factory", "name"),
    [(ClosingShop, "close"), (AsyncClosingShop, "aclose"), (DispatchingShop, "close")],
)
def test_lifecycle_methods_are_not_tools(factory, name):
    events = []
    harness = make_harness(environment=lambda: factory(events))
    _, rollout = run_single_rollout(harness, car.do_action(0, tool=name, arguments={}))
    assert rollout.messages[1]["content"] == f"Error: there is no tool named {name}."
    assert events == ["open", "close"] * 3  # two more check and score the recording


def test_a_failing_close_makes_the_rollout_inconclusive():
    class BrokenShop(Shop):
        def close(self):
            raise OSError("still in use")

    _, rollout = run_single_rollout(make_harness(environment=lambda: BrokenShop([])))
    assert rollout.status == "inconclusive"
    assert "still in use" in rollout.problem


def test_a_slow_factory_runs_on_the_thread_of_its_tools():
    def create_database():
        time.sleep(0.006)
        connection = sqlite3.connect(":memory:")
        return {"get_order": lambda order: connection.close()}

    harness = make_harness(environment=create_database)
    assert car.replay(TRACE, harness, car.do_resample(0), rollouts=6).inconclusive == 0


@pytest.mark.parametrize("setting", ["tools", "environment"])
def test_a_synchronous_tool_that_calls_asyncio_run_is_executed_once(setting):
    orders = []

    async def fetch_order():
        await asyncio.sleep(0)
        return "A17 is 90 days old"

    def get_order(order):
        orders.append(order)
        return asyncio.run(fetch_order())

    tools = {"get_order": get_order}
    harness = make_harness(**{setting: tools if setting == "tools" else lambda: tools})
    replayer = Replayer(TRACE, harness)
    rollout = run_blocking(replayer.session, lambda _: replayer.run_rollout(Plan()))
    assert orders == ["A17"] * 2  # the fidelity check makes the call too
    assert rollout.messages[1]["content"] == "A17 is 90 days old"
