"""Counterfactual replay of a recorded run.

An `Intervention` builds a `Plan`. `Replayer` executes the plan with a `RolloutRunner` (runner.py),
then scores and stores the resulting `Rollout`. `run_experiment` aggregates many rollouts.
"""

from car_core.rollout.cost_estimate import CostEstimate
from car_core.rollout.experiment import (
    Alternative,
    Arm,
    Experiment,
)
from car_core.rollout.interventions import (
    Intervention,
    do_action,
    do_context,
    do_observation,
    do_policy,
    do_resample,
)
from car_core.rollout.plan import (
    Plan,
    Rollout,
    compute_outcome_rate,
    get_message_prefix,
    get_step_context,
)
from car_core.rollout.provenance import ActionMatch, Provenance, compute_action_matches

__all__ = [
    "ActionMatch",
    "Alternative",
    "Arm",
    "CostEstimate",
    "Experiment",
    "Intervention",
    "Plan",
    "Provenance",
    "Rollout",
    "compute_action_matches",
    "compute_outcome_rate",
    "do_action",
    "do_context",
    "do_observation",
    "do_policy",
    "do_resample",
    "get_message_prefix",
    "get_step_context",
]
