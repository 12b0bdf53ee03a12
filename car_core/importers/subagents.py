"""Link sub-agent and continuation traces to their parent run, across the files being loaded.

A file name in a trace is only compared with the names of files already read. It is never opened.
"""

import posixpath
from collections.abc import Mapping
from dataclasses import replace

from car_core.importers.outcomes import convert_reward_to_outcome
from car_core.trace import Trace

REWARD_FILE = "verifier/reward.txt"
"""Path of a Harbor trial's reward, relative to the parent of its `agent` directory."""

_CONTINUED_SUFFIX = " (continued)"


def mark_as_continuation(previous: Trace, trace: Trace) -> Trace:
    """Return `trace` as the continuation of `previous` after the session's history was replaced.

    It replays as a separate run.
    """
    note = "The history was compacted or cleared before this part, so it starts afresh."
    return replace(
        trace,
        parent=previous.id,
        name=previous.title.removesuffix(_CONTINUED_SUFFIX) + _CONTINUED_SUFFIX,
        notes=(note, *trace.notes),
    )


def link_parent_traces(traces: list[Trace], rewards: Mapping[str, str]) -> list[Trace]:
    """Return `traces` with parents and Harbor outcomes set.

    `rewards` maps the name of each Harbor reward file to its text.
    """
    parents_by_key: dict[tuple[str, str], Trace] = {}
    for trace in reversed(traces):
        if trace.format in ("claude_code", "codex", "atif"):
            parents_by_key |= dict.fromkeys(_get_child_keys(trace), trace)
    linked_traces = [
        _link_trace(trace, parents_by_key, rewards) if parents_by_key or rewards else trace
        for trace in traces
    ]
    new_id_by_old_id = {
        old.id: new.id
        for old, new in zip(traces, linked_traces, strict=True)
        if new.messages is not old.messages or new.task_id != old.task_id
    }
    return [
        replace(t, parent=new_id_by_old_id[t.parent]) if t.parent in new_id_by_old_id else t
        for t in linked_traces
    ]


def _get_child_keys(trace: Trace) -> list[tuple[str, str]]:
    metadata, directory = trace.metadata, posixpath.dirname(trace.source or "")
    return [
        *[("agent", agent) for agent in metadata.get("subagent_prompts", ())],
        *[("file", posixpath.join(directory, name)) for name in metadata.get("named_files", ())],
        *([("session", metadata["session_id"])] if "session_id" in metadata else []),
    ]


def _link_trace(
    trace: Trace, parents_by_key: Mapping[tuple[str, str], Trace], rewards: Mapping[str, str]
) -> Trace:
    if trace.parent:
        return trace
    agent = str(trace.metadata.get("agent_id"))
    parent = (
        parents_by_key.get(("agent", agent))
        or parents_by_key.get(("session", str(trace.metadata.get("parent_session"))))
        or parents_by_key.get(("file", trace.source or ""))
    )
    if parent and parent.id != trace.id:
        prompt = parent.metadata.get("subagent_prompts", {}).get(agent)
        if prompt and not trace.opening_context:
            trace = replace(trace, messages=[{"role": "user", "content": prompt}, *trace.messages])
        return replace(trace, parent=parent.id)
    trial, separator, _ = f"/{trace.source}".rpartition("/agent/")
    if (
        trace.format == "atif"
        and separator
        and (reward := rewards.get(f"{trial}/{REWARD_FILE}"[1:]))
    ):
        task = posixpath.basename(trial).partition("__")[0]
        return replace(trace, task_id=task or None, **convert_reward_to_outcome(reward))
    return trace
