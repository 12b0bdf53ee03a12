"""Format tool calls, values, lists and counts for result sentences."""

import re
from collections.abc import Iterable

from car_core.evidence.identifiers import extract_record_ids, split_name
from car_core.evidence.ledger import Call
from car_core.text import inflect
from car_core.trace import as_text, guess_kind, truncate_text

# If a name contains two verbs, as in `refund_issue`, the higher rank is more likely the noun.
_NOUN_RANK = {"issue": 1} | dict.fromkeys(
    ("refund", "charge", "return", "transfer", "exchange", "schedule", "post", "reply", "book"), 2
)
_NOUN_RANK |= dict.fromkeys(("order", "block", "build", "deposit", "flag", "share", "tag"), 3)
_EXTRA_WRITE_VERBS = (
    "execute",
    "shift",
    "attach",
    "rotate",
    "release",
    "start",
    "restore",
    "record",
)
_NOUN_RANK |= {"deploy": 1, "record": 2, "release": 1}
_IRREGULAR_PAST_TENSE = {
    "send": "sent",
    "write": "wrote",
    "pay": "paid",
    "make": "made",
    "buy": "bought",
    "sell": "sold",
    "build": "built",
    "freeze": "froze",
    "withdraw": "withdrew",
    "overwrite": "overwrote",
    "shutdown": "shut down",
    "cancel": "cancelled",
}
_IRREGULAR_PAST_TENSE |= {verb: verb for verb in ("set", "put", "reset")}
_IRREGULAR_PAST_TENSE |= {
    v: f"{v}{v[-1]}ed"
    for v in (
        "submit",
        "commit",
        "drop",
        "ship",
        "transfer",
        "stop",
        "ban",
        "flag",
        "pin",
        "pop",
        "tag",
    )
}


def describe_tool_call(call: Call, *, succeeded: bool = True) -> str:
    """Describe `call`, as in "Refunded charge C2", or "Tried to ..." if not `succeeded`."""
    parts = split_name(call.tool.rpartition("__")[2])
    key, value = next(iter(extract_record_ids(call.arguments).items()), ("", ""))
    candidate_verbs = [
        w for w in parts[:1] + parts[-1:] if guess_kind(w) == "write" or w in _EXTRA_WRITE_VERBS
    ]
    if candidate_verbs and not {"and", "or", "then"}.intersection(parts):
        verb = min(candidate_verbs, key=lambda word: _NOUN_RANK.get(word, 0))
        object_words = list(parts)
        object_words.remove(verb)
        is_direct_object = not object_words or object_words[-1] in split_name(key)
    else:
        verb, object_words, is_direct_object = "call", [call.tool], False
    target = [format_value(value)] if is_direct_object else ["for", format_value(value)]
    verb_phrase = _to_past_tense(verb).capitalize() if succeeded else f"Tried to {verb}"
    return " ".join([verb_phrase, *object_words, *(target if key else [])])


def format_value(value: object) -> str:
    return truncate_text(as_text(value), 60)


def format_list(values: Iterable[object]) -> str:
    """Join distinct `values` as "A and B", or "A, B, C and 4 more"."""
    items = list(dict.fromkeys(truncate_text(as_text(value), 110) for value in values))
    if len(items) > 4:
        items[3:] = [f"{len(items) - 3} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def describe_other_reads(other_reads: Iterable[object]) -> str:
    names = set(other_reads := list(map(str, other_reads)))
    return f"only {format_list(other_reads)} {inflect(len(names), 'was', 'were')} read"


def _to_past_tense(verb: str) -> str:
    return (
        _IRREGULAR_PAST_TENSE.get(verb)
        or re.sub(r"(?<=[^aeiou])y$", "i", verb).removesuffix("e") + "ed"
    )
