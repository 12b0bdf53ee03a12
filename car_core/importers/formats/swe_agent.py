"""SWE-agent and mini-swe-agent trajectories."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from car_core.importers.messages import read_messages
from car_core.importers.model_calls import aggregate_usage, extract_usage, read_usage
from car_core.importers.settings import read_settings
from car_core.importers.source import Format, Source
from car_core.importers.values import (
    Json,
    as_dict,
    decode_embedded_json,
    drop_empty,
    filter_dicts,
    get_by_path,
    get_first,
    parse_string,
)
from car_core.trace import Trace, make_tool_call

_FENCE = re.compile(r"```(?:bash|mswea_bash_command)[ \t]*\n")


def _matches_swe_agent(record: Json) -> bool:
    steps = record.get("trajectory")
    if not isinstance(steps, list):
        return False
    return {"history", "info"} <= record.keys() or {"action", "observation"} <= set(
        as_dict(get_by_path(steps, "0"))
    )


def _read_swe_agent(record: Json, source: Source) -> Iterator[Trace]:
    steps = filter_dicts(record["trajectory"])
    history = filter_dicts(record.get("history")) or _build_history(steps)
    last_step = steps[-1] if steps else {}
    if history and history[-1].get("action") and history[-1]["action"] == last_step.get("action"):
        history = [*history, {"role": "tool", "content": last_step.get("observation")}]
    notes: list[str] = []
    demo_length = max(
        (index + 1 for index, entry in enumerate(history) if entry.get("is_demo")), default=0
    )
    demo_messages = read_messages(history[:demo_length], notes)
    if demo_messages:
        notes.append("The worked example at the start is context, not steps.")
    commands = [parse_string(entry.get("action")) for entry in history[demo_length:]]
    messages = demo_messages + read_messages(
        _convert_commands_to_calls(history[demo_length:], commands, notes), notes
    )
    model = as_dict(get_by_path(decode_embedded_json(record.get("replay_config")), "agent.model"))
    model_stats = as_dict(get_by_path(record, "info.model_stats"))
    tokens = {"input": model_stats.get("tokens_sent"), "output": model_stats.get("tokens_received")}
    yield Trace(
        messages,
        opening=len(demo_messages),
        ending_tools=("submit",),
        model=parse_string(model.get("name")),
        settings=read_settings(model),
        usage=read_usage(tokens, model_stats.get("instance_cost")),
        format="swe_agent",
        **_read_trace_fields(record, source, notes),
    )


def _build_history(steps: list[Json]) -> list[Json]:
    history = filter_dicts(get_first(steps[0], "query", "messages"))[:2] if steps else []
    for step in steps:
        response_text = get_first(step, "response", "thought")
        history.append(
            {"role": "assistant", "content": response_text, "action": step.get("action")}
        )
        history.append({"role": "user", "content": step.get("observation")})
    return history


def _matches_mini_swe_agent(record: Json) -> bool:
    if str(record.get("trajectory_format")).startswith("mini-swe-agent"):
        return True
    answer = get_first(record, "messages.3.content.0.text", "messages.3.content")
    return isinstance(answer, str) and answer.startswith("<returncode>")


def _read_mini_swe_agent(record: Json, source: Source) -> Iterator[Trace]:
    notes: list[str] = []
    entries = [
        entry for entry in filter_dicts(record.get("messages")) if entry.get("role") != "exit"
    ]
    turns = [e for e in entries if e.get("role") == "assistant" or e.get("object") == "response"]
    usages = [extract_usage(as_dict(get_by_path(turn, "extra.response")) or turn) for turn in turns]
    entries = [item for entry in entries for item in filter_dicts(entry.get("output")) or [entry]]
    messages = read_messages(entries, notes)
    if not any("tool_calls" in message for message in messages):
        commands = [_extract_fenced_command(message["content"] or "") for message in messages]
        messages = read_messages(_convert_commands_to_calls(messages, commands, notes), notes)
    model = as_dict(get_by_path(record, "info.config.model"))
    details = aggregate_usage(usages)
    if cost_usage := read_usage(None, get_by_path(record, "info.model_stats.instance_cost")):
        details["usage"] = cost_usage + details["usage"] if "usage" in details else cost_usage
    yield Trace(
        messages,
        model=parse_string(model.get("model_name")),
        settings=read_settings(model.get("model_kwargs")),
        format="mini_swe_agent",
        **details,
        **_read_trace_fields(record, source, notes),
    )


def _extract_fenced_command(text: str) -> str | None:
    """Return the command in `text` if it has exactly one bash code block, else None.

    The agent executes nothing if there are several.
    """
    _, *blocks = _FENCE.split(text)
    return blocks[0].partition("\n```")[0] if len(blocks) == 1 else None


def _convert_commands_to_calls(
    entries: list[Json], commands: list[str | None], notes: list[str]
) -> list[Json]:
    """Convert each text command in `commands` to a bash tool call, and the next user message to its
    result.
    """
    rewritten: list[Json] = []
    has_text_command = False
    for entry, command in zip(entries, commands, strict=True):
        if has_text_command and entry.get("role") == "user":
            entry = entry | {"role": "tool"}
        has_text_command = (
            bool(command) and entry.get("role") == "assistant" and not entry.get("tool_calls")
        )
        if has_text_command and command:
            entry = entry | {"tool_calls": [make_tool_call("bash", {"command": command.strip()})]}
            notes.append("The agent wrote its commands as text. Each is read as a call to bash.")
        rewritten.append(entry)
    return rewritten


def _read_trace_fields(record: Json, source: Source, notes: list[str]) -> Json:
    status = parse_string(get_by_path(record, "info.exit_status"))
    if status and status.lower().startswith("submitted"):
        notes.append("A patch was handed in. The log does not say whether it was right.")
    elif status:
        notes.append(f"The run ended with the status {status[:60]!r}.")
    stem, separator, _ = source.file_name.partition(".traj")
    file_task_id = stem if separator else PurePosixPath(stem).stem
    return {
        "task_id": parse_string(record.get("instance_id")) or file_task_id or None,
        "notes": tuple(notes),
        "metadata": drop_empty(
            exit_status=status, submission=parse_string(get_by_path(record, "info.submission"))
        ),
    }


FORMAT = Format(_matches_swe_agent, _read_swe_agent)
MINI_FORMAT = Format(_matches_mini_swe_agent, _read_mini_swe_agent)
