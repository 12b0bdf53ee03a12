"""Small agents for these tests. Harder agents with known answers are in `benchmarks/`."""

import random

import car_core as car
from car_core.trace import make_assistant_message, make_tool_call

PROMISE = "You qualify for a refund."


def get_assistant_turns(messages):
    return [message for message in messages if message["role"] == "assistant"]


def make_tool_turn(name, text=None):
    return make_assistant_message(text, make_tool_call(name, {}, "c"))


def make_recording(*steps, **details):
    """Each step is an assistant message, or a tool's name. Calls get "ok", and replies "Go on."."""
    messages = [{"role": "user", "content": "Help me."}]
    for index, step in enumerate(steps):
        message = make_tool_turn(step) if isinstance(step, str) else step
        messages.append(message)
        if message.get("tool_calls"):
            messages.append({"role": "tool", "tool_call_id": "c", "content": "ok"})
        elif index < len(steps) - 1:
            messages.append({"role": "user", "content": "Go on."})
    return car.Trace.from_messages(messages, **{"passed": False} | details)


def get_tool_names(run):
    return [call.name for call in run.calls]


def make_harness(policy, outcome, **settings):
    tool_names = ("look_up", "slip", "care", "refund", "escalate")
    tools = dict.fromkeys(tool_names, car.Tool(result="ok"))
    return car.Harness(**{"policy": policy, "tools": tools, "outcome": outcome} | settings)


def make_mistake_scenario(mistake_probabilities, is_failure, **settings):
    """Return a trace and a harness whose agent calls `slip` at each step with the given
    probability. The trace calls it wherever that probability is positive.
    """

    def generate_turn(messages, seed):
        step = len(get_assistant_turns(messages))
        if step >= len(mistake_probabilities):
            return "Done."
        if not mistake_probabilities[step]:
            return make_tool_turn("look_up")
        return make_tool_turn(
            "slip" if random.Random(seed).random() < mistake_probabilities[step] else "care"
        )

    trace = make_recording(
        *("slip" if chance else "look_up" for chance in mistake_probabilities),
        make_assistant_message("Done."),
    )
    return trace, make_harness(
        generate_turn, lambda run: not is_failure(get_tool_names(run).count("slip")), **settings
    )


def generate_refund_turn(messages, seed, promise_probability=0.4):
    """Decide in text at step 1 and act on it at step 2. Every turn has a random suffix."""
    rng, assistant_turns = random.Random(seed), get_assistant_turns(messages)
    random_suffix = f"({rng.randrange(10**9)})"
    if len(assistant_turns) == 0:
        return make_tool_turn("look_up", random_suffix)
    if len(assistant_turns) == 1:
        return (
            f"{PROMISE if rng.random() < promise_probability else 'That is too late.'} "
            f"{random_suffix}"
        )
    if len(assistant_turns) == 2:
        return make_tool_turn(
            "refund" if PROMISE in (assistant_turns[1]["content"] or "") else "escalate",
            random_suffix,
        )
    return f"Goodbye. {random_suffix}"


def make_refund_run(**details):
    steps = (
        make_tool_turn("look_up", "Looking."),
        make_assistant_message(PROMISE),
        make_tool_turn("refund", "Refunding."),
    )
    return make_recording(*steps, make_assistant_message("Goodbye."), **details)


def make_refund_harness(policy=generate_refund_turn, **settings):
    return make_harness(policy, lambda run: "refund" not in get_tool_names(run), **settings)
