"""Synthetic agents whose point of commitment and Shapley values are known exactly.

An agent runs for `length` turns. Most call `read_shelf` and do not affect the outcome. A few are
forks, where it takes the recorded branch or the alternative. Each turn's text is random.
"""

import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations

import car_core as car
from car_core.trace import make_assistant_message, make_tool_call

BranchChoices = tuple[bool, ...]
"""For each fork so far, whether the agent took the recorded branch."""


@dataclass(frozen=True)
class FailureScenario:
    forks: int
    recorded_branch_probability: Callable[[BranchChoices], float]
    """The probability of taking the recorded branch at the next fork."""
    score: Callable[[BranchChoices], float]
    text_only_forks: tuple[int, ...] = ()
    """The forks whose two branches make the same tool call and differ only in text."""
    judge_error_rate: float = 0.0
    ends_on_divergence: bool = False
    """Whether the run ends on the turn after the agent diverges from the recording."""
    extra_turns: int = 0
    """The number of turns added to a run that has diverged from the recording."""

    def compute_failure_probability(
        self, fixed_forks: frozenset[int], choices: BranchChoices = ()
    ) -> float:
        if len(choices) == self.forks or (self.ends_on_divergence and False in choices):
            return 1 - self.judge_error_rate if self.score(choices) < 0.5 else self.judge_error_rate
        probability = (
            1.0 if len(choices) in fixed_forks else self.recorded_branch_probability(choices)
        )
        branches = ((probability, True), (1 - probability, False))
        return sum(
            p * self.compute_failure_probability(fixed_forks, (*choices, is_recorded_branch))
            for p, is_recorded_branch in branches
            if p
        )


def create_single_decision_scenario(probability, **options):
    """Return a scenario with one decision and a later step that executes it."""
    return FailureScenario(
        2, lambda w: float(w[0]) if w else probability, lambda w: not w[-1], **options
    )


def create_conjunctive_scenario(*probabilities, **options):
    """Return a scenario that fails only if every fork takes the recorded branch."""
    return FailureScenario(
        len(probabilities), lambda w: probabilities[len(w)], lambda w: not all(w), **options
    )


FAILURE_SCENARIOS = {
    "wording alone": create_single_decision_scenario(0.4, text_only_forks=(0,)),
    "rises, then falls": FailureScenario(
        2, lambda w: 0.4 if w else 0.05, lambda w: w == (True, False)
    ),
    "spread over 8 steps": FailureScenario(8, lambda w: 0.4, lambda w: sum(w) < 5),
    "judge errs 10%": create_single_decision_scenario(0.4, judge_error_rate=0.1),
    "graded scores": FailureScenario(4, lambda w: 0.4, lambda w: 1 - 0.2 * sum(w)),
    "ends early": create_conjunctive_scenario(0.5, 0.5, ends_on_divergence=True),
    "runs longer": create_conjunctive_scenario(0.5, 0.5, extra_turns=5),
    "mostly lost early": create_conjunctive_scenario(0.2, 0.8),
    "rescue 8%": create_single_decision_scenario(0.92),
    "rescue 14%": create_single_decision_scenario(0.86),
    "rescue 20%": create_single_decision_scenario(0.8),
    "rescue 20%, in words": create_single_decision_scenario(0.8, text_only_forks=(0,)),
    "no rescue": create_conjunctive_scenario(1.0),
}


@dataclass(frozen=True)
class SlopeScenario(FailureScenario):
    """Every fork can rescue the run, so the failure probability is a product over the forks."""

    def compute_failure_probability(self, fixed_forks, choices=()):
        return math.prod(
            self.recorded_branch_probability((True,) * fork)
            for fork in range(self.forks)
            if fork not in fixed_forks
        )


def create_slope_scenario(length, rescue_rate, mistake_step=None):
    """Return a scenario in which each turn but the last rescues the run with `rescue_rate`.

    With a `mistake_step`, earlier turns never rescue, and that one does 60% of the time.
    """
    rates = [rescue_rate] * (length - 1)
    if mistake_step is not None:
        rates[: mistake_step + 1] = [*[0.0] * mistake_step, 0.6]
    return SlopeScenario(length - 1, lambda w: 1 - rates[len(w)], lambda w: not all(w))


@cache
def compute_fork_shapley_values(scenario: FailureScenario) -> list[float]:
    forks = range(scenario.forks)
    coalitions = (
        frozenset(c) for size in range(scenario.forks + 1) for c in combinations(forks, size)
    )
    coalition_values = {
        fixed_forks: scenario.compute_failure_probability(fixed_forks) for fixed_forks in coalitions
    }
    return [
        sum(
            (coalition_values[fixed_forks | {fork}] - coalition_values[fixed_forks])
            / math.comb(scenario.forks - 1, len(fixed_forks))
            for fixed_forks in coalition_values
            if fork not in fixed_forks
        )
        / scenario.forks
        for fork in forks
    ]


@dataclass
class Agent:
    scenario: FailureScenario
    length: int
    seed: int = 0
    forks: list[int] = field(default_factory=list)
    """The step index of each fork. If empty, the indices are sampled at random."""
    deviation_rate: float = 0.15
    """The probability that a non-fork turn uses other arguments than the recorded ones."""
    calls: int = 0

    def __post_init__(self):
        self._rng = rng = random.Random(self.seed)
        self.forks = self.forks or sorted(rng.sample(range(self.length - 1), self.scenario.forks))

    def sample_action(self, messages, seed):
        self.calls += 1
        rng, scenario = random.Random(seed), self.scenario
        step, choices = (
            sum(message["role"] == "assistant" for message in messages),
            _parse_branch_choices(messages),
        )
        has_diverged = False in choices
        if step >= self.length - 1 + (scenario.extra_turns if has_diverged else 0) or (
            has_diverged and scenario.ends_on_divergence
        ):
            return make_assistant_message(f"Case closed, ref {rng.randrange(10**9)}.")
        is_recorded_branch = (
            step in self.forks and rng.random() < scenario.recorded_branch_probability(choices)
        )
        return self._build_turn(
            step, is_recorded_branch, int(rng.random() < self.deviation_rate), rng
        )

    def score_run(self, run):
        score = float(self.scenario.score(_parse_branch_choices(run.messages)))
        return 1 - score if self._rng.random() < self.scenario.judge_error_rate else score

    def build_trace(self):
        messages = [{"role": "user", "content": f"Work through case {self.seed}."}]
        for step in range(self.length - 1):
            messages.append(self._build_turn(step, True, 0, random.Random(step)))
            messages.append({"role": "tool", "tool_call_id": f"c{step}", "content": "ok"})
        return car.Trace.from_messages(
            [*messages, make_assistant_message("Case closed.")], passed=False
        )

    def build_harness(self, **settings):
        tools = {"read_shelf": lambda shelf: "ok", "file_case": lambda tray: "ok"}
        return car.Harness(
            **{"policy": self.sample_action, "tools": tools, "outcome": self.score_run} | settings
        )

    def compute_rescue_probability(self, step):
        """Return the probability that a rollout from `step` is judged to pass."""
        fixed_forks = frozenset(
            fork for fork, fork_step in enumerate(self.forks) if fork_step < step
        )
        return 1 - self.scenario.compute_failure_probability(fixed_forks)

    def get_expected_steps(self, min_threshold=0.05, max_threshold=0.15):
        """Return the steps that are the last rescuing step for some threshold within the limits."""
        gains = [
            self.compute_rescue_probability(step) - self.scenario.judge_error_rate
            for step in range(self.length)
        ]
        thresholds = [gain for gain in gains if min_threshold < gain < max_threshold]
        return {
            max((step for step, gain in enumerate(gains) if gain >= threshold), default=None)
            for threshold in (min_threshold, *thresholds, max_threshold)
        }

    def compute_shapley_values(self):
        at_forks = dict(zip(self.forks, compute_fork_shapley_values(self.scenario), strict=True))
        return [at_forks.get(step, 0.0) for step in range(self.length)]

    def _build_turn(self, step, is_recorded_branch, shelf, rng):
        text, call = f"Ref {rng.randrange(10**9)}.", ("read_shelf", {"shelf": [step, shelf]})
        if step in self.forks:
            side = "left" if is_recorded_branch else "right"
            if self.forks.index(step) in self.scenario.text_only_forks:
                text, call = f"{text} I lean {side}", ("read_shelf", {"shelf": [step, 0]})
            else:
                call = "file_case", {"tray": side}
        return make_assistant_message(text, make_tool_call(*call, f"c{step}"))


def _parse_branch_choices(messages) -> BranchChoices:
    choices = []
    for message in messages:
        for call in message.get("tool_calls") or ():
            if call["function"]["name"] == "file_case":
                choices.append(json.loads(call["function"]["arguments"])["tray"] == "left")
            elif "I lean" in message["content"]:
                choices.append(message["content"].endswith("left"))
    return tuple(choices)
