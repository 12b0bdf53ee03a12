"""Measure prompt-cache reads, the input bill and the cost estimate against mock providers.

Run: python -m benchmarks.cache gpt-4o-airline.json:41 astropy_v2.traj.json
"""

import argparse
import re
import secrets
from collections import deque
from contextlib import closing
from functools import partial
from typing import Any

import car_core as car
from benchmarks.cache_server import CachingHandler
from car_core.api.common import run_job
from car_core.jobs.base import Job
from car_core.jobs.decisive import DecisiveStepJob
from car_core.jobs.replay import ReplayJob
from car_core.runtime.budget import Budget
from car_core.trace import Message, make_assistant_message
from tests.support.server import MockServer

RULES_BY_PROVIDER = {"anthropic": "breakpoints", "openai": "prompts", "gemini": "prefixes"}
PRICES = {"input": 3.0, "cached_input": 0.3, "cache_write": 3.75, "output": 15.0}
_DRAW_MARKER = re.compile(r"\[draw (\d+) (\w+)\]")


def get_reply(trace: car.Trace, body: dict[str, Any]) -> Message:
    """Repeat the recorded turn with a random marker, so that no two rollouts share new text."""
    if not body.get("tools"):  # a simulated user, or the simulator of an unanswered final call
        step = trace.steps[int(_DRAW_MARKER.findall(str(body["messages"]))[-1][0])]
        return make_assistant_message(step.replies[0]["content"] if step.replies else "###STOP###")
    step_index = sum(message["role"] == "assistant" for message in body["messages"])
    if step_index >= len(trace.steps):
        return make_assistant_message("Done.")
    step = trace.steps[step_index]
    text = f"{step.text} [draw {step.index} {secrets.token_hex(2)}]"
    return make_assistant_message(text, *step.message.get("tool_calls", ()))


def score_run(run: car.Trace, decisive_step: int) -> bool:
    """Pass three in four of the runs that redrew `decisive_step`."""
    marker = _DRAW_MARKER.search(run.steps[decisive_step].text)
    return bool(marker and int(marker[2], 16) % 4)


def measure_job(trace: car.Trace, provider: str, start_step: int | None, rollouts: int) -> str:
    """Run a replay from `start_step`, or the decisive-step search if it is None."""
    handler = CachingHandler(RULES_BY_PROVIDER[provider], partial(get_reply, trace))
    with closing(MockServer(handler)) as server:
        server.requests = deque(maxlen=0)  # the bodies would take gigabytes
        prices = PRICES | ({"cache_write": PRICES["input"]} if provider == "gemini" else {})
        harness = car.Harness(
            car.Model(f"{provider}:mock", server.url, prices=prices),
            outcome=partial(score_run, decisive_step=len(trace.steps) // 2),
        )
        job: Job[Any] = DecisiveStepJob(trace, harness)
        if start_step is not None:
            job = ReplayJob(trace, harness, car.do_resample(start_step), rollouts)
        estimate, spend = job.estimate_cost(), run_job(job, Budget(max_cost=None)).spend
    counts = handler.counts
    input_bill = (
        (counts.input - counts.read - counts.written) * prices["input"]
        + counts.read * prices["cached_input"]
        + counts.written * prices["cache_write"]
    )
    cost_ratio = estimate.cost / spend.cost
    return (
        f"{spend.calls:,} | {counts.read / counts.input:.1%} | "
        f"{handler.agent_counts.read / handler.agent_counts.input:.1%} | "
        f"{input_bill / (counts.input * prices['input']):.0%} | {cost_ratio - 1:+.0%} | "
        f"{cost_ratio * spend.calls / estimate.calls - 1:+.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="PATH[:RUN_INDEX]")
    parser.add_argument("--rollouts", type=int, default=30)
    parser.add_argument("--providers", nargs="+", default=list(RULES_BY_PROVIDER))
    arguments = parser.parse_args()
    print("| Run | Provider | Job | Calls | Reads | Agent's | Input bill | Estimate | Per call |")
    for reference in arguments.runs:
        path, _, index = reference.partition(":")
        trace = car.load(path)[int(index or 0)]
        for provider in arguments.providers:
            for step in (0, len(trace.steps) // 2, None):
                job_name = "decisive step" if step is None else f"replay from {step}"
                row = measure_job(trace, provider, step, arguments.rollouts)
                print(f"| {len(trace.steps)} steps | {provider} | {job_name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
