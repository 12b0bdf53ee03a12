"""Import the Python code that a harness file references. Traces never trigger an import."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from car_core.demo import require_capability
from car_core.errors import InputError
from car_core.file_access import is_user_file
from car_core.harness_file.legacy_version import compute_legacy_version, hash_directory
from car_core.models.code_files import set_entry_file, unload_if_changed
from car_core.trace import compute_hash, truncate_text
from car_core.trace.secrets import mask_text


class CodeLoader:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._loaded_files: set[Path] = set()
        self._latest_file: str | None = None

    def load(self, reference: str) -> Any:
        """Import `file.py:name` (relative to the harness file) or `package.module:name`."""
        require_capability("user code")
        module_reference, _, name = reference.rpartition(":")
        if not module_reference or not name.isidentifier():
            raise InputError(f"{reference!r} names no function. Write it like agent.py:policy.")
        try:
            module = (
                self._import_from_file(module_reference)
                if module_reference.endswith(".py")
                else self._import_by_name(module_reference)
            )
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"Importing {module_reference} raised {type(error).__name__}: "
                f"{truncate_text(mask_text(str(error)), 200)}. Fix that, or correct the name."
            ) from error
        if not hasattr(module, name):
            raise InputError(f"{module_reference} defines no {name}. Correct the name.")
        self._latest_file = module.__file__
        if module.__file__:
            self._loaded_files.add(Path(module.__file__))
        return getattr(module, name)

    def load_function(self, reference: str) -> Callable[..., Any]:
        """Import a callable.

        LangChain and OpenAI Agents SDK tools are unwrapped to their function.
        """
        target = self.load(reference)
        if hasattr(target, "args_schema"):
            target = getattr(target, "func", None) or getattr(target, "coroutine", None)
        elif not callable(target):
            target = getattr(target, "__wrapped__", None)
        if not callable(target):
            raise InputError(f"{reference} is not a function. Name one.")
        function: Callable[..., Any] = target
        self.assign_entry_file(function)
        return function

    def assign_entry_file(self, function: object) -> None:
        """Make `function` depend on the module that was loaded last."""
        if self._latest_file and is_user_file(self._latest_file):
            set_entry_file(function, self._latest_file)

    @property
    def version(self) -> str | None:
        """Identifies modules by path, and installed ones, which are not observed, by content."""
        identities = sorted(
            str(file) if is_user_file(str(file)) else hash_directory(file.parent)
            for file in self._loaded_files
        )
        return compute_hash(identities) if identities else None

    @property
    def legacy_version(self) -> str:
        return compute_legacy_version(file.parent for file in self._loaded_files)

    def _import_by_name(self, name: str) -> ModuleType:
        if (file := getattr(sys.modules.get(name), "__file__", None)) and is_user_file(file):
            unload_if_changed(file)
        return importlib.import_module(name)

    def _import_from_file(self, module_reference: str) -> ModuleType:
        path = (self._directory / module_reference).resolve()
        if not path.is_file():
            raise InputError(f"There is no file {path}. Give it relative to the harness file.")
        name = f"car_harness_{compute_hash(str(path))}"
        # A running dashboard picks up an edit, once per harness.
        if name in sys.modules and path not in self._loaded_files:
            unload_if_changed(str(path))
        if name not in sys.modules:
            if str(path.parent) not in sys.path:
                sys.path.append(str(path.parent))
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None and spec.loader is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                # Compile the source: cached bytecode misses an edit made within the same second.
                exec(compile(path.read_bytes(), path, "exec"), vars(sys.modules[name]))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
