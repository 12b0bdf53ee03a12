"""Patterns of credentials that are recognized by their format or syntax, without a field name.

Matching is linear in the text: a pattern starts only at a literal or at the start of a token, and
its repeats are bounded or possessive.
"""

import logging
import re
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

type Span = tuple[int, int]

TOKEN_START = r"(?:(?<![A-Za-z0-9_-])|(?<=\\[nrt]))"
"""Also matches after an escaped newline or tab, as in JSON that could not be parsed."""

_LONG_TOKEN = re.compile(r"[A-Za-z0-9_.:*-]{19}")
# Excluded detectors match identifiers or names, or backtrack quadratically (JWT, OpenAI, npm).
_LIBRARY_DETECTORS = (
    "DiscordBotTokenDetector",
    "GitHubTokenDetector",
    "GitLabTokenDetector",
    "MailchimpDetector",
    "PypiTokenDetector",
    "SendGridDetector",
    "SlackDetector",
    "SquareOAuthDetector",
    "StripeDetector",
    "TelegramBotTokenDetector",
    "TwilioKeyDetector",
)
_ADDITIONAL_TOKEN_FORMATS = r"""(?x:
    (?:sk|pk|rk)[-_](?=[A-Za-z_-]{0,64}+\d)[A-Za-z0-9_-]{16,}+
  | sk-(?:[A-Za-z0-9_-]{32,}+|[\w-]{1,24}+\*[\w*]++)  # providers echo a key partly starred
  | (?:gh[pousr]|hf|gsk|npm|whsec|r8|shp(?:at|ss|ca|pa)|do[opr]_v1|lin_api|ntn|sbp|pcsk)
    _[A-Za-z0-9]{20}\w*+
  | (?:github_pat_|glpat-|xox[abeprs]-|xapp-|xai-|pypi-|lsv2_|ya29\.|GOCSPX-|hv[sb]\.|dckr_pat_
      |pplx-|tvly-|nvapi-|sntry[su]_|gl(?:sa|c)_|PMAK-|ATATT|AGE-SECRET-KEY-)[A-Za-z0-9_-]{16,}+
  | (?:dapi|key-)[0-9a-f]{32}\b
  | (?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b
  | (?:AIza|AKCp)[A-Za-z0-9_-]{30,}+
  | eyJ[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]*+
  | LS0tLS1CRUdJTi[A-Za-z0-9+/=]{40,}+  # a PEM block in Base64
)"""

_ARGUMENT = r"""\\?["']?(?P<secret>(?<=")[^"\\\n]{1,256}+|(?<=')[^'\n]{1,256}+|[^\s"'\\]++)"""


def _build_option_pattern(command: str, option: str) -> str:
    return rf"{command}\b(?:(?!{command}\b)[^\n|;]|(?<=\\)\n){{0,200}}?[ \t]{option}{_ARGUMENT}"


_SYNTAX_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        # The END line is optional, because a log may be truncated inside the block.
        r"(?P<secret>-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----"
        r"(?:[A-Za-z0-9+/=\s\\:,]++|-(?!-))*+(?:-----END [A-Z ]{1,50}-----)?)",
        r"Private-Lines: \d{1,3}\s(?P<secret>(?:\s?[A-Za-z0-9+/=]{8,}+)++)",
        # A URL's password may contain an unescaped "@" or "/". Digits before "/" are a port.
        r"""://[^\s/:"'\[]{0,128}+:(?!\d{1,5}[/?#,])"""
        r"""(?P<secret>(?:[^\s"'@:]|:(?!//)){1,256}+(?:@[^\s"'@/?,]{0,64}+(?=@)){0,8}+)@""",
        r"://(?P<secret>[A-Za-z0-9_-]{24,256}+)@",
        r""":(?P<secret>[^\s"':@]{1,128}+)@(?:tcp|unix)\(""",
        r"""(?:sqlplus |jdbc:oracle:thin:)\w{1,64}+/(?P<secret>[^\s"'@]{1,128}+)""",
        r"/api/webhooks/\d{1,24}/(?P<secret>[\w-]{20,}+)",
        r"hooks\.slack\.com/\w{1,12}/(?P<secret>[\w/]{20,}+)",
        r"/bot(?P<secret>\d{8,10}:[\w-]{35})",
        r"(?m):(?:5432|6432):[\w*-]{1,64}+:[\w*-]{1,64}+:(?P<secret>\S{1,256}+)$",  # .pgpass
        r"(?P<secret>\$(?:2[aby]|[156y]|apr1|argon2id?)\$[\w./$=,+]{20,}+)",  # password hashes
        r"""(?:IDENTIFIED|identified) (?i:with \w{1,40} )?(?i:by) ["'](?P<secret>[^"'\n]{1,256})""",
        r"""(?:auth ?= ?|Auth|Credential|\.login)\(\\?["'][^"'\n]{1,128}+["'], ?\\?["']"""
        r"""(?P<secret>[^"'\\\n]{1,256}+)""",
        r"""[Cc]ookie\\?["']?: ?\\?["']?(?P<secret>[\w.-]{1,80}+=[^\n"'\\]*+)""",
        _build_option_pattern(
            "curl", r"""(?:-[uU]|--(?:proxy-)?user)[ =]?\\?["']?[^\s:]{0,80}+:"""
        ),
        _build_option_pattern("curl", r"(?:-b|--cookie) "),
        _build_option_pattern(r"(?:mysql|mariadb)(?:dump|admin)?", "-p"),
        _build_option_pattern(r"(?:sshpass|mongo(?:sh|dump)?|(?:docker|podman|az) login)", "-p ?"),
        r"""[Aa]uthorization\\?["']?: ?\\?["']?[A-Za-z][\w-]{1,24}+ """
        r"""(?P<secret>(?=[\w.+/-]{0,64}?[\d=])[\w.+/=-]{16,}+"""
        r"""|(?:\w{1,16}+="[^"\n]*+"(?:, ?)?)++)""",
        r"""(?:Pwd|PWD|Password)=\{(?P<secret>[^{}\n]{1,256}+)\}""",  # ODBC
        r"""[?&]code=(?P<secret>[\w.%/=-]{24,}+)""",  # OAuth codes and Azure function keys
        r"""echo (?:-n )?["']?(?P<secret>[^\s"'|$]{1,256}+)["']? ?\| ?"""
        r"""(?:(?:sudo )?chpasswd|sudo -S|[^\n|]{0,100}?--password-stdin)""",
        _build_option_pattern("smbclient", r"-U [^\s%]{1,64}+%"),
        _build_option_pattern("htpasswd", r"-\w{0,4}b\w{0,4} \S{1,200}+ \S{1,64}+ "),
        _build_option_pattern("redis-cli", "-a "),
        _build_option_pattern("sqlcmd", "-P ?"),
        _build_option_pattern(r"ldap(?:search|add|modify)", "-w "),
        _build_option_pattern("openssl", r"-pass(?:in|out)? pass:"),
    )
]


def find_credential_spans(text: str) -> Iterator[Span]:
    if _LONG_TOKEN.search(text):
        yield from (match.span() for match in _compile_token_pattern().finditer(text))
    for pattern in _SYNTAX_PATTERNS:
        yield from (match.span("secret") for match in pattern.finditer(text))


@cache
def _compile_token_pattern() -> re.Pattern[str]:
    """Use only the patterns of detect-secrets: its scanner can send a secret to its issuer."""
    show_warning = warnings.showwarning
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    if warnings.showwarning is not show_warning:
        logging.captureWarnings(False)  # the import enables this, which hides every warning
    classes: dict[str, type[Any]] = get_mapping_from_secret_type_to_class()
    detectors = {cls.__name__: cls for cls in classes.values()}
    patterns = [p.pattern for name in _LIBRARY_DETECTORS for p in detectors[name]().denylist]
    return re.compile(f"{TOKEN_START}(?:{'|'.join([_ADDITIONAL_TOKEN_FORMATS, *patterns])})")
