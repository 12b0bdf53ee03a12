"""Find and mask secrets: a sentence that merely mentions a password stays readable.

Time is linear in the text. Each pattern starts only at the edge of a word, and its repeats are
bounded or possessive. Exports use `redaction.Redactor`, which builds on this module.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

from car_core.trace.credential_formats import Span, find_credential_spans

MASK = "[secret]"

_SECRET_NAME = re.compile(
    r"api_?key|authorization|bearer|credential|passw(?:or)?d|pass_?(?:phrase|code)|secret(?!ar)"
    r"|(?:private|access|account|app|auth|encryption|license|master|signing|subscription)_?key(?!w)"
    r"|token(?!s(?:_|$)|i[sz]|_(?:count|usage|limit|type))"
    r"|(?:access|refresh|auth|api|session)_tokens$"
    r"|(?:^|_)(?:pwd|cookie|cv[vc]2?|ssn|otp|mnemonic|seed_phrase|security_code)$"
    r"|(?:db|pg|sql|redis|smtp|mail|ftp|ssh|admin|root|user|proxy|store|key|require)_?(?:pass|pw)$"
)
_PASSWORD_LIKE_NAME = re.compile(r"(?:^|_)(?:pass|pw|psk|pin)$")
_KEY_LIKE_NAME = re.compile(
    r"(?:keys?(?:_(?:base|data|\d+))?|sess(?:ion)?id"
    r"|(?:^|_)(?:auth|sig|signature|salt|pepper|session|sid|hmac|jwt|pat|creds?|cookies))$"
)
_IDENTIFIER_KEY_NAME = re.compile(
    r"(?:public|pub|cache|idempotency|partition|sort|foreign|object|s3|row|dedup)_?keys?$"
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]")
_SECRET_KEYWORD = re.compile(
    r"key|auth|bearer|cred|pass|secret|token|pw|cookie|cv[vc]|ssn|otp|mnemonic|phrase|security"
    r"|psk|pin|sig|salt|pepper|sess|sid|hmac|jwt|pat"
)

_BEARER = re.compile(r"(?i)\bbearer[ \t]{1,4}([A-Za-z0-9._~+/=-]{8,}+)")
_NAME_AND_SEPARATOR = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{1,80}+(?:[ ](?:key|Key|KEY)\b)?)
    (?P<separator>
        # A name and value pair in YAML, JSON or XML attributes.
        (?P<pair>\\?["']?,?(?:\s|\\n){0,40}+\\?["']?[Vv]alue\\?["']?[ ]?[:=][ ]?)
      | :[ ][|>][-+]?\r?\n[ ]{1,40}+  # a YAML block scalar
      | :[ ]?(?:str|string|String|SecretStr|bytes|&str)(?:[ ]\|[ ]None)?[ ]?=[ ]?  # an annotation
      | (?:\\?["']\]?|\*\*|`)?[ \t]{0,24}+(?:=>|:=|=(?!=)|:(?:\*\*(?=[ ]))?)[ \t]{0,24}+
      | (?P<element>>(?:<!\[CDATA\[)?(?=[^<>\n]{1,4096}+>?</))
      | (?P<argument>\\?["'],[ ]?(?=\\?["'])|\((?=\\?["'])|[ ]\|[ ])
      | [ ](?:is|was):?[ ]
      | [ \t]
    )(?:[bru](?=["'])|`)?""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""\\"(?P<escaped>(?:[^"\\\n]|\\(?!")){1,4096}+)
      | "(?P<double>(?:[^"\\\n]|\\.){1,4096}+)
      | '(?P<single>[^'\n]{1,4096}+)
      | (?:(?i:bearer|basic|token)[ ])?
        (?P<bare>(?![{\[<])(?:[^\s"'\\,;<>&]|[,;&](?=[^\s"'\\])(?![\w ]{1,40}+=)|<(?=\w{5}))++)""",
    re.VERBOSE,
)
_PLAIN_WORD = re.compile(r"[^\W\d_][^\W\d_A-Z]{0,15}(?:[-'][a-z]{1,15}){0,3}")
# A key-like word, up to 5 other words that name no other field, then a token with a digit.
_NEARBY_TOKEN = re.compile(
    r"""(?i:passw(?:or)?d|passphrase|(?<!\[)secret|api[_ -]?keys?|access[_ ]key|token)(?:%3D|\b)
        [\s"'\\:=\[{(<>/,]{0,24}+(?:(?!secret\])[A-Za-z]{1,12}+[\s"'<>/,]{1,8}+){0,5}+
        (?P<token>(?=[\w+/-]{0,64}?\d)[\w+/!#$^*-]{12,512}+={0,2})""",
    re.VERBOSE,
)
_ELEMENT_TEXT = re.compile(r"[^<\n]+?(?=(?:\]\]>)?<)")
_OPAQUE_VALUE = re.compile(r"""\\?["']?(?:base64:)?([\w+/.~%!@#$^*-]{4,}+={0,2})(?![(\[])""")
_WORDS_AND_NUMBERS = re.compile(r"(?:[A-Z]?[a-z]{3,}+|[A-Z]{2,}+|\d{1,8}+(?!\d)|[_./-])++")
_PLACEHOLDER_VALUES = frozenset(
    {"null", "none", "true", "false", "undefined", "required", "string", "str"}
)
_DIRECTIVE_NAMES = ("password", "requirepass", "cvv", "cvc")
"""Names whose value may follow after a space alone."""
_MIN_KEY_LENGTH = 12
_MIN_KEY_ENTROPY_BITS = 3.0


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a field of this name holds a secret. Counts such as `prompt_tokens` do not."""
    return bool(_SECRET_NAME.search(_normalize_name(name))) or name.endswith(("_PASS", "_PW"))


def is_probable_secret(name: str, value: str) -> bool:
    """Whether `value` is a secret, given an ambiguous `name` such as `key`, `sig` or `pass`."""
    normalized_name = _normalize_name(name)
    if _PASSWORD_LIKE_NAME.search(normalized_name):
        is_number = value.replace(".", "").isdigit()
        return (
            len(value) >= 4
            and " " not in value
            and (normalized_name.endswith("pin") if is_number else not _is_word(value.lower()))
        )
    return _is_ambiguous_name(name) and has_high_entropy(value)


def has_high_entropy(value: str) -> bool:
    """Whether `value` resembles a generated key, and not words, a path or a number."""
    if len(value) < _MIN_KEY_LENGTH or " " in value or _WORDS_AND_NUMBERS.fullmatch(value):
        return False
    frequencies = [count / len(value) for count in Counter(value).values()]
    has_mixed_classes = sum(any(map(f, value)) for f in (str.isdigit, str.islower, str.isupper)) > 1
    return (
        has_mixed_classes and -sum(p * math.log2(p) for p in frequencies) >= _MIN_KEY_ENTROPY_BITS
    )


def mask_text(text: str) -> str:
    """Replace each secret in `text` with MASK."""
    return replace_spans(text, ((*span, MASK) for span in find_secret_spans(text)))


def find_secret_spans(text: str) -> Iterator[Span]:
    """Yield the (start, end) of each secret in `text`. Spans are unordered and may overlap."""
    yield from find_credential_spans(text)
    if _SECRET_KEYWORD.search(text.lower()):
        yield from _find_named_values(text)
        for match in _NEARBY_TOKEN.finditer(text):
            if has_high_entropy(match["token"]):
                yield match.span("token")
        yield from (match.span(1) for match in _BEARER.finditer(text) if not _is_word(match[1]))


def replace_spans(text: str, replacements: Iterable[tuple[int, int, str]]) -> str:
    """Apply `(start, end, placeholder)` replacements. Overlapping ones merge into the first."""
    pieces, offset = [], 0
    for start, end, placeholder in sorted(replacements, key=lambda item: (item[0], -item[1])):
        if start >= offset:
            pieces += [text[offset:start], placeholder]
        offset = max(offset, end)
    return "".join([*pieces, text[offset:]])


@lru_cache(maxsize=4096)
def _normalize_name(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name).lower()


@lru_cache(maxsize=4096)
def _is_ambiguous_name(name: str) -> bool:
    name = _normalize_name(name)
    is_key_like = _KEY_LIKE_NAME.search(name) and not _IDENTIFIER_KEY_NAME.search(name)
    return bool(is_key_like or _PASSWORD_LIKE_NAME.search(name))


def _find_named_values(text: str) -> Iterator[Span]:
    offset = 0
    for name_match in _NAME_AND_SEPARATOR.finditer(text):
        name = name_match["name"]
        if name_match.start() < offset:
            continue
        if is_secret_name(name):
            span = _find_secret_value(name_match, text)
        elif _is_ambiguous_name(name):
            span = _find_opaque_value(name_match, text)
        else:
            continue
        if span:
            yield span
            offset = span[1]


def _is_weak_separator(name_match: re.Match[str]) -> bool:
    """Whether the separator also occurs in prose and lists, so that it implies no assignment."""
    is_space = name_match["separator"].isspace()
    return bool(name_match["argument"]) or (is_space and not name_match["name"].startswith("--"))


def _find_opaque_value(name_match: re.Match[str], text: str) -> Span | None:
    if not (value_match := _OPAQUE_VALUE.match(text, name_match.end())):
        return None
    name, value = name_match["name"], value_match[1].rstrip(".")
    if _is_weak_separator(name_match):
        is_secret = has_high_entropy(value) or (
            bool(name_match["argument"]) and "pass" in name.lower() and any(map(str.isdigit, value))
        )
    else:
        is_secret = is_probable_secret(name, value)
    return (value_match.start(1), value_match.start(1) + len(value)) if is_secret else None


def _find_secret_value(name_match: re.Match[str], text: str) -> Span | None:
    """Return the span of the secret value after `name_match`, or None.

    Ordinary words after "token:" or "the password is" are treated as prose.
    """
    name, separator = name_match["name"], name_match["separator"].strip()
    if name_match["element"]:
        element_text = _ELEMENT_TEXT.match(text, name_match.end())
        return element_text.span() if element_text else None
    is_password_directive = not separator and name.lower() in _DIRECTIVE_NAMES
    if _is_weak_separator(name_match) and not is_password_directive:
        return _find_opaque_value(name_match, text)
    if separator.startswith(("is", "was")) and name.lower().endswith("cookie"):
        return None  # such a sentence gives a cookie's settings
    if not (value_match := _VALUE.match(text, name_match.end())):
        return None
    group = value_match.lastgroup or "bare"
    value, start = value_match[group], value_match.start(group)
    if group != "bare":
        return (
            (start, start + len(value)) if separator or " " not in value or "--" in name else None
        )
    value = value.rstrip(".:?)]}`*")
    if not value or value.lower() in _PLACEHOLDER_VALUES:
        return None
    is_assigned = "=" in separator or separator[:1] in ("\\", '"', "'") or name.startswith("--")
    ends_line = (
        text[value_match.end() : value_match.end() + 1] in ("", "\n", "\r")
        and value == value_match[group]
    )
    is_setting = ":" in separator and ends_line and "authorization" not in name.lower()
    is_code = value.isdigit() and name.lower().startswith("cv")
    is_secret = is_assigned or is_setting or is_code or (len(value) >= 4 and not _is_word(value))
    return (start, start + len(value)) if is_secret else None


def _is_word(text: str) -> bool:
    return bool(_PLAIN_WORD.fullmatch(text.rstrip(".!")))
