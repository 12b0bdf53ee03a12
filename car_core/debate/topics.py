"""The two debate topics. Each supplies the prompt text, and parses and validates answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from car_core.debate import parsing, prompts
from car_core.debate.citations import CitationChecker
from car_core.debate.questions import Question
from car_core.debate.records import Answer, Turn
from car_core.debate.truncation import FittedText, truncate_trace, truncate_with_marker
from car_core.trace import Trace, compute_hash, truncate_text

_MAX_AGENTS_LISTED = 20


class QuestionTopic:
    subject: Literal["question"] = "question"
    task_instruction, format_instruction = prompts.SOLVE_QUESTION, prompts.QUESTION_ENDING
    retry_instruction = prompts.ASK_ANSWER
    description = "a yes-or-no question"
    owner = ""
    notes: tuple[str, ...] = ()

    def __init__(self, question: Question) -> None:
        self._text = question.text
        self.id = compute_hash(question.id, question.text)
        self.title = truncate_text(question.question, 200)
        self.gold, self.rung = question.answer, question.rung
        self.answer_schema: dict[str, Any] = {"enum": ["yes", "no", None]}

    def build_material(self, max_characters: int) -> FittedText:
        """Return the full question. It is never truncated, since that would change its meaning."""
        return FittedText(self._text)

    def parse_answer(self, text: str) -> Answer | None:
        return parsing.parse_yes_or_no(text)

    def validate_answer(self, answer: Answer | None) -> str:
        return "" if answer else "it states neither yes nor no"

    def annotate_turn(self, turn: Turn) -> Turn:
        return turn


class RunTopic:
    """A failed run. Prompts use its messages only, never its labels, score or metadata."""

    subject: Literal["run"] = "run"
    task_instruction = prompts.SOLVE_RUN
    description = "the question of which numbered step caused a failure"
    gold = rung = None

    def __init__(self, trace: Trace, problem: str = "", evidence: Sequence[str] = ()) -> None:
        """`problem` describes the failure, and `evidence` lists findings to add to the prompt."""
        trace.get_step(0)
        self._trace, self._problem, self._evidence = trace, problem.strip(), tuple(evidence)
        self._citation_checker = CitationChecker(trace)
        self._last_step = len(trace.steps) - 1
        self.id = compute_hash(trace.id, self._problem, self._evidence)
        self.owner, self.title = trace.id, trace.title
        self.answer_schema: dict[str, Any] = {"type": ["integer", "null"]}
        self.agents = list_agents(trace)
        agent_names = ", ".join(
            truncate_text(name, 40) for name in self.agents[:_MAX_AGENTS_LISTED]
        )
        agent_line = prompts.AGENT_LINE.format(agents=agent_names) if self.agents else ""
        self.format_instruction = prompts.RUN_ENDING.format(agent=agent_line, last=self._last_step)
        self.retry_instruction = prompts.ASK_STEP.format(last=self._last_step)
        self.notes: tuple[str, ...] = ()
        if trace.passed and not self._problem:
            self.notes += ("The log says that this run passed, so there may be nothing to blame.",)
        if evidence:
            self.notes += ("The debaters were shown evidence, so they did not judge blind.",)

    def build_material(self, max_characters: int) -> FittedText:
        agent_description = "a team of AI agents" if self.agents else "an AI agent"
        introduction = prompts.RUN_INTRODUCTION.format(who=agent_description, last=self._last_step)
        context_parts = [f"What went wrong: {self._problem}"] if self._problem else []
        if self._evidence:
            context_parts.append("\n- ".join(["Measured evidence:", *self._evidence]))
        context = "\n\n".join(context_parts)
        truncated_context = truncate_with_marker(context, max_characters // 4)
        record = truncate_trace(
            self._trace, max_characters - len(introduction) - len(truncated_context)
        )
        parts = introduction, record.note, f"<record>\n{record.text}\n</record>", truncated_context
        truncation_note = (
            "The description and the evidence were shortened to fit."
            if truncated_context != context
            else ""
        )
        return FittedText(
            "\n\n".join(filter(None, parts)), f"{record.note} {truncation_note}".strip()
        )

    def parse_answer(self, text: str) -> Answer | None:
        return parsing.parse_step(text)

    def validate_answer(self, answer: Answer | None) -> str:
        if not isinstance(answer, int):
            return "it names no single step"
        exists = 0 <= answer <= self._last_step
        return (
            "" if exists else f"step {answer} does not exist (they run from 0 to {self._last_step})"
        )

    def annotate_turn(self, turn: Turn) -> Turn:
        """Add the agent, reason and citations. The agent defaults to the blamed step's speaker."""
        agent = None
        if self.agents and isinstance(turn.answer, int):
            speaker = self._trace.steps[turn.answer].speaker
            agent = parsing.parse_agent(turn.text, self.agents) or speaker
        citations = self._citation_checker.check_citations(turn.text)
        return replace(
            turn, agent=agent, reason=parsing.parse_reason(turn.text), citations=citations
        )


Topic = QuestionTopic | RunTopic


def list_agents(trace: Trace) -> list[str]:
    """Return the speakers of a multi-agent `trace`, or [] if it has fewer than two."""
    speakers = list(dict.fromkeys(str(step.speaker) for step in trace.steps if step.speaker))
    return speakers if len(speakers) > 1 else []
