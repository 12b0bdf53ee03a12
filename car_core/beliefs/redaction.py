"""Redact gold answers, labels, volatile ids and secrets from a state before evaluation."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from car_core.importers.values import replace_lone_surrogates
from car_core.trace.secrets import is_secret_name, mask_text

REMOVED_MARKER = "[removed]"

_ANSWERS = r"(?:reference|gold|correct|expected)[_-]?answers?"
_GOLD = (
    rf"{_ANSWERS}|gold[_-]?candidate(?:[_-]?id)?|gold[_-]?label|answer[_-]?key|ground[_-]?truth"
    r"|final[_-]?score|label[_-]?(?:source|confidence)"
)
_OUTCOME = rf"{_GOLD}|success|label"
_VOLATILE = (
    r"(?:request|run|trace)[_-]?id|timestamp"
    r"|raw[_-]?(?:provider|llm|model)?[_-]?responses?|provider[_-]?responses?"
)
_DROPPED_KEY = re.compile(rf"{_OUTCOME}|{_VOLATILE}", re.IGNORECASE)
# "Success:" is ordinary prose and "correct answer:" may be the agent's own claim, so those two
# count as fields only when they are written as keys.
_FIELD = (
    rf"""(?:\\?["'](?:{_OUTCOME})\\?["']"""
    rf"|\b(?:{_GOLD}|(?:gold|reference|expected) answers?|answer key|ground truth))[ \t]{{0,8}}[:=]"
)
_FIELD_NAME = re.compile(_FIELD, re.IGNORECASE)
_FIELD_AND_VALUE = re.compile(
    rf"""{_FIELD}\s{{0,8}}+(?:"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'|true\b|false\b"""
    r"|[\[{][^\]}]*+[^\n]*+|[^\n]*+)",
    re.IGNORECASE,
)
_MAX_DEPTH = 100


def redact_value(value: Any, depth: int = 0) -> Any:
    """Return the JSON `value` with redacted fields removed at every depth, including from JSON
    embedded in strings.
    """
    if depth > _MAX_DEPTH:
        return REMOVED_MARKER
    if isinstance(value, str):
        return redact_text(value, depth)
    if isinstance(value, Mapping):
        retained_items = (
            (str(key), item) for key, item in value.items() if not _is_dropped_key(str(key))
        )
        return {mask_text(key): redact_value(item, depth + 1) for key, item in retained_items}
    if isinstance(value, list | tuple):
        return [redact_value(item, depth + 1) for item in value]
    return value


def redact_text(text: str, depth: int = 0) -> str:
    if text.lstrip()[:1] in ("{", "["):
        try:
            value = json.loads(replace_lone_surrogates(text))
            return json.dumps(redact_value(value, depth + 1), ensure_ascii=False)
        except ValueError, RecursionError:
            pass
    return _FIELD_AND_VALUE.sub(REMOVED_MARKER, mask_text(text))


def find_outcome_field(prompt: str) -> str | None:
    """Return the name of a gold or outcome field in `prompt`, or None. Checked before sending."""
    match = _FIELD_NAME.search(prompt)
    return match[0].strip("\\\"' \t:=") if match else None


@lru_cache(maxsize=4096)
def _is_dropped_key(key: str) -> bool:
    return bool(_DROPPED_KEY.fullmatch(key.strip().replace(" ", "_"))) or is_secret_name(key[-80:])
