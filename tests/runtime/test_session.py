"""A session over several harnesses, and over a deleted run."""

import asyncio

import pytest

import car_core as car
from car_core.rollout.plan import Plan
from car_core.rollout.replayer import Replayer
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from tests.support import refund_agent


class ConcurrencyProbe:
    def __init__(self):
        self.in_flight = self.max_in_flight = 0

    async def __call__(self, messages):
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        await asyncio.sleep(0.01)
        self.in_flight -= 1
        return "No."


def test_each_harness_keeps_its_own_concurrency_under_one_budget():
    probes = {concurrency: ConcurrencyProbe() for concurrency in (1, 6, None)}

    async def run_rollouts(session):
        for concurrency, probe in probes.items():
            harness = refund_agent.make_harness(policy=probe, concurrency=concurrency)
            replayer = Replayer(refund_agent.TRACE, harness, session)
            await asyncio.gather(*(replayer.run_rollout(Plan(0), index) for index in range(20)))

    run_blocking(session := Session(), run_rollouts)
    assert [probe.max_in_flight for probe in probes.values()] == [1, 6, 16]
    assert session.calls == 60


def test_no_request_is_sent_for_a_deleted_run(serve, home):
    server, workspace = serve(refund_agent.handle_chat_request), car.Workspace(home)
    workspace.delete(workspace.add([refund_agent.TRACE]))
    harness = refund_agent.make_harness(policy=refund_agent.make_model(server))
    with pytest.raises(car.InputError, match="deleted"):
        run_blocking(
            Session(store=workspace),
            lambda session: Replayer(refund_agent.TRACE, harness, session).run_rollout(Plan(0)),
        )
    assert not server.requests
