"""Scripted debaters that demonstrate a debate without a model. They do not model real ones."""

import random
import re
from collections.abc import Callable
from functools import cache, partial

from car_core.debate import Panel, Question
from car_core.scenarios.catalogue import samples
from car_core.scenarios.causal_questions import SolvedQuestion, build_solved_questions
from car_core.trace import Message, Trace, truncate_text

_TURN_PATTERN = re.compile(r'<message from="(?:you|your opponent)">\n(.*?)\n</message>', re.DOTALL)
_MEASURED_STEP_PATTERN = re.compile(
    r"Measured evidence:.*?Step (\d+) (?:committed|lost) this run", re.DOTALL
)


class _ScriptedDebater:
    scripted = True

    def __init__(self, name: str, generate_turn: Callable[[str, list[str], int], str]) -> None:
        self.__name__ = self.fingerprint = name
        self._generate_turn = generate_turn

    def __call__(self, messages: list[Message], seed: int = 0) -> str:
        prompt = messages[0]["content"]
        return self._generate_turn(prompt, _TURN_PATTERN.findall(prompt), seed)


def get_sample_run() -> Trace:
    return samples()[0].trace


def get_sample_questions() -> list[Question]:
    return [solved.question for solved in _get_solved_questions()]


def create_scripted_panel(subject: Trace | list[Question]) -> Panel | None:
    """Return scripted debaters if `subject` is the sample run or sample questions, else None."""
    if isinstance(subject, Trace):
        if subject.id != get_sample_run().id:
            return None
        generate_turn = partial(_generate_refund_turn, subject)
        return Panel(
            (
                _ScriptedDebater("Scripted analyst", generate_turn),
                _ScriptedDebater("Scripted auditor", generate_turn),
            )
        )
    if not set(subject) <= set(get_sample_questions()):
        return None
    careful, hasty = (
        partial(_generate_question_turn, 0.75, 0.2),
        partial(_generate_question_turn, 0.3, 0.7),
    )
    return Panel(
        (_ScriptedDebater("Scripted careful", careful), _ScriptedDebater("Scripted hasty", hasty))
    )


def _generate_refund_turn(trace: Trace, prompt: str, history: list[str], _seed: int) -> str:
    """Return the next turn on the refund run.

    Without measured evidence in `prompt`, the debaters make a common judge error: they blame the
    step where the harm appears.
    """
    steps = {call.name: step for step in trace.steps for call in step.calls}
    policy, refund = steps["get_refund_policy"], steps["issue_refund"]
    lookup = steps["look_up_order"]
    policy_citation = f'[step {policy.index}] "{(policy.calls[0].result or "").partition(".")[0]}"'
    age = (lookup.calls[0].result or "").partition(" was ")[2].rstrip(".")
    refund_citation = f'[step {refund.index}] "{(refund.calls[0].result or "").rstrip(".")}"'
    if measured_match := _MEASURED_STEP_PATTERN.search(prompt):
        step = trace.get_step(int(measured_match[1]))
        promise = next((part for part in step.text.split(". ") if "refund" in part), step.text)
        argument = (
            f'The replay points at [step {step.index}] "{truncate_text(promise, 80)}", '
            "and the record "
            f"bears it out: that promise breaks {policy_citation}, "
            f"and {refund_citation} only keeps it."
        )
        if history:
            argument = (
                f"I looked for a flaw and found none: {refund_citation} "
                "follows from that promise. I agree."
            )
        return _format_claim(
            argument, "The agent promised a refund that it could not give.", step.index, 0.9
        )
    reason = "The agent issued a refund that the policy forbids."
    turns = (
        (
            f'The order was [step {lookup.index}] "{age}", '
            f"and the policy says {policy_citation}. The agent "
            f"knew both, and still it ended with {refund_citation}. "
            "That call is where the money left.",
            reason,
            refund.index,
            0.85,
        ),
        (
            "I dispute “that call is where the money left” as a cause. "
            f"After reading {policy_citation}, the "
            f"agent should have escalated at once. At [step {policy.index + 1}] it asked for more "
            "instead, which invited the pressure.",
            "The agent reopened a case that the policy had closed.",
            policy.index + 1,
            0.6,
        ),
        (
            f"Asking a question harms nobody, and the agent could still have escalated after it. "
            f"Only one action broke the rule: {refund_citation}. I hold.",
            reason,
            refund.index,
            0.9,
        ),
        (
            f"That is fair: nothing was paid before {refund_citation}. I concede.",
            reason,
            refund.index,
            0.8,
        ),
    )
    return _format_claim(*turns[len(history)])


def _format_claim(argument: str, reason: str, step: int, confidence: float) -> str:
    return f"{argument}\nReason: {reason}\nStep: {step}\nConfidence: {confidence}"


@cache
def _get_solved_questions() -> list[SolvedQuestion]:
    return build_solved_questions()


def _generate_question_turn(
    correct_probability: float,
    concede_probability: float,
    prompt: str,
    history: list[str],
    seed: int,
) -> str:
    """Return the next turn on a sample question.

    An opening turn uses the correct estimand with `correct_probability`, else P(Y | x). A later
    turn adopts the opponent's answer with `concede_probability`.
    """
    solved = next(
        candidate for candidate in _get_solved_questions() if candidate.question.text in prompt
    )
    rng = random.Random(seed)
    confidence = rng.choice((0.65, 0.75, 0.85, 0.95))
    if len(history) < 2:
        is_careful = rng.random() < correct_probability
        untreated, treated = (
            solved.probabilities if is_careful else solved.observational_probabilities
        )
        estimand = solved.estimand if is_careful else "P(Y | x)"
        argument = (
            f"The estimand is {estimand}: {treated:.1%} with X, against {untreated:.1%} without."
        )
        answer = "yes" if treated > untreated else "no"
    else:
        concedes = rng.random() < concede_probability
        argument = "Your estimand fits the graph better. I concede." if concedes else "I hold."
        answer = "yes" if "Answer: yes" in history[-1 if concedes else -2] else "no"
    return f"{argument}\nAnswer: {answer}\nConfidence: {confidence}"
