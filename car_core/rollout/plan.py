"""`Plan`, the specification of a rollout, and `Rollout`, its result."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from car_core.harness import Outcome
from car_core.models import AnyModel
from car_core.models.base import Ending
from car_core.rollout.alignment import Alignment
from car_core.stats.proportions import Rate
from car_core.trace import Message, Step, Trace, Usage, compute_hash
from car_core.trace.requests import RequestLog, split_system_message
from car_core.trace.steps import split_steps


@dataclass(frozen=True)
class Plan:
    start_step: int = 0
    """Steps before this index are copied from the recording. The rest are sampled unless forced."""
    forced_steps: frozenset[int] = frozenset()
    """Indices of steps that take their recorded action, regardless of the preceding messages."""
    action: Message | None = None
    """The action to force at `start_step` instead of sampling."""
    observation: tuple[int | None, str] | None = None
    """(call index, text) that replaces a result at `start_step`. Index None is the user's reply."""
    resample_observation: bool = False
    """Simulate the observation at `start_step`, even if the recording has one."""
    context: Sequence[Message] | None = None
    """Replaces the messages before `start_step`."""
    policy: AnyModel | None = None
    turns: int | None = None
    """Stop after this many sampled turns. The last one gets no observation."""
    scored: bool = True
    """If False, the outcome function is not called and `Rollout.outcome` is None."""
    alignment: Alignment | None = None
    """If set, every turn is sampled, and one that aligns with a forced step is replaced by it.

    Otherwise `forced_steps` are turn indices.
    """

    @classmethod
    def create_single_turn(cls, step: int) -> Plan:
        """Return a plan that samples one unscored action at `step`."""
        return cls(step, turns=1, scored=False)

    @classmethod
    def from_forced_steps(cls, steps: Iterable[int]) -> Plan:
        """Return a plan that forces the recorded action at each of `steps`.

        Leading forced steps become the prefix, so the plan can share cached rollouts with
        `do_resample`.
        """
        forced_steps, start_step = frozenset(steps), 0
        while start_step in forced_steps:
            start_step += 1
        return cls(start_step, frozenset(step for step in forced_steps if step > start_step))

    @cached_property
    def key(self) -> str:
        """A hash of all fields except `policy`, whose fingerprint may differ between processes."""
        changes = self.action, self.observation, self.resample_observation, self.context, self.turns
        suffix = [] if self.scored else ["unscored"]
        if self.alignment:
            suffix.append(self.alignment.key)
        return compute_hash(self.start_step, sorted(self.forced_steps), changes, *suffix)


@dataclass(slots=True)
class Action:
    """The agent's turn at one step of a rollout."""

    step_index: int
    """The turn index. With `Plan.alignment`, the index of the aligned or else the next step."""
    message: Message
    matched_step: Step | None
    """The recorded step at `step_index`, if `message` repeats its tool calls (or lack of them)."""
    is_forced: bool
    """The plan supplied `message`, not the policy."""
    ending: Ending | Literal["empty"] = "complete"

    @property
    def is_recorded(self) -> bool:
        """True if `message` is the recorded message itself."""
        return self.matched_step is not None and self.message is self.matched_step.message


RolloutStatus = Literal["completed", "inconclusive", "cut_off"]
ObservationSource = Literal[
    "recording",
    "fixed answer",
    "other runs",
    "computed",
    "live tool",
    "tool error",
    "simulated tool",
    "simulated user",
    "scripted user",
    "recorded user turn",
]

IDENTICAL, REWORDED, DIFFERENT, FORCED = "=~xf"


@dataclass(frozen=True)
class Rollout:
    index: int
    keep: int
    """The plan's `start_step`: the number of steps copied from the recording."""
    status: RolloutStatus
    """"inconclusive" after an InfrastructureError, "cut_off" after a stop or a budget limit.

    Neither has an outcome.
    """
    messages: list[Message]
    """The messages from step `keep` on."""
    outcome: Outcome | None = None
    problem: str = ""
    """The error message, if `status` is "inconclusive"."""
    matches: str = ""
    """One code per step from `keep` on, comparing it with the recorded step at `Action.step_index`.

    `=` identical, `~` the same calls (or none) with different text, `x` different, `f` forced.
    """
    repeats_until: int = 0
    """Every step before this index equals the recording, observations included."""
    misfits: tuple[int, ...] = ()
    """Indices of forced steps that were inconsistent with the preceding messages."""
    hit_step_limit: bool = False
    calls: int = 0
    """The number of model responses used, including simulator, judge and cached responses."""
    usage: Usage = field(default_factory=Usage)
    sources: dict[ObservationSource, int] = field(default_factory=dict)
    """The number of observations from each source."""
    reused: bool = False
    """True if the complete rollout was loaded from the workspace."""
    drawn_at: float | None = field(default=None, compare=False)
    """The Unix time at which it was stored. None with no workspace, or if it is unknown."""
    final_ending: Ending | Literal["empty"] = "complete"
    """How the agent's last reply ended. The rollout can pass only if it is "complete"."""
    dropped_settings: tuple[str, ...] = ()
    """The settings and content that a model refused, so that its requests went without them."""

    @property
    def passed(self) -> bool | None:
        return None if self.outcome is None else self.outcome.passed

    @property
    def length(self) -> int:
        """The number of steps, including the prefix."""
        return self.keep + len(self.matches)

    @property
    def turns(self) -> list[Message]:
        """The agent's turns from step `keep` on."""
        return [message for message in self.messages if message["role"] == "assistant"]


def compute_outcome_rate(
    rollouts: Iterable[Rollout], passed: bool, running: int = 0, *, sequential: bool
) -> Rate:
    """Return the rate of `rollouts` whose outcome equals `passed`.

    Rollouts without an outcome, and `running` unfinished ones, count as unknown.
    """
    outcomes = [rollout.passed for rollout in rollouts]
    unknown_count = outcomes.count(None)
    return Rate(
        outcomes.count(passed), len(outcomes) - unknown_count, unknown_count + running, sequential
    )


def get_message_prefix(trace: Trace, start_step: int) -> list[Message]:
    return trace.messages[
        : trace.steps[start_step].start if start_step < len(trace.steps) else None
    ]


def get_step_context(trace: Trace, step_index: int) -> list[Message]:
    """Return the prefix to edit for `Plan.context`, with the texts that the step received.

    It has the system prompt of the step's agent. Messages that were trimmed keep their indices.
    """
    prefix = get_message_prefix(trace, step_index)
    if trace.requests is None:
        return prefix
    conversation = list(split_system_message(prefix)[1])
    for position, patch in trace.views.get(step_index, ()):
        if position is not None and patch and "content" in patch:
            conversation[position] = conversation[position] | {"content": patch["content"]}
    system_message = trace.get_system_message(trace.get_config(step_index))
    return [system_message, *conversation] if system_message else conversation


def build_continued_trace(trace: Trace, rollout: Rollout) -> Trace:
    """Return the recorded prefix of `trace` followed by the messages of `rollout`."""
    prefix = get_message_prefix(trace, rollout.keep)
    run = build_rollout_trace(trace, prefix + rollout.messages)
    # Fill the cached property, so that the prefix is not parsed again for each rollout.
    kept_steps = trace.steps[: rollout.keep]
    vars(run)["steps"] = kept_steps + split_steps(run.messages, len(prefix), len(kept_steps))
    return run


def build_rollout_trace(
    trace: Trace, messages: list[Message], outcome: Outcome | None = None
) -> Trace:
    """Return a copy of `trace` with a rollout's complete `messages` and its `outcome`."""
    return replace(
        trace,
        messages=messages,
        passed=outcome.passed if outcome else None,
        score=outcome.score if outcome else None,
        label=outcome.label if outcome else None,
        usage=None,
        requests=trace.requests and _keep_step_requests(trace, messages),
    )


def _keep_step_requests(trace: Trace, messages: list[Message]) -> RequestLog:
    """Return the requests of `trace` for the steps whose prompts `messages` shares with it."""
    pairs = enumerate(zip(trace.messages, messages, strict=False))
    shared_count = next((i for i, (a, b) in pairs if a is not b and a != b), len(messages))
    step_count = bisect_right(trace.steps, shared_count, key=lambda step: step.start)
    return replace(trace.request_log, steps=trace.request_log.steps[:step_count])
