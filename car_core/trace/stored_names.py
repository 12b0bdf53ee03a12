"""Helpers that keep Python identifiers out of stored hashes.

Stored rollouts are looked up by hash, so a changed hash makes users pay for them again. The names
passed to these helpers are part of the stored format; `tests/compatibility` pins the hashes.
"""

from collections.abc import Callable, Mapping
from dataclasses import make_dataclass
from functools import cache

_ATTRIBUTE = "_car_stored_name"


def set_stored_name[F](name: str) -> Callable[[F], F]:
    """Return a decorator that makes fingerprints use `name` instead of `__qualname__`."""

    def decorate_function(function: F) -> F:
        setattr(function, _ATTRIBUTE, name)
        return function

    return decorate_function


def get_stored_name(function: object) -> str | None:
    """Return the name that `set_stored_name` gave `function`, or None."""
    name = getattr(function, _ATTRIBUTE, None)
    return name if isinstance(name, str) else None


def create_hash_record(type_name: str, values: Mapping[str, object]) -> object:
    """Return a dataclass instance named `type_name` with the fields in `values`, in that order.

    Format version 1 hashed some dataclasses directly. A dict cannot reproduce those hashes: orjson
    sorts a dict's keys but keeps a dataclass's field order, and `repr` includes the class name.
    """
    return _create_record_type(type_name, tuple(values))(**values)


@cache
def _create_record_type(type_name: str, keys: tuple[str, ...]) -> type:
    return make_dataclass(type_name, keys)
