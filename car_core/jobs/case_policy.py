"""Store the policy that played a case, so that the run can be replayed after a restart."""

from dataclasses import dataclass

from car_core.harness import Harness
from car_core.jobs.harnesses import as_harness
from car_core.jobs.result_kind import ResultKind
from car_core.models import Model
from car_core.trace import Trace
from car_core.workspace import Workspace


@dataclass(frozen=True)
class CasePolicy:
    model: Model | None
    """None for the built-in scripted agent."""


CASE_POLICIES = ResultKind(
    "case policy", CasePolicy, is_partial=lambda _: False, count_samples=lambda _: 1
)


def load_played_harness(workspace: Workspace, trace: Trace) -> Harness | None:
    """Return the harness that produced `trace` in this workspace, or None if none is stored."""
    policy = CASE_POLICIES.load(workspace, trace.id, "")
    if policy is None:
        return None
    if policy.model:
        return as_harness(Harness(policy.model), trace)
    from car_core.scenarios.case_agent import create_default_harness

    return create_default_harness(trace)
