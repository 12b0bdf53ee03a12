"""Send requests to a model through a `Session`."""

from car_core.models import Request
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from tests.support.refund_agent import TRACE


def generate_responses(model, *requests):
    async def send_requests(session):
        return [await session.generate_response(model, request) for request in requests]

    return run_blocking(Session(), send_requests)


def generate_response(model, messages=TRACE.messages[:4], **fields):
    return generate_responses(model, Request(messages, **fields))[0]


def make_tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
