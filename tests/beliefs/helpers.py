"""Trace builders, file writers and fake evaluators for the beliefs tests."""

import json
import math
import re

import car_core as car
from car_core.models import ModelResponse
from car_core.scenarios import samples
from car_core.trace import make_assistant_message, make_tool_call
from tests.support.server import RawResponse

COLOURS = ["red", "green", "blue"]


def get_sample(scenario):
    return next(candidate for candidate in samples() if candidate.scenario == scenario)


def build_trace(*results, request="Which colour is the door?", **details):
    """Build a trace with one `look` tool call for each of `results`."""
    messages = [{"role": "user", "content": request}]
    for index, result in enumerate(results):
        messages.append(
            make_assistant_message(None, make_tool_call("look", {"at": index}, f"c{index}"))
        )
        messages.append({"role": "tool", "tool_call_id": f"c{index}", "content": result})
    return car.Trace.from_messages(messages, **details)


def build_trajectory(*steps, name="t", ids=COLOURS, gold="red", **fields):
    space = {"candidates": [{"id": i, "text": i} for i in ids], "gold_candidate_id": gold}
    return {
        "trajectory_id": name,
        "task": {"task_id": name, "question": "Which colour?", "candidate_space": space},
        "steps": [
            {"step_id": f"s{index}", "index": index, "action": {"type": "look"}, **step}
            for index, step in enumerate(steps)
        ],
        **fields,
    }


def build_belief_fields(before, after, kind="belief"):
    sides = {"before": before, "after": after}
    return {f"{kind}_{side}": dict(zip(COLOURS, v, strict=False)) for side, v in sides.items()}


def write_jsonl(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def compute_top_logprobs(prompt):
    """Return log-probabilities that favour the last colour in the record or notes, if any."""
    record_text = prompt[prompt.index("<record>") : prompt.rindex("</")]
    last_colour = re.findall("|".join(COLOURS), record_text)[-1:]
    options = re.findall(r"^([A-J])\W+(\w+)", prompt[prompt.rindex("</") :], re.MULTILINE)
    return [(letter, math.log(0.9 if name in last_colour else 0.05)) for letter, name in options]


def is_choice_prompt(prompt):
    return "letter" in prompt[prompt.rindex("</") :]


class FakeEvaluator:
    """A callable evaluator that records its prompts."""

    fingerprint = "reader"

    def __init__(self, notes="The record is short."):
        self.notes, self.prompts = notes, []

    def __call__(self, messages):
        self.prompts.append(prompt := "\n".join(message["content"] for message in messages))
        if not is_choice_prompt(prompt):
            return self.notes
        return ModelResponse(make_assistant_message("A"), top_logprobs=compute_top_logprobs(prompt))


def handle_evaluator_request(body):
    prompt = body["messages"][-1]["content"]
    if not body.get("logprobs"):
        return "The record is short."
    return build_logprobs_response(compute_top_logprobs(prompt))


def build_logprobs_response(top_logprobs):
    first = {"top_logprobs": [{"token": token, "logprob": value} for token, value in top_logprobs]}
    message = {"role": "assistant", "content": top_logprobs[0][0]}
    return RawResponse(200, {"choices": [{"message": message, "logprobs": {"content": [first]}}]})
