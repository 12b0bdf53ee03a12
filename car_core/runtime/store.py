"""The key-value store that caches model responses and rollouts, and response serialization."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from typing import Any, Protocol, cast

from car_core.errors import WorkspaceError
from car_core.json_codec import from_json, to_json
from car_core.models.base import ModelResponse
from car_core.trace import Usage


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def get_json(self, key: str) -> Any: ...

    def has(self, key: str) -> bool: ...

    def put(self, key: str, value: bytes, owner: str) -> None:
        """Store `value` for the run with id `owner`, and delete entries with the prefix `key/`."""

    def require_runs(self, run_ids: Iterable[str]) -> None:
        """Raise InputError if one of `run_ids` has been deleted."""

    def get_setting(self, key: str) -> str | None: ...

    def set_setting(self, key: str, value: str) -> None: ...

    def link_settings(self, keys: Iterable[str], owner: str) -> None:
        """Record that `owner` uses the settings `keys`. Each is deleted with its last owner."""


def decode_dataclass[T](cls: type[T], data: Mapping[str, Any]) -> T:
    """Build the dataclass `cls` from stored `data`, ignoring keys that are not its fields."""
    field_names = _get_field_names(cast(Any, cls))
    return cls(**{key: value for key, value in dict(data).items() if key in field_names})


@cache
def _get_field_names(cls: Any) -> frozenset[str]:
    return frozenset(field.name for field in fields(cls))


def encode_response(response: ModelResponse) -> bytes:
    return to_json(response)


@contextmanager
def translate_decode_errors() -> Iterator[None]:
    """Convert errors from decoding a stored value to WorkspaceError."""
    try:
        yield
    except ValueError, TypeError, LookupError:
        raise WorkspaceError(
            "A stored rollout of this run is damaged. Delete the run on the Runs page and load it "
            "again, or restore the workspace from a backup."
        ) from None


@translate_decode_errors()
def decode_response(encoded: bytes) -> ModelResponse:
    data = from_json(encoded)
    choices = data["top_logprobs"] and [tuple(choice) for choice in data["top_logprobs"]]
    return ModelResponse(
        data["message"],
        decode_dataclass(Usage, data["usage"]),
        data["ending"],
        choices,
        dropped_settings=tuple(data.get("dropped_settings", ())),
        drawn_at=data.get("drawn_at"),
    )
