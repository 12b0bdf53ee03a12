"""What stored work depends on besides its key: the user's files, MCP servers and model servers."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from car_core.errors import CarError
from car_core.file_access import AccessLog, FileHashes, hash_file, is_user_file, open_logs
from car_core.models.base import InfrastructureError, Model
from car_core.models.code_files import (
    SCRIPT_SUFFIXES,
    collect_import_logs,
    find_named_files,
    find_source_files,
    get_earlier_reads,
)
from car_core.models.endpoints import create_client, get_host
from car_core.runtime.revisions import (
    FIRST_REVISION,
    LISTED_MODEL,
    OLLAMA_HOST,
    REPORTED_MODEL,
    Inputs,
    edit_record,
)
from car_core.runtime.store import Store

_LISTING_TIMEOUT_SECONDS = 5


class Dependency:
    """One job's view of a dependency: its current revision, to which observed inputs are added."""

    log: AccessLog | None = None

    def __init__(self, store: Store, key: str, known_inputs: Inputs) -> None:
        self._store, self.key, self._known_inputs = store, key, known_inputs
        self._possible_outputs: FileHashes = {}
        """Inputs that count as outputs if they change before the job ends."""
        with edit_record(store, key) as record:
            self.revision = record.select_revision(known_inputs)

    async def check_server(self) -> None:
        """Update `revision` with what the server says about itself."""

    def save_inputs(self) -> None:
        """Record the inputs observed so far. Called before work that used them is stored."""

    def infer_inputs(self) -> None:
        """Guess the inputs of reused work that was stored with no record of them."""

    def close(self) -> None:
        outputs = [path for path, old in self._possible_outputs.items() if hash_file(path) != old]
        if outputs:
            with edit_record(self._store, self.key) as record:
                record.outputs = sorted({*record.outputs, *outputs})
                for path in outputs:
                    record.remove_input(path)


class CodeDependency(Dependency):
    """Python functions: their modules, and the files that they read at import time and later."""

    def __init__(self, store: Store, key: str, functions: Sequence[Callable[..., Any]]) -> None:
        self._log = AccessLog()
        self._source_files = {file for f in functions for file in find_source_files(f)}
        self._log.modules.update(self._source_files)
        self._earlier_reads = [reads for f in functions for reads in get_earlier_reads(f)]
        self._saved_state: object = None
        self._is_inferred = False
        super().__init__(store, key, self._collect_import_reads())
        self._initial_modules = set(self._log.modules)
        for path in {path for reads in self._earlier_reads for path in [*reads]}:
            self._log.record_read(path)
        if self._log.modules:
            self.log = self._log

    def start_recording(self) -> None:
        open_logs.append(self._log)

    def save_inputs(self) -> None:
        log = self._log
        state = dict(log.reads), len(log.writes), len(log.handles), len(log.modules)
        if not log.modules or state == self._saved_state:
            return
        self._saved_state, self._possible_outputs = state, log.handles
        with edit_record(self._store, self.key) as record:
            record.add_inputs(self.revision, log.handles | self._collect_import_reads())
            for path, content_hash in state[0].items():
                record.revisions.setdefault(self.revision, {})[path] = content_hash
            for path in [*log.writes]:
                record.remove_input(path)

    def infer_inputs(self) -> None:
        if self._is_inferred or self.revision != FIRST_REVISION:
            return
        self._is_inferred, modules = True, [*self._log.modules]
        with edit_record(self._store, self.key) as record:
            for directory in {Path(module).parent for module in modules}:
                paths = find_named_files(modules, directory, data_only=True) - self._log.writes
                record.add_inputs(self.revision, {path: hash_file(path) for path in paths})

    def close(self) -> None:
        with suppress(ValueError):  # it was not recording
            open_logs.remove(self._log)
        self.save_inputs()
        super().close()
        for log in collect_import_logs(self._source_files).values():
            if not self._source_files.isdisjoint(log.reads):  # a later job does not import again
                log.modules |= self._log.modules - self._initial_modules
        for reads in self._earlier_reads:
            reads.update(self._log.reads)
            for path in self._log.writes:
                reads.pop(path, None)

    def _collect_import_reads(self) -> Inputs:
        """Return the hashes that files had when this process imported the code."""
        logs = collect_import_logs([*self._log.modules])
        self._log.modules.update(logs)
        for log in logs.values():
            for path in self._log.writes:
                log.reads.pop(path, None)
        return {path: value for log in logs.values() for path, value in [*log.reads.items()]}


class CommandDependency(Dependency):
    """A program in another process: the files that its command line and its scripts name."""

    def __init__(self, store: Store, key: str, command: Sequence[str], cwd: str | None) -> None:
        directory = Path(cwd or ".").absolute()
        arguments = [str(directory / re.sub(r"^--[\w-]+=", "", argument)) for argument in command]
        files = {path for path in arguments if is_user_file(path) and hash_file(path)}
        scripts = [path for path in files if path.endswith(SCRIPT_SUFFIXES)]
        for root in {directory, *(Path(script).parent for script in scripts)}:
            files |= find_named_files(scripts, root, " ".join(command))
        hashes = {path: hash_file(path) for path in files}
        super().__init__(store, key, hashes)
        self._possible_outputs = {
            p: h for p, h in hashes.items() if not p.endswith(SCRIPT_SUFFIXES)
        }


class ModelDependency(Dependency):
    """A model on a server: its Ollama host, its digest, and the name in the server's replies."""

    def __init__(self, store: Store, key: str, model: Model) -> None:
        is_host_implicit = model.provider == "ollama" and not model.base_url
        super().__init__(store, key, {OLLAMA_HOST: get_host(model)} if is_host_implicit else {})
        self._model = model
        self._reported_names: set[str] = set()
        self.is_checked, self._check_lock = False, asyncio.Lock()

    async def check_server(self) -> None:
        if self.is_checked:
            return
        async with self._check_lock:
            if not self.is_checked and (identity := await self._fetch_identity()):
                with edit_record(self._store, self.key) as record:
                    if record.server.get(LISTED_MODEL, identity) != identity:
                        record.server.clear()
                    record.server[LISTED_MODEL] = identity
                    self.revision = record.select_revision(self._known_inputs)
            self.is_checked = True

    def record_reported_name(self, name: str) -> None:
        """Switch to another revision if the job's first reply names another model."""
        if name in self._reported_names:
            return
        self._reported_names.add(name)
        with edit_record(self._store, self.key) as record:
            if len(self._reported_names) > 1:  # a router: the name identifies nothing
                record.outputs = [REPORTED_MODEL]
                record.remove_input(REPORTED_MODEL)
            else:
                record.server[REPORTED_MODEL] = name
                self.revision = record.select_revision(self._known_inputs)

    async def _fetch_identity(self) -> str | None:
        """Return the model's digest, or the name of a server's only model. None if unknown."""
        if get_host(self._model) == "api.openai.com":  # it lists names only
            return None
        # The first real request reports a server that is down or answers something else.
        with suppress(
            CarError, InfrastructureError, TimeoutError, LookupError, TypeError, ValueError
        ):
            async with (
                asyncio.timeout(_LISTING_TIMEOUT_SECONDS),
                aclosing(create_client(self._model)) as client,
            ):
                digests = await client.describe_models()
            only_name = next(iter(digests)) if len(digests) == 1 else None
            return digests.get(self._model.name.removesuffix(":latest")) or only_name
        return None
