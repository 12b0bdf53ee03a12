"""Compare the requests that a replay sends with the recorded ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from car_core.models import Model
from car_core.rollout.context import ReplayContext
from car_core.rollout.fidelity.report import FidelityFinding, describe_acceptance, format_diff
from car_core.trace import Message, Trace, format_transcript, truncate_text
from car_core.trace.requests import split_system_message

_MAX_MISSING_PROMPT_SHARE = 0.5


def compare_requests(recording: Trace, context: ReplayContext) -> Iterator[FidelityFinding]:
    if recording.system_prompt != context.trace.system_prompt:
        yield FidelityFinding(
            "system_prompt",
            "notice",
            "The harness sets its own system prompt.",
            "own system prompt",
            diff=format_diff(recording.system_prompt or "", context.trace.system_prompt or ""),
        )
    for departure in context.departures:
        yield FidelityFinding(
            departure.kind,
            "error" if departure.changes_answer else "notice",
            departure.message,
            departure.kind.replace("_", " "),
            describe_acceptance(departure.kind) if departure.changes_answer else "",
            departure.step,
        )
    findings = (
        _compare_messages(recording, context),
        _compare_tools(recording, context),
        _compare_settings(recording, context),
        _check_prompt_size(context),
    )
    yield from filter(None, findings)


def _compare_messages(recording: Trace, context: ReplayContext) -> FidelityFinding | None:
    """Report the first step whose redraw would not send the recorded messages."""
    if context.requests.is_constant:
        return None  # each request is a prefix of the recording
    for step in recording.steps:
        sides: list[Sequence[Message]] = [
            recording.get_request(step.index).messages,
            context.build_step_request(step.index)[1].messages,
        ]
        if context.harness.system_prompt is not None:
            sides = [split_system_message(messages)[1] for messages in sides]
        if list(sides[0]) == list(sides[1]):
            continue
        if diff := format_diff(*map(format_transcript, sides)):
            return FidelityFinding(
                "request",
                "error",
                f"A redraw of step {step.index} would not send the recorded messages.",
                f"other messages at step {step.index}",
                f"Record the run again with `car.record`. {describe_acceptance('request')}",
                step.index,
                diff,
            )
    return None


def _compare_tools(recording: Trace, context: ReplayContext) -> FidelityFinding | None:
    if recording.tools_inferred or not recording.tools:
        return None
    recorded = {t["function"]["name"]: t["function"] for t in recording.tools if "function" in t}
    changed_names = [
        name
        for name in context.harness.tool_settings
        if recorded.get(name) != context.schemas.get(name)
    ]
    if not changed_names:
        return None
    message = f"The harness adds, hides or changes {truncate_text(', '.join(changed_names), 200)}."
    return FidelityFinding("tools", "notice", message, "changed tools")


def _compare_settings(recording: Trace, context: ReplayContext) -> FidelityFinding | None:
    if not isinstance(policy := context.policy, Model):
        return None
    settings = {name: getattr(policy, name) for name in ("temperature", "top_p", "max_tokens")}
    changes = [
        f"{name} {truncate_text(str(value), 40)}"
        for name, value in (settings | policy.extra).items()
        if value is not None and recording.settings.get(name, value) != value
    ]
    if not changes:
        return None
    message = f"The harness overrides the recorded settings with {', '.join(changes)}."
    return FidelityFinding("settings", "notice", message, "changed settings")


def _check_prompt_size(context: ReplayContext) -> FidelityFinding | None:
    trace, harness = context.trace, context.harness
    if not trace.first_prompt_tokens or harness.scripted:
        return None
    from car_core.importers.warnings import missing_prompt_share

    share = missing_prompt_share(replace(trace, tools=context.tools, tools_inferred=False)) or 0
    if share <= _MAX_MISSING_PROMPT_SHARE:
        return None
    share_text = f"{min(share, 0.99):.0%}"
    return FidelityFinding(
        "missing_prompt",
        "error" if harness.system_prompt is None else "notice",
        f"The provider counted {trace.first_prompt_tokens:,} tokens in the first prompt, and a "
        f"replay would send about {share_text} less.",
        f"about {share_text} of the prompt missing",
        "Give the harness the agent's system prompt and tool schemas, or record the run with "
        f"`car.record`. {describe_acceptance('missing_prompt')}",
        step=0,
    )
