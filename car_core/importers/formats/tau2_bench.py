"""tau2-bench result files."""

from collections.abc import Iterator
from dataclasses import replace

from car_core.errors import InputError
from car_core.importers.formats.tau_bench import read_reference_actions
from car_core.importers.messages import read_messages
from car_core.importers.model_calls import (
    aggregate_usage,
    prepend_system_prompt,
    read_tools,
    read_usage,
)
from car_core.importers.outcomes import convert_reward_to_outcome
from car_core.importers.settings import read_settings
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
from car_core.text import format_count
from car_core.trace import Trace


def _matches_record(record: Json) -> bool:
    return {"simulations", "info"} <= record.keys() or _is_simulation(record)


def _is_simulation(record: Json) -> bool:
    return {"termination_reason", "task_id", "reward_info"} <= record.keys()


def _read_traces(record: Json, source: Source) -> Iterator[Trace]:
    tasks = {parse_string(task.get("id")): task for task in filter_dicts(record.get("tasks"))}
    simulations = [record] if _is_simulation(record) else as_list(record["simulations"])
    for simulation_number, simulation in enumerate(map(as_dict, simulations), 1):
        with source.capture_errors(f"simulation {simulation_number}"):
            task = tasks.get(parse_string(simulation.get("task_id")), {})
            yield _build_trace(simulation, task, as_dict(record.get("info")))


def _build_trace(simulation: Json, task: Json, info: Json) -> Trace:
    if simulation.get("ticks") and not simulation.get("messages"):
        raise InputError("It is a voice run, which cannot be replayed. Run the task in text mode.")
    if not isinstance(simulation.get("messages"), list):
        raise InputError("It has no messages. Export the results again.")
    entries = [
        entry
        for message in filter_dicts(simulation["messages"])
        for entry in filter_dicts(message.get("tool_messages")) or [message]
    ]
    visible_entries = [entry for entry in entries if not _is_user_tool_message(entry)]
    policy = parse_string(simulation.get("policy") or get_by_path(info, "environment_info.policy"))
    notes = ["The system prompt is the policy alone: tau2-bench adds a short instruction to it."]
    notes = notes if policy else []
    if user_call_count := sum(
        len(as_list(e.get("tool_calls"))) for e in entries if _is_user_tool_message(e)
    ):
        notes.append(
            f"Left out: {format_count(user_call_count, 'call')} by the user, "
            "which the agent never saw."
        )
    has_greeting = (
        bool(visible_entries)
        and visible_entries[0].get("role") == "assistant"
        and not visible_entries[0].get("tool_calls")
    )
    turns = [entry for entry in visible_entries[has_greeting:] if entry.get("role") == "assistant"]
    criteria = as_dict(task.get("evaluation_criteria"))
    basis = as_list(criteria.get("reward_basis")) or ["DB", "COMMUNICATE"]
    phrases = as_list(criteria.get("communicate_info")) if "COMMUNICATE" in basis else []
    trace = Trace(
        prepend_system_prompt(read_messages(visible_entries, notes), policy),
        tools=read_tools(list(as_dict(get_by_path(info, "environment_info.tool_defs")).values())),
        model=parse_string(get_by_path(info, "agent_info.llm")),
        settings=read_settings(get_by_path(info, "agent_info.llm_args")),
        task_id=parse_string(simulation.get("task_id")),
        trial=parse_int(simulation.get("trial")),
        user_brief=_format_user_brief(task.get("user_scenario")) or None,
        reference_actions=read_reference_actions(criteria.get("actions")),
        format="tau2_bench",
        notes=tuple(notes),
        metadata={"required_phrases": [str(phrase) for phrase in phrases]}
        | drop_empty(
            domain=parse_string(get_by_path(info, "environment_info.domain_name")),
            termination_reason=parse_string(simulation.get("termination_reason")),
            reward_basis=basis if criteria else None,
            nl_assertions=as_list(criteria.get("nl_assertions")),
        ),
        **convert_reward_to_outcome(get_by_path(simulation, "reward_info.reward")),
        **aggregate_usage(read_usage(turn.get("usage"), turn.get("cost")) for turn in turns),
    )
    return (
        replace(trace, opening=trace.steps[0].start + 1) if has_greeting and trace.steps else trace
    )


def _is_user_tool_message(entry: Json) -> bool:
    calls = entry.get("role") == "user" and bool(entry.get("tool_calls"))
    return calls or entry.get("requestor") == "user"


def _format_user_brief(scenario: object, heading: str = "") -> str:
    if isinstance(scenario, dict):
        return "\n".join(
            filter(None, (_format_user_brief(value, key) for key, value in scenario.items()))
        )
    text = (parse_string(scenario) or "").strip()
    return f"{heading.replace('_', ' ').capitalize()}: {text}" if heading and text else text


FORMAT = Format(_matches_record, _read_traces)
