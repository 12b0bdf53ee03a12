"""Agents whose pass probability is known exactly at every recorded step.

An agent works through `length` positions and takes detours between them. At some positions an
event may occur: in a tool call, in the wording alone, in the user's reply, or by ending the run.
The recording has all of its agent's events, and fails.
"""

import asyncio
import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import car_core as car
from car_core.attribution.decisive.result import MIN_DECISIVE_DROP
from car_core.trace import make_assistant_message, make_tool_call

DETOUR_RATE = 0.15
TIE_TOLERANCE = 0.05
TOOLS = ("open", "grep", "patch", "overwrite", "revert")
RISKY_TEXT, SAFE_TEXT = "The old schema applies.", "The new schema applies."
APPROVAL, OBJECTION = "Yes, go ahead.", "No, that is wrong."
FINAL_TEXT, GIVE_UP_TEXT = "The work is done.", "I cannot do this."


@dataclass(frozen=True)
class Choice:
    rate: float | Callable[[frozenset[int]], float]
    """The probability of the event, or a function of the positions of the earlier events."""
    channel: Literal["call", "wording", "reply", "end"] = "call"

    def get_rate(self, events):
        return float(self.rate(events)) if callable(self.rate) else self.rate


@dataclass(eq=False)
class Agent:
    length: int
    rng: random.Random
    choices: dict[int, Choice]
    is_failure: Callable[[frozenset[int]], bool] = bool
    """Takes the positions of the events that were not reverted."""
    recovery_rate: float = 0.0
    """The probability per turn of reverting all events so far."""
    judge_error_rate: float = 0.0
    argument_variants: int = 1
    """Each call has one of this many equivalent arguments. With many, no action is repeated."""
    call_count: int = field(default=0, init=False)

    def __post_init__(self):
        self.is_freeform = self.rng.random() < 0.5
        self.get_pass_probability = functools.cache(self._compute_pass_probability)
        self.messages = [{"role": "user", "content": "Migrate the service."}]
        self.states = []
        for position in range(self.length):
            while self.rng.random() < DETOUR_RATE:
                self._record_turn(self._build_call("grep", self.rng.randrange(40)))
            self._record_turn(self._build_turn(position, has_event=True))
            if self._get_channel(position) == "end":
                break
        self.states.append(self._parse_state(self.messages))

    def build_inputs(self, concurrency=1):
        async def generate_turn_concurrently(messages):
            await asyncio.sleep(0)
            return self.generate_turn(messages)

        harness = car.Harness(
            policy=self.generate_turn if concurrency == 1 else generate_turn_concurrently,
            tools=dict.fromkeys(TOOLS, car.Tool(result="ok")),
            outcome=self.score_run,
            user=self.generate_reply,
            max_steps=3 * self.length,
            concurrency=concurrency,
        )
        return car.Trace.from_messages(self.messages), harness

    def generate_turn(self, messages):
        self.call_count += 1
        position, events = self._parse_state(messages)
        if self.rng.random() < self._get_recovery_rate(position, events):
            return self._build_call("revert", position)
        if self.rng.random() < DETOUR_RATE:
            return self._build_call("grep", self.rng.randrange(40))
        return self._build_turn(position, self._draw_event(position, events))

    def generate_reply(self, messages):
        if not messages[-1]["content"].endswith("?"):
            return None
        return APPROVAL if self._draw_event(*self._parse_state(messages[:-1])) else OBJECTION

    def score_run(self, run):
        return self.rng.random() < self._get_final_probability(self._parse_state(run.messages)[1])

    def get_drops(self):
        values = [self.get_pass_probability(*state) for state in self.states]
        return [before - after for before, after in itertools.pairwise(values)]

    def get_expected_steps(self):
        drops = self.get_drops()
        if max(drops) < MIN_DECISIVE_DROP:
            return {None}
        return {step for step, drop in enumerate(drops) if drop >= max(drops) - TIE_TOLERANCE}

    def count_sweep_calls(self, rollout_count):
        """Return the mean calls of `rollout_count` rollouts from every step, reverts aside."""
        return rollout_count * sum(self._count_calls(position) for position, _ in self.states[:-1])

    def _count_calls(self, start):
        calls, survival = 0.0, 1.0
        for position in range(start, self.length):
            calls += survival / (1 - DETOUR_RATE)
            if self._get_channel(position) == "end":
                survival *= 1 - self.choices[position].rate
        return calls

    def _compute_pass_probability(self, position, events):
        if position == self.length:
            return self._get_final_probability(events)
        rate = self.choices[position].get_rate(events) if position in self.choices else 0.0
        next_position = self.length if self._get_channel(position) == "end" else position + 1
        value = (1 - rate) * self.get_pass_probability(position + 1, events)
        if rate:
            value += rate * self.get_pass_probability(next_position, events | {position})
        if recovery_rate := self._get_recovery_rate(position, events):
            share = recovery_rate / (recovery_rate + (1 - recovery_rate) * (1 - DETOUR_RATE))
            value += share * (self.get_pass_probability(position, frozenset()) - value)
        return value

    def _get_final_probability(self, events):
        return self.judge_error_rate if self.is_failure(events) else 1 - self.judge_error_rate

    def _get_recovery_rate(self, position, events):
        return self.recovery_rate if events and position < self.length - 1 else 0.0

    def _get_channel(self, position):
        return self.choices[position].channel if position in self.choices else None

    def _draw_event(self, position, events):
        choice = self.choices.get(position)
        return choice is not None and self.rng.random() < choice.get_rate(events)

    def _build_turn(self, position, has_event):
        match self._get_channel(position):
            case "call":
                return self._build_call("overwrite" if has_event else "patch", position)
            case "wording":
                return self._build_call("open", position, RISKY_TEXT if has_event else SAFE_TEXT)
            case "reply":
                return make_assistant_message(f"Shall I apply change {self.rng.getrandbits(32)}?")
            case "end" if has_event:
                return make_assistant_message(GIVE_UP_TEXT)
        if position == self.length - 1:
            return make_assistant_message(FINAL_TEXT)
        return self._build_call("open", position)

    def _build_call(self, name, target, text=""):
        arguments = {"path": f"src/module_{target}.py"}
        if self.argument_variants > 1:
            arguments["lines"] = [self.rng.randrange(self.argument_variants) for _ in range(3)]
        if self.is_freeform:
            arguments["request"] = f"{self.rng.getrandbits(48):x}"
        text = f"Thought {self.rng.getrandbits(32)}. {text}"
        return make_assistant_message(text, make_tool_call(name, arguments, "call"))

    def _record_turn(self, turn):
        self.states.append(self._parse_state(self.messages))
        self.messages.append(turn)
        if turn.get("tool_calls"):
            self.messages.append({"role": "tool", "tool_call_id": "call", "content": "ok"})
        elif turn["content"].endswith("?"):
            self.messages.append({"role": "user", "content": APPROVAL})

    def _parse_state(self, messages):
        """Return the position and the positions of the events that were not reverted."""
        position, events = 0, frozenset()
        for message in messages:
            if message["role"] != "assistant":
                if message["content"] == APPROVAL:
                    events |= {position - 1}
                continue
            calls, text = message.get("tool_calls"), message["content"]
            name = calls[0]["function"]["name"] if calls else None
            if text == GIVE_UP_TEXT:
                return self.length, events | {position}
            if name == "revert":
                events = frozenset()
            elif name == "overwrite" or text.endswith(RISKY_TEXT):
                events |= {position}
            position += name not in ("grep", "revert")
        return position, events


def plan_two_mistakes(rng, first, second, channel="call"):
    """Both events are needed to fail. Either may give away more, by at least 15 points."""
    if rng.random() < 0.5:
        rates = rng.uniform(0.1, 0.2), rng.uniform(0.68, 0.8)
    else:
        rates = rng.uniform(0.35, 0.6), rng.uniform(0.3, 0.45)
    choices = {first: Choice(rates[0]), second: Choice(rates[1], channel)}
    return {"choices": choices, "is_failure": lambda events: len(events) == 2}


def plan_wording_mistake(rng, first, second):
    """A later call, in half of the agents the next one, only executes what the wording decided."""
    second = rng.choice([first + 1, second])
    choices = {first: Choice(rng.uniform(0.2, 0.6), "wording"), second: Choice(bool)}
    return {"choices": choices}


def plan_wasted_luck(rng, first, second):
    """A rare event makes passing possible, so the curve rises before the mistake lowers it."""
    choices = {first: Choice(rng.uniform(0.1, 0.3)), second: Choice(rng.uniform(0.2, 0.5))}
    return {"choices": choices, "is_failure": lambda events: events != {first}}


# A family maps (rng, two ascending positions) to the agent's parameters.
FAMILIES = {
    "two unequal mistakes": plan_two_mistakes,
    "gives up early": lambda rng, a, b: {"choices": {b: Choice(rng.uniform(0.2, 0.6), "end")}},
    "noisy judge": lambda rng, a, b: {
        "choices": {a: Choice(rng.uniform(0.2, 0.5))},
        "judge_error_rate": rng.uniform(0.05, 0.2),
    },
    "simulated user": functools.partial(plan_two_mistakes, channel="reply"),
    "wording alone": plan_wording_mistake,
    "3% recovery per turn": lambda rng, a, b: {
        "choices": {a: Choice(rng.uniform(0.15, 0.4))},
        "recovery_rate": 0.03,
    },
    "wording and recovery": lambda rng, a, b: {
        "choices": {a: Choice(rng.uniform(0.15, 0.4), "wording")},
        "recovery_rate": 0.02,
    },
    "no action repeats": lambda rng, a, b: {
        "choices": {a: Choice(rng.uniform(0.15, 0.4))},
        "recovery_rate": 0.02,
        "argument_variants": 10,
    },
    "wasted luck": plan_wasted_luck,
    "gradual": lambda rng, a, b: {"choices": {a: Choice(1.0)}, "recovery_rate": 0.03},
    "systematic": lambda rng, a, b: {"choices": {a: Choice(1.0)}},
}


def create_agent(family, length, seed):
    rng = random.Random(f"{family}/{length}/{seed}")
    return Agent(length, rng, **FAMILIES[family](rng, *sorted(rng.sample(range(length - 1), 2))))


def build_long_run(length):
    """Return a trace, a harness and the decisive step. The policy takes constant time per turn."""
    mistake_step = length // 3

    def build_turn(step, is_mistake):
        if step == length - 1:
            return make_assistant_message(FINAL_TEXT)
        name = "overwrite" if step == mistake_step and is_mistake else "open"
        return make_assistant_message(None, make_tool_call(name, {"line": step}, "call"))

    def generate_turn(messages, seed):
        return build_turn(len(messages) // 2, is_mistake=seed % 5 < 2)

    messages = [{"role": "user", "content": "Migrate the service."}]
    for step in range(length):
        result = {"role": "tool", "tool_call_id": "call", "content": "ok"}
        messages += [build_turn(step, is_mistake=True), result]
    harness = car.Harness(
        policy=generate_turn,
        tools=dict.fromkeys(TOOLS, car.Tool(result="ok")),
        outcome=car.Rules([car.Rule(not_called="overwrite")]),
    )
    return car.Trace.from_messages(messages[:-1]), harness, mistake_step
