"""Synthetic agents whose conversations diverge, with exact Shapley values.

An agent works through `length` stages. Most fetch a page. At a fork it takes the recorded branch
or the alternative. If the branches amount to a failure, the last stage publishes the wrong edition,
which is mechanical. Detours shift the turn indices.
"""

import json
import random
from dataclasses import dataclass, replace
from typing import Literal

import car_core as car
from benchmarks.attribution_agents import (
    FailureScenario,
    compute_fork_shapley_values,
    create_conjunctive_scenario,
)
from car_core.trace import make_assistant_message, make_tool_call

_TOOL_NAMES = ("fetch", "browse", "pick", "reuse", "rewrite", "publish", "shell")


@dataclass(frozen=True)
class Style:
    fork: Literal["argument", "tool", "wording", "reply"] = "argument"
    """Where the two branches differ. `wording` is the text beside a call, `reply` a text turn."""
    detour: Literal["browse", "fetch", "question"] = "browse"
    """`fetch` is also the tool of the required stages, and the user answers a `question`."""
    detour_rate: float = 0.2
    has_free_text: bool = False
    """Every call has a `comment` argument that never repeats."""
    is_freeform: bool = False


SINGLE = create_conjunctive_scenario(0.4)
BOTH = create_conjunctive_scenario(0.4, 0.5)
EITHER = FailureScenario(2, lambda w: 0.25, lambda w: not any(w))
MAJORITY = FailureScenario(5, lambda w: 0.4, lambda w: sum(w) < 3)

DIVERGING_AGENTS = {
    "other tool": (BOTH, Style("tool")),
    "detours with the same tool": (EITHER, Style(detour="fetch")),
    "ends early": (replace(BOTH, ends_on_divergence=True), Style()),
    "judge errs 10%": (replace(BOTH, judge_error_rate=0.1), Style()),
    "simulated user": (BOTH, Style("reply", "question")),
    "free-text argument": (EITHER, Style(has_free_text=True)),
    "wording and detours": (BOTH, Style("wording")),
}
WORDING_SCENARIOS = {"single": SINGLE, "both": BOTH, "either": EITHER, "majority": MAJORITY}


class DivergingAgent:
    def __init__(self, scenario, style, length, seed):
        self.scenario, self.style, self.length = scenario, style, length
        self.calls, self._rng = 0, random.Random(seed)
        self._fork_stages = sorted(self._rng.sample(range(length - 2), scenario.forks))
        self.forks = []
        """The recorded step index of each fork."""
        self.trace = self._record_trace()

    def sample_action(self, messages, seed):
        self.calls += 1
        return self._sample_turn(messages, random.Random(seed), is_recording=False)

    def build_harness(self):
        return car.Harness(
            policy=self.sample_action,
            tools=dict.fromkeys(_TOOL_NAMES, lambda **arguments: "ok"),
            user=self._reply_as_user,
            outcome=self._score_run,
        )

    def compute_shapley_values(self):
        at_forks = dict(zip(self.forks, compute_fork_shapley_values(self.scenario), strict=True))
        return [at_forks.get(step, 0.0) for step in range(len(self.trace.steps))]

    def _score_run(self, run):
        has_failed = any("draft" in call.raw_arguments for call in run.calls)
        return has_failed == (self._rng.random() < self.scenario.judge_error_rate)

    def _reply_as_user(self, messages):
        return None if "Finished" in messages[-1]["content"] else f"Fine. {self._rng.random()}"

    def _record_trace(self):
        messages = [{"role": "user", "content": f"Prepare issue {self._rng.random()}."}]
        for step in range(100 * self.length):
            messages.append(turn := self._sample_turn(messages, self._rng, is_recording=True))
            if _parse_turn(turn)[1] is not None:
                self.forks.append(step)
            if turn.get("tool_calls"):
                messages.append({"role": "tool", "tool_call_id": "c", "content": "ok"})
            elif reply := self._reply_as_user(messages):
                messages.append({"role": "user", "content": reply})
            else:
                break
        return car.Trace.from_messages(messages, passed=False)

    def _sample_turn(self, messages, rng, is_recording):
        scenario, style = self.scenario, self.style
        turns = [_parse_turn(message) for message in messages if message["role"] == "assistant"]
        stage = sum(not is_detour for is_detour, _ in turns)
        choices = tuple(choice for _, choice in turns if choice is not None)
        if stage >= self.length - 1 or (scenario.ends_on_divergence and False in choices):
            return self._build_turn(rng, "Finished.")
        if rng.random() < style.detour_rate:
            if style.detour == "question":
                return self._build_turn(rng, "Anything to add?")
            return self._build_turn(rng, "", style.detour, page=-rng.randrange(1, 500))
        if stage == self.length - 2:
            edition = "final" if scenario.score(choices) else "draft"
            return self._build_turn(rng, "", "publish", edition=edition)
        if stage not in self._fork_stages:
            return self._build_turn(rng, "", "fetch", page=stage)
        is_recorded = is_recording or rng.random() < scenario.recorded_branch_probability(choices)
        branch = "reuse" if is_recorded else "rewrite"
        match style.fork:
            case "argument":
                return self._build_turn(rng, "", "pick", page=stage, plan=branch)
            case "tool":
                return self._build_turn(rng, "", branch, page=stage)
            case "wording":
                return self._build_turn(rng, f"I will {branch} it.", "fetch", page=stage)
        return self._build_turn(rng, f"I will {branch} it.")

    def _build_turn(self, rng, text, tool=None, **arguments):
        text = f"{text} Ref {rng.randrange(10**9)}."
        if tool is None:
            return make_assistant_message(text)
        if self.style.has_free_text:
            arguments["comment"] = f"Ticket {rng.randrange(10**9)}"
        if self.style.is_freeform:
            command = f"{tool} {json.dumps(arguments)} > {rng.randrange(10**9)}.log"
            tool, arguments = "shell", {"command": command}
        return make_assistant_message(text, make_tool_call(tool, arguments, "c"))


def _parse_turn(turn):
    """Return whether `turn` is a detour, and whether it takes the recorded branch, if any."""
    functions = (call["function"] for call in turn.get("tool_calls") or ())
    text = " ".join([turn["content"], *(f["name"] + f["arguments"] for f in functions)])
    choice = True if "reuse" in text else False if "rewrite" in text else None
    return "?" in text or ": -" in text, choice
