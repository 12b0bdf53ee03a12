"""Build the harness whose tools, environment and outcome come from a case."""

from dataclasses import dataclass, replace

from car_core.evidence.cases.environment import CaseEnvironment, get_embedded_case
from car_core.evidence.cases.model import DECISION_TOOL, Case
from car_core.evidence.cases.scoring import audit_case
from car_core.harness import Harness, Outcome, Tool
from car_core.models import ModelLike
from car_core.models.prices import is_scripted
from car_core.trace import ToolKind, Trace
from car_core.trace.stored_names import set_stored_name

_EXTRA_STEPS = 10
_MAX_READS = 60
"""Caps the default step limit. Some cases allow 1,900 reads, which is costly if an agent loops."""


@dataclass(frozen=True)
class _CaseCallbacks:
    """The environment factory and outcome function of a case, which share its fingerprint."""

    case: Case

    @property
    def fingerprint(self) -> str:
        return self.case.fingerprint

    @set_stored_name("_Stage.make_world")
    def create_environment(self) -> CaseEnvironment:
        return CaseEnvironment(self.case)

    @set_stored_name("_Stage.score_case")
    def score_case(self, run: Trace) -> Outcome:
        return audit_case(run, self.case).to_outcome()


def case_harness(case: Case, policy: ModelLike | Harness) -> Harness:
    """Return a harness whose tools, environment and outcome come from `case`.

    If `policy` is a `Harness`, its policy, system prompt and limits are kept.
    """
    base_harness = policy if isinstance(policy, Harness) else Harness(policy)
    kinds: dict[str, ToolKind] = dict.fromkeys(case.read_tools, "read")
    kinds |= dict.fromkeys(case.action_tools, "write")
    max_reads = max(min(case.max_reads or _MAX_READS, _MAX_READS), len(case.required_reads))
    callbacks = _CaseCallbacks(case)
    return replace(
        base_harness,
        tools={name: Tool(kind=kind) for name, kind in kinds.items()}
        | {DECISION_TOOL: Tool(kind="neutral")},
        outcome=callbacks.score_case,
        environment=callbacks.create_environment,
        simulator=False,
        user="none",
        max_steps=base_harness.max_steps or max_reads + len(case.commits) + _EXTRA_STEPS,
        turns=None,
        evidence=(),
        scripted=base_harness.scripted or is_scripted(base_harness.policy),
    )


def bind_case(harness: Harness, trace: Trace) -> Harness:
    """Return `harness` bound to the case embedded in `trace`.

    It is returned unchanged if it has an environment, or if `trace` has no case.
    """
    case = get_embedded_case(trace) if harness.environment is None else None
    return case_harness(case, harness) if case else harness
