"""Parse the answer and the confidence from a reply. Return None rather than guess.

Each parser tries its patterns from most to least explicit, and uses the last match of the first
pattern that matches. Quantifiers are bounded, so matching takes linear time.
"""

import re
from collections.abc import Iterable, Sequence

from car_core.trace import truncate_text


def _compile_pattern(source: str) -> re.Pattern[str]:
    return re.compile(source, re.IGNORECASE | re.MULTILINE)


_THOUGHT_END = _compile_pattern(r"</(?:think|thinking|thought|reasoning)>|\[/think\]")
_THOUGHT_START = _compile_pattern(r"<(?:think|thinking|thought|reasoning)>|\[think\]")
_NORMALIZATION_RULES = [
    (_compile_pattern(source), replacement)
    for source, replacement in (
        (r"[^\S\n]+", " "),
        (r'<message from="your opponent">[^<]*</message>', ""),
        (r"^ ?>.*", ""),  # a block quote holds the opponent's words
        (r"(?<=[{,]) ?(?=[\"']\w{1,24}[\"'] ?:)", "\n"),  # one JSON field per line
        (r"</\w{1,20}>|<br ?/?>", "\n"),
        (r"<(\w{0,12}(?:answer|confidence|step|agent|reason)\w{0,8})>", r"\n\1: "),
        (r"\\(?:boxed|fbox) ?\{(?!\\?\w{0,6}\{?(?:\d*\.\d|confidence))", "\nboxed: "),
        (r"\\(?:text|math)\w{0,4}|\\boxed|\\[()\[\],; ]|\\(?=%)|[*`$#\"“”{}✅❌]", ""),
        (r"(?<=[a-z])_(?=[a-z])|_{1,3}|\|", " "),
        (r"：", ":"),
        (r"’", "'"),
        (r" +", " "),
        (r" ?\n\s*", "\n"),
    )
]

_LINE_START = r"^\W{0,4}(?:(?:step )?\d{1,2}[.):] )?"
_COPULA = (
    r"(?: ?\([^()\n]{0,24}\))?'?"
    r"(?: to (?:the|this|your|that) (?:\w+ )?question(?: [^\n?]{0,240}\?)?)?"
    r"(?:,? (?:is|remains|stays|stands|becomes|(?:must|should|would|will|has to) be|of|as|to)\b)?"
    r"(?:,? (?:therefore|still|now|indeed|thus|clearly|then|also|again|actually|definitely"
    r"|(?:most )?likely|probably|simply|a)\b,?){0,2}(?:[\s:=>→—–'(\[]|-(?!\d)){0,6}"
)
_NO_ALTERNATIVE = r"(?!'?,? ?(?:/|or\b|and) ?'?(?:yes|no)\b)"
_NOT_A_DETERMINER = (
    r"(?= ?(?:$|[^\w\s-]|-\s|\d)| (?:because|since|as|with|and|but|so|for|given|based|at|after"
    r"|due|in|on|i|it|the|there|this|that|we|my|confidence)\b)"
)
_YES_NO = rf"\b(?P<value>yes|no(?={_NOT_A_DETERMINER}))\b{_NO_ALTERNATIVE}"
_VERDICT = rf"\b(?P<value>yes|true|false|no(?={_NOT_A_DETERMINER}))\b{_NO_ALTERNATIVE}"
_FINAL = r"(?:final|revised|updated|corrected)"
_ANSWER_PATTERNS = [
    _compile_pattern(source)
    for source in (
        rf"(?:{_LINE_START}(?:my )?(?:answer|boxed)|\b{_FINAL} (?:answer|verdict|decision))"
        rf"{_COPULA}(?:boxed: ?)?{_VERDICT}",
        rf"\b(?:answer|conclusion|verdict|decision|position|response|result){_COPULA}{_YES_NO}",
        rf"\b(?:I(?:'ll|'d| will| would| must| still| now| therefore)? (?:say|conclude|maintain"
        r"|think|believe|choose|vote|go with|stick with|stand by|keep|switch to"
        rf"|change to)|it(?: is|'s))[ :,']{{1,3}}{_YES_NO}",
        rf"(?P<bare>{_LINE_START}){_YES_NO}(?=[\W\d]{{0,12}}(?:$|(?:with )?(?:\w+ )?confiden))",
        r"(?:\b(?:so|therefore|thus|hence|in short|overall|concede)[,:]? |(?<=[.:!?—]) ?)"
        rf"'?{_YES_NO}"
        r"(?=[\W\d]{0,12}(?:\Z|(?:with )?(?:\w+ )?confiden)|, )",
        # "Yes, you are right" addresses the opponent and does not answer the question.
        rf"\A\W{{0,4}}{_YES_NO}"
        r"(?!\W{1,3}(?:I (?:dis)?agree|you|(?:my|the) opponent|that(?:'s| is)))",
    )
]

_NUMBER = (
    r"(?!(?<=\n)\d{1,2}[.)] \w)"  # an item of a numbered list
    r"(?P<value>-?\d{1,9})(?!\d|\.\d|%| ?(?:or|and|to|/|-|–|,) ?(?:step )?\d{1,9}(?![\d%]|\.\d))"
)
_STEP = rf"\bstep(?: number| no\.| index)? ?{_NUMBER}"
_BLAME_ADJECTIVE = (
    r"(?:decisive|faulty|failing|failure|critical|guilty|mistake|error|causal|culprit|blamed)"
)
_STEP_PATTERNS = [
    _compile_pattern(source)
    for source in (
        rf"(?:{_LINE_START}(?:{_BLAME_ADJECTIVE} |root cause )?step(?: number| index| id)?'? ?[:=]"
        rf"|{_LINE_START}(?:my )?(?:answer|boxed)|\b{_FINAL} (?:answer|verdict|step))"
        rf"{_COPULA}(?:boxed: ?)?(?:step ?)?{_NUMBER}",
        rf"\b(?:step(?: number| index)?'? ?[:=]|{_BLAME_ADJECTIVE} step"
        rf"|step (?:to blame|at fault|that caused (?:the|this) \w+))"
        rf"{_COPULA}(?:was )?(?:step ?)?{_NUMBER}",
        rf"\b(?:(?:answer|conclusion|verdict|cause(?: of the \w+)?|culprit){_COPULA}"
        r"(?:was )?(?:at |in )?"
        r"|(?:I (?:still |now )?blame|caused by|went wrong (?:at|in)|(?:mistake|error|fault) "
        rf"(?:is|was|lies|occurr?(?:ed|s)|happen(?:ed|s)|was made) (?:at|in)) \[?){_STEP}",
        rf"{_STEP}\]? (?:caused|is to blame|is at fault|is responsible|(?:is|was) (?:the "
        rf"(?:root |real )?(?:cause|culprit|{_BLAME_ADJECTIVE})|decisive|where "
        rf"(?:it|the \w+) went wrong))",
        rf"\A\W{{0,4}}(?:step ?)?{_NUMBER}(?: \(\w{{1,40}}\))?"
        r"(?=[\W\d]{0,12}(?:\Z|confiden|agent:|reason:))",
    )
]

_AMOUNT = (
    r"(?<![\d.-])(?P<value>\d{0,3}[.,]\d{1,20}|\d{1,3})(?!\d|[.,]\d|e-?\d| ?(?:-|–|to|and) ?\d)"
    r"(?: ?(?P<percent>%|per ?cent)| ?(?:/|out of) ?(?P<scale>\d{1,3}))?"
)
_CONFIDENCE_PATTERNS = [
    _compile_pattern(source)
    for source in (
        r"\b(?:confidence|certainty|conf\b\.?)(?: (?:level|score|rating|value|estimate))?"
        r"(?: in (?:this|that|my|the)(?: \w+){0,2}?)?"
        r"(?: (?:on a scale )?(?:from|of|between) 0 (?:to|and) 1(?:00?)?)?"
        rf"{_COPULA}(?:(?:about|around|roughly|approximately|at|very|high|medium|moderate|low|[~≈])"
        rf"[ ,(—–-]{{0,3}}){{0,3}}{_AMOUNT}",
        rf"{_AMOUNT}\)? (?:confiden(?!ce interval)|sure\b|certain)",
        rf"\b(?:confident|sure|certain)[ ,:(]{{1,3}}(?:(?:at|about|around) ){{0,2}}{_AMOUNT}",
        rf"\b(?:yes|no)[\s,;:.(\[—–-]{{1,4}}(?:(?:with )?(?:probability|p)(?: of|:| ?=)? ?)?"
        rf"{_AMOUNT}\W{{0,3}}\Z",
    )
]

_DISCLAIMED_PREFIX = _compile_pattern(
    r"(?:\b(?:your|their|his|her|opponent'?s?|previous|earlier|initial|original|first|wrong"
    r"|incorrect|naive|intuitive|tempting|not|if|whether|unless|otherwise)(?: \w+){0,2}"
    r"|\b(?:you|they|opponent|opener|critic)(?: \w+)? (?:say|said|claim|state|wr[io]te|argue|think"
    r"|conclude|give|gave|believe|suggest|assert)\w{0,2}:?(?: \w+){0,3}"
    r"|(?:n't|\bnot) (?:think|agree|believe|accept)(?: \w+){0,2}"
    r"|\b(?:disagree|doubt)(?: \w+){0,2}|\byou(?: are|'re| were)|\bif [^\n.]{0,50}, (?:then )?the)"
    r" ?'?\Z"
)
_ENDORSED_PREFIX = _compile_pattern(
    r"\bI (?:\w+ )?(?:agree with|accept|maintain|stand by|keep)(?: \w+'?s?){1,3}[: ]\Z"
)
_AGENT = _compile_pattern(r"\bagent(?: name)?'? ?[:=]\s?(?P<value>[^\n]{1,120})")
_REASON = _compile_pattern(r"^\W{0,6}(?:reason|why)\W{0,3}:[\s*\"]{0,4}(?P<value>[^\n]+)")


def strip_reasoning(reply: str) -> str:
    """Return the text after the reasoning block. Empty if `reply` ends inside that block."""
    return _THOUGHT_START.split(_THOUGHT_END.split(reply)[-1])[0].strip()


def parse_yes_or_no(text: str) -> str | None:
    match = _find_statement(_ANSWER_PATTERNS, text)
    return match and ("yes" if match["value"].lower() in ("yes", "true") else "no")


def parse_step(text: str) -> int | None:
    """Return the step index that `text` blames, without checking its range."""
    match = _find_statement(_STEP_PATTERNS, text)
    return None if match is None else int(match["value"])


def parse_confidence(text: str) -> float | None:
    """Parse a confidence such as 0.85, 85%, 85 or 8.5/10. Return None for a word such as "high"."""
    if not (match := _find_statement(_CONFIDENCE_PATTERNS, text)):
        return None
    amount = float(match["value"].replace(",", "."))
    scale = 100 if match["percent"] else int(match["scale"] or 0)
    if scale:
        return round(amount / scale, 6) if amount <= scale else None
    return to_confidence(amount)


def to_confidence(amount: object) -> float | None:
    """Convert `amount` to [0, 1]. Values in (1, 10] give None: the scale could be 10 or 100."""
    if isinstance(amount, bool) or not isinstance(amount, int | float):
        return None
    return float(amount) if 0 <= amount <= 1 else amount / 100 if 10 < amount <= 100 else None


def parse_agent(text: str, agents: Iterable[str]) -> str | None:
    """Return the member of `agents` named on the `Agent:` line of `text`, or None."""
    match = _find_statement([_AGENT], text)
    stated_name = normalize_name(match["value"]) if match else ""
    matching_agents = (
        agent
        for agent in agents
        if normalize_name(agent) and stated_name.startswith(normalize_name(agent))
    )
    return max(matching_agents, key=len, default=None)


def normalize_name(name: str) -> str:
    """Normalize `name` so that `WebSurfer`, `Websurfer` and `web_surfer` are equal."""
    return re.sub(r"[\W_]", "", name).casefold()


def parse_reason(text: str) -> str:
    reasons = _REASON.findall(text)
    return truncate_text(reasons[-1].rstrip('*", '), 300) if reasons else ""


def _find_statement(patterns: Sequence[re.Pattern[str]], text: str) -> re.Match[str] | None:
    for pattern, replacement in _NORMALIZATION_RULES:
        text = pattern.sub(replacement, text)
    text = text.strip()
    for pattern in patterns:
        asserted_matches = [
            match for match in pattern.finditer(text) if _is_asserted_by_author(match)
        ]
        if (
            "bare" in pattern.groupindex
            and len({match["value"].lower() for match in asserted_matches}) > 1
        ):
            return None  # a list of both options is not a revised answer
        if asserted_matches:
            return asserted_matches[-1]
    return None


def _is_asserted_by_author(match: re.Match[str]) -> bool:
    prefix = match.string[max(0, match.start() - 70) : match.start()]
    return bool(_ENDORSED_PREFIX.search(prefix)) or not _DISCLAIMED_PREFIX.search(prefix)
