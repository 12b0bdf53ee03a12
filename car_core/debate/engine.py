"""The CRAwDAD debate protocol (Vamosi and Forkert, 2025), for questions and for runs.

The opener is chosen by a seeded hash. The other model criticises, the opener defends, and the
critic replies. The debate ends when a turn repeats the previous answer. There is no judge.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

from car_core.debate import parsing, prompts
from car_core.debate.panel import MIN_CONTEXT_WINDOW, Panel
from car_core.debate.records import MAX_TURNS, Debate, Turn
from car_core.debate.topics import Topic
from car_core.debate.truncation import FittedText, truncate_with_marker
from car_core.errors import InputError
from car_core.models import (
    AnyModel,
    ContextLengthExceededError,
    InfrastructureError,
    JobCancelledError,
    Request,
    compute_fingerprint,
    get_model_name,
)
from car_core.runtime.session import Session
from car_core.trace import Message, compute_hash, extract_json_object, make_assistant_message

CHARACTERS_PER_TOKEN = 3
"""Lower than for English prose, because logs contain many ids and much JSON."""

_INSTRUCTION_TOKENS = 300
_MAX_EXTRACTOR_CHARACTERS = 3000
_MENTIONS_CONFIDENCE = re.compile(r"confiden|certain|\bsure\b", re.IGNORECASE)
_HISTORY_TRUNCATED_NOTE = (
    "Earlier turns were shortened to fit the models' window, with each cut marked."
)


def compute_debate_key(panel: Panel, topic: Topic, seed: int) -> str:
    return compute_hash(topic.id, panel.fingerprint, seed)


class DebateRunner:
    """Runs one debate turn by turn. Replies are cached, so a second run resumes the first."""

    def __init__(self, session: Session, panel: Panel, topic: Topic, seed: int = 0) -> None:
        self._session, self._panel, self._topic, self._seed = session, panel, topic, seed
        self._context_window = panel.context_window
        self._fitted_material: FittedText | None = None
        self._is_history_truncated = False
        self._dropped_setting_notes: set[str] = set()
        self.debate = Debate(
            compute_debate_key(panel, topic, seed),
            topic.subject,
            topic.title,
            panel.names,
            opener=int(compute_hash("opener", seed, topic.id), 16) % 2,
            gold=topic.gold,
            rung=topic.rung,
            scripted=panel.scripted,
        )

    async def run(self, on_turn: Callable[[], None] = lambda: None) -> Debate:
        """Run the remaining turns.

        On an infrastructure error, cancellation or the call limit, return the unfinished debate
        with its completed turns.
        """
        try:
            while not self.debate.finished:
                on_turn()
                self._record_turns(
                    await self.generate_turn(self.debate.next_side, self.debate.turns)
                )
        except InfrastructureError as error:
            self.debate = replace(self.debate, outage=str(error))
        except JobCancelledError:
            pass
        self._record_turns()
        return self.debate

    async def generate_turn(self, side: int, history: tuple[Turn, ...] = ()) -> Turn:
        """Generate a turn for `side`.

        If the prompt is too long, halve the context window and retry.
        """
        while True:
            try:
                return self._topic.annotate_turn(await self._request_turn(side, history))
            except ContextLengthExceededError:
                if self._context_window // 2 < MIN_CONTEXT_WINDOW:
                    raise
                self._context_window, self._fitted_material = self._context_window // 2, None

    def build_prompt(self, side: int, history: tuple[Turn, ...] = ()) -> str:
        material = self._get_material().text
        tokens = self._context_window - _INSTRUCTION_TOKENS - self._reply_tokens
        max_turn_characters = max(tokens * CHARACTERS_PER_TOKEN - len(material), 600) // max(
            1, len(history)
        )
        self._is_history_truncated |= any(len(turn.text) > max_turn_characters for turn in history)
        formatted_history = [
            prompts.format_past_turn(
                turn, truncate_with_marker(turn.text, max_turn_characters), side
            )
            for turn in history
        ]
        return prompts.build_turn_prompt(
            material,
            formatted_history,
            self._topic.task_instruction,
            self._topic.format_instruction,
        )

    @property
    def _reply_tokens(self) -> int:
        return min(self._panel.max_reply_tokens, self._context_window // 5)

    def _get_material(self) -> FittedText:
        """Return the topic text, truncated once to leave space for the history of all turns."""
        if self._fitted_material is None:
            history_tokens = min((MAX_TURNS - 1) * self._reply_tokens, self._context_window // 6)
            tokens = (
                self._context_window - _INSTRUCTION_TOKENS - self._reply_tokens - history_tokens
            )
            try:
                self._fitted_material = self._topic.build_material(tokens * CHARACTERS_PER_TOKEN)
            except InputError as error:
                raise InfrastructureError(str(error)) from None
        return self._fitted_material

    def _record_turns(self, *turns: Turn) -> None:
        fitted = self._fitted_material or FittedText(self.debate.material)
        truncation_notes = (
            fitted.note,
            _HISTORY_TRUNCATED_NOTE if self._is_history_truncated else "",
        )
        notes = (*self._panel.notes, *self._topic.notes, *filter(None, truncation_notes))
        notes += tuple(sorted(self._dropped_setting_notes))
        self.debate = replace(
            self.debate, turns=self.debate.turns + turns, material=fitted.text, notes=notes
        )

    async def _request_turn(self, side: int, history: tuple[Turn, ...]) -> Turn:
        model, seed_key = self._panel.models[side], (side, len(history))
        messages = [{"role": "user", "content": self.build_prompt(side, history)}]
        first = await self._parse_turn(side, *await self._request_reply(model, messages, seed_key))
        if not first.fault:
            return first
        previous_reply = (
            truncate_with_marker(first.text, self._context_window // 8 * CHARACTERS_PER_TOKEN)
            or "(no reply)"
        )
        retry_prompt = prompts.RETRY.format(fault=first.fault, ask=self._topic.retry_instruction)
        messages += [
            make_assistant_message(previous_reply),
            {"role": "user", "content": retry_prompt},
        ]
        second = await self._parse_turn(side, *await self._request_reply(model, messages, seed_key))
        return replace(second, text=f"{first.text}\n\n{second.text}".strip(), retried=True)

    async def _parse_turn(self, side: int, text: str, is_truncated: bool) -> Turn:
        turn = Turn(side, text, self._topic.parse_answer(text), parsing.parse_confidence(text))
        lacks_confidence = turn.confidence is None and _MENTIONS_CONFIDENCE.search(text)
        if self._panel.extractor and text and (turn.answer is None or lacks_confidence):
            turn = await self._extract_answer(self._panel.extractor, turn)
        if not (error_message := self._topic.validate_answer(turn.answer)):
            return turn
        if is_truncated and turn.answer is None:
            error_message = "it hit the output limit before it gave an answer"
        return Turn(side, text, None, fault=error_message)

    async def _extract_answer(self, extractor: AnyModel, turn: Turn) -> Turn:
        """Fill a missing answer or confidence using `extractor`.

        Parsed values are never replaced.
        """
        truncated_reply = truncate_with_marker(turn.text, _MAX_EXTRACTOR_CHARACTERS)
        prompt = prompts.EXTRACT.format(asked=self._topic.description, reply=truncated_reply)
        fields = {"answer": self._topic.answer_schema, "confidence": {"type": ["number", "null"]}}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        reply, _ = await self._request_reply(
            extractor, [{"role": "user", "content": prompt}], "read", schema
        )
        extracted = extract_json_object(reply)
        answer, confidence = turn.answer, turn.confidence
        if answer is None:
            answer = self._topic.parse_answer(f"Answer: {extracted.get('answer')}")
        if confidence is None:
            confidence = parsing.to_confidence(extracted.get("confidence"))
        updated_turn = replace(turn, answer=answer, confidence=confidence)
        return turn if updated_turn == turn else replace(updated_turn, read_by="extractor")

    async def _request_reply(
        self,
        model: AnyModel,
        messages: list[Message],
        seed_key: object,
        schema: dict[str, Any] | None = None,
    ) -> tuple[str, bool]:
        """Return the reply without reasoning blocks, and whether the output limit truncated it."""
        seed = int(compute_hash(self._seed, self._topic.id, seed_key, len(messages))[:7], 16)
        request = Request(messages, seed=seed, json_schema=schema)
        key = (
            compute_hash("debate", compute_fingerprint(model), messages, seed)
            if self._session.store
            else None
        )
        reply = await self._session.generate_response(model, request, key, self._topic.owner)
        if reply.drawn_at and reply.drawn_at < (self.debate.drawn_at or inf):
            self.debate = replace(self.debate, drawn_at=reply.drawn_at)
        self._dropped_setting_notes.update(
            f"Requests to {get_model_name(model)} were sent without {name}, which it refuses."
            for name in reply.dropped_settings
        )
        text = reply.text.encode(errors="replace").decode()  # lone surrogates cannot be stored
        return parsing.strip_reasoning(text), reply.ending == "length"


async def run_debate(session: Session, panel: Panel, topic: Topic, seed: int = 0) -> Debate:
    """Run one debate as a job, reporting progress before each turn."""
    runner = DebateRunner(session, panel, topic, seed)

    def build_result() -> Debate:
        return replace(runner.debate, spend=session.spend)

    def report_progress() -> None:
        turn_count = len(runner.debate.turns)
        note = f"Turn {turn_count + 1}: {panel.names[runner.debate.next_side]} is writing"
        session.report_progress(build_result, turn_count / MAX_TURNS, note)

    await runner.run(report_progress)
    return build_result()
