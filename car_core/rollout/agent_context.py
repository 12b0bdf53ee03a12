"""Select the messages that one agent receives from a rollout's conversation."""

import re
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Literal

from car_core.rollout.agents import Agent, AgentGraph
from car_core.rollout.trimming import (
    NO_TRIMMING,
    Category,
    Example,
    TrimmingPattern,
    has_omitted_content,
    infer_pattern,
)
from car_core.trace import Message
from car_core.trace.requests import (
    View,
    ViewEntry,
    apply_patch,
    create_full_view,
    split_system_message,
)

_REASONING_KEYS = ("reasoning_content", "reasoning_details", "reasoning_items")
_MIN_QUOTE_LENGTH = 4
_MIN_PROMPT_QUOTE_LENGTH = 20
"""A shorter text can occur in a system prompt by coincidence."""


class AgentContext:
    """What `agent` received in the first run that has it, generalized to other conversations.

    `speakers` always lists the agent of each step of a `conversation`.
    """

    def __init__(self, graph: AgentGraph, agent: Agent) -> None:
        self._graph, self._agent, self._run = graph, agent, agent.states[0].run
        self._speakers = [state.agent for state in graph.states_by_run[id(self._run)]]
        self._conversation = split_system_message(self._run.messages)[1]
        steps = range(len(self._run.steps))
        self._step_indices = [index for index in steps if self._speakers[index] is agent]
        self.has_full_history = self._run.views.keys().isdisjoint(self._step_indices)
        self._patched_messages: dict[tuple[int, int], Message] = {}

    @cached_property
    def pattern(self) -> TrimmingPattern | None:
        """None if no pattern reproduces the recorded requests."""
        if self.has_full_history:
            return NO_TRIMMING
        pattern = infer_pattern(self._examples)
        for step_index, example in zip(self._step_indices, self._examples, strict=True):
            view = [entry for entry in example.view if entry.position is not None]
            speakers = self._speakers[:step_index]
            if self._add_insertions(view, example.conversation, speakers) != example.view:
                return None
        return pattern

    def find_first_omission(self) -> int | None:
        """Return the first step that did not receive some earlier content, or None."""
        examples = zip(self._step_indices, self._examples, strict=True)
        return next((index for index, example in examples if has_omitted_content(example)), None)

    def build_view(self, conversation: Sequence[Message], speakers: Sequence[Agent]) -> View | None:
        """Return what the inferred pattern selects, or None if there is no pattern."""
        if (pattern := self.pattern) is None:
            return None
        categories = self._categorize(conversation, speakers) if pattern.hidden_categories else ()
        patches = self._format_patches
        view = [
            entry if entry.patch else patches.get(entry.position, entry)
            for entry in pattern.build_view(conversation, categories)
        ]
        return self._add_insertions(view, conversation, speakers)

    def render_view(
        self, view: View, conversation: Sequence[Message], *, is_recorded: bool
    ) -> list[Message]:
        """Return the messages of `view`. `is_recorded` is True if a pattern did not build it."""
        messages = []
        for position, patch in view:
            message = {} if position is None else conversation[position]
            if position is None or (patch and "content" in patch and not is_recorded):
                message = apply_patch(message, patch)
            elif patch:
                message = self._apply_recorded_patch(message, position, patch)
            if self._drops_reasoning and any(map(message.get, _REASONING_KEYS)):
                message = apply_patch(message, dict.fromkeys((*_REASONING_KEYS, "native")))
            messages.append(message)
        return messages

    def update_quotes(
        self,
        message: Message,
        recorded_step: int,
        conversation: Sequence[Message],
        speakers: Sequence[Agent],
    ) -> Message:
        """Return `message`, which `recorded_step` sent, with what it quotes from `conversation`.

        A graph node often formats the request or another node's output into its prompt.
        """
        old_texts = self._collect_texts(
            self._get_recorded_conversation(recorded_step), self._speakers[:recorded_step]
        )
        new_texts = self._collect_texts(conversation, speakers)
        min_length = _MIN_PROMPT_QUOTE_LENGTH if message["role"] == "system" else _MIN_QUOTE_LENGTH
        content = message["content"] or ""
        replacements = {
            old: new_texts[key]
            for key, old in old_texts.items()
            if new_texts.get(key, old) != old and len(old) >= min_length and old in content
        }
        if not replacements:
            return message
        quotes = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
        return message | {"content": re.sub(quotes, lambda m: replacements[m[0]], content)}

    @cached_property
    def _examples(self) -> list[Example]:
        categories = self._categorize(self._conversation, self._speakers)
        examples = []
        for step_index in self._step_indices:
            conversation = self._get_recorded_conversation(step_index)
            view = self._run.views.get(step_index, create_full_view(len(conversation)))
            examples.append(Example(conversation, categories[: len(conversation)], view))
        return examples

    @cached_property
    def _format_patches(self) -> dict[int | None, ViewEntry]:
        """The changes that the agent's framework makes to earlier turns, other than their text."""
        entries = (entry for example in self._examples for entry in example.view)
        return {
            entry.position: entry
            for entry in entries
            if entry.position is not None and entry.patch and "content" not in entry.patch
        }

    @cached_property
    def _drops_reasoning(self) -> bool:
        sent_turns = [
            apply_patch(example.conversation[position], patch)
            for example in self._examples
            for position, patch in example.view
            if position is not None
            and any(map(example.conversation[position].get, _REASONING_KEYS))
        ]
        return bool(sent_turns) and not any(m.get(k) for m in sent_turns for k in _REASONING_KEYS)

    def _apply_recorded_patch(
        self, message: Message, position: int, patch: dict[str, Any]
    ) -> Message:
        """Apply `patch` to the keys that `message` shares with the recorded one at `position`."""
        original = self._conversation[position]
        if message is not original:
            shared = {k: v for k, v in patch.items() if message.get(k) == original.get(k)}
            return apply_patch(message, shared)
        key = position, id(patch)  # one object for all rollouts, so that its JSON is cached
        if key not in self._patched_messages:
            self._patched_messages[key] = apply_patch(message, patch)
        return self._patched_messages[key]

    def _add_insertions(
        self, view: View, conversation: Sequence[Message], speakers: Sequence[Agent]
    ) -> View:
        """Add the messages that the agent's first request had beside the conversation's."""
        first_view = self._examples[0].view
        has_suffix = any(entry.position is None for entry in self._examples[-1].view[-1:])
        view = list(view)
        for index, (position, message) in enumerate(first_view):
            if position is None and message:
                message = self.update_quotes(message, self._step_indices[0], conversation, speakers)
                is_suffix = (
                    not any(entry.position is not None for entry in first_view[index:])
                    and has_suffix
                )
                view.insert(len(view) if is_suffix else index, ViewEntry(None, message))
        return view

    def _get_recorded_conversation(self, step_index: int) -> Sequence[Message]:
        return split_system_message(self._run.messages[: self._run.steps[step_index].start])[1]

    def _categorize(
        self, conversation: Sequence[Message], speakers: Sequence[Agent]
    ) -> list[Category]:
        categories: list[Category] = []
        for message, speaker in zip(
            conversation, _list_owners(conversation, speakers), strict=True
        ):
            role = "call" if message.get("tool_calls") else message["role"]
            owner: Literal["opening", "own", "router", "other"] = "other"
            if speaker is None or role == "user":
                owner = "opening"
            elif speaker is self._agent:
                owner = "own"
            elif speaker.route_field is not None:
                owner = "router"
            categories.append((owner, role))
        return categories

    def _collect_texts(
        self, conversation: Sequence[Message], speakers: Sequence[Agent]
    ) -> dict[Hashable, str]:
        """Return the latest text of each role that another agent or the user produced."""
        texts: dict[Hashable, str] = {}
        for message, speaker in zip(
            conversation, _list_owners(conversation, speakers), strict=True
        ):
            role, text = message["role"], message["content"]
            is_foreign = speaker is not self._agent and not (
                speaker and speaker.route_field is not None
            )
            if text and (is_foreign or role == "user"):
                texts[role] = texts[role, speaker] = text
        return texts


def _list_owners(conversation: Sequence[Message], speakers: Sequence[Agent]) -> list[Agent | None]:
    """Return the agent of the step that each message belongs to, or None in the opening."""
    turn_count = sum(message["role"] == "assistant" for message in conversation)
    step_index = len(speakers) - turn_count - 1  # the opening may hold example turns
    owners = []
    for message in conversation:
        step_index += message["role"] == "assistant"
        owners.append(speakers[step_index] if step_index >= 0 else None)
    return owners
