"""A run's table row, stored separately so that listing runs parses no messages."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from car_core.trace import Trace, truncate_text


@dataclass(frozen=True, slots=True)
class RunSummary:
    id: str
    title: str
    request: str
    task_id: str | None
    trial: int | None
    passed: bool | None
    label: str | None
    model: str | None
    steps: int
    tool_calls: int
    tools: list[str]
    tokens: int | None
    cost: float | None
    source: str | None
    format: str | None
    parent: str | None

    @classmethod
    def from_trace(cls, trace: Trace) -> RunSummary:
        turns = [m for m in trace.messages[trace.opening :] if m["role"] == "assistant"]
        tool_names = [call["function"]["name"] for m in turns for call in m.get("tool_calls") or ()]
        usage = trace.usage
        return cls(
            trace.id,
            trace.title,
            truncate_text(trace.request, 160),
            trace.task_id,
            trace.trial,
            trace.passed,
            trace.label,
            trace.model,
            len(turns),
            len(tool_names),
            list(dict.fromkeys(tool_names)),
            usage.input_tokens + usage.output_tokens if usage else None,
            usage.cost if usage else None,
            trace.source,
            trace.format,
            trace.parent,
        )

    @classmethod
    def from_stored(cls, data: Mapping[str, Any]) -> RunSummary:
        return cls(**{name: data[name] for name in cls.__slots__ if name in data})

    def apply_file_details(self, file_name: str | None, details: Mapping[str, Any]) -> RunSummary:
        """Return the summary of this run in the file `file_name`, which recorded `details`."""
        usage = details["usage"]
        return replace(
            self,
            title=details["name"] or self.title,
            label=details["label"],
            tokens=usage and usage["input_tokens"] + usage["output_tokens"],
            cost=usage and usage["cost"],
            source=file_name,
        )
