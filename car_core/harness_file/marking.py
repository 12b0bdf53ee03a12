"""Build outcome rules that fail a rollout if it repeats a marked action, for unlabelled runs."""

from collections.abc import Container, Iterable

from car_core.errors import InputError
from car_core.harness import Harness, Outcome, Rule, Rules
from car_core.harness_file.editing import contains_null
from car_core.harness_file.schema import HarnessFile, OutcomeTable
from car_core.trace import Step, ToolCall, Trace, truncate_text

REPEATED_LABEL, NOT_REPEATED_LABEL = "did it again", "did something else"


class OneTurnRules(Rules):
    """Rules that raise InputError for a one-turn rollout of another step than the one they test."""

    def check_kept_steps(self, kept_steps: Container[int]) -> None:
        # A rollout that keeps the marked action would fail whatever the agent does next.
        marked_step = find_marked_step(self.rules)
        if marked_step is not None and marked_step in kept_steps:
            raise InputError(
                f"This harness tests whether step {marked_step} is repeated, so it cannot test "
                f"what follows that action. Work on step {marked_step}, or mark a later step."
            )

    def __call__(self, run: Trace) -> Outcome:
        step = max(rule.from_step for rule in self.rules)
        if step and len(run.steps) <= step:
            raise InputError(
                f"This harness redraws one turn and scores step {step}, so it cannot test earlier "
                f"steps. Work on step {step}, or remove the limit on turns (Setup, under Model)."
            )
        return super().__call__(run)


def list_markable_arguments(call: ToolCall) -> list[str]:
    return [name for name, value in call.arguments.items() if not contains_null(value)]


def create_repeated_call_rule(step: Step, call: ToolCall, arguments: Iterable[str] = ()) -> Rule:
    """Return a rule that fails if the tool of `call` is called with the same values for
    `arguments`.
    """
    expected_arguments = {name: call.arguments[name] for name in arguments}
    return Rule(
        not_called=call.name,
        arguments=expected_arguments,
        from_step=step.index,
        label=REPEATED_LABEL,
    )


def create_repeated_text_rule(step: Step, phrase: str) -> Rule:
    """Return a rule that fails if the agent repeats `phrase`, which must occur in `step`."""
    phrase = phrase.strip()
    if not phrase or phrase.casefold() not in step.text.casefold():
        raise InputError(
            f"Step {step.index} does not say “{truncate_text(phrase, 60)}”. "
            "Copy a few words from it."
        )
    return Rule(never_says=phrase, from_step=step.index, label=REPEATED_LABEL)


def create_repeated_stop_rule(step: Step) -> Rule:
    """Return a rule that fails if no tool is called from `step` on, as in a premature "done"."""
    return Rule(called="*", from_step=step.index, label=REPEATED_LABEL)


def apply_marking_rule(file: HarnessFile, rule: Rule) -> HarnessFile:
    """Return a copy of `file` with `rule` as its outcome and `turns` set to 1.

    Single-turn rollouts need no tool results, user replies or judge.
    """
    outcome = OutcomeTable(rules=[rule], passed_label=NOT_REPEATED_LABEL)
    return file.model_copy(update={"turns": 1, "outcome": outcome})


def get_marked_step(harness: Harness) -> int | None:
    if harness.turns == 1 and isinstance(harness.outcome, Rules):
        return find_marked_step(harness.outcome.rules)
    return None


def is_mark_file(file: HarnessFile) -> bool:
    """Return True if `file` holds a mark, whose step index is meaningless for any other run."""
    rules = file.outcome.rules if file.outcome else []
    return file.turns == 1 and find_marked_step(rules) is not None


def find_marked_step(rules: Iterable[Rule]) -> int | None:
    return next((rule.from_step for rule in rules if rule.label == REPEATED_LABEL), None)
