"""Resolve a configuration to the harness that runs a task. Fix tests use this too."""

from collections.abc import Callable
from dataclasses import replace

from car_core.comparison.variants import Variant
from car_core.evidence.cases.harness import bind_case
from car_core.harness import Harness
from car_core.models import Model, as_model
from car_core.rollout import Plan
from car_core.rollout.replayer import Replayer
from car_core.runtime.session import Session
from car_core.trace import Trace

Baseline = Harness | Callable[[Trace], Harness]
"""One harness for all runs, or a function that returns the harness for a run."""
Configuration = Baseline | Variant
"""A variant is applied to the baseline."""


def resolve_task_harness(task: Trace, configuration: Configuration, baseline: Baseline) -> Harness:
    if isinstance(configuration, Variant):
        return configuration.apply(resolve_task_harness(task, baseline, baseline), task)
    if not isinstance(configuration, Harness):
        return configuration(task)
    return bind_case(configuration, task)


def prepare_full_replay(
    task: Trace, harness: Harness, baseline: Baseline, session: Session
) -> tuple[Replayer, Plan]:
    """Return a replayer and plan that run `task` from step 0.

    Simulators default to the agent's model. They keep the baseline's, so only the agent changes.
    """
    simulator_model = as_model(resolve_task_harness(task, baseline, baseline).policy)
    if isinstance(simulator_model, Model) and simulator_model != as_model(harness.policy):
        simulator_harness = replace(harness, policy=simulator_model)
        return Replayer(task, simulator_harness, session), Plan(policy=harness.resolve_policy(task))
    return Replayer(task, harness, session), Plan()
