"""Tests of signature introspection on user-supplied functions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import car_core as car
from car_core.harness.schemas import build_tool_schemas
from tests.support.refund_agent import TRACE, make_harness, policy

if TYPE_CHECKING:
    from decimal import Decimal

    from car_core.trace import Message


def call_annotated_policy(messages: list[Message], seed: int) -> Message:
    return policy(messages, seed)


def give_credit(order: str, amount: Decimal, parts: list[Decimal]) -> Decimal:
    return amount


def test_annotations_may_name_types_that_only_the_type_checker_imports():
    annotated_harness = make_harness(
        policy=call_annotated_policy, tools={"give_credit": give_credit}
    )
    schemas = {
        tool["function"]["name"]: tool["function"]
        for tool in build_tool_schemas(TRACE, annotated_harness)
    }
    assert schemas["give_credit"]["parameters"]["properties"] == {
        "order": {"type": "string"},
        "amount": {},
        "parts": {"type": "array", "items": {}},
    }
    rollouts = car.replay(TRACE, annotated_harness, car.do_resample(1), rollouts=20).rollouts
    assert {rollout.passed for rollout in rollouts} == {True, False}


@dataclass
class Address:
    city: str


def ship_order(
    speed: Literal["fast", "slow"],
    items: "list[int]",  # noqa: UP037 - as under `from __future__ import annotations`
    address: Address,
    title,
    model_config: str | None = None,
):
    """Ship an order."""


def test_schemas_keep_literals_unions_item_types_and_nested_objects():
    tools = build_tool_schemas(TRACE, make_harness(tools={"ship_order": ship_order}))
    parameters = tools[-1]["function"]["parameters"]
    assert parameters["properties"] == {
        "speed": {"type": "string", "enum": ["fast", "slow"]},
        "items": {"type": "array", "items": {"type": "integer"}},
        "address": {"$ref": "#/$defs/Address"},
        "title": {},
        "model_config": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    }
    assert parameters["required"] == ["speed", "items", "address", "title"]
    assert parameters["$defs"]["Address"]["required"] == ["city"]
