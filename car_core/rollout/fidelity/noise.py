"""Compare a recorded tool result with live ones, ignoring what varies between identical runs."""

import ast
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, timedelta
from difflib import SequenceMatcher
from itertools import groupby

_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?(?:Z|[+-]\d\d:?\d\d)?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DATE = (
    r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[/.]\d\d?[/.]\d{4}"
    rf"|(?:[A-Z][a-z]{{2,8}},? )?(?:{_MONTH} +\d\d?|\d\d? {_MONTH}\b(?! +\d\d? ))(?:,? \d{{4}})?"
)
_TOKEN = re.compile(
    rf"(?P<date>{_DATE})(?:[T ]{_TIME}(?: [A-Z]{{3,4}})?(?: \d{{4}}\b)?)?"
    rf"|(?P<timing>{_TIME}|\d+\.\d+ ?(?:s|sec|seconds)\b|\d+(?:\.\d+)? ?[mµn]s\b)"
    r"|\w+(?:[.-]\w+)*|\S"
)
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y")
_SECONDS_PER_DAY = 86_400
_MAX_DIFFED_TOKENS = 2000
"""Bounds the time of difflib, which is quadratic."""
_NOISE_LENGTH_MARGIN = 40
"""How many more characters than twice its live length a noisy span may have in the recording."""
_SEPARATOR = "\0"


def normalize_result(text: str) -> str:
    """Return JSON, or Python's repr of it, in a canonical form, and other text unchanged."""
    if text.lstrip().startswith(("{", "[")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.dumps(parse(text), indent=1, sort_keys=True, ensure_ascii=False)
    return text


def matches_apart_from_noise(recorded_result: str, live_results: Sequence[str]) -> bool:
    """Return True if `recorded_result` differs from `live_results` only where they are noisy.

    Noise is what differs among `live_results`, and readings of the clock, which two plays in quick
    succession can share.
    """
    if recorded_result in live_results:
        return True
    matches, *other_plays = (list(_TOKEN.finditer(normalize_result(r))) for r in live_results)
    tokens = [match[0] for match in matches]
    noisy_indices = {index for index, match in enumerate(matches) if _is_clock_reading(match)}
    for other_matches in other_plays:
        noisy_indices |= _find_differences(tokens, [match[0] for match in other_matches])
    recorded_tokens = [match[0] for match in _TOKEN.finditer(normalize_result(recorded_result))]
    return _matches_template(_join_tokens(recorded_tokens), tokens, noisy_indices)


def _is_clock_reading(match: re.Match[str]) -> bool:
    """An older date is data, such as the day of an order."""
    if text := match["date"]:
        days = [date.today() + timedelta(offset) for offset in (-1, 0, 1)]
        numbers = re.findall(r"\d+", text)
        return any(
            text in map(day.strftime, _DATE_FORMATS)
            or (f"{day:%b}" in text and int(numbers[0]) == day.day)
            for day in days
        )
    if re.fullmatch(r"\d{10}(\d{3}|\.\d+)?", match[0]):  # Unix time
        return abs(int(match[0][:10]) - time.time()) < _SECONDS_PER_DAY
    return match["timing"] is not None


def _find_differences(tokens: list[str], other_tokens: list[str]) -> set[int]:
    """Return the indices of `tokens` that differ. `len(tokens)` stands for an added suffix."""
    if len(tokens) == len(other_tokens):
        return {index for index, token in enumerate(tokens) if token != other_tokens[index]}
    if max(len(tokens), len(other_tokens)) > _MAX_DIFFED_TOKENS:
        other_token_set = set(other_tokens)
        return {index for index, token in enumerate(tokens) if token not in other_token_set}
    opcodes = SequenceMatcher(None, tokens, other_tokens).get_opcodes()
    return {
        index
        for tag, start, end, _, _ in opcodes
        if tag != "equal"
        for index in range(start, max(end, start + 1))
    }


def _join_tokens(tokens: Sequence[str]) -> str:
    return "".join(f"{_SEPARATOR}{token}{_SEPARATOR}" for token in tokens)


def _matches_template(text: str, tokens: list[str], noisy_indices: set[int]) -> bool:
    """Return True if `text` has the stable `tokens` in order, with short gaps at the noisy ones."""
    position = max_gap = 0
    for is_noisy, group in groupby(range(len(tokens) + 1), noisy_indices.__contains__):
        indices = list(group)
        span = _join_tokens(tokens[indices[0] : indices[-1] + 1])
        if is_noisy:
            max_gap = 2 * len(span) + _NOISE_LENGTH_MARGIN
        elif indices[-1] == len(tokens):
            return text.endswith(span) and 0 <= len(text) - len(span) - position <= max_gap
        elif (start := text.find(span, position, position + max_gap + len(span))) < 0:
            return False
        else:
            position = start + len(span)
    return len(text) - position <= max_gap
