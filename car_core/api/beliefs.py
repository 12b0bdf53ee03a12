"""Public functions for belief tracking and the channel audit."""

import os
from collections.abc import Callable, Sequence

from car_core.api.common import WorkspaceLike, open_optional_workspace, run_job
from car_core.api.conversion import run_and_convert
from car_core.beliefs import GIVEN, REPLAY, Beliefs, ChannelAudit, Question
from car_core.beliefs.question import CandidatesLike
from car_core.beliefs.states import DEFAULT_STATE_CHARACTERS
from car_core.defaults import DEFAULT_MAX_COST
from car_core.errors import InputError
from car_core.jobs.beliefs import ProposeCandidatesJob
from car_core.jobs.beliefs_inputs import BeliefInputs, load_side_file, resolve_channel
from car_core.jobs.harnesses import HarnessLike
from car_core.models import ModelLike, as_model
from car_core.runtime.budget import Budget
from car_core.trace import Trace


def track_beliefs(
    trace: Trace,
    harness: HarnessLike = None,
    *,
    model: ModelLike | None = None,
    channel: str | None = None,
    candidates: CandidatesLike | None = None,
    gold: str | None = None,
    beliefs: str | os.PathLike[str] | None = None,
    rollouts: int | None = None,
    seed: int = 0,
    state_limit: int = DEFAULT_STATE_CHARACTERS,
    allow_leaks: bool = False,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Beliefs], None] | None = None,
    redraw: bool = False,
) -> Beliefs:
    """Compute the belief in each candidate before and after every step, and each step's value.

    With `model`, that evaluator scores each state. Otherwise the beliefs come from the run's file
    or the side file `beliefs`, and the replay channel is the fallback.
    """
    _validate_trace(trace)
    channel = resolve_channel([trace], channel, model, harness, beliefs)
    budget = Budget(max_calls, max_cost)
    with open_optional_workspace(workspace) as store:
        inputs = BeliefInputs(harness, candidates, gold, store)
        if channel == REPLAY:
            replay_job = inputs.build_replay_job(trace, rollouts, seed)
            return run_job(replay_job, budget, store, on_progress, redraw=redraw)
        if channel == GIVEN or model is None:
            return inputs.load_provided_beliefs(trace, load_side_file(beliefs, [trace]))
        job = inputs.build_scoring_job([trace], model, [channel], state_limit, allow_leaks)
        return run_and_convert(
            job, lambda results: results[0], budget, store, on_progress, redraw=redraw
        )


def audit_channels(
    trace: Trace,
    model: ModelLike,
    *,
    channels: Sequence[str] | None = None,
    harness: HarnessLike = None,
    candidates: CandidatesLike | None = None,
    gold: str | None = None,
    state_limit: int = DEFAULT_STATE_CHARACTERS,
    allow_leaks: bool = False,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[ChannelAudit], None] | None = None,
    redraw: bool = False,
) -> ChannelAudit:
    """Score the same steps under each of `channels`, to find the pivots common to all of them.

    `harness` is used only to supply candidates if the run has none.
    """
    _validate_trace(trace)
    budget = Budget(max_calls, max_cost)
    with open_optional_workspace(workspace) as store:
        inputs = BeliefInputs(harness, candidates, gold, store)
        job = inputs.build_scoring_job([trace], model, channels, state_limit, allow_leaks)
        return run_and_convert(
            job, ChannelAudit.from_results, budget, store, on_progress, redraw=redraw
        )


def propose_candidates(
    trace: Trace,
    model: ModelLike,
    *,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    redraw: bool = False,
) -> Question:
    """Ask `model` for candidate answers. Review the result, then pass it as `candidates`."""
    _validate_trace(trace)
    return run_job(
        ProposeCandidatesJob(trace, as_model(model)),
        Budget(None, max_cost),
        workspace,
        redraw=redraw,
    )


def _validate_trace(trace: object) -> None:
    if not isinstance(trace, Trace):
        raise InputError(
            f"trace must be one Trace, such as car.load(path)[0], got {type(trace).__name__}."
        )
    trace.get_step(0)
