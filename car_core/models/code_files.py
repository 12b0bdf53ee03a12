"""Find the source files behind a user's function, and the data files that they use."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import resolve_name
from itertools import islice
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from weakref import WeakKeyDictionary

from car_core.file_access import AccessLog, FileHashes, hash_file, import_logs, is_user_file

SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".sh")
_MAX_SEARCHED_FILES = 5000
_MAX_SCRIPT_BYTES = 2_000_000
_SKIPPED_DIRECTORIES = ("node_modules", "__pycache__", "site-packages", "venv")
_LOG_SUFFIXES = (".log", ".jsonl", ".sqlite-wal", ".sqlite-shm")

_entry_files: WeakKeyDictionary[object, str] = WeakKeyDictionary()
_earlier_reads: dict[str, dict[str, FileHashes]] = {}
"""What functions read in earlier jobs, by source file and name. They may have cached it."""


def set_entry_file(function: object, file: str) -> None:
    """Make `function` depend on `file`, which created it, wherever its code is defined."""
    with suppress(TypeError):  # unhashable, or no weak reference is possible
        _entry_files[function] = file


def find_source_files(function: object, depth: int = 4) -> set[str]:
    """Return the user's files that define `function` and the functions that it wraps."""
    files: set[str] = set()
    wrapped: list[object] = []
    with suppress(TypeError, KeyError):
        files.add(_entry_files[function])
    if isinstance(function, FunctionType):
        files.update(_get_module_files([function.__globals__.get("__file__")]))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                wrapped.append(cell.cell_contents)
        if "__file__" not in function.__globals__:  # a notebook has no source to parse
            wrapped += map(function.__globals__.get, function.__code__.co_names)
    elif isinstance(function, MethodType):
        wrapped = [function.__func__, function.__self__]
    elif isinstance(function, partial):
        wrapped = [function.func, *function.args, *function.keywords.values()]
    else:
        cls = function if isinstance(function, type) else type(function)
        modules = [function, *(sys.modules.get(base.__module__) for base in cls.__mro__)]
        files.update(_get_module_files(map(_get_file, modules)))
        wrapped = [inspect.getattr_static(function, "__wrapped__", None)]
    for value in wrapped if depth else ():
        files |= find_source_files(value, depth - 1)
    return files


def collect_import_logs(source_files: Iterable[str]) -> dict[str, AccessLog]:
    """Return the import logs of `source_files` and of all the user modules that they import."""
    logs: dict[str, AccessLog] = {}
    pending_files = list(source_files)
    while pending_files:
        if (file := pending_files.pop()) in logs:
            continue
        log = logs[file] = import_logs.setdefault(file, AccessLog())
        if file not in log.reads and file not in _get_script_files():
            # It was imported before the audit hook was installed.
            for path in [file, *find_named_files([file], Path(file).parent, data_only=True)]:
                log.record_read(path)
        modules = map(sys.modules.get, _list_imported_names(file, hash_file(file)))
        pending_files += [*log.modules, *_get_module_files(map(_get_file, modules))]
    return logs


def get_earlier_reads(function: object) -> list[FileHashes]:
    """Return the mutable records of what `function` read in earlier jobs of this process."""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return [
        _earlier_reads.setdefault(file, {}).setdefault(name, {})
        for file in find_source_files(function)
    ]


def unload_if_changed(source_file: str) -> None:
    """Unload `source_file` and its imports if any file that they have used has changed."""
    logs = collect_import_logs([source_file])
    reads = [log.reads for log in logs.values()]
    reads += [hashes for file in logs for hashes in _earlier_reads.get(file, {}).values()]
    if all(hash_file(path) == old for hashes in reads for path, old in [*hashes.items()]):
        return
    for name, module in [*sys.modules.items()]:
        if (file := _get_file(module)) in logs and name != "__main__":
            del sys.modules[name]
            _earlier_reads.pop(file, None)
            with suppress(OSError):  # bytecode misses an edit made within the same second
                Path(getattr(module.__spec__, "cached", None) or "").unlink()


def find_named_files(
    scripts: Iterable[str], directory: Path, text: str = "", *, data_only: bool = False
) -> set[str]:
    """Return the files under `directory` that `text` or `scripts` name, directly or indirectly.

    This approximates the reads of code that the audit hook did not observe. A script is named by
    its stem, and another file by its name or by its quoted subdirectory.
    """
    candidates = set(islice(_iterate_files(directory), _MAX_SEARCHED_FILES))
    if data_only:
        candidates = {file for file in candidates if file.suffix not in SCRIPT_SUFFIXES}
    named_files: set[Path] = set()
    text += "".join(_read_script(Path(script)) for script in scripts)
    while text:
        words = set(re.findall(r"[\w-]+", text))
        quoted_names = set(re.findall(r"""["'/]([\w.-]+)(?=["'/])""", text))
        matches = {
            file
            for file in candidates - named_files
            if (
                (file.parent.name if file.stem in ("__init__", "index") else file.stem) in words
                if file.suffix in SCRIPT_SUFFIXES
                else (file.name in text if file.suffix else file.name in quoted_names)
                or (file.parent != directory and file.parent.name in quoted_names)
            )
        }
        named_files |= matches
        text = "".join(_read_script(file) for file in matches)
    return set(map(str, named_files))


def _iterate_files(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = sorted(
            name for name in subdirectories if name[0] != "." and name not in _SKIPPED_DIRECTORIES
        )
        yield from (parent / name for name in sorted(names) if not name.endswith(_LOG_SUFFIXES))


def _read_script(file: Path) -> str:
    with suppress(OSError):
        if file.suffix in SCRIPT_SUFFIXES and file.stat().st_size <= _MAX_SCRIPT_BYTES:
            return file.read_text(encoding="utf-8", errors="replace")
    return ""


def _get_script_files() -> list[str]:
    """Return the main script, which is no dependency: it also holds the calls that start jobs."""
    return _get_module_files([_get_file(sys.modules.get("__main__"))])


def _get_file(module: object) -> str | None:
    return vars(module).get("__file__") if isinstance(module, ModuleType) else None


def _get_module_files(files: Iterable[object]) -> list[str]:
    return [os.path.abspath(f) for f in files if isinstance(f, str) and is_user_file(f)]  # noqa: PTH100


@lru_cache(1024)
def _list_imported_names(file: str, _content_hash: str | None) -> frozenset[str]:
    """Return the names of the modules that `file` may import, with their parent packages."""
    modules = [*sys.modules.values()]
    package = next((m.__package__ for m in modules if _get_file(m) == file), None)
    names: list[str] = []
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with suppress(ImportError):
                    parent = resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{parent}.{alias.name}" for alias in node.names]
    return frozenset(
        name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)
    )
