"""Assemble separately logged model calls into conversations.

A call's input repeats all, part or none of the history. Each step comes from a call's output. The
input supplies the opening messages and the messages added since the previous call.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from car_core.importers.content import create_result_message
from car_core.importers.handoffs import continues_with_history, continues_without_history
from car_core.importers.messages import extend_turn
from car_core.importers.model_calls import ModelCall, aggregate_usage
from car_core.importers.request_log import InputMatcher, InputMatches, attach_requests, get_turn_key
from car_core.trace import Message, Trace
from car_core.trace.requests import split_system_message
from car_core.trace.steps import split_steps


@dataclass(eq=False)
class Turn:
    message: Message
    following_messages: list[Message] = field(default_factory=list)
    """The messages after this turn, taken from the next model call's input."""
    span_results: dict[int, Message] = field(default_factory=dict)
    """Tool results recorded by tool spans, keyed by the call's index in the turn."""
    call: ModelCall | None = None
    """The call that returned it, if that was logged."""
    input_matches: InputMatches | None = None

    def to_messages(self) -> list[Message]:
        turn_messages = [self.message, *self.following_messages]
        missing_results = []
        for call_index, call in enumerate(
            split_steps(turn_messages)[0].calls if self.span_results else ()
        ):
            result = self.span_results.get(call_index)
            if result and call.result_position is None:
                missing_results.append(result | {"tool_call_id": call.id, "name": call.name})
            elif result and call.result_position and result.get("is_error"):
                turn_messages[call.result_position]["is_error"] = True
        tool_messages = [
            message for message in self.following_messages if message["role"] == "tool"
        ]
        other_messages = [
            message for message in self.following_messages if message["role"] != "tool"
        ]
        return [self.message, *tool_messages, *missing_results, *other_messages]


@dataclass(eq=False)
class Conversation:
    scope: Hashable
    """Identifies the agent that made the calls, if the log records it."""
    opening: list[Message]
    calls: list[ModelCall] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lookup_keys: list[Hashable] = field(default_factory=list)
    """Keys under which a later call that continues this conversation can find it."""
    caller: Hashable = None
    """Identifies the tool call that started it, if the log records one."""
    _matcher: InputMatcher = field(default_factory=InputMatcher)

    def __post_init__(self) -> None:
        for message in split_system_message(self.opening)[1]:
            self._matcher.add_message(message)

    def append_call(
        self, call: ModelCall, new_inputs: list[Message], outputs: list[Message]
    ) -> None:
        """Append the `new_inputs` and `outputs` of `call`, and keep what its turn received."""
        self._append_messages(new_inputs)
        is_compared = self.calls and _has_whole_input(call, self.calls[-1])
        input_matches = self._matcher.match_inputs(call) if is_compared else None
        turn_count = len(self.turns)
        self._append_messages(outputs)
        if len(self.turns) > turn_count:
            self.turns[turn_count].call, self.turns[turn_count].input_matches = call, input_matches
        self.calls.append(call)

    def list_new_inputs(self, call: ModelCall) -> list[Message]:
        """Return the messages that follow the last turn in the input of `call`.

        A graph node's instruction to its model is part of that request only.
        """
        messages = call.inputs[_find_turn_indices(call.inputs)[-1] + 1 :]
        if call.graph_run and call.graph_run == self.calls[-1].graph_run:
            return [message for message in messages if message["role"] == "tool"]
        return messages

    def _append_messages(self, messages: list[Message]) -> None:
        for message in messages:
            self._matcher.add_message(message)
            if message["role"] == "assistant":
                self.turns.append(Turn(message))
            else:
                (self.turns[-1].following_messages if self.turns else self.opening).append(message)

    def to_trace(self, *, history_is_context: bool, **details: Any) -> Trace:
        """Build the trace.

        If `history_is_context` is True, turns that precede the first logged call are context, not
        steps.
        """
        notes = [note for call in self.calls for note in call.notes] + self.notes
        has_earlier_turns = bool(_find_turn_indices(self.opening))
        if has_earlier_turns and history_is_context:
            notes.append(
                "The log begins in mid-conversation. Earlier turns are context, not steps."
            )
        if self.calls[0].previous_response_id:
            notes.append("It continues a response stored by the provider, which the log lacks.")
        tools = {tool["function"]["name"]: tool for call in self.calls for tool in call.tools}
        usage = aggregate_usage(call.usage for call in self.calls)
        if has_earlier_turns and not history_is_context:
            usage.pop("first_prompt_tokens", None)
        trace = Trace(
            self.opening + [message for turn in self.turns for message in turn.to_messages()],
            opening=len(self.opening) if has_earlier_turns and history_is_context else 0,
            tools=list(tools.values()),
            model=next((call.model for call in self.calls if call.model), None),
            settings=self.calls[0].settings,
            notes=tuple(notes),
            **usage,
            **details,
        )
        turns = {id(turn.message): turn for turn in self.turns}
        requests: list[tuple[ModelCall, InputMatches | None]] = []
        for step in trace.steps:
            turn = turns.get(id(step.message), Turn(step.message))
            previous_call = requests[-1][0] if requests else self.calls[0]
            requests.append((turn.call or previous_call, turn.input_matches))
        return attach_requests(trace, requests)


class ConversationAssembler:
    def __init__(self) -> None:
        self.conversations: list[Conversation] = []
        self._by_lookup_key: dict[Hashable, dict[Conversation, None]] = defaultdict(dict)

    def add_call(
        self,
        call: ModelCall,
        scope: Hashable = None,
        *,
        caller: Hashable = None,
        tool_ran: bool = True,
    ) -> Conversation:
        """Add `call` to the conversation that it continues, or to a new one, and return that
        conversation.

        Calls must be added chronologically. `tool_ran` is True if a tool ran since the previous
        call.
        """
        conversation, new_messages = self._find_continued_conversation(call, scope)
        if conversation is None:
            conversation, new_messages = self._find_handoff(call, caller)
        outputs = call.outputs
        if conversation is None:
            conversation = Conversation(scope, list(call.inputs), caller=caller)
            self.conversations.append(conversation)
        elif (
            not (call.inputs or tool_ran)
            and conversation.calls[0].inputs
            and conversation.turns
            and outputs
        ):
            extend_turn(
                conversation.turns[-1].message, outputs[0]
            )  # one turn logged block by block
            outputs = outputs[1:]
        conversation.append_call(call, new_messages, outputs)
        conversation.scope = scope
        for lookup_key in conversation.lookup_keys:
            self._by_lookup_key[lookup_key].pop(conversation, None)
        conversation.lookup_keys = _compute_lookup_keys(conversation, scope)
        for lookup_key in conversation.lookup_keys:
            self._by_lookup_key[lookup_key][conversation] = None
        return conversation

    def _get_latest_conversation(self, lookup_key: Hashable) -> Conversation | None:
        return next(reversed(self._by_lookup_key.get(lookup_key, {})), None)

    def _find_handoff(
        self, call: ModelCall, caller: Hashable
    ) -> tuple[Conversation | None, list[Message]]:
        """Return the conversation that `call` takes over from another agent, or None, and the
        input messages that are new to it.
        """
        inputs, request = call.inputs, _get_first_user_text(call.inputs)
        if turn_indices := _find_turn_indices(inputs):
            turn_key = get_turn_key(inputs[turn_indices[-1]])
            conversation = self._get_latest_conversation(("echo", request, turn_key))
            if (
                conversation
                and conversation.caller == caller
                and continues_with_history(conversation.calls, conversation.turns[-1].message, call)
            ):
                return conversation, conversation.list_new_inputs(call)
        graph_key = "graph", call.graph_run
        for lookup_key in [graph_key] if call.graph_run else [("request", request), "latest"]:
            conversation = self._get_latest_conversation(lookup_key)
            if (
                conversation
                and conversation.caller == caller
                and continues_without_history(
                    conversation.calls,
                    conversation.turns[-1].message,
                    call,
                    _get_first_user_text(conversation.opening),
                )
            ):
                return conversation, []
        return None, []

    def _find_continued_conversation(
        self, call: ModelCall, scope: Hashable
    ) -> tuple[Conversation | None, list[Message]]:
        """Return the conversation that `call` continues, or None, and the input messages that are
        new to it.
        """
        inputs, turn_indices = call.inputs, _find_turn_indices(call.inputs)
        non_system_messages = [message for message in inputs if message["role"] != "system"]
        if call.previous_response_id and (
            conversation := self._get_latest_conversation(("response", call.previous_response_id))
        ):
            return conversation, non_system_messages
        if call.conversation_id and (
            conversation := self._get_latest_conversation(("conversation", call.conversation_id))
        ):
            return conversation, non_system_messages
        if not turn_indices:
            if non_system_messages and non_system_messages[0]["role"] != "tool":
                return None, []
            conversation = (
                self._get_latest_conversation(("result", non_system_messages[0]["tool_call_id"]))
                if non_system_messages
                else None
            )
            return conversation or self._get_latest_conversation(
                ("scope", scope)
            ), non_system_messages
        turn_key = get_turn_key(inputs[turn_indices[-1]])
        for lookup_key in (
            ("echo", _get_first_user_text(inputs), turn_key),
            ("window", scope, turn_key),
        ):
            if (conversation := self._get_latest_conversation(lookup_key)) and _is_same_agent(
                conversation, call, scope
            ):
                return conversation, inputs[turn_indices[-1] + 1 :]
        conversation = self._get_latest_conversation(
            ("opening", scope, call.system_prompt, _get_first_user_text(inputs))
        )
        known_turn_count = (
            len(_find_turn_indices(conversation.calls[-1].inputs))
            if conversation
            else len(turn_indices)
        )
        if conversation is None or known_turn_count >= len(turn_indices):
            return None, []
        # The framework rewrote the last turn, or made calls that it did not log.
        rewritten_turn, *new_messages = inputs[turn_indices[known_turn_count] :]
        while new_messages and new_messages[0]["role"] == "assistant":
            del new_messages[0]
        tool_calls = (
            conversation.turns[-1].message.get("tool_calls", ()) if conversation.turns else ()
        )
        if (
            tool_calls
            and "tool_calls" not in rewritten_turn
            and new_messages
            and new_messages[0]["role"] == "user"
        ):
            new_messages[0] = create_result_message(
                tool_calls[0]["id"], new_messages[0]["content"], None, failed=False
            )
        return conversation, new_messages


def _compute_lookup_keys(conversation: Conversation, scope: Hashable) -> list[Hashable]:
    call, request = conversation.calls[-1], _get_first_user_text(conversation.opening)
    lookup_keys: list[Hashable] = [("scope", scope), ("response", call.response_id)]
    lookup_keys.append(("opening", scope, call.system_prompt, request))
    lookup_keys.append(("conversation", call.conversation_id))
    if conversation.turns:
        lookup_keys += [("graph", call.graph_run), ("request", request), "latest"]
        last_message = conversation.turns[-1].message
        lookup_keys += [
            ("echo", request, get_turn_key(last_message)),
            ("window", scope, get_turn_key(last_message)),
        ]
        lookup_keys += [
            ("result", tool_call["id"]) for tool_call in last_message.get("tool_calls", ())
        ]
    return lookup_keys


def _has_whole_input(call: ModelCall, previous_call: ModelCall) -> bool:
    """Whether the input of `call` is all that the model received, and not only the new part."""
    if call.previous_response_id or call.conversation_id or not call.inputs:
        return False
    if call.is_complete:
        return True
    _, conversation = split_system_message(call.inputs)
    has_lost_prompt = previous_call.system_prompt is not None and call.system_prompt is None
    if has_lost_prompt or not conversation or conversation[0]["role"] == "tool":
        return False
    return call.system_prompt is not None or conversation[0]["role"] == "user"


def _is_same_agent(conversation: Conversation, call: ModelCall, scope: Hashable) -> bool:
    """Return True if `call` comes from the agent of `conversation`.

    After a handoff, another agent receives the same history with a different system prompt and
    tools.
    """
    previous_call = conversation.calls[-1]
    return previous_call.system_prompt == call.system_prompt or (
        conversation.scope == scope and previous_call.tools == call.tools
    )


def _find_turn_indices(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _get_first_user_text(messages: list[Message]) -> str:
    return next((message["content"] for message in messages if message["role"] == "user"), "")
