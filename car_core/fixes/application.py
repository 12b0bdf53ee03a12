"""Translate a fix made for one run to each of the runs that it is tested on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from car_core.ablation.parts import Part, remove_parts
from car_core.comparison.configurations import prepare_full_replay, resolve_task_harness
from car_core.comparison.scoring import replace_scorer
from car_core.comparison.variants import Variant
from car_core.errors import InputError
from car_core.harness import Harness, Rules
from car_core.rollout import Intervention, Plan, do_context, get_step_context
from car_core.rollout.replayer import Replayer
from car_core.trace import Message, Trace, truncate_text

Fix = Intervention | Variant | Harness

TextReplacement = tuple[str, str, str]
"""A (role, old text, new text) triple. Empty old text means appending to the message."""


@dataclass(frozen=True)
class FixArms:
    """The replayers and plans for one run, without the fix and with it."""

    control: Replayer
    control_plan: Plan
    fixed: Replayer
    fixed_plan: Plan


def get_fix_title(fix: Fix) -> str:
    if not isinstance(fix, Intervention | Variant | Harness):
        raise InputError(
            f"A fix must be an intervention, a Variant or a Harness, got {type(fix).__name__}."
        )
    return fix.description if isinstance(fix, Intervention) else fix.title


def create_removal_fix(part: Part, step: int) -> Intervention:
    """Return an intervention that removes `part` from the context of `step`."""
    edit = do_context(step, lambda prefix: remove_parts(prefix, [part]))
    return replace(edit, description=f"Remove “{truncate_text(part.text, 60)}”")


def build_fix_arms(fix: Fix, run: Trace, control: Replayer, origin: Replayer) -> FixArms | None:
    """Return the arms for `run`, or None if `fix` changes nothing in it.

    `origin` replays the run that the fix was made for.
    """
    if not isinstance(fix, Intervention):
        harness = replace_scorer(resolve_task_harness(run, fix, control.harness), control.harness)
        fixed, start = prepare_full_replay(run, harness, control.harness, control.session)
        step = _get_start_step(control.harness, run)
        return FixArms(control, Plan(step), fixed, replace(start, start_step=step))
    if fix.kind == "resample":
        raise InputError("Redrawing a step changes nothing, so it is no fix. Edit something.")
    plan: Plan | None = fix.build_plan(origin.trace, origin.context.policy)
    if plan and control.run_id != origin.run_id:
        plan = _translate_plan(plan, origin.trace, control.trace)
    if plan is None:
        return None
    return FixArms(control, Plan(plan.start_step, plan.forced_steps), control, plan)


def _get_start_step(harness: Harness, run: Trace) -> int:
    """Return the largest `from_step` of the rules if the harness sets `turns`, otherwise 0."""
    if not (harness.turns and isinstance(harness.outcome, Rules) and run.steps):
        return 0
    return min(max(rule.from_step for rule in harness.outcome.rules), len(run.steps) - 1)


def _translate_plan(plan: Plan, origin: Trace, run: Trace) -> Plan | None:
    if not run.steps:
        return None
    if plan.action is not None:
        return plan if plan.start_step < len(run.steps) else None
    if plan.observation is not None:
        return _translate_observation(plan.observation, origin, plan.start_step, run)
    step = min(plan.start_step, len(run.steps) - 1)
    if plan.context is None:
        return replace(plan, start_step=step)
    prefix = get_step_context(run, step)
    edited = _apply_replacements(
        prefix, _compute_replacements(get_step_context(origin, plan.start_step), plan.context)
    )
    return None if edited == prefix else Plan(step, context=edited)


def _translate_observation(
    observation: tuple[int | None, str], origin: Trace, step_index: int, run: Trace
) -> Plan | None:
    """Apply the edit to the first matching answer in `run` from the same tool or user."""
    call_index, text = observation
    recorded = _get_observations(origin, step_index)
    source, before = recorded.get(call_index, (None, ""))
    old, new = _find_changed_text(before, text)
    for step in range(len(run.steps)):
        for target_call_index, (answer_source, answer) in _get_observations(run, step).items():
            if answer_source == source and old in answer:
                edited_observation = target_call_index, _replace_or_append(answer, old, new)
                return Plan(step, frozenset({step}), observation=edited_observation)
    return None


def _get_observations(run: Trace, step_index: int) -> dict[int | None, tuple[str | None, str]]:
    step = run.steps[step_index]
    if step.calls:
        return {
            call_index: (call.name, call.result or "") for call_index, call in enumerate(step.calls)
        }
    return {None: (None, step.replies[0]["content"])} if step.replies else {}


def _compute_replacements(
    before: Sequence[Message], after: Sequence[Message]
) -> list[TextReplacement]:
    """Return the replacements that turn `before` into `after`.

    Messages are matched in order within each role; unmatched ones are appended or emptied.
    """
    replacements = []
    for role in ("system", "user", "assistant", "tool"):
        old_texts, new_texts = (
            [m["content"] or "" for m in ms if m["role"] == role] for ms in (before, after)
        )
        removed_texts, added_texts = (
            [t for t in old_texts if t not in new_texts],
            [t for t in new_texts if t not in old_texts],
        )
        for index in range(max(len(removed_texts), len(added_texts))):
            old, new = ("".join(texts[index : index + 1]) for texts in (removed_texts, added_texts))
            replacements.append(
                (role, *_find_changed_text(old, new if old or not old_texts else f"\n\n{new}"))
            )
    return replacements


def _find_changed_text(before: str, after: str) -> tuple[str, str]:
    """Return the changed (old, new) text in whole words.

    An insertion includes the preceding text as an anchor.
    """
    if after.startswith(before):
        return "", after[len(before) :]
    start = before.rfind(" ", 0, len(os.path.commonprefix([before, after]))) + 1  # noqa: RUF071
    common_suffix = os.path.commonprefix([before[start:][::-1], after[start:][::-1]])[::-1]  # noqa: RUF071
    end = len(common_suffix) - common_suffix.index(" ") if " " in common_suffix else 0
    if start > len(after) - end or not before[start : len(before) - end].strip():
        start = max(0, start - 40)
    return before[start : len(before) - end], after[start : len(after) - end]


def _replace_or_append(text: str, old: str, new: str) -> str:
    return text.replace(old, new) if old else text + new


def _apply_replacements(
    messages: Sequence[Message], replacements: Sequence[TextReplacement]
) -> list[Message]:
    edited = [dict(message) for message in messages]
    for role, old, new in replacements:
        matching_messages = [m for m in edited if m["role"] == role and old in (m["content"] or "")]
        if role == "system" and not old and not matching_messages:
            edited.insert(0, {"role": "system", "content": new.strip()})
        for message in matching_messages if old else matching_messages[-1:]:
            message["content"] = _replace_or_append(message["content"] or "", old, new)
    return edited
