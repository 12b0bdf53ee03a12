"""Which addresses in a trace may be passed on to a model server."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Any

_PRIVATE_DOMAINS = (".localhost", ".local", ".lan", ".internal", ".home.arpa")
_HTTPS_DOMAIN = re.compile(r"https://((?:[a-z0-9-]+\.)+[a-z][a-z0-9-]*)(?:[/?#]|\Z)", re.IGNORECASE)


def is_private_hostname(host: str) -> bool:
    """Return True if `host` is this machine or on a private network."""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_DOMAINS)


def has_unsafe_image(parts: Iterable[dict[str, Any]]) -> bool:
    """Return True if an image in `parts` is neither inline nor at a public HTTPS domain.

    A model server fetches image URLs, so a log must not point it at a file or a private address.
    """
    urls = (part["image_url"]["url"] for part in parts if part["type"] == "image_url")
    matches = (_HTTPS_DOMAIN.match(url) for url in urls if not url.startswith("data:"))
    return any(match is None or is_private_hostname(match[1].lower()) for match in matches)
