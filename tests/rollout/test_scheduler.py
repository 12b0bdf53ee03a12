"""The scheduler's order, laziness and behaviour near the call limit."""

import asyncio

import pytest

from car_core.rollout import Plan
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import RolloutRequest, RolloutScheduler
from car_core.runtime.budget import Budget
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from tests.support import refund_agent


async def get_recorded_turn(messages):
    await asyncio.sleep(0)
    return refund_agent.TRACE.messages[len(messages)]


def make_replayer(max_calls=None, concurrency=16, policy=get_recorded_turn):
    session = Session(Budget(max_calls), concurrency=concurrency)
    return Replayer(refund_agent.TRACE, refund_agent.make_harness(policy=policy), session)


def collect_results(replayer, requests):
    async def collect(session):
        return [result async for _, result in RolloutScheduler(session).iter_completed(requests)]

    return run_blocking(replayer.session, collect)


@pytest.mark.parametrize("max_calls", [0, 3, 10, 31, 60])
def test_call_limit_cuts_off_at_most_one_started_rollout(max_calls):
    replayer = make_replayer(max_calls)
    results = collect_results(replayer, (RolloutRequest(replayer, Plan(), n) for n in range(99)))
    assert sum(result.status == "completed" for result in results) == max_calls // 3
    assert sum(result.status == "cut_off" and result.calls > 0 for result in results) <= 1


def test_generator_is_advanced_only_when_a_slot_is_free():
    replayer, requests = make_replayer(concurrency=4), []

    def iter_requests():
        while sum(request.result is not None for request in requests) < 10:
            assert sum(request.result is None for request in requests) < 4
            requests.append(RolloutRequest(replayer, Plan(), len(requests)))
            yield requests[-1]

    assert 10 <= len(collect_results(replayer, iter_requests())) <= 13


def test_submitted_requests_return_in_expected_order_whatever_their_latency():
    delays = iter([0.02])

    async def delay_first_call(messages):
        await asyncio.sleep(next(delays, 0))
        return refund_agent.TRACE.messages[len(messages)]

    async def submit_all(session):
        scheduler = RolloutScheduler(session)
        for start_step in (2, 0, 1):
            scheduler.submit(RolloutRequest(replayer, Plan(start_step)))
        return [(await scheduler.wait_for_next())[1].keep for _ in range(3)]

    replayer = make_replayer(policy=delay_first_call)
    assert run_blocking(replayer.session, submit_all) == [2, 1, 0]
