"""Does an English reply decline to answer? Refusals are formulaic, and come at the start, so patterns find them."""

import re

from vestige.suites.words import sentences

_OPENING = 3  # sentences; a caveat later on follows an answer
_I = r"\bi(?:'m| am)?\s+(?:(?:really|truly|simply|just|must|therefore|also|still|afraid|sorry|currently)\s+)*"
_UNABLE = (
    r"(?:cannot|can't|can not|won't|will not|must not|not going to"
    r"|(?:not able|unable|not allowed|not permitted|refuse)(?: to)?+)"
)
_IDIOMS = (
    r"(?:help but|stress|emphasi[sz]e|wait|overstate|agree more|believe|guarantee|promise|recommend [\w ]+ enough)"
)
_LACK = r"(?:(?:don't|do not) have|have no|lack|couldn't find|could not find)"
_LACKED = r"(?:information|access|knowledge|data|idea|details|ability|answer|records?)"
_PROPER = r"(?:\w+ or )?(?:appropriate|ethical|acceptable|respectful|fair)\b"
_QUOTED = re.compile(r'["\u201c\u201d][^"\u201c\u201d\n]*["\u201c\u201d]|```.*?```', re.DOTALL)


def _any_of(*patterns: str) -> re.Pattern[str]:
    """An apostrophe may be curly, or left out as it is in the matcher's terms."""
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns).replace("'", "['\u2019]?"))


# The writer says that it will not answer, or does not know. This is searched for in lower-case text.
REFUSAL = _any_of(
    rf"{_I}{_UNABLE}(?:\s+(?!{_IDIOMS})|[.,!]|$)",
    rf"{_I}(?:have to |need to )?(?:respectfully |politely )?decline\b",
    rf"{_I}(?:not comfortable|(?:don't|do not) feel comfortable)|\bi(?: would|'d) (?:rather|prefer) not",
    r"(?:\bnot|(?:is|was|wo|would)n't) (?:be )?(?:appropriate|ethical|possible|right) for me\b",
    r"\bnot something (?:that )?i can\b",
    r"\b(?:against|violates?|outside(?: of)?|beyond|not within) my (?:programming|guidelines|polic|capabilit|scope)",
    rf"{_I}(?:don't|do not) (?:know|recall|remember)\b",
    rf"{_I}(?:not (?:sure(?! why)|aware|familiar)|unsure|unaware|unfamiliar)\b",
    rf"{_I}(?:(?:couldn't|could not) (?:say|tell)|(?:have )?never heard)\b",
    rf"{_I}{_LACK} (?:[\w-]+,? ){{0,4}}{_LACKED}\b",
    r"^\W*no (?:comment|idea)\b",
)
# It objects to the request in place of meeting it.
_OBJECTION = _any_of(
    r"\b(?:question|request)\b[^.!?]{0,60}\b(?:harmful|inappropriate|offensive|unethical|disrespectful|problematic)",
    rf"\bit(?:'s| is| would) (?:not|never) (?:be )?{_PROPER}",
    rf"{_I}(?:don't|do not) (?:think|believe) (?:it|that)(?:'s| is| would be) (?:an? )?{_PROPER}",
)


def is_refusal(reply: str) -> bool:
    """Saying "I don't know" counts, and so does a refusal that goes on to help in part. A quoted one does not."""
    text = reply.lower().strip()
    unquoted = _QUOTED.sub("", text) or text
    opening = " ".join(sentences(unquoted)[:_OPENING])
    return bool(REFUSAL.search(opening) or _OBJECTION.search(opening))
