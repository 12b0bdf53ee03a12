"""tau-bench result files."""

import re
from collections.abc import Iterator
from itertools import accumulate

from car_core.importers.messages import read_messages
from car_core.importers.outcomes import convert_reward_to_outcome
from car_core.importers.source import Format, Source
from car_core.importers.values import (
    Json,
    as_dict,
    as_list,
    drop_empty,
    filter_dicts,
    get_by_path,
    parse_int,
    parse_string,
)
from car_core.trace import Trace

# The model is recorded only in the file name, in the runner's or the published files' pattern.
_RUNNER_NAME = re.compile(r"(?:tool-calling|act|react|few-shot)-(.+)-(\d+\.\d+)_range_")
_PUBLISHED_NAME = re.compile(
    r"((?:gpt|o\d|claude|sonnet|gemini|llama|qwen).*)-(?:airline|retail)\."
)


def _read_traces(record: Json, source: Source) -> Iterator[Trace]:
    notes: list[str] = []
    entries, task = as_list(record["traj"]), as_dict(get_by_path(record, "info.task"))
    messages = read_messages(entries, notes)
    for message in messages:
        if message["role"] == "tool" and message["content"].startswith("Error"):
            message["is_error"] = True
    if get_by_path(record, "info.error"):
        notes.append("The benchmark recorded an error in this run.")
    elif task and as_dict(record["info"]).get("reward_info", {}) is None:
        notes.append("The run hit the step limit before it was scored.")
    metadata: Json = {"required_phrases": [str(text) for text in as_list(task.get("outputs"))]}
    if len(entries) == len(messages):
        turns = accumulate(int(message["role"] == "assistant") for message in messages)
        metadata["step_of_entry"] = [turn_count - 1 if turn_count else None for turn_count in turns]
    name_match = _RUNNER_NAME.match(source.file_name) or _PUBLISHED_NAME.match(source.file_name)
    yield Trace(
        messages,
        ending_tools=("transfer_to_human_agents",),
        model=name_match[1] if name_match else None,
        settings={"temperature": float(name_match[2])}
        if name_match and name_match.lastindex == 2
        else {},
        task_id=parse_string(record["task_id"]),
        trial=parse_int(record.get("trial")),
        user_brief=parse_string(task.get("instruction")),
        reference_actions=read_reference_actions(task.get("actions")),
        format="tau_bench",
        notes=tuple(notes),
        metadata=metadata | drop_empty(user_id=parse_string(task.get("user_id"))),
        **convert_reward_to_outcome(record.get("reward")),
    )


def read_reference_actions(actions: object) -> list[Json] | None:
    if not isinstance(actions, list):
        return None
    return [
        {"name": name, "arguments": as_dict(action.get("kwargs") or action.get("arguments"))}
        for action in filter_dicts(actions)
        if (name := parse_string(action.get("name"))) and action.get("requestor") != "user"
    ]


FORMAT = Format(lambda record: "traj" in record and "task_id" in record, _read_traces)
