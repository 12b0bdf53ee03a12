"""A three-step refund agent for the engine's tests: look up an order, decide, answer."""

import random

import car_core as car
from car_core.trace import make_assistant_message, make_tool_call


def make_call_message(name, **arguments):
    return make_assistant_message(None, make_tool_call(name, arguments, "c"))


def make_tool_message(text):
    return {"role": "tool", "tool_call_id": "c", "content": text}


def make_user_message(text):
    return {"role": "user", "content": text}


MESSAGES = [
    {"role": "system", "content": "Refund recent orders only."},
    make_user_message("Refund order A17."),
    make_call_message("get_order", order="A17"),
    make_tool_message("A17 is 90 days old"),
    make_call_message("issue_refund", order="A17"),
    make_tool_message("refunded"),
    make_assistant_message("Done."),
]
TRACE = car.Trace.from_messages(MESSAGES, passed=False)
NO_REFUND = car.Rules([car.Rule(not_called="issue_refund", label="refunded")], "kept")


def policy(messages, seed):
    """Refund with probability 0.6, unless the messages contain "flagged" or "never"."""
    step = sum(message["role"] == "assistant" for message in messages)
    if step == 0:
        return make_call_message("get_order", order="A17")
    is_warned = any(word in str(messages) for word in ("flagged", "never"))
    if step == 1 and not is_warned and random.Random(seed).random() < 0.6:
        return make_call_message("issue_refund", order="A17")
    return make_assistant_message("Done.")


def handle_chat_request(body):
    """Apply `policy` to a `MockServer` request body."""
    return policy(body["messages"], body.get("seed"))


def make_scripted_policy(*turns):
    """Return a policy that produces `turns` in order, ignoring the message contents."""
    return lambda messages: turns[sum(message["role"] == "assistant" for message in messages)]


def make_harness(**overrides):
    return car.Harness(**{"policy": policy, "outcome": NO_REFUND} | overrides)


def make_model(server, **settings):
    return car.Model("openai:mock", server.url, **settings)


def run_single_rollout(harness, intervention=None, trace=TRACE):
    """Run one rollout and return (transcript, rollout)."""
    experiment = car.replay(trace, harness, intervention or car.do_resample(0), rollouts=1)
    return experiment.arm.transcript(trace, experiment.rollouts[0]), experiment.rollouts[0]
