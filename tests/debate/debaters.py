"""Scripted debaters and trace builders for the debate tests."""

from car_core import Trace
from car_core.trace import make_assistant_message, make_tool_call


def get_prompt(messages):
    return messages[0]["content"]


def get_turn_index(messages):
    """Return the zero-based index of the turn that `messages` requests."""
    return get_prompt(messages).count("<message from=")


class ScriptedDebaters:
    """Returns `replies` in order for either side, and records each request."""

    def __init__(self, *replies):
        self.replies, self.requests = list(replies), []

    def a(self, messages):
        self.requests.append(messages)
        return self.replies.pop(0)

    def b(self, messages):
        return self.a(messages)

    @property
    def pair(self):
        return [self.a, self.b]

    @property
    def prompts(self):
        return list(map(get_prompt, self.requests))


def create_constant_debaters(reply):
    def first(messages):
        return reply

    def second(messages):
        return reply

    return [first, second]


def format_reply(answer, confidence):
    return f"Answer: {answer}\nConfidence: {confidence}"


def build_multi_agent_trace(**details):
    turns = [
        ("Planner", "We need the 2020 population of Oslo."),
        ("WebSurfer", "I found 634,293 on a page about 2014."),
        ("Planner", "The answer is 634,293."),
    ]
    messages = [{"role": "assistant", "name": name, "content": text} for name, text in turns]
    return Trace.from_messages([{"role": "user", "content": "Population?"}, *messages], **details)


def build_long_trace(step_count, result_length):
    messages = [{"role": "system", "content": "Be careful."}, {"role": "user", "content": "Go."}]
    for index in range(step_count):
        result = f"start{index} " + "x" * result_length + f" end{index}"
        messages.append(
            make_assistant_message(None, make_tool_call("read", {"page": index}, f"c{index}"))
        )
        messages.append({"role": "tool", "tool_call_id": f"c{index}", "content": result})
    return Trace.from_messages(messages, passed=False)
