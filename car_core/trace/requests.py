"""The request of each step: its agent's configuration, and the messages that it received.

Message indices in this module exclude the leading system message, which belongs to the
configuration. A harness can therefore add a system prompt without invalidating them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from car_core.trace.messages import Message

Api = Literal["chat", "responses", "messages", "ollama", "gemini"]


@dataclass(frozen=True)
class RequestConfig:
    """All of a request except its conversation. Steps with equal configurations share one."""

    agent: str | None = None
    """The name of the agent or graph node, if the log has one."""
    system_message: Message | None = None
    """None is the trace's own. An empty dict means that no system message was sent."""
    tools: list[str | dict[str, Any]] | None = None
    """Each is a name in `Trace.tools`, or a schema that differs from that one. None is all."""
    model: str | None = None
    api: Api = "chat"
    settings: dict[str, Any] = field(default_factory=dict)
    """The remaining fields of the request body, under their names in `api`."""


@dataclass(frozen=True)
class Segment:
    """Consecutive messages of a request."""

    source: Literal["history", "previous", "inserted"] = "history"
    """`start:end` slices the trace's messages, or the messages of the previous step's request."""
    start: int = 0
    end: int = 0
    patch: dict[str, Any] = field(default_factory=dict)
    """Message keys that were sent with other values, or omitted if None. If `source` is "inserted",
    the whole message.
    """


@dataclass(frozen=True)
class StepRequest:
    config: int = 0
    """An index into `RequestLog.configs`."""
    segments: list[Segment] | None = None
    """None if the step received all earlier messages unchanged."""


@dataclass(frozen=True)
class RequestLog:
    configs: list[RequestConfig]
    steps: list[StepRequest] = field(default_factory=list)
    """One per step. Steps past the end have the last entry's configuration and a full history."""

    def __post_init__(self) -> None:
        if not self.configs or not all(0 <= s.config < len(self.configs) for s in self.steps):
            raise ValueError("each step's `config` must be an index into `configs`")

    def get_config_index(self, step_index: int) -> int:
        return self.steps[min(step_index, len(self.steps) - 1)].config if self.steps else 0


@dataclass(frozen=True)
class RecordedRequest:
    """What one step sent to the model."""

    agent: str | None
    messages: list[Message]
    """The system message included."""
    tools: list[dict[str, Any]]
    model: str | None
    api: Api
    settings: dict[str, Any]


class ViewEntry(NamedTuple):
    """One message of a request."""

    position: int | None
    """Its index in the conversation, or None if `patch` is a message that only the request has."""
    patch: dict[str, Any] | None = None


type View = list[ViewEntry]


def split_system_message(messages: Sequence[Message]) -> tuple[Message | None, Sequence[Message]]:
    """Return the leading system message, or None, and the conversation after it."""
    if messages and messages[0]["role"] == "system":
        return messages[0], messages[1:]
    return None, messages


def create_full_view(length: int) -> View:
    return list(map(ViewEntry, range(length)))


def apply_patch(message: Message, patch: dict[str, Any] | None) -> Message:
    if not patch:
        return message
    return {k: v for k, v in (message | patch).items() if v is not None or k == "content"}


def render_view(view: Iterable[ViewEntry], conversation: Sequence[Message]) -> list[Message]:
    return [
        apply_patch({} if position is None else conversation[position], patch)
        for position, patch in view
    ]


def decode_views(steps: Iterable[StepRequest], lengths: Iterable[int]) -> Iterator[View | None]:
    """Yield each step's view, or None for a full one. `lengths` counts its earlier messages."""
    previous: View | None = []
    previous_length = 0
    for step, length in zip(steps, lengths, strict=False):
        view: View | None = None
        if step.segments is not None:
            view = []
            for segment in step.segments:
                if segment.source == "inserted":
                    view.append(ViewEntry(None, segment.patch))
                elif segment.source == "previous" and previous is not None:
                    view += previous[segment.start : segment.end]
                else:
                    limit = previous_length if segment.source == "previous" else length
                    positions = range(limit)[segment.start : segment.end]
                    view += (ViewEntry(position, segment.patch or None) for position in positions)
                del view[2 * length + len(step.segments) :]  # repeated slices could grow it forever
        yield view
        previous, previous_length = view, length


def encode_view(view: View, previous: View) -> list[Segment]:
    """Return the segments of `view`. Text that `previous` already holds is not stored again."""
    segments, index = [], 0
    while index < len(view):
        position, patch = entry = view[index]
        count = 1
        if patch and entry in previous:
            start = previous.index(entry)
            limit = min(len(view) - index, len(previous) - start)
            while count < limit and view[index + count] == previous[start + count]:
                count += 1
            segments.append(Segment("previous", start, start + count))
        elif position is None:
            segments.append(Segment("inserted", patch=patch or {}))
        else:
            while index + count < len(view) and view[index + count] == (position + count, patch):
                count += 1
            segments.append(Segment("history", position, position + count, patch or {}))
        index += count
    return segments
