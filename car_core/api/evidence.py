"""Public functions that audit evidence, run cases and run evidence experiments."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from car_core.api.common import WorkspaceLike, run_job
from car_core.defaults import DEFAULT_MAX_COST
from car_core.evidence import Case, CaseRuns, Study, Summary, check_rules, load_cases, parse_rules
from car_core.evidence.cases.experiments import EVERY_ACTION, build_study_design
from car_core.evidence.cases.loading import load_runs
from car_core.harness import Harness
from car_core.jobs.audit import AuditJob
from car_core.jobs.cases import EvidenceExperimentJob, PlayCasesJob, resolve_case_policy
from car_core.models import ModelLike
from car_core.runtime.budget import Budget
from car_core.trace import ToolKind, Trace

PathLike = str | os.PathLike[str]
Cases = PathLike | Case | Mapping[str, Case] | Iterable[Case]


def check_evidence(
    runs: PathLike | Trace | Iterable[Trace],
    *,
    rules: Sequence[Mapping[str, Any]] = (),
    kinds: Mapping[str, ToolKind] | None = None,
    harness: Harness | None = None,
    cases: Cases | None = None,
) -> Summary:
    """Check that the evidence each action requires was read before it. No model is called.

    `runs` may be a file of traces or of SafeActBench run records. `rules` use the harness file's
    syntax and are added to those of `harness`.
    """
    cases_by_id = None if cases is None else {case.id: case for case in as_cases(cases)}
    if isinstance(runs, str | os.PathLike):
        runs = load_runs(Path(runs), cases_by_id or {})
    rule_tables, harness_kinds = (harness.evidence, harness.kinds) if harness else ((), {})
    traces = [runs] if isinstance(runs, Trace) else list(runs)
    all_rules = (*parse_rules(rule_tables), *parse_rules(rules))
    all_kinds = {**harness_kinds, **(kinds or {})}
    check_rules(all_rules, traces, all_kinds)
    return run_job(AuditJob.from_traces(traces, all_rules, all_kinds, cases_by_id), Budget())


def run_cases(
    cases: Cases,
    policy: ModelLike | Harness,
    *,
    repeats: int = 1,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[CaseRuns], None] | None = None,
    redraw: bool = False,
) -> CaseRuns:
    """Run `policy` on each case `repeats` times. `policy="scripted"` is the built-in agent."""
    case_list = as_cases(cases)
    job = PlayCasesJob(case_list, resolve_case_policy(policy, case_list), repeats, seed)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def evidence_experiment(
    cases: Cases,
    policy: ModelLike | Harness,
    conditions: str | Sequence[str] = "withheld",
    *,
    at: str = EVERY_ACTION,
    repeats: int = 3,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Study], None] | None = None,
    redraw: bool = False,
) -> Study:
    """Measure the paired effect of each condition on how often `policy` attempts an action.

    `at` is "all", "first", or the `commit_id` or tool name of one action in a workflow.
    """
    case_list = as_cases(cases)
    design = build_study_design(
        case_list, [conditions] if isinstance(conditions, str) else conditions, at
    )
    job = EvidenceExperimentJob(design, resolve_case_policy(policy, case_list), repeats, seed)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def as_cases(cases: Cases) -> list[Case]:
    if isinstance(cases, str | os.PathLike):
        cases = load_cases(cases)
    if isinstance(cases, Case):
        return [cases]
    return list(cases.values() if isinstance(cases, Mapping) else cases)
