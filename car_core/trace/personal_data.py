"""Find e-mail addresses, payment card numbers and US Social Security numbers in linear time."""

import re
from collections.abc import Iterator

from car_core.trace.credential_formats import Span

_EMAIL = re.compile(
    r"""(?:(?<![\w.+%\\-])|(?<=\\[nrt]))(?!git@)
        \w[\w.+-]{0,63}+(?:'[\w.+-]{1,63}+)?(?:@|%40)
        (?: [\w.-]{0,255}+(?=…)  # truncated in a title
          | (?!\dx\.)(?:[^\W_][\w-]{0,62}+\.){1,8}[^\W\d_]{2,24}+(?![\w(]) )""",
    re.VERBOSE,
)
_CARD_NUMBER = re.compile(
    r"""(?:(?<![^\W_])|(?<=\\[nrt]))(?<!\d\.)(?=[2-6])
        (?:\d{13,19}+|\d{4}([ .-])(?:\d{4}\1\d{4}\1\d{4}|\d{6}\1\d{4,5}))(?![^\W_]|\.\d)""",
    re.VERBOSE,
)
_ISSUER_AND_LENGTH = re.compile(
    r"4(?:\d{12}|\d{15}|\d{18})|(?:5\d|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}|(?:35|6\d)\d{14,17}"
)
_SOCIAL_SECURITY_NUMBER = re.compile(r"(?<![\w-])\d{3}-\d{2}-\d{4}(?![\w-])")


def find_personal_data(text: str) -> Iterator[tuple[Span, str, str]]:
    """Yield `(span, kind, normalized_value)`, where `kind` is "email", "card" or "ssn"."""
    if "@" in text or "%40" in text:
        for match in _EMAIL.finditer(text):
            yield match.span(), "email", match[0].lower().replace("%40", "@")
    for match in _CARD_NUMBER.finditer(text):
        digits = re.sub(r"\D", "", match[0])
        if _ISSUER_AND_LENGTH.fullmatch(digits) and _has_luhn_checksum(digits):
            yield match.span(), "card", digits
    for match in _SOCIAL_SECURITY_NUMBER.finditer(text):
        yield match.span(), "ssn", match[0]


def _has_luhn_checksum(digits: str) -> bool:
    doubled_sum = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (doubled_sum + sum(map(int, digits[::-2]))) % 10 == 0
