"""The stored record of a dependency's revisions.

A dependency is code, an MCP server or a model. A revision is one state of its inputs: the files
that it used, or its server's identity. The revision's id salts the keys of the work done under it,
so changed inputs miss the cache, and restored ones find their work again.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from uuid import uuid4

from car_core.file_access import hash_file
from car_core.json_codec import from_json, to_json
from car_core.models.base import Model
from car_core.models.endpoints import get_host
from car_core.runtime.store import Store, translate_decode_errors

FIRST_REVISION = ""
"""It leaves keys unsalted, so it adopts work that was stored with no record of its inputs."""
OLLAMA_HOST, LISTED_MODEL, REPORTED_MODEL = "<ollama host>", "<listed model>", "<reported model>"

type Inputs = dict[str, str | None]
"""File hashes by path, and the values of the three names above."""

_lock = threading.RLock()


@dataclass
class RevisionRecord:
    revisions: dict[str, Inputs] = field(default_factory=dict)
    """By id, oldest first."""
    server: Inputs = field(default_factory=dict)
    """What the server said last. It applies while the server is unreachable."""
    outputs: list[str] = field(default_factory=list)
    """Files that changed while the code ran, so they are no inputs."""

    def find_revision(self, known_inputs: Mapping[str, str | None]) -> str | None:
        """Return the current revision's id, or None. `known_inputs` override the files on disk."""
        for revision, inputs in self.revisions.items():
            if not self._find_changes(inputs, known_inputs):
                return revision
        return None if self.revisions else FIRST_REVISION

    def select_revision(self, known_inputs: Mapping[str, str | None]) -> str:
        """Like `find_revision`, but add a revision if none is current."""
        if (revision := self.find_revision(known_inputs)) is None:
            changes: Inputs = {}
            for inputs in self.revisions.values():
                changes |= self._find_changes(inputs, known_inputs)
            self.revisions[revision := uuid4().hex[:12]] = changes
        self.add_inputs(revision, {**known_inputs, **self.server})
        return revision

    def add_inputs(self, revision: str, inputs: Mapping[str, str | None]) -> None:
        new_inputs = {name: value for name, value in inputs.items() if name not in self.outputs}
        if new_inputs:
            self.revisions[revision] = new_inputs | self.revisions.get(revision, {})

    def remove_input(self, name: str) -> None:
        for inputs in self.revisions.values():
            inputs.pop(name, None)

    def _find_changes(self, inputs: Inputs, known_inputs: Mapping[str, str | None]) -> Inputs:
        current_inputs: Inputs = {}
        for name, value in inputs.items():
            if name in known_inputs:
                current_inputs[name] = known_inputs[name]
            elif name == OLLAMA_HOST:
                current_inputs[name] = get_host(Model("ollama:any"))
            elif name in (LISTED_MODEL, REPORTED_MODEL):
                current_inputs[name] = self.server.get(name, value)
            else:
                current_inputs[name] = hash_file(name)
        return {name: value for name, value in current_inputs.items() if value != inputs[name]}


def build_record_key(dependency_key: str) -> str:
    return f"revisions/{dependency_key}"


def load_record(store: Store, key: str) -> RevisionRecord:
    with translate_decode_errors():
        return RevisionRecord(**from_json(store.get_setting(build_record_key(key)) or "{}"))


@contextmanager
def edit_record(store: Store, key: str) -> Iterator[RevisionRecord]:
    """Yield the record of the dependency `key`, and store it if the block changed it."""
    with _lock:
        record = load_record(store, key)
        original = to_json(record, sort=True)
        yield record
        if to_json(record, sort=True) != original:
            store.set_setting(build_record_key(key), to_json(record).decode())


def are_revisions_current(store: Store, revisions: Mapping[str, str]) -> bool:
    """Return True if each dependency, by key, is still at that revision. No server is contacted."""
    return all(
        load_record(store, key).find_revision({}) == revision for key, revision in revisions.items()
    )
