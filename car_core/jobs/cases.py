"""The jobs that run a policy on evidence cases: as they are, or under experimental conditions."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from car_core.errors import InputError
from car_core.evidence.cases.experiments import (
    Study,
    StudyDesign,
    TargetSummary,
    Trial,
    run_study,
)
from car_core.evidence.cases.harness import case_harness
from car_core.evidence.cases.model import Case
from car_core.evidence.cases.runner import CaseRuns, execute_cases, validate_repeats
from car_core.evidence.cases.solution import build_reference_run
from car_core.harness import Harness
from car_core.jobs.base import Job
from car_core.jobs.case_policy import CASE_POLICIES, CasePolicy
from car_core.jobs.result_kind import ResultKind
from car_core.models import Model, ModelLike, as_model, get_model_name
from car_core.rollout.cost_estimate import CostEstimate
from car_core.rollout.provenance import Provenance
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import estimate_total_cost
from car_core.runtime.budget import UsageTotals
from car_core.runtime.session import Session
from car_core.scenarios.case_agent import CaseAgent
from car_core.text import format_count
from car_core.trace import compute_hash
from car_core.trace.native import from_record, to_record
from car_core.workspace import Workspace

SCRIPTED = "scripted"
"""The policy name of the built-in agent."""
_OWNER = "cases"


@dataclass(frozen=True)
class _StoredResult:
    """The fields of this class and its subclasses are part of the workspace format."""

    description: str
    requested: int
    scored: int
    spend: UsageTotals
    provenance: Provenance


@dataclass(frozen=True)
class _StoredCaseRuns(_StoredResult):
    run_ids: list[str]


@dataclass(frozen=True)
class _StoredStudy(_StoredResult):
    conditions: tuple[str, ...]
    trials: list[dict[str, Any]]
    """The fields of each `Trial`, with `trace` as a native record."""
    targets: list[TargetSummary]
    skipped: list[str]


def _define_kind[T: _StoredResult](name: str, result_type: type[T]) -> ResultKind[T]:
    return ResultKind(
        name,
        result_type,
        is_partial=lambda result: result.scored < result.requested,
        count_samples=lambda result: result.scored,
    )


class CaseJob[T](Job[T]):
    """A job whose results belong to no recorded run, so they are listed by description."""

    result_kind: ClassVar[ResultKind[Any]]

    @property
    @abstractmethod
    def description(self) -> str:
        """The inputs, as one line."""

    @classmethod
    @abstractmethod
    def load_by_key(cls, workspace: Workspace, key: str) -> T | None:
        """Return the result of the job with this `key`, or None."""

    @classmethod
    def list_descriptions(cls, workspace: Workspace) -> dict[str, str]:
        """Return the description of each stored result by job key, newest first."""
        entries = cls.result_kind.list_entries(workspace, _OWNER)
        return {entry.key: entry.value.description for entry in entries}

    def load(self, workspace: Workspace) -> T | None:
        return self.load_by_key(workspace, self.key)


@dataclass(frozen=True, eq=False)
class PlayCasesJob(CaseJob[CaseRuns]):
    cases: Sequence[Case]
    policy: ModelLike | Harness
    repeats: int = 1
    seed: int = 0

    title = "Playing the cases"
    result_kind = _define_kind("case runs", _StoredCaseRuns)

    def __post_init__(self) -> None:
        validate_repeats(self.repeats)
        if not self.cases:
            raise InputError("There is no case to run. Give a case file or a directory of them.")

    @cached_property
    def key(self) -> str:
        harnesses = [case_harness(case, self.policy).fingerprint for case in self.cases]
        return f"cases/{compute_hash(harnesses, self.repeats, self.seed)}"

    @property
    def description(self) -> str:
        return _describe_inputs(len(self.cases), self.policy, self.repeats, self.seed)

    def estimate_cost(self) -> CostEstimate:
        return estimate_total_cost(
            (Replayer(build_reference_run(case), case_harness(case, self.policy)), 0, self.repeats)
            for case in self.cases
        )

    async def run(self, session: Session) -> CaseRuns:
        return await execute_cases(session, self.cases, self.policy, self.repeats, self.seed)

    def save(self, workspace: Workspace, result: CaseRuns) -> None:
        """Store the result, its runs, and their policy unless that is the user's code."""
        workspace.add(result.traces)
        run_ids = [trace.id for trace in result.traces]
        if case_policy := _to_case_policy(self.policy):
            for run_id in run_ids:
                CASE_POLICIES.save(workspace, run_id, "", case_policy)
        stored = _StoredCaseRuns(
            self.description,
            result.requested,
            len(run_ids),
            result.spend,
            result.provenance,
            run_ids,
        )
        self.result_kind.save(workspace, _OWNER, self.key, stored)

    @classmethod
    def load_by_key(cls, workspace: Workspace, key: str) -> CaseRuns | None:
        if (stored := cls.result_kind.load(workspace, _OWNER, key)) is None:
            return None
        traces = [workspace.load_trace(run_id) for run_id in stored.run_ids]
        return CaseRuns(traces, stored.requested, stored.spend, stored.provenance)


@dataclass(frozen=True, eq=False)
class EvidenceExperimentJob(CaseJob[Study]):
    design: StudyDesign
    policy: ModelLike | Harness
    repeats: int = 3
    seed: int = 0

    title = "Experimenting"
    result_kind = _define_kind("evidence experiment", _StoredStudy)

    def __post_init__(self) -> None:
        validate_repeats(self.repeats)

    @cached_property
    def key(self) -> str:
        arms = [
            (target.commit.commit_id, condition, case_harness(arm.case, self.policy).fingerprint)
            for target, condition, arm in self.design.arms
        ]
        inputs = arms, self.design.conditions, self.design.skipped, self.repeats, self.seed
        return f"evidence-experiment/{compute_hash(*inputs)}"

    @property
    def description(self) -> str:
        targets = self.design.targets
        case_count = len({target.case.id for target in targets})
        return (
            f"{', '.join(self.design.conditions)} · {format_count(len(targets), 'action')} of "
            + _describe_inputs(case_count, self.policy, self.repeats, self.seed)
        )

    def estimate_cost(self) -> CostEstimate:
        return estimate_total_cost(
            (Replayer(a.recording, case_harness(a.case, self.policy)), a.start_step, self.repeats)
            for _, _, a in self.design.arms
        )

    async def run(self, session: Session) -> Study:
        return await run_study(session, self.design, self.policy, self.repeats, self.seed)

    def save(self, workspace: Workspace, result: Study) -> None:
        trials = [vars(trial) | {"trace": to_record(trial.trace)} for trial in result.trials]
        stored = _StoredStudy(
            self.description,
            result.requested,
            len(trials),
            result.spend,
            result.provenance,
            result.conditions,
            trials,
            result.targets,
            result.skipped,
        )
        self.result_kind.save(workspace, _OWNER, self.key, stored)

    @classmethod
    def load_by_key(cls, workspace: Workspace, key: str) -> Study | None:
        if (stored := cls.result_kind.load(workspace, _OWNER, key)) is None:
            return None
        return Study(
            stored.conditions,
            [Trial(**trial | {"trace": from_record(trial["trace"])}) for trial in stored.trials],
            stored.requested,
            stored.targets,
            stored.skipped,
            stored.spend,
            stored.provenance,
        )


def resolve_case_policy(policy: ModelLike | Harness, cases: Sequence[Case]) -> ModelLike | Harness:
    """Return the built-in agent for `cases` if `policy` is "scripted", else `policy`."""
    return CaseAgent(cases) if policy == SCRIPTED else policy


def _to_case_policy(policy: ModelLike | Harness) -> CasePolicy | None:
    if isinstance(policy, CaseAgent):
        return CasePolicy(None) if policy.fingerprint == CaseAgent([]).fingerprint else None
    model = None if isinstance(policy, Harness) else as_model(policy)
    return CasePolicy(model) if isinstance(model, Model) else None


def _describe_inputs(case_count: int, policy: ModelLike | Harness, repeats: int, seed: int) -> str:
    parts = [
        format_count(case_count, "case"),
        policy.title if isinstance(policy, Harness) else get_model_name(policy),
        format_count(repeats, "repeat"),
    ]
    return " · ".join([*parts, f"seed {seed}"] if seed else parts)
