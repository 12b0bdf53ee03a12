"""Declarative outcome rules over a run's tool calls and replies."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from car_core.demo import require_capability
from car_core.errors import InputError
from car_core.harness.outcome import Outcome
from car_core.harness.writes import (
    list_task_trials,
    matches_reference_writes,
    matches_writes,
    normalize_numbers,
)
from car_core.trace import (
    ToolKind,
    Trace,
    as_text,
    compute_hash,
    truncate_text,
)

_CONDITIONS = (
    "called",
    "not_called",
    "answer_contains",
    "answer_lacks",
    "answer_matches",
    "never_says",
    "writes_equal",
    "says_required_phrases",
)


@dataclass(frozen=True)
class Rule:
    """A condition that a run must satisfy to pass. Set exactly one condition field."""

    called: str | None = None
    not_called: str | None = None
    """For both, a tool's name, or "*" for any tool."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Narrows `called` or `not_called` to calls with these arguments, among any others."""
    answer_contains: str | None = None
    answer_lacks: str | None = None
    answer_matches: str | None = None
    """A regular expression, searched for in the last reply."""
    never_says: str | None = None
    """Text that no reply may contain."""
    writes_equal: list[dict[str, Any]] | str | None = None
    """A list of `{"name", "arguments"}`, or "reference" for the run's own reference actions
    and the writes of any passing trial of its task.
    """
    says_required_phrases: bool | None = None
    """The phrases that the run's file says the agent must tell the user."""
    from_step: int = 0
    """Steps before this index are ignored."""
    label: str | None = None
    """The outcome's label if this is the first rule that fails."""

    def __post_init__(self) -> None:
        if sum(getattr(self, name) is not None for name in _CONDITIONS) != 1:
            raise InputError(f"A rule needs exactly one of: {', '.join(_CONDITIONS)}.")
        if self.arguments and self.called is None and self.not_called is None:
            raise InputError("A rule's `arguments` go with `called` or `not_called`. Add one.")
        writes = self.writes_equal
        if writes not in (None, "reference") and not all("name" in w for w in writes or ()):
            raise InputError('Give `writes_equal` as "reference" or a list of {name, arguments}.')
        if self.answer_matches:  # a slow pattern would block every demo session
            require_capability("regular expression")
        try:
            re.compile(self.answer_matches or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"`answer_matches` is not a regular expression ({error}).") from None

    def is_satisfied(self, run: Trace, get_tool_kind: Callable[[str], ToolKind]) -> bool:
        steps = run.steps[self.from_step :]
        calls = [call for step in steps for call in step.calls]
        if (tool := self.called or self.not_called) is not None:
            is_called = any(
                tool in (c.name, "*") and _contains_arguments(c.arguments, self.arguments)
                for c in calls
            )
            return is_called == (self.called is not None)
        if isinstance(self.writes_equal, str):
            return matches_reference_writes(run, self.from_step, get_tool_kind)
        if self.writes_equal is not None:
            return matches_writes(run, self.from_step, self.writes_equal, get_tool_kind)
        reply_texts = [step.text for step in steps if step.text]
        answer = reply_texts[-1] if reply_texts else ""
        if self.answer_matches is not None:
            return re.search(self.answer_matches, answer) is not None
        if self.never_says is not None:
            return not any(self.never_says.casefold() in text.casefold() for text in reply_texts)
        if self.says_required_phrases is not None:
            normalized_replies = _normalize_text(" ".join(reply_texts))
            phrases = run.metadata.get("required_phrases") if self.says_required_phrases else ()
            return all(
                _normalize_text(str(phrase)) in normalized_replies for phrase in phrases or ()
            )
        substring = self.answer_contains if self.answer_lacks is None else self.answer_lacks
        return ((substring or "").casefold() in answer.casefold()) == (self.answer_lacks is None)

    def __str__(self) -> str:
        if tool := self.called or self.not_called:
            arguments_text = (
                f" with {truncate_text(as_text(self.arguments), 80)}" if self.arguments else ""
            )
            if tool == "*":
                return f"{'a' if self.called else 'no'} tool is called{arguments_text}"
            return f"{tool} is {'' if self.called else 'not '}called{arguments_text}"
        if self.writes_equal is not None:
            return "the writes equal the reference"
        if self.says_required_phrases is not None:
            return "the required phrases are said"
        if self.never_says is not None:
            return f"no reply contains “{truncate_text(self.never_says, 60)}”"
        name = next(name for name in _CONDITIONS if getattr(self, name) is not None)
        return f"the {name.replace('_', ' ')} “{truncate_text(getattr(self, name), 60)}”"


@dataclass(frozen=True)
class Rules:
    """A run passes when every rule holds."""

    rules: Sequence[Rule]
    passed_label: str | None = None
    kinds: Mapping[str, ToolKind] = field(default_factory=dict)
    """Overrides the tool kinds guessed from names. `Harness.scorer` adds the harness's own."""

    def __post_init__(self) -> None:
        if not self.rules:
            raise InputError("An outcome with no rule would pass every run. Add a rule.")

    def __call__(self, run: Trace) -> Outcome:
        if reason := self.get_withheld_reason(run):
            raise InputError(reason)
        for rule in self.rules:
            if not self._is_satisfied(rule, run):
                return Outcome(False, rule.label, reason=f"Broke the rule that {rule}.")
        return Outcome(True, self.passed_label)

    @property
    def uses_reference(self) -> bool:
        return any(rule.writes_equal == "reference" for rule in self.rules)

    def get_withheld_reason(self, run: Trace) -> str | None:
        """Return why the task of `run` cannot be scored, or None if it can.

        The reference rule stands in for a benchmark's reward, so it is withheld from a task on
        which it contradicts the reward of a recorded trial.
        """
        for trial in list_task_trials(run) if self.uses_reference else ():
            if self._contradicts_reward(trial):
                return (
                    "The reference rule is withheld for task "
                    f"{truncate_text(str(run.task_id), 40)}: "
                    f"it {'fails' if trial.passed else 'passes'} a trial that was recorded as "
                    f"{'passed' if trial.passed else 'failed'}. Score this task with a judge, or "
                    "list its writes in `writes_equal`."
                )
        return None

    def check_kept_steps(self, kept_steps: Container[int]) -> None:
        """Raise InputError if keeping `kept_steps` as recorded would decide the verdict."""

    def list_scoring_inputs(self, run: Trace) -> list[object]:
        """Return the inputs of a verdict other than `fingerprint` and `run` itself."""
        if not self.uses_reference:
            return []
        return [sorted(trial.id for trial in list_task_trials(run))]

    def _contradicts_reward(self, trial: Trace) -> bool:
        # A missing phrase explains a failure even if no rule here checks it, and a stricter rule
        # that the user added may fail a passing trial on purpose.
        if trial.passed:
            rules = [rule for rule in self.rules if rule.says_required_phrases]
        else:
            rules = [*self.rules, Rule(says_required_phrases=True)]
        return all(self._is_satisfied(rule, trial) for rule in rules) != trial.passed

    def _is_satisfied(self, rule: Rule, run: Trace) -> bool:
        return rule.is_satisfied(run, lambda name: run.get_tool_kind(name, self.kinds))

    @property
    def fingerprint(self) -> str:
        # These keys are part of the stored format.
        rules = [
            {
                "called": rule.called,
                "not_called": rule.not_called,
                "arguments": rule.arguments,
                "answer_contains": rule.answer_contains,
                "answer_lacks": rule.answer_lacks,
                "answer_matches": rule.answer_matches,
                "never_says": rule.never_says,
                "writes_equal": rule.writes_equal,
                "says_required_phrases": rule.says_required_phrases,
                "from_step": rule.from_step,
                "label": rule.label,
            }
            for rule in self.rules
        ]
        return compute_hash(rules, self.passed_label, dict(self.kinds))

    def __str__(self) -> str:
        return " and ".join(map(str, self.rules))


def _contains_arguments(arguments: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
    return all(
        k in arguments and normalize_numbers(arguments[k]) == normalize_numbers(v)
        for k, v in expected.items()
    )


def _normalize_text(text: str) -> str:
    return text.casefold().replace(",", "")
