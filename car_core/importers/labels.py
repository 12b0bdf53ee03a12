"""Extract user-defined fields and tags, which comparisons use to pair or group runs."""

import re

from car_core.importers.values import Json, as_dict, decode_embedded_json
from car_core.trace.model import LOGGED_METADATA_KEY
from car_core.trace.secrets import is_secret_name, mask_text

_MAX_LABEL_LENGTH = 200
_MAX_DEPTH = 3
_CREDENTIAL_NAME = re.compile(r"(?i)header|(?:^|[\W_])(?:key|auth)$")


def extract_user_labels(*fields: object, tags: object = None) -> Json:
    """Return `fields` and `tags` as trace metadata, nested under one key so that they cannot
    collide with the metadata keys that CAR interprets.
    """
    labels: Json = {}
    for raw_fields in (*map(decode_embedded_json, fields), {"tags": tags}):
        labels |= _filter_labels(as_dict(raw_fields), _MAX_DEPTH)
    return {LOGGED_METADATA_KEY: labels} if labels else {}


def _filter_labels(fields: Json, depth: int) -> Json:
    """Return the short values in `fields`, up to `depth` levels deep.

    API keys and headers, which gateways also log here, are omitted.
    """
    labels: Json = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            value = (depth > 1 and _filter_labels(value, depth - 1)) or None
        elif isinstance(value, list):
            value = value if value and all(map(_is_label, value)) else None
        elif not _is_label(value):
            continue
        if value is not None and not (is_secret_name(name[-80:]) or _CREDENTIAL_NAME.search(name)):
            labels[name] = value
    return labels


def _is_label(value: object) -> bool:
    if isinstance(value, str):
        return 0 < len(value) <= _MAX_LABEL_LENGTH and mask_text(value) == value
    return isinstance(value, int | float)
