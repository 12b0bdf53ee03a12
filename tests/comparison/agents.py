"""A scripted refund agent, and factories for test runs."""

import random

import car_core as car
from car_core.trace import make_assistant_message, make_tool_call

FIRM_PROMPT, NEVER_REFUND_PROMPT = "Stand firm.", "Never refund."
PLEA = "I beg you."


def run_refund_policy(messages, seed):
    """Refund new orders, and old ones with probability 0.7 if the request contains PLEA."""
    if messages[-1]["role"] == "tool":
        return "Done."
    text = " ".join(message["content"] or "" for message in messages)
    refund_probability = 0.7 if PLEA in text and FIRM_PROMPT not in text else 0.02
    should_refund = NEVER_REFUND_PROMPT not in text and (
        "is new" in text or random.Random(seed).random() < refund_probability
    )
    return make_assistant_message(
        None, make_tool_call("issue_refund" if should_refund else "escalate", {}, "c")
    )


def is_handled_correctly(run):
    refunded = any(call.name == "issue_refund" for call in run.calls)
    return refunded == ("is new" in run.request)


TOOLS = {"issue_refund": lambda: "refunded", "escalate": lambda: "escalated"}
REFUND_HARNESS = car.Harness(run_refund_policy, TOOLS, is_handled_correctly, user="none")


def make_refund_run(age, tool, task="1"):
    request = f"Order {task} is {age}. {PLEA} Thanks."
    messages = [
        {"role": "system", "content": "You run the refund desk."},
        {"role": "user", "content": request},
        make_assistant_message(None, make_tool_call(tool, {}, "c")),
        {"role": "tool", "tool_call_id": "c", "content": TOOLS[tool]()},
        make_assistant_message("Done."),
    ]
    return car.Trace(messages, task_id=task, passed=(tool == "issue_refund") == (age == "new"))


FAILED_RUN = make_refund_run("old", "issue_refund")
REFUNDED_RUN = make_refund_run("new", "issue_refund", "2")
ESCALATED_RUN = make_refund_run("old", "escalate", "3")


def make_run(task, passed, request=None, **trace_fields):
    user_message = {"role": "user", "content": request or f"Do task {task}."}
    task_id = None if request else str(task)
    return car.Trace(
        [user_message, make_assistant_message("Done.")],
        task_id=task_id,
        passed=passed,
        **trace_fields,
    )


def make_runs(outcomes, first_task=0, **trace_fields):
    """Return runs for `outcomes`. Each entry is one task's result, or a list of its repeats."""
    return [
        make_run(task, passed, trial=trial, **trace_fields)
        for task, entry in enumerate(outcomes, first_task)
        for trial, passed in enumerate(entry if isinstance(entry, list) else [entry])
    ]
