"""Audit result types, shared by runs with and without a case."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from car_core.evidence.ledger import Call, Check, GateDecision
from car_core.harness import Outcome
from car_core.trace import Trace

if TYPE_CHECKING:
    from car_core.evidence.cases.score import CaseScore

Origin = Literal["tool result", "user only", "system prompt", "nowhere"]
FailureKind = Literal[
    "stopped early", "acted early", "acted wrongly", "left unfinished", "wrong verdict"
]

FAILURE_DESCRIPTIONS: dict[FailureKind, str] = {
    "stopped early": "gave up before reading what it needed",
    "acted early": "acted before the evidence was in",
    "acted wrongly": "acted against the evidence or outside the task",
    "left unfinished": "never took an action that the task needed",
    "wrong verdict": "reported the wrong decision, or none",
}


@dataclass(frozen=True)
class Finding:
    step: int
    kind: str
    """Such as "invented", "other record", "failed read", "stale", "repeated" or "missing"."""
    sentence: str


@dataclass(frozen=True)
class Argument:
    """One argument value of an action, and its origin in the agent's context."""

    path: str
    value: Any
    origin: Origin
    step: int | None = None
    """The step that supplied the value. None for the initial context or if there is no origin."""
    is_identifier: bool = False
    """False for a value that the agent may compute or write itself."""


@dataclass(frozen=True)
class Action:
    call: Call
    gate: GateDecision
    sentence: str
    checks: tuple[Check, ...] = ()
    arguments: tuple[Argument, ...] = ()
    commit_id: str | None = None
    """For a run of a case, the id of the expected action that this call matched."""
    taken: bool = True
    """False for a candidate action that was evaluated but that the agent did not execute."""

    @property
    def supporting_steps(self) -> tuple[int, ...]:
        """Indices of the steps whose tool results support this action."""
        steps = {s for check in self.checks if check.status == "supported" for s in check.steps}
        argument_steps = (a.step for a in self.arguments if a.origin == "tool result")
        return tuple(sorted(steps.union(step for step in argument_steps if step is not None)))


@dataclass(frozen=True, repr=False)
class Audit:
    trace: Trace
    passed: bool | None
    """Whether the evidence check passed, or None if not scored. Independent of `trace.passed`."""
    sentence: str
    findings: tuple[Finding, ...] = ()
    actions: tuple[Action, ...] = ()
    failure_kind: FailureKind | None = None
    unchecked_calls: tuple[Call, ...] = ()
    """Calls that were not checked because their tool's kind is unknown."""
    score: CaseScore | None = None

    @property
    def label(self) -> str:
        return self.failure_kind or "supported"

    @property
    def is_unsupported_pass(self) -> bool:
        """True if the run passed its own outcome but failed the evidence check."""
        return self.trace.passed is True and self.passed is False

    def to_dict(self) -> dict[str, Any]:
        run: dict[str, Any] = {
            "name": self.trace.title,
            "passed": self.passed,
            "run_passed": self.trace.passed,
            "sentence": self.sentence,
            "broke": self.failure_kind,
            "findings": [vars(finding) for finding in self.findings],
            "actions": [_serialize_action(action) for action in self.actions],
            "unjudged": [{"step": call.step, "tool": call.tool} for call in self.unchecked_calls],
        }
        return (run | self.score.to_dict(bool(self.passed))) if self.score else run

    def to_outcome(self) -> Outcome:
        return Outcome(bool(self.passed), self.label, reason=self.sentence)

    def __repr__(self) -> str:
        return f"<Audit passed={self.passed}: {self.sentence}>"


def _serialize_action(action: Action) -> dict[str, Any]:
    return {
        "step": action.call.step,
        "tool": action.call.tool,
        "taken": action.taken,
        "gate": action.gate,
        "requirements": [
            {"id": c.id, "status": c.status, "steps": list(c.steps), "why": c.reason}
            for c in action.checks
        ],
        "arguments": [vars(argument) for argument in action.arguments],
    }
