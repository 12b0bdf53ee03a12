"""The five interventions: resample, action, observation, context and policy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal

from car_core.errors import InputError
from car_core.models import AnyModel, Model, ModelLike, as_model, get_model_name
from car_core.rollout.plan import Plan, get_step_context
from car_core.trace import (
    Message,
    Trace,
    as_text,
    clean_message,
    describe_action,
    make_assistant_message,
    make_tool_call,
    parse_arguments,
    truncate_text,
)

InterventionKind = Literal["resample", "action", "observation", "context", "policy"]

_POLICY_SETTINGS = ("temperature", "top_p", "max_tokens", "context_window")


@dataclass(frozen=True)
class Intervention:
    kind: InterventionKind
    step: int
    description: str
    plan_factory: Callable[[Trace, AnyModel], Plan]

    def __post_init__(self) -> None:
        if not isinstance(self.step, Integral):
            raise InputError(f"step must be an integer from 0, got {self.step!r:.40}.")

    def build_plan(self, trace: Trace, policy: AnyModel) -> Plan:
        trace.get_step(self.step)
        return self.plan_factory(trace, policy)

    @property
    def control(self) -> Plan:
        """The control plan: `step` as recorded, or resampled for a context or policy change."""
        return Plan(self.step if self.kind in ("context", "policy") else self.step + 1)

    def __repr__(self) -> str:
        return f"<Intervention: {self.description}>"


def do_resample(step: int) -> Intervention:
    """Resample `step` from the unchanged policy."""
    return Intervention("resample", step, f"Redraw step {step}", lambda *_: Plan(step))


def do_action(
    step: int,
    action: Message | str | None = None,
    *,
    tool: str | None = None,
    arguments: Mapping[str, Any] | str | None = None,
) -> Intervention:
    """Force an action: an assistant message, the text of a reply, or a tool with arguments."""
    if action is None and not tool:
        raise InputError("The forced action is empty. Give a reply's text, or a tool to call.")
    if isinstance(action, dict) and not {"content", "tool_calls"} & set(action):
        raise InputError(
            "The forced action has neither `content` nor `tool_calls`. Pass an assistant message, "
            "or tool= and arguments=."
        )
    message = action if isinstance(action, dict) else make_assistant_message(action)
    if tool:
        call_arguments = dict(arguments) if isinstance(arguments, Mapping) else arguments
        message = {
            **message,
            "tool_calls": [make_tool_call(tool, call_arguments, f"forced_{step}")],
        }
    try:
        forced_action = clean_message({**message, "role": "assistant"})
    except InputError as error:
        raise InputError(f"The forced action cannot be read: {error}. Correct it.") from None
    for call in forced_action.get("tool_calls") or ():
        if parse_arguments(call["function"]["arguments"]) is None:
            raise InputError(
                f"The arguments for {call['function']['name']} are not a JSON object. "
                'Write them like {"order_id": "A17"}.'
            )
    description = f"Force step {step} to {describe_action(forced_action, 60)}"
    return Intervention("action", step, description, lambda *_: Plan(step, action=forced_action))


def do_observation(step: int, content: object, *, call: int | str | None = None) -> Intervention:
    """Keep the action of `step`, and replace its tool result or user reply with `content`.

    `call` selects one of several parallel calls, by index or by tool name.
    """
    text = as_text(content)

    def build_plan(trace: Trace, _: AnyModel) -> Plan:
        names = [recorded_call.name for recorded_call in trace.steps[step].calls]
        call_index = _resolve_call_index(step, names, call) if names or call is not None else None
        return Plan(step, frozenset({step}), observation=(call_index, text))

    description = f"Answer step {step} with “{truncate_text(text, 60)}”"
    return Intervention("observation", step, description, build_plan)


def _resolve_call_index(step: int, names: list[str], call: int | str | None) -> int:
    matching_indices = [index for index, name in enumerate(names) if call in (None, index, name)]
    if len(matching_indices) != 1:
        formatted_calls = (
            ", ".join(f"{index} ({name})" for index, name in enumerate(names)) or "none"
        )
        raise InputError(
            f"Say which result to replace with `call`. Step {step}'s calls: {formatted_calls}."
        )
    return matching_indices[0]


def do_context(
    step: int,
    edit: Callable[[list[Message]], list[Message]] | None = None,
    *,
    system: str | None = None,
    messages: Mapping[int, str] | None = None,
    replace: Mapping[str, str] | None = None,
) -> Intervention:
    """Change what the agent sees from this step on.

    `messages` maps a message index to new text, `replace` substitutes substrings in all messages,
    `system` sets the system prompt, and `edit` maps the message list to a new one.
    """
    if not (edit is None or callable(edit)):
        raise InputError(
            f"edit must be a function of the messages, got {type(edit).__name__}. "
            "For a new prompt, pass system=."
        )
    if edit is None and system is None and not messages and not replace:
        raise InputError("The context edit changes nothing. Give a system prompt or a new text.")

    def build_plan(trace: Trace, _: AnyModel) -> Plan:
        history = [dict(message) for message in get_step_context(trace, step)]
        has_system_prompt = bool(history) and history[0]["role"] == "system"
        sent_indices = set(range(len(history)))
        if (view := trace.views.get(step)) is not None:
            positions = (entry.position for entry in view if entry.position is not None)
            sent_indices = {p + has_system_prompt for p in positions} | {*range(has_system_prompt)}
        for index, text in (messages or {}).items():
            if not 0 <= index < len(history):
                raise InputError(f"Step {step} sees messages 0 to {len(history) - 1}. Pick one.")
            if index not in sent_indices:
                raise InputError(
                    f"Message {index} was trimmed from what step {step} sees. "
                    "Pick another message, or an earlier step."
                )
            history[index]["content"] = text
        for old, new in (replace or {}).items():
            matching_messages = [
                message for message in history if old and old in (message.get("content") or "")
            ]
            if not any(old and old in (history[i].get("content") or "") for i in sent_indices):
                raise InputError(
                    f"“{truncate_text(old, 60)}” is not in what step {step} sees. "
                    "Copy the text exactly."
                )
            for message in matching_messages:
                message["content"] = message["content"].replace(old, new)
        if system is not None:
            history[:has_system_prompt] = [{"role": "system", "content": system}]
        if edit is not None:
            history = _apply_edit(edit, history)
        return Plan(step, context=history)

    change_description = "context"
    if system is not None:
        # Show the end of the prompt, where instructions are usually appended.
        prompt_suffix = ("…" if len(system) > 60 else "") + truncate_text(system[-60:], 60)
        change_description = f"system prompt to “{prompt_suffix}”"
    if messages:
        change_description = (
            f"text of message {min(messages)} to “{truncate_text(messages[min(messages)], 60)}”"
        )
    if replace:
        old, new = next(iter(replace.items()))
        change_description = f"text “{truncate_text(old, 40)}”" + (
            f" to “{truncate_text(new, 40)}”" if new else " away"
        )
    return Intervention(
        "context", step, f"From step {step}, edit the {change_description}", build_plan
    )


def _apply_edit(
    edit: Callable[[list[Message]], list[Message]], history: list[Message]
) -> list[Message]:
    from copy import deepcopy

    result = edit(deepcopy(history))
    if not isinstance(result, list):
        raise InputError(f"edit must return the list of messages, got {type(result).__name__}.")
    return Trace.from_messages(result).messages


def do_policy(step: int, policy: ModelLike | None = None, **settings: Any) -> Intervention:
    """Swap the model, or its settings such as `temperature`, from this step on."""
    if unknown_settings := set(settings) - set(_POLICY_SETTINGS):
        raise InputError(
            f"{min(unknown_settings)} is not a setting. Use {', '.join(_POLICY_SETTINGS)}."
        )
    if policy is None and not settings:
        raise InputError("The policy change is empty. Give another model or a setting.")
    replacement = None if policy is None else as_model(policy)

    def build_plan(_: Trace, current_policy: AnyModel) -> Plan:
        new_policy = replacement or current_policy
        if (
            isinstance(policy, str)
            and isinstance(new_policy, Model)
            and isinstance(current_policy, Model)
        ):
            # A model name inherits the current settings, and the endpoint if the provider matches.
            new_policy = new_policy.with_defaults(
                **{name: getattr(current_policy, name) for name in _POLICY_SETTINGS}
            )
            if new_policy.provider == current_policy.provider:
                new_policy = current_policy.with_name(new_policy.model)
        if isinstance(new_policy, Model):
            return Plan(step, policy=replace(new_policy, **settings))
        if settings:
            raise InputError("A function has no settings to change. Give another policy.")
        return Plan(step, policy=new_policy)

    changes = [get_model_name(replacement)] if replacement else []
    changes += [f"{name} {value}" for name, value in settings.items()]
    return Intervention("policy", step, f"From step {step}, use {', '.join(changes)}", build_plan)
