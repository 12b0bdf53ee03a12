"""Classify a tool as a read, a write or neutral, from its MCP annotations or else its name.

A write taken for a read gives wrong results, so an ambiguous name is never a read.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal

ToolKind = Literal["read", "write", "neutral", "unknown"]
"""Replay treats an unknown tool as a write."""


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WRITE_VERBS = _split_words(
    "accept acknowledge activate add adjust allocate append apply approve assign attach authorize"
    " ban buy cancel clean cleanup clear clone close complete configure confirm create deactivate"
    " decline decrement delete deny deploy deregister destroy detach disable discard dismiss drop"
    " edit empty enable enqueue dequeue enroll erase escalate evict expire flush follow forward"
    " freeze generate increment insert install invalidate join kill launch lock mark migrate modify"
    " move mute notify overwrite pause pay pop prepend provision "
    "prune publish purge push put reboot"
    " redeem register reindex reject remove rename renew replace reserve reset resize resolve"
    " restart restore resume revert revoke rollback rotate save sell send set ship shutdown stop"
    " submit subscribe suspend sync terminate toggle truncate "
    "update upgrade downgrade upload upsert"
    " void wipe withdraw write"
)
_WRITE_VERBS_OR_NOUNS = _split_words(
    "archive block book build change charge checkin checkout "
    "commit copy deposit exchange flag grant"
    " import invite issue make merge order patch pin place post "
    "purchase refund release reply return"
    " schedule share start tag transfer"
)
"""These are nouns only as the object of a read verb, as in `get_refund_policy`."""
_READ_VERBS = _split_words(
    "get find look lookup fetch retrieve describe inspect grep glob ls browse compare calculate"
)
_READ_VERBS_OR_NOUNS = _split_words("list search read view show check count preview cat")
"""These can also name the object of a write, as in `list_archive` or `shuffle_list`."""
_NEUTRAL_WORDS = _split_words("think thought reflect calculate calculator noop wait sleep")
_NEUTRAL_NAMES = frozenset({"TodoWrite"})
"""Claude Code's planning notes, which change nothing outside the conversation."""
_CONJUNCTIONS = _split_words("and or then")
_WRITE_PHRASES = frozenset({("check", "in"), ("check", "out"), ("check", "off"), ("as", "read")})

_MCP_PREFIX = re.compile(r"^mcp__.+?__")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def classify_tool(name: str, annotations: Mapping[str, Any] | None = None) -> ToolKind:
    """Return the kind that the MCP `annotations` declare, or else the guess from `name`."""
    annotations, guessed_kind = annotations or {}, guess_kind(name)
    if annotations.get("readOnlyHint") is True:
        return "neutral" if guessed_kind == "neutral" else "read"
    if annotations.get("readOnlyHint") is False or annotations.get("destructiveHint") is True:
        return "write"
    return guessed_kind


@lru_cache(maxsize=4096)
def guess_kind(name: str) -> ToolKind:
    words = [word.lower() for word in _WORD.findall(_MCP_PREFIX.sub("", name))]
    if name in _NEUTRAL_NAMES or (words and _NEUTRAL_WORDS.issuperset(words)):
        return "neutral"
    if any(map(_is_write_verb, words)) or not _WRITE_PHRASES.isdisjoint(pairwise(words)):
        return "write"
    kinds = set(map(_classify_clause, _split_clauses(words)))
    if "write" in kinds:
        return "write"
    return "read" if kinds == {"read"} else "unknown"


def _is_write_verb(word: str) -> bool:
    """Also match derived verbs, such as `unsubscribe` and `reschedule`."""
    stem = word[2:] if word.startswith(("un", "re")) else ""
    return word in _WRITE_VERBS or stem in _WRITE_VERBS or stem in _WRITE_VERBS_OR_NOUNS


def _split_clauses(words: Sequence[str]) -> list[list[str]]:
    """Split `words` at conjunctions, except within a list of keys, as in `by_name_and_zip`."""
    clauses: list[list[str]] = [[]]
    for word, next_word in pairwise([*words, ""]):
        joins_keys = "by" in clauses[-1] and next_word not in _WRITE_VERBS_OR_NOUNS
        if word in _CONJUNCTIONS and (word == "then" or not joins_keys):
            clauses.append([])
        else:
            clauses[-1].append(word)
    return clauses


def _classify_clause(words: Sequence[str]) -> ToolKind:
    """Classify `words` by their first verb. They contain none of `_WRITE_VERBS`."""
    for index, word in enumerate(words):
        if word in _WRITE_VERBS_OR_NOUNS:
            return "write"
        if word in _READ_VERBS:
            return "read"
        if word in _READ_VERBS_OR_NOUNS:
            if words[-1] in _WRITE_VERBS_OR_NOUNS:
                return "write"
            # The preceding word is a namespace in `helm_list_releases`, but may be a verb.
            has_plural_object = index + 1 < len(words) and words[-1].endswith("s")
            if index == 0 or has_plural_object or words[index:] == ["search"]:
                return "read"
    return "unknown"
