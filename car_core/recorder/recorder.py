"""Assemble a client's model calls into runs and write them to disk after every call."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from car_core.importers.conversations import Conversation, ConversationAssembler
from car_core.importers.model_calls import ModelCall
from car_core.recorder.exchanges import detect_provider, read_exchange
from car_core.recorder.frameworks import get_current_graph_node
from car_core.recorder.http_hooks import Listener, install_response_hook
from car_core.recorder.trace_file import TraceFile, get_trace_file
from car_core.trace.secrets import MASK

MAX_OPEN_RUNS = 1000
_MIN_API_KEY_LENGTH = 16
"""Shorter keys are not masked: local servers use placeholders such as "ollama", which also occur in
ordinary text.
"""


@dataclass(eq=False)
class RecordedRun:
    """Task and outcome fields of a recorded run.

    Set the outcome before the `record_run` block exits.
    """

    task_id: str | int | None = None
    trial: int | None = None
    name: str | None = None
    passed: bool | None = None
    label: str | None = None
    _logs: dict[TraceFile, _ConversationLog] = field(default_factory=dict, init=False, repr=False)

    def _get_trace_fields(self) -> dict[str, Any]:
        """Return the fields that are not None, coerced to the types of the trace format."""
        types = {"task_id": str, "trial": int, "name": str, "passed": bool, "label": str}
        values = {name: getattr(self, name) for name in types}
        return {name: types[name](value) for name, value in values.items() if value is not None}


_current_run: ContextVar[RecordedRun | None] = ContextVar("recorded_run", default=None)


def record[Client](client: Client, path: str | os.PathLike[str]) -> Client:
    """Append each conversation of the `openai`, `anthropic` or `ollama` `client` to the native
    trace file `path`.

    Returns `client`. Only bodies are recorded, so no API key or URL is written.
    """
    file = get_trace_file(Path(path).expanduser().resolve())
    file.validate_path()
    install_response_hook(client, partial(_create_listener, file))
    return client


@contextmanager
def record_run(
    task_id: str | int | None = None, *, trial: int | None = None, name: str | None = None
) -> Iterator[RecordedRun]:
    """Assign `task_id`, `trial`, `name` and an outcome to the runs recorded in the block."""
    run = RecordedRun(task_id, trial, name)
    token = _current_run.set(run)
    try:
        yield run
    finally:
        _current_run.reset(token)
        for file, log in list(run._logs.items()):
            with _lock_and_warn_on_error(file):
                for conversation in log.conversations:
                    log.write_conversation(conversation)


@dataclass
class _Recording:
    provider: str
    id: str = field(default_factory=lambda: uuid4().hex[:16])
    saved_bytes: int = 0


class _ConversationLog(ConversationAssembler):
    """The conversations that a later call may still continue."""

    def __init__(self, file: TraceFile, run: RecordedRun) -> None:
        super().__init__()
        self._file, self._run = file, run
        self._recordings: dict[Conversation, _Recording] = {}

    def record_call(self, call: ModelCall, provider: str) -> None:
        conversation = self.add_call(call)
        if len(conversation.calls) > 1:  # each request repeats the history; drop the older copy
            del conversation.calls[-2].inputs[1:]
        # Reinsert to maintain LRU order.
        recording = self._recordings.pop(conversation, None) or _Recording(provider)
        self._recordings[conversation] = recording
        if len(self._recordings) > MAX_OPEN_RUNS:
            self._discard_conversation(next(iter(self._recordings)))
        self.write_conversation(conversation)

    def write_conversation(self, conversation: Conversation) -> None:
        recording = self._recordings[conversation]
        metadata = {"provider": recording.provider}
        trace = conversation.to_trace(
            history_is_context=True, metadata=metadata, **self._run._get_trace_fields()
        )
        # Forked processes may continue one conversation differently.
        recording_id = f"{recording.id}-{os.getpid()}"
        recording.saved_bytes = self._file.write_revision(
            recording_id, trace, recording.saved_bytes
        )

    def _discard_conversation(self, conversation: Conversation) -> None:
        self.conversations.remove(conversation)
        del self._recordings[conversation]
        for lookup_key in set(conversation.lookup_keys):
            del self._by_lookup_key[lookup_key][conversation]
            if not self._by_lookup_key[lookup_key]:
                del self._by_lookup_key[lookup_key]


@cache
def _get_default_run() -> RecordedRun:
    return RecordedRun()


def _create_listener(file: TraceFile, response: Any) -> Listener | None:
    request = response.request
    provider = detect_provider(request.url.path)
    if provider is None or request.method != "POST" or not response.is_success:
        return None
    run = _current_run.get() or _get_default_run()
    agent, graph_run = get_current_graph_node()

    def record_response(reply: bytes) -> None:
        with _lock_and_warn_on_error(file):
            bodies = [request.content.decode(), reply.decode(errors="replace")]
            for header in ("authorization", "api-key", "x-api-key"):
                key = request.headers.get(header, "").rpartition(" ")[2]
                if len(key) >= _MIN_API_KEY_LENGTH:  # a tool may have echoed it
                    bodies = [body.replace(key, MASK) for body in bodies]
            call = read_exchange(provider, *bodies)
            call.agent, call.graph_run = agent, graph_run
            if call.outputs:
                run._logs.setdefault(file, _ConversationLog(file, run)).record_call(call, provider)

    return record_response


@contextmanager
def _lock_and_warn_on_error(file: TraceFile) -> Iterator[None]:
    """Hold `file.lock` and convert any exception to a warning, so that a recording error cannot
    crash the agent.
    """
    try:
        with file.lock:
            yield
    except Exception as error:
        warnings.warn(f"A model call was not recorded to {file.path}: {error!r}", stacklevel=3)
