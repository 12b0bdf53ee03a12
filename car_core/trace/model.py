"""`Trace`: one recorded run of an agent, with its metadata."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from car_core.errors import InputError
from car_core.trace.messages import Message, clean_message, compute_hash, strip_unhashed_keys
from car_core.trace.requests import (
    RecordedRequest,
    RequestConfig,
    RequestLog,
    View,
    decode_views,
    render_view,
    split_system_message,
)
from car_core.trace.steps import Step, ToolCall, split_steps
from car_core.trace.tool_kinds import ToolKind, classify_tool

LOGGED_METADATA_KEY = "logged"
"""The key in `Trace.metadata` of the fields and tags that the log's author put on the run."""


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    """Cached tokens included."""
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float | None = None
    """In US dollars; None where no price is known."""

    def __add__(self, other: Usage) -> Usage:
        has_cost = self.cost is not None or other.cost is not None
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            (self.cost or 0) + (other.cost or 0) if has_cost else None,
        )


@dataclass(frozen=True, repr=False)
class Trace:
    messages: list[Message]
    opening: int = 0
    """The number of leading messages that are context, such as few-shot examples, and not steps."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Tool schemas, in the form that Chat Completions takes, plus any MCP `annotations`."""
    tools_inferred: bool = False
    """The log had no schemas, so `tools` was inferred from the calls in its file."""
    ending_tools: tuple[str, ...] = ()
    """Tools whose call ends the run, such as a hand-over to a person."""
    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Sampling settings under their Chat Completions names, such as `temperature`."""
    passed: bool | None = None
    score: float | None = None
    label: str | None = None
    """The kind of outcome, such as "refunded"."""
    task_id: str | None = None
    trial: int | None = None
    name: str | None = None
    user_brief: str | None = None
    """What the simulated user was told. The agent never sees it."""
    reference_actions: list[dict[str, Any]] | None = None
    """The calls of a correct solution, each `{"name", "arguments"}`. The agent never sees them."""
    usage: Usage | None = None
    first_prompt_tokens: int | None = None
    """The provider's token count for step 0's prompt, used to detect content missing from the log.
    """
    parent: str | None = None
    """For a sub-agent's run, the `id` of the run that started it."""
    format: str | None = None
    source: str | None = None
    """The name of the file it came from. It is shown, and never opened."""
    notes: tuple[str, ...] = ()
    """What the log lacks and what the importer left out, as sentences."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Anything else the log says about the run, answers and labels included. No model sees it."""
    requests: RequestLog | None = None
    """None if each step received all earlier messages, `tools`, `model` and `settings`."""
    source_path: str | None = field(default=None, compare=False)
    """The absolute path that it was read from, which identifies its file. Not exported."""
    siblings: Callable[[], Sequence[Trace]] = field(default=tuple, compare=False)
    """The runs that came from the same file. Not stored."""

    @classmethod
    def from_messages(cls, messages: Iterable[object], **details: Any) -> Trace:
        """A trace of OpenAI chat messages. `details` sets any other field."""
        cleaned_messages = []
        for index, message in enumerate(messages):
            try:
                cleaned_messages.append(clean_message(message))
            except InputError as error:
                raise InputError(
                    f"Message {index} cannot be read: {error}. Pass OpenAI chat messages."
                ) from None
        return cls(cleaned_messages, **details)

    @cached_property
    def id(self) -> str:
        """A content hash, so the same run has the same id in any file."""
        messages = list(map(strip_unhashed_keys, self.messages))
        return compute_hash(
            messages, self.opening, self.task_id, self.trial, self.model, self.passed
        )

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return split_steps(self.messages, self.opening)

    @cached_property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(call for step in self.steps for call in step.calls)

    @cached_property
    def _annotations_by_tool(self) -> dict[str, dict[str, Any]]:
        return {
            tool["function"]["name"]: tool["annotations"]
            for tool in self.tools
            if "function" in tool and isinstance(tool.get("annotations"), dict)
        }

    def get_tool_kind(self, name: str, kinds: Mapping[str, ToolKind] | None = None) -> ToolKind:
        """Return the kind in `kinds`, else that of the log's MCP annotations, else a guess.

        Pass `Harness.kinds` wherever there is a harness.
        """
        return (kinds or {}).get(name) or classify_tool(name, self._annotations_by_tool.get(name))

    def get_call_kind(
        self, call: ToolCall, kinds: Mapping[str, ToolKind] | None = None
    ) -> ToolKind:
        """Return the kind of the called tool, except that a read-only shell command is a read."""
        kind = self.get_tool_kind(call.name, kinds)
        return "read" if kind == "unknown" and call.shell_command.is_read_only else kind

    @property
    def system_prompt(self) -> str | None:
        first = self.messages[0] if self.messages else {}
        return first["content"] if first.get("role") == "system" else None

    @property
    def opening_context(self) -> list[Message]:
        """The messages before the first step."""
        return self.messages[: self.steps[0].start] if self.steps else self.messages

    @property
    def request(self) -> str:
        """The last user message before the first step."""
        user_texts = (m["content"] for m in reversed(self.opening_context) if m["role"] == "user")
        return next(user_texts, "")

    @property
    def answer(self) -> str:
        """The agent's last non-empty text."""
        return next((step.text for step in reversed(self.steps) if step.text), "")

    @property
    def title(self) -> str:
        if self.name:
            return self.name
        if self.task_id is not None:
            return f"Task {self.task_id}" + ("" if self.trial is None else f", trial {self.trial}")
        return truncate_text(self.request, 60) or f"Run {self.id[:6]}"

    def get_step(self, index: int) -> Step:
        """Return the step at `index`. Raise InputError if it does not exist."""
        count = len(self.steps)
        if not count:
            raise InputError("This run has no model turn, so it has no step. Pick another run.")
        if not 0 <= index < count:
            raise InputError(
                f"Step {index} does not exist in this run. Pick a step from 0 to {count - 1}."
            )
        return self.steps[index]

    @cached_property
    def request_log(self) -> RequestLog:
        """`requests`, or else a log with the trace's single configuration."""
        config = RequestConfig(model=self.model, settings=self.settings)
        return self.requests or RequestLog([config])

    @cached_property
    def views(self) -> dict[int, View]:
        """By step index, the messages of the steps that did not receive the full history."""
        offset = self.system_prompt is not None
        views = decode_views(self.request_log.steps, (step.start - offset for step in self.steps))
        return {index: view for index, view in enumerate(views) if view is not None}

    def get_config(self, step_index: int) -> RequestConfig:
        return self.request_log.configs[self.request_log.get_config_index(step_index)]

    def get_system_message(self, config: RequestConfig) -> Message | None:
        if config.system_message is None:
            return split_system_message(self.messages[:1])[0]
        return config.system_message or None

    def list_tools(self, config: RequestConfig) -> list[dict[str, Any]]:
        if config.tools is None:
            return self.tools
        by_name = {tool["function"]["name"]: tool for tool in self.tools if "function" in tool}
        tools = (by_name.get(tool) if isinstance(tool, str) else tool for tool in config.tools)
        return [tool for tool in tools if tool]

    def get_request(self, step_index: int) -> RecordedRequest:
        """Return what the step at `step_index` sent to the model."""
        config = self.get_config(step_index)
        _, messages = split_system_message(self.messages[: self.get_step(step_index).start])
        if step_index in self.views:
            messages = render_view(self.views[step_index], messages)
        system_message = self.get_system_message(config)
        return RecordedRequest(
            config.agent,
            [system_message, *messages] if system_message else list(messages),
            self.list_tools(config),
            config.model,
            config.api,
            config.settings,
        )

    def __repr__(self) -> str:
        return f"<Trace {self.title!r}: {len(self.steps)} steps, passed={self.passed}>"


def truncate_text(text: str, max_length: int) -> str:
    """Collapse `text` to one line of at most `max_length` characters."""
    line = " ".join(text[: max_length * 4].split())
    return (
        line
        if len(line) <= max_length and len(text) <= max_length * 4
        else line[: max_length - 1] + "…"
    )


def describe_action(message: Message, max_length: int = 80) -> str:
    """Format an assistant message on one line: its tool calls, or else its quoted text."""
    calls = []
    for call in message.get("tool_calls") or ():
        parsed = ToolCall("", call["function"]["name"], call["function"]["arguments"])
        values = [truncate_text(str(value), max_length) for value in parsed.arguments.values()]
        calls.append(f"{parsed.name}({', '.join(values)})")
    if calls:
        return truncate_text(" + ".join(calls), max_length)
    return f"“{truncate_text(message.get('content') or '', max_length - 2)}”"
