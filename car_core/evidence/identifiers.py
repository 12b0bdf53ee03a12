"""Distinguish record identifiers from values that an agent may compute or write itself."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+s?(?![a-z])|\d+|[^\W\x00-\x7f]+")
_ID_SUFFIXES = frozenset(
    ("id", "ids", "uuid", "guid", "ref", "refs", "sku", "skus", "iban", "sha", "arn", "isbn")
)
_CODE_SUFFIXES = frozenset(("number", "numbers", "no", "code", "reference", "account"))
_NON_RECORD_WORDS = frozenset(
    ("line", "page", "idempotency", "nonce", "correlation", "status", "exit", "reason", "version")
)
_FREE_FORM_WORDS = frozenset(
    {"name", "title", "path", "file", "filename", "branch", "password", "secret", "key", "tag"}
    | {"content", "text", "body", "message", "subject", "summary", "note", "comment", "command"}
    | {"string", "str", "label", "model", "format", "encoding", "color", "type", "value", "slug"}
    | {"algorithm", "codec", "charset", "size", "quarter", "cell", "range", "seat", "username"}
    | _NON_RECORD_WORDS
)
_CREATION_VERBS = frozenset(("create", "add", "insert", "register", "new", "write", "save", "put"))
_EMAIL_PATTERN = re.compile(r"[^@\s]+@[^@\s.]+\.[^@\s]+")
_CODE_PATTERN = re.compile(
    r"#?[A-Za-z][\w-]*\d{3}[\w-]*|#?[A-Z]{1,4}-?\d\d|(?=.*\d)(?=.*[A-Z].*[A-Z])[A-Z][A-Z\d]{5,}"
)
_PLACEHOLDERS = frozenset(("", "none", "null", "n/a", "all", "me", "self", "default", "primary"))


@lru_cache(maxsize=4096)
def split_name(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD_PATTERN.findall(name))


def is_identifier(key: str, value: object) -> bool:
    """Return True if `value` identifies a record, judging by `key`, then by its format."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        return False
    text, parts = str(value), split_name(key) or ("",)
    if len(text) > 200 or text.lower() in _PLACEHOLDERS or _NON_RECORD_WORDS.intersection(parts):
        return False
    if parts[-1] in _ID_SUFFIXES:
        return text.count(" ") < 3
    if " " in text or "\n" in text or parts[-1] in _FREE_FORM_WORDS:
        return False
    if parts[-1] in _CODE_SUFFIXES and len(parts) > 1 and len(text) > 3:
        return any(map(str.isdigit, text))
    return bool(_EMAIL_PATTERN.fullmatch(text) or _CODE_PATTERN.fullmatch(text))


def extract_record_ids(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return the top-level `arguments` that are record identifiers, as strings."""
    return {key: str(value) for key, value in arguments.items() if is_identifier(key, value)}


def is_new_record_id(tool: str, key: str) -> bool:
    """Return True if the argument `key` is the id of the record that `tool` creates.

    True for `create_pool(pool_id=...)`, False for `create_pool(owner_id=...)`.
    """
    parts, noun = split_name(tool), split_name(key)[:-1]
    created_noun = tuple(word for word in parts if word not in _CREATION_VERBS)
    if key.lower() in ("request_id", "client_request_id", "trace_id"):
        return created_noun[-1:] != ("request",) and bool(_CREATION_VERBS.intersection(parts))
    return (
        len(created_noun) < len(parts)
        and len(created_noun) <= max(1, len(noun))
        and noun in ((), created_noun)
    )
