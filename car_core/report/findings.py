"""Collect the analysis results for a run. No model is called."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from car_core.ablation.results import Drivers
from car_core.attribution.decisive import DecisiveStep
from car_core.attribution.results import Blame, Commitment
from car_core.attribution.verdict import Cause
from car_core.beliefs import Beliefs, ChannelAudit
from car_core.beliefs.provided import has_beliefs, load_provided_beliefs
from car_core.beliefs.question import load_file_question
from car_core.comparison import Comparison
from car_core.debate import ClaimCheck, Debate
from car_core.errors import InputError
from car_core.evidence import Audit, audit_run
from car_core.fixes.results import FixResult
from car_core.harness import Harness
from car_core.jobs.ablation import list_ablations
from car_core.jobs.attribution import load_blame, load_commitment
from car_core.jobs.beliefs import load_or_derive_replay_beliefs
from car_core.jobs.beliefs_results import load_beliefs
from car_core.jobs.comparison import load_latest_comparison
from car_core.jobs.debate import load_checks, load_debates
from car_core.jobs.decisive import DECISIVE_STEPS
from car_core.jobs.evidence_settings import load_evidence_settings
from car_core.jobs.fixes import load_fixes
from car_core.jobs.replay import load_experiments
from car_core.rollout import Experiment
from car_core.trace import Trace
from car_core.workspace import Workspace

Result = (
    Cause
    | DecisiveStep
    | Commitment
    | Blame
    | Experiment
    | Drivers
    | FixResult
    | Beliefs
    | Audit
    | Comparison
    | Debate
    | ClaimCheck
)


@dataclass(frozen=True)
class Findings:
    trace: Trace
    results: list[Result] = field(default_factory=list)
    """Within each result type, the primary result comes first."""


def collect_findings(
    trace: Trace,
    workspace: Workspace | None = None,
    harness: Harness | None = None,
    extra_results: Iterable[Result | ChannelAudit] = (),
) -> Findings:
    """Return `extra_results`, followed by the results for `trace` stored in `workspace`.

    With `harness`, results stored under another harness are excluded.
    """
    results: list[Result] = []
    for result in extra_results:
        if isinstance(result, ChannelAudit):
            results += result.results
            continue
        if not isinstance(result, Result):
            raise InputError(
                f"A report cannot show a {type(result).__name__}. Pass what replay, "
                "find_decisive_step, shapley, compare or another analysis of this run returned."
            )
        results += _flatten_result(result)
    if workspace is not None:
        results += [
            stored_result
            for stored_result in _load_stored_results(trace, workspace, harness)
            if stored_result not in results
        ]
    elif has_beliefs(trace) and (question := load_file_question(trace)):
        results.append(load_provided_beliefs(trace, question))
    if not any(isinstance(result, Audit) for result in results):
        settings = load_evidence_settings(workspace, trace, harness)
        results.append(audit_run(trace, settings.rules, settings.kinds))
    return Findings(trace, results)


def _flatten_result(result: Result | None) -> list[Result]:
    parts = (
        [result.decisive, result.commitment, result.blame]
        if isinstance(result, Cause)
        else [result]
    )
    return [part for part in parts if part is not None]


def _load_stored_results(
    trace: Trace, workspace: Workspace, harness: Harness | None
) -> list[Result]:
    # A comparison is stored under the first task of the file that it was run on.
    owners = {run.id: run for run in (trace, *trace.siblings()[:1])}.values()
    replay_result = load_or_derive_replay_beliefs(workspace, trace, harness) if harness else None
    return [
        *_flatten_result(DECISIVE_STEPS.load_latest(workspace, trace.id, harness)),
        *_flatten_result(load_commitment(workspace, trace, harness)),
        *_flatten_result(load_blame(workspace, trace, harness)),
        *(saved.value for saved in load_experiments(workspace, trace, harness)),
        *list_ablations(workspace, trace, harness),
        *load_fixes(workspace, trace, harness),
        *(
            part
            for run in owners
            for part in _flatten_result(load_latest_comparison(workspace, run))
        ),
        *(load_beliefs(workspace, trace, harness) or _flatten_result(replay_result)),
        *load_debates(workspace, trace),
        *load_checks(workspace, trace, harness).values(),
    ]
