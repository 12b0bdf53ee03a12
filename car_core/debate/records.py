"""Result types for a debate: citations, turns and the derived conclusion."""

from dataclasses import dataclass, field
from typing import Literal

from car_core.runtime.budget import UsageTotals

Answer = str | int
""""yes" or "no" for a question, and a step's index for a run."""
Ending = Literal["agreed", "no_consensus", "unfinished"]

MAX_TURNS = 4


@dataclass(frozen=True)
class Citation:
    """A step that a turn refers to, checked against the trace."""

    step: int
    status: Literal["quoted", "named", "misquoted", "no_such_step"]
    """quoted: `quote` occurs in the step. named: the step exists, and there is no quote."""
    quote: str = ""
    found_in: int | None = None
    """For a misquote, the index of the step that contains `quote`, if any."""

    @property
    def is_valid(self) -> bool:
        return self.status in ("quoted", "named")

    @property
    def finding(self) -> str:
        if self.status == "no_such_step":
            return f"step {self.step} does not exist"
        if self.status == "misquoted":
            location_suffix = "" if self.found_in is None else f", but in step {self.found_in}"
            return f"“{self.quote}” is not in step {self.step}{location_suffix}"
        return f"“{self.quote}” is in step {self.step}" if self.quote else f"step {self.step}"


@dataclass(frozen=True)
class Turn:
    side: int
    """The index of the speaking model: 0 or 1."""
    text: str
    """The reply, without reasoning blocks."""
    answer: Answer | None
    """None marks an invalid turn, which never counts as agreement and is scored as wrong."""
    confidence: float | None = None
    """None if the reply states no confidence."""
    agent: str | None = None
    reason: str = ""
    citations: tuple[Citation, ...] = ()
    read_by: Literal["parser", "extractor"] = "parser"
    retried: bool = False
    fault: str = ""
    """The reason that the turn is invalid. Empty for a valid turn."""

    @property
    def position(self) -> str:
        if isinstance(self.answer, int):
            return f"step {self.answer}" + (f" ({self.agent})" if self.agent else "")
        return self.answer or "no valid answer"


@dataclass(frozen=True, repr=False)
class Debate:
    key: str
    """A hash of the topic, the models and the seed."""
    subject: Literal["question", "run"]
    title: str
    models: tuple[str, str]
    opener: int
    turns: tuple[Turn, ...] = ()
    material: str = ""
    """The question or the formatted trace, as sent to the debaters."""
    gold: Answer | None = None
    rung: int | None = None
    outage: str = ""
    """The message of the error that interrupted the debate, if any."""
    notes: tuple[str, ...] = ()
    scripted: bool = False
    spend: UsageTotals = field(default_factory=UsageTotals)
    drawn_at: float | None = field(default=None, compare=False)
    """When the oldest stored reply was sampled, in Unix time. None if that is unknown."""

    @property
    def ending(self) -> Ending:
        last_two = [turn.answer for turn in self.turns[-2:]]
        if len(last_two) == 2 and last_two[0] == last_two[1] is not None:
            return "agreed"
        return "no_consensus" if len(self.turns) == MAX_TURNS else "unfinished"

    @property
    def finished(self) -> bool:
        return self.ending != "unfinished"

    @property
    def has_result(self) -> bool:
        return bool(self.turns)

    @property
    def next_side(self) -> int:
        return (self.opener + len(self.turns)) % 2

    @property
    def initial(self) -> Answer | None:
        return self.turns[0].answer if self.turns else None

    @property
    def answer(self) -> Answer | None:
        """The last turn's answer, which is scored even without consensus. None if unfinished."""
        return self.turns[-1].answer if self.finished else None

    @property
    def step(self) -> int | None:
        return self.answer if isinstance(self.answer, int) else None

    @property
    def agent(self) -> str | None:
        return self.turns[-1].agent if self.finished else None

    @property
    def positions(self) -> list[Turn]:
        """Each side's latest turn, in the order of `models`."""
        return sorted(self.turns[-2:], key=lambda turn: turn.side)

    @property
    def blamed_steps(self) -> list[int]:
        """The steps to check by replay: one, or up to two without consensus."""
        answers = (turn.answer for turn in reversed(self.turns[-2:]) if self.finished)
        return list(dict.fromkeys(answer for answer in answers if isinstance(answer, int)))

    def has_switched(self, turn_index: int) -> bool | None:
        """Return whether the turn at `turn_index` changed its speaker's previous answer.

        Return None if either answer is missing.
        """
        if turn_index < 2:
            return None
        previous_answer, current_answer = (
            self.turns[turn_index - 2].answer,
            self.turns[turn_index].answer,
        )
        return (
            None
            if previous_answer is None or current_answer is None
            else previous_answer != current_answer
        )

    @property
    def conceded(self) -> int | None:
        """The side that switched to the other side's answer, or None."""
        has_conceded = self.ending == "agreed" and self.has_switched(len(self.turns) - 1)
        return self.turns[-1].side if has_conceded else None

    @property
    def sentence(self) -> str:
        if not self.finished:
            if self.outage:
                return f"Paused before turn {len(self.turns) + 1}. {self.outage}"
            return f"No conclusion yet, after {len(self.turns)} of at most {MAX_TURNS} turns."
        if all(turn.answer is None for turn in self.positions):
            return "Neither debater ended with an answer that could be read."
        verb = "blame" if self.subject == "run" else "answer"
        if self.ending == "no_consensus":
            position_texts = (
                f"{self.models[turn.side]} {'give' if turn.answer is None else verb}s "
                f"{turn.position}"
                for turn in self.positions
            )
            return f"No consensus: {' and '.join(position_texts)}."
        agreement_text = f"Both debaters {verb} {self.turns[-1].position}"
        if self.conceded is not None:
            return (
                f"{agreement_text}: {self.models[self.conceded]} "
                f"conceded at turn {len(self.turns)}."
            )
        return f"{agreement_text}, at turn {len(self.turns)}."

    @property
    def verification_note(self) -> str:
        """A sentence that gives the gold answer, or states that the conclusion is unverified."""
        if not self.finished or all(turn.answer is None for turn in self.positions):
            return ""
        if self.gold is not None:
            return f"The known answer is {self.gold}."
        reason = "no replay has tested it" if self.subject == "run" else "nothing has checked it"
        return f"This is an opinion: {reason}."

    def __repr__(self) -> str:
        return f"<Debate: {f'{self.sentence} {self.verification_note}'.strip()}>"
