"""Score every state of the selected runs under the selected channels, as one job."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from car_core.beliefs.channels import (
    CANDIDATE_ONLY,
    SWAPPED,
    Channel,
    list_audit_channel_names,
    parse_channels,
)
from car_core.beliefs.evaluator import Evaluator, ScoringInput
from car_core.beliefs.question import Question, load_file_question
from car_core.beliefs.states import DEFAULT_STATE_CHARACTERS, StateSequence
from car_core.beliefs.values import Beliefs, Reading
from car_core.errors import InputError
from car_core.models import AnyModel, JobCancelledError, Model, compute_cost, get_model_name
from car_core.models.prices import estimate_call_cost
from car_core.rollout.cost_estimate import CostEstimate
from car_core.runtime.execution import iterate_completed
from car_core.runtime.session import Session
from car_core.trace import Trace, Usage, to_json

_Task = tuple[int, int, Channel]
"""(index in `scoring_inputs`, state index, channel)."""

_PENDING_READING = Reading()
_CHARACTERS_PER_TOKEN = 4
_PROMPT_OVERHEAD_TOKENS = 150


def build_scoring_input(
    trace: Trace,
    question: Question,
    limit: int = DEFAULT_STATE_CHARACTERS,
    others: Iterable[Trace] | None = None,
) -> ScoringInput:
    """Build the scoring input for `trace`.

    The swapped-rationale control uses the next run in `others`, which defaults to the runs of the
    same file.
    """
    trace.get_step(0)
    if len(question.candidates) < 2:
        raise InputError("An evaluator needs two or more candidates to choose from. Add one.")
    candidate_traces = [t for t in (trace.siblings() if others is None else others) if t.steps]
    position = next(
        (index for index, other in enumerate(candidate_traces) if other.id == trace.id), -1
    )
    following = (
        t
        for t in candidate_traces[position + 1 :] + candidate_traces[: position + 1]
        if t.id != trace.id
    )
    if (other := next(following, None)) is None:
        return ScoringInput(StateSequence(trace, limit), question)
    other_question = replace(question, text=other.request)
    with suppress(InputError):  # an invalid question in the other run must not fail this one
        other_question = load_file_question(other) or other_question
    return ScoringInput(
        StateSequence(trace, limit),
        question,
        ScoringInput(StateSequence(other, limit), other_question),
    )


def list_audit_channels(scoring_inputs: Sequence[ScoringInput]) -> list[Channel]:
    """Return the audit channels that all of `scoring_inputs` support."""
    names = list_audit_channel_names(
        min(len(scoring_input.question.candidates) for scoring_input in scoring_inputs)
    )
    can_swap = all(scoring_input.swap_source for scoring_input in scoring_inputs)
    return parse_channels(name for name in names if can_swap or name != SWAPPED)


async def score_states(
    session: Session,
    model: AnyModel,
    scoring_inputs: Sequence[ScoringInput],
    channels: Sequence[Channel],
    *,
    allow_leaks: bool = False,
) -> list[Beliefs]:
    """Return one result per run and channel, ordered by run."""
    evaluator = Evaluator(session, model, allow_leaks=allow_leaks)
    tasks = _list_tasks(scoring_inputs, channels)
    readings: dict[_Task, Reading] = {}

    def build_results() -> list[Beliefs]:
        return [
            _build_beliefs(scoring_input, channel, readings, input_index, evaluator)
            for input_index, scoring_input in enumerate(scoring_inputs)
            for channel in channels
        ]

    async def run_task(task: _Task) -> None:
        try:
            readings[task] = await evaluator.evaluate_state(scoring_inputs[task[0]], *task[1:])
        except JobCancelledError:
            return
        session.report_progress(
            build_results, len(readings) / len(tasks), f"Scoring: {task[2].name}"
        )

    def is_logprobs_unsupported() -> bool:
        was_rejected = session.error is not None and "logprob" in str(session.error).replace(
            "_", ""
        )
        return not evaluator.has_scored and (evaluator.lacks_logprobs or was_rejected)

    # Run the first task alone, so that a provider without log-probabilities costs only one state.
    pending_tasks = iter(tasks)
    for task in islice(pending_tasks, 1):
        await run_task(task)
    # Cached replies still load when over budget; only cancellation or an error ends the loop.
    coroutines = (
        run_task(t)
        for t in pending_tasks
        if not is_logprobs_unsupported() and session.stop_reason in (None, "over_budget")
    )
    async for _ in iterate_completed(coroutines, lambda: session.get_max_concurrency(model)):
        pass
    if is_logprobs_unsupported():
        session.clear_error()
        readings |= dict.fromkeys(tasks, Reading(problem=evaluator.no_logprobs_message))
    return build_results()


def estimate_scoring_cost(
    model: AnyModel, scoring_inputs: Sequence[ScoringInput], channels: Sequence[Channel]
) -> CostEstimate:
    """Return an upper estimate of the cost: duplicate states and cached replies need no call."""
    calls, cost = 0, estimate_call_cost(model, Usage())
    rationale_limits = {(c.method, c.state_slice): c.max_tokens for c in channels if c.max_tokens}
    replies = [(c.method, 1) for c in channels] + [
        (m, max_tokens) for (m, _), max_tokens in rationale_limits.items()
    ]
    for states in (scoring_input.states for scoring_input in scoring_inputs):
        state_characters = min(states.limit, len(to_json(states.trace.messages)) // 2)
        prompt_tokens = _PROMPT_OVERHEAD_TOKENS + state_characters // _CHARACTERS_PER_TOKEN
        for method, tokens in replies:
            count = 1 if method == CANDIDATE_ONLY else states.count
            calls += count
            if cost is not None and isinstance(model, Model):
                cost += count * (compute_cost(model, Usage(prompt_tokens, tokens)) or 0)
    return CostEstimate(calls, cost)


def _list_tasks(scoring_inputs: Sequence[ScoringInput], channels: Sequence[Channel]) -> list[_Task]:
    """List the tasks, keeping those with the same state text adjacent for prefix caching."""
    views: dict[tuple[str, str], list[Channel]] = {}
    for channel in channels:
        state_override = (
            channel.method if channel.method in ("quote", CANDIDATE_ONLY, SWAPPED) else ""
        )
        views.setdefault((channel.state_slice, state_override), []).append(channel)
    return [
        (input_index, state_index, channel)
        for input_index, scoring_input in enumerate(scoring_inputs)
        for view in views.values()
        for state_index in range(scoring_input.states.count)
        for channel in view
    ]


def _build_beliefs(
    scoring_input: ScoringInput,
    channel: Channel,
    readings: dict[_Task, Reading],
    input_index: int,
    evaluator: Evaluator,
) -> Beliefs:
    states = scoring_input.states
    state_readings = [
        readings.get((input_index, state_index, channel), _PENDING_READING)
        for state_index in range(states.count)
    ]
    pairs = [
        (
            state_readings[states.get_state_index(step, False)],
            state_readings[states.get_state_index(step, True)],
        )
        for step in range(len(states.trace.steps))
    ]
    beliefs = Beliefs.from_readings(
        states.trace, scoring_input.question, channel.name, get_model_name(evaluator.model), pairs
    )
    return replace(
        beliefs,
        spend=evaluator.session.spend,
        drawn_at=evaluator.drawn_at.get(states.trace.id),
        partial=any(r is _PENDING_READING for r in state_readings),
    )
