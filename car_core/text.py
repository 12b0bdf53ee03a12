"""English inflection for messages."""

from datetime import datetime


def inflect(count: int, singular: str, plural: str | None = None) -> str:
    """Return `singular` if `count` is 1, else `plural`, which defaults to `singular` + "s"."""
    return singular if count == 1 else plural or f"{singular}s"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` and the inflected noun, as in "1 run" or "1,200 runs"."""
    return f"{count:,} {inflect(count, singular, plural)}"


def format_draw_time(drawn_at: float | None) -> str:
    """Label the Unix time `drawn_at` in the local time zone. Return "" for None."""
    if drawn_at is None:
        return ""
    return f"drawn {datetime.fromtimestamp(drawn_at).astimezone():%Y-%m-%d %H:%M %Z}"
