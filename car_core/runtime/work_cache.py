"""One job's access to stored work, under the current revisions of its dependencies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from time import time
from typing import Any

from car_core.file_access import AccessLog
from car_core.models.base import Model, ModelResponse
from car_core.models.identity import AnyModel, compute_fingerprint
from car_core.runtime.dependencies import CodeDependency, Dependency, ModelDependency
from car_core.runtime.revisions import build_record_key
from car_core.runtime.store import Store, encode_response
from car_core.trace import compute_hash

_SCOPE_SEPARATOR = "|"

current_cache: ContextVar[WorkCache | None] = ContextVar("the job's cache", default=None)


class WorkCache:
    """Salts each key with the revisions of the dependencies that `create_scope` bound it to."""

    def __init__(self, store: Store, redraw: bool = False) -> None:
        """With `redraw`, only work stored through this object is found."""
        self.store, self.redraw = store, redraw
        self.has_reused_outdated_work = False
        """A server reported another model after stored work had been reused."""
        self._dependencies: dict[str, Dependency] = {}
        self._scopes: dict[str, Sequence[Dependency]] = {}
        self._model_scopes: dict[int, tuple[AnyModel, Dependency]] = {}
        self._written_keys: set[str] = set()
        self._linked_owners: dict[str, int] = {}
        """The number of dependencies when each owner was last linked to their records."""
        self._has_reused_work = self._is_recording = False

    def get(self, key: str) -> bytes | None:
        return self._read(self.store.get, key)

    def has(self, key: str) -> bool:
        return bool(self._read(self.store.has, key))

    def get_json(self, key: str) -> Any:
        return self._read(self.store.get_json, key)

    def require_run(self, run_id: str) -> None:
        self.store.require_runs([run_id])

    def put(self, key: str, value: bytes, owner: str) -> None:
        dependencies, stored_key = self._resolve_key(key)
        for dependency in dependencies:
            dependency.save_inputs()
        if self._linked_owners.get(owner) != len(self._dependencies):
            self.store.link_settings(map(build_record_key, self._dependencies), owner)
            self._linked_owners[owner] = len(self._dependencies)
        self.store.put(stored_key, value, owner)
        if self.redraw:
            self._written_keys.add(stored_key)

    def put_response(self, key: str, response: ModelResponse, owner: str) -> None:
        """Set `response.drawn_at` to the current time, and store `response`."""
        response.drawn_at = time()
        self.put(key, encode_response(response), owner)

    def create_scope(self, dependencies: Sequence[Dependency]) -> str:
        """Return the prefix that binds a key to `dependencies`."""
        scope = "+".join(dependency.key for dependency in dependencies)
        self._scopes[scope] = dependencies
        return scope + _SCOPE_SEPARATOR

    async def bind_key(self, key: str, model: AnyModel) -> tuple[str, AccessLog | None]:
        """Bind the key of a reply to `model`, and return it with the log for the model's reads.

        A key that is bound already is returned as it is, with no log.
        """
        if _SCOPE_SEPARATOR in key:
            return key, None
        await (dependency := self.track_model(model)).check_server()
        return self.create_scope([dependency]) + key, dependency.log

    def track(self, key: str, create: Callable[..., Dependency], *arguments: Any) -> Dependency:
        """Return the dependency `key`. On first use, call `create(store, key, *arguments)`."""
        if key not in self._dependencies:
            dependency = self._dependencies[key] = create(self.store, key, *arguments)
            if self._is_recording and isinstance(dependency, CodeDependency):
                dependency.start_recording()
        return self._dependencies[key]

    def track_model(self, model: AnyModel) -> Dependency:
        if id(model) not in self._model_scopes:
            if isinstance(model, Model):
                # Sampling settings do not change which model the server has.
                key = compute_fingerprint(Model(model.model, model.base_url))
                dependency = self.track(key, ModelDependency, model)
            else:
                key = compute_hash(compute_fingerprint(model))
                dependency = self.track(key, CodeDependency, [model])
            self._model_scopes[id(model)] = model, dependency
        return self._model_scopes[id(model)][1]

    def record_reported_name(self, model: AnyModel, name: str) -> None:
        if isinstance(dependency := self.track_model(model), ModelDependency):
            previous_revision = dependency.revision
            dependency.record_reported_name(name)
            if dependency.revision != previous_revision and self._has_reused_work:
                self.has_reused_outdated_work = True

    def save_revisions(self) -> dict[str, str]:
        """Record the inputs of all dependencies used so far, and return their revisions by key."""
        for dependency in self._dependencies.values():
            dependency.save_inputs()
        return {key: dependency.revision for key, dependency in self._dependencies.items()}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the `current_cache`, whose revisions are stored beside results."""
        token = current_cache.set(self)
        try:
            yield
        finally:
            current_cache.reset(token)

    @contextmanager
    def record_job(self) -> Iterator[None]:
        """Observe the dependencies while a job runs."""
        self._is_recording = True
        try:
            with self.activate():
                yield
        finally:
            self._is_recording = False
            for dependency in self._dependencies.values():
                dependency.close()

    def _read[T](self, read: Callable[[str], T], key: str) -> T | None:
        stored_key = self._resolve_key(key)[1]
        if self.redraw and stored_key not in self._written_keys:
            return None
        value = read(stored_key)
        self._has_reused_work = self._has_reused_work or bool(value)
        return value

    def _resolve_key(self, key: str) -> tuple[Sequence[Dependency], str]:
        scope, _, stored_key = key.rpartition(_SCOPE_SEPARATOR)
        dependencies = self._scopes.get(scope, ())
        return dependencies, join_revisions(dependencies) + stored_key


def join_revisions(dependencies: Sequence[Dependency]) -> str:
    """Return the salt of `dependencies`, which is empty while all are at their first revision."""
    return "".join(dependency.revision for dependency in dependencies)
