"""Query an evaluator model for its distribution over the candidates in each state."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from car_core.beliefs import prompts
from car_core.beliefs.channels import CANDIDATE_ONLY, SWAPPED, Channel
from car_core.beliefs.metrics import compute_softmax
from car_core.beliefs.question import Question
from car_core.beliefs.redaction import find_outcome_field, redact_text
from car_core.beliefs.states import EMPTY_STATE_TEXT, StateSequence
from car_core.beliefs.values import Flag, Reading
from car_core.models import (
    AnyModel,
    InfrastructureError,
    Model,
    ModelResponse,
    Request,
    compute_fingerprint,
    get_model_name,
)
from car_core.models.endpoints import is_hosted_api
from car_core.runtime.session import Session
from car_core.runtime.store import decode_response
from car_core.trace import Message, compute_hash, truncate_text

USE_REPLAY_HINT = "Use another evaluator, or the replay channel, which needs none."


@dataclass(frozen=True)
class ScoringInput:
    """The states of one run and the question to score them against."""

    states: StateSequence
    question: Question
    swap_source: ScoringInput | None = None
    """Another run, which supplies the rationales of the swapped-rationale control."""


class Evaluator:
    """Scores states. Identical prompts are sent once per job, and cached in the store if any."""

    def __init__(self, session: Session, model: AnyModel, *, allow_leaks: bool = False) -> None:
        self.session, self.model, self._allow_leaks = session, model, allow_leaks
        self.has_scored = False
        self.lacks_logprobs = False
        self.drawn_at: dict[str, float] = {}
        """When the oldest stored reply of each run was sampled, by run id."""
        self._first_token_limits: dict[str, int] = {}

    @property
    def no_logprobs_message(self) -> str:
        return f"{get_model_name(self.model)} gives no log-probabilities. {USE_REPLAY_HINT}"

    async def evaluate_state(
        self, scoring_input: ScoringInput, state_index: int, channel: Channel
    ) -> Reading:
        """Score one state. On `InfrastructureError`, return an unscored reading with `problem` set.

        Raise `JobCancelledError` if the job has ended.
        """
        state = scoring_input.states.get_state(state_index, channel.state_slice)
        state_overrides = {
            CANDIDATE_ONLY: prompts.HIDDEN_STATE_TEXT,
            "quote": state.quotes or EMPTY_STATE_TEXT,
        }
        flags: tuple[Flag, ...] = (
            ("cut",) if state.is_truncated and channel.method != CANDIDATE_ONLY else ()
        )
        reading = Reading(state=state_overrides.get(channel.method, state.text), flags=flags)
        try:
            if channel.method == "extractive":
                reading = replace(reading, rationale=state.quotes)
            elif channel.max_tokens:
                reading = await self._add_rationale(reading, scoring_input, state_index, channel)
            return (
                reading
                if reading.problem
                else await self._score_candidates(reading, scoring_input, channel)
            )
        except InfrastructureError as error:
            return replace(reading, problem=str(error))

    async def _add_rationale(
        self, reading: Reading, scoring_input: ScoringInput, state_index: int, channel: Channel
    ) -> Reading:
        source, state = scoring_input, reading.state
        if channel.method == SWAPPED:
            if scoring_input.swap_source is None:
                raise InfrastructureError(
                    "This control borrows from another run. Load a file with two or more."
                )
            source, (step, after) = (
                scoring_input.swap_source,
                scoring_input.states.locate_state(state_index),
            )
            source_index = source.states.get_state_index(
                step % len(source.states.trace.steps), after
            )
            state = source.states.get_state(source_index, channel.state_slice).text
        prompt = prompts.build_rationale_prompt(source.question, state)
        reply = await self._generate_rationale(
            prompt, channel.max_tokens, scoring_input.states.trace.id
        )
        if any(path.endswith("temperature") for path in reply.dropped_settings):
            reading = replace(reading, flags=(*reading.flags, "sampled"))
        rationale = reply.text.strip()
        if not rationale:
            raise InfrastructureError(
                "The evaluator wrote no rationale. Turn its thinking off, or use direct."
            )
        coverage = prompts.compute_coverage(rationale, scoring_input.question)
        reading = replace(reading, rationale=redact_text(rationale), coverage=coverage)
        if (leak := prompts.find_leak(rationale, prompt[-1]["content"])) is None:
            return reading
        problem = f"The rationale speaks of “{leak}”. Use the direct channel, or --allow-leaks."
        problem = "" if self._allow_leaks else problem
        return replace(reading, flags=(*reading.flags, "leak"), problem=problem)

    async def _generate_rationale(
        self, prompt: list[Message], max_tokens: int, owner: str
    ) -> ModelResponse:
        # At temperature 0, an untruncated rationale is the same under any higher token limit.
        first_limit = self._first_token_limits.setdefault(compute_hash(prompt, owner), max_tokens)
        if (
            first_limit < max_tokens
            and (reply := await self._generate_rationale(prompt, first_limit, owner)).ending
            == "complete"
        ):
            return reply
        model = self._configure_model(max_tokens)
        key = compute_hash("rationale", compute_fingerprint(model), max_tokens, prompt, owner)
        return await self._request_once(
            key,
            owner,
            prompt,
            lambda: self.session.generate_response(model, Request(prompt, seed=0), key, owner),
        )

    async def _score_candidates(
        self, reading: Reading, scoring_input: ScoringInput, channel: Channel
    ) -> Reading:
        question, owner = scoring_input.question, scoring_input.states.trace.id
        prompt = prompts.build_choice_prompt(
            question, reading.state, reading.rationale, channel.shift
        )
        model = self._configure_model(1)
        key = compute_hash("choice", compute_fingerprint(model), prompt, owner)
        reply = await self._request_once(
            key, owner, prompt, lambda: self._request_choice(model, prompt, key, owner)
        )
        if not reply.top_logprobs:
            self.lacks_logprobs = True
            raise InfrastructureError(self.no_logprobs_message)
        self.has_scored = True
        letters = prompts.assign_letters(question, channel.shift)
        if (
            parsed_scores := prompts.compute_letter_scores(reply.top_logprobs, list(letters))
        ) is None:
            raise InfrastructureError(
                f"No candidate's letter was among the evaluator's likeliest replies (it began "
                f"“{truncate_text(reply.text, 20)}”). {USE_REPLAY_HINT}"
            )
        by_id = {name: parsed_scores[0][letter] for letter, name in letters.items()}
        scores = {name: by_id[name] for name in question.ids}
        flags = (*reading.flags, *parsed_scores[1])
        return replace(reading, belief=compute_softmax(scores), scores=scores, flags=flags)

    async def _request_choice(
        self, model: AnyModel, prompt: list[Message], key: str, owner: str
    ) -> ModelResponse:
        """Request the choice token.

        A reply without log-probabilities is not cached, so the request is repeated after the server
        is fixed.
        """
        store = self.session.store
        if store:
            key, _ = await store.bind_key(key, model)
            if stored := store.get(key):
                return decode_response(stored)
        request = Request(prompt, seed=0, top_logprobs=prompts.TOP_LOGPROBS)
        reply = await self.session.generate_response(model, request)
        if store and reply.top_logprobs:
            store.put_response(key, reply, owner)
        return reply

    async def _request_once(
        self,
        key: str,
        owner: str,
        prompt: list[Message],
        send_request: Callable[[], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        if field := find_outcome_field(prompt[-1]["content"]):
            raise InfrastructureError(
                f"The prompt still holds a `{field}` field, so it was not sent. "
                "Take it out of the candidates or the state."
            )
        reply = await self.session.get_resource(key, lambda _: send_request())
        if reply.drawn_at:
            self.drawn_at[owner] = min(reply.drawn_at, self.drawn_at.get(owner, reply.drawn_at))
        return reply

    def _configure_model(self, max_tokens: int) -> AnyModel:
        model = self.model
        if not isinstance(model, Model):
            return model
        if is_hosted_api(model):
            max_tokens = max(max_tokens, model.provider_spec.min_output_tokens)
        extra = {**model.provider_spec.no_reasoning_fields, **model.extra}
        return replace(model, temperature=0, max_tokens=max_tokens, extra=extra)
