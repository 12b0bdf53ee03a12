"""Fingerprint a function's code and referenced values, to detect edits made in a notebook."""

import sys
import uuid
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from car_core.trace import compute_hash

_MAX_DEPTH = 8
_MAX_MEMBERS = 10_000


class _Setting(NamedTuple):
    text: str
    may_be_accumulator: bool = False
    """True for integers and sequences, which may be counters or logs instead of settings."""


_Settings = dict[str, _Setting]


class FingerprintTracker:
    """Computes one function's fingerprint, ignoring state that the function itself mutates."""

    def __init__(self) -> None:
        self._token = uuid.uuid4().hex
        self._snapshot: _Settings = {}
        self._accumulators: dict[str, _Setting | None] = {}
        """The values that changed during a job, by path, as they were before the job."""
        self.fingerprint = ""
        self.referents: list[object] = []
        """Weak references to the function's parts, or the parts that allow none."""

    def update_fingerprint(self, function: object) -> None:
        self._snapshot = self._read_settings(function)
        settings = self._snapshot | self._accumulators
        self.fingerprint = compute_hash(self._token, {k: v.text for k, v in settings.items() if v})

    def detect_accumulators(self, function: object) -> None:
        before, after = self._snapshot, self._read_settings(function)
        for path, setting in before.items() ^ after.items():
            if setting.may_be_accumulator:
                self._accumulators[path] = before.get(path)

    def _read_settings(self, function: object) -> _Settings:
        return dict(
            _SettingsReader(self._accumulators).read_settings(function, "", _MAX_DEPTH, frozenset())
        )


_trackers: dict[tuple[int, int], FingerprintTracker] = {}
_job_trackers: ContextVar[dict[FingerprintTracker, object] | None] = ContextVar(
    "functions in this job, by tracker", default=None
)


def get_function_key(function: object) -> tuple[int, int]:
    """Return an identity key, equal for the same method of the same object, hashable or not."""
    return id(getattr(function, "__self__", None)), id(getattr(function, "__func__", function))


def compute_function_fingerprint(function: object) -> str:
    """Return a fingerprint that is valid in this process only and constant during a job."""
    tracker, job_trackers = _get_tracker(function), _job_trackers.get()
    if job_trackers is None or tracker not in job_trackers:
        tracker.update_fingerprint(function)
    if job_trackers is not None:
        job_trackers[tracker] = function
    return tracker.fingerprint


def _get_tracker(function: object) -> FingerprintTracker:
    """Return the tracker of `function`, which is released with it, before its id can be reused."""
    key, new_tracker = get_function_key(function), FingerprintTracker()
    if (tracker := _trackers.setdefault(key, new_tracker)) is new_tracker:
        remove_tracker = partial(_trackers.pop, key)
        for part in (getattr(function, "__self__", None), getattr(function, "__func__", function)):
            try:
                tracker.referents.append(weakref.ref(part, remove_tracker))
            except TypeError:
                tracker.referents.append(part)
    return tracker


@contextmanager
def freeze_fingerprints() -> Iterator[None]:
    """Keep function fingerprints constant for the duration of a job.

    An integer or sequence that changes inside the block is treated as an accumulator: later changes
    to it do not affect the fingerprint.
    """
    trackers: dict[FingerprintTracker, object] = {}
    token = _job_trackers.set(trackers)
    try:
        yield
    finally:
        _job_trackers.reset(token)
        for tracker, function in trackers.items():
            tracker.detect_accumulators(function)


class _SettingsReader:
    def __init__(self, skipped_paths: Mapping[str, object]) -> None:
        self._skipped_paths = skipped_paths
        self._visited_ids: set[int] = set()

    def read_settings(
        self, value: object, path: str, depth: int, names: frozenset[str]
    ) -> Iterator[tuple[str, _Setting]]:
        """Yield (path, setting) for each value reachable from `value` within `depth` levels.

        `names` are the names that the enclosing function references. They select module attributes.
        """
        if path in self._skipped_paths:
            return
        if isinstance(value, str | bytes | float | bool):
            yield path, _Setting(ascii(value))
        elif isinstance(value, int):
            yield path, _Setting(hex(value), may_be_accumulator=True)
        elif depth and isinstance(value, list | tuple | set | frozenset):
            items = enumerate(islice(list(value), _MAX_MEMBERS))
            item_settings = [
                s for k, item in items for s in self.read_settings(item, f"{k}", depth - 1, names)
            ]
            yield (
                path,
                _Setting(compute_hash(len(value), [(k, s.text) for k, s in item_settings]), True),
            )
        elif depth and id(value) not in self._visited_ids:
            if isinstance(value, FunctionType | type):
                self._visited_ids.add(id(value))
            if isinstance(value, FunctionType):
                names = frozenset(_iterate_referenced_names(value.__code__))
            elif not (isinstance(value, dict | MethodType | partial) or _is_user_code(value)):
                depth = min(depth, 2)  # enough to reach a client's model and temperature
            for name, member in islice(list(_get_members(value, names).items()), _MAX_MEMBERS):
                yield from self.read_settings(member, f"{path}.{name!a}", depth - 1, names)


def _get_members(value: object, names: frozenset[str]) -> Mapping[Any, object]:
    if isinstance(value, dict):
        return value
    if isinstance(value, FunctionType):
        global_names = sorted(names & value.__globals__.keys()) if _is_user_code(value) else []
        members = {name: value.__globals__[name] for name in global_names}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the closure cell is empty
                members[name] = cell.cell_contents
        defaults = dict(enumerate(value.__defaults__ or ())) | (value.__kwdefaults__ or {})
        return {**members, "<defaults>": defaults, "<code>": str(hash(value.__code__))}
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, partial):
        return {**dict(enumerate([value.func, *value.args])), **value.keywords}
    if isinstance(value, ModuleType):
        return {k: v for k, v in vars(value).items() if k in names} if _is_user_code(value) else {}
    if isinstance(value, type):
        return {k: v for c in value.__mro__[::-1] if _is_user_code(c) for k, v in vars(c).items()}
    if type(value).__module__.partition(".")[0] in sys.stdlib_module_names:
        return {}
    return {**getattr(value, "__dict__", {}), "<class>": type(value)}


def _iterate_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_referenced_names(constant)


def _is_user_code(value: object) -> bool:
    """Return True if `value` is defined outside installed packages, the stdlib and car_core.

    Only such code is expected to change between two jobs.
    """
    if isinstance(value, FunctionType):
        module = value.__globals__
    elif isinstance(value, ModuleType):
        module = vars(value)
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
        module = getattr(sys.modules.get(name), "__dict__", {})
    package = str(module.get("__name__")).partition(".")[0]
    is_installed = "-packages" in str(module.get("__file__"))
    return not (is_installed or package in sys.stdlib_module_names or package == "car_core")
