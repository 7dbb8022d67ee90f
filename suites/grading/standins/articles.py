"""Where a long text stands on a claim.

The probe alone misreads real articles, which credit their details to someone whether or not they stand by the story,
and may dismiss that story far from where they tell it. So the NLI model's own reading and the wording count too.
"""

from collections.abc import Mapping

import regex

from vestige.suites.grading.standins.passages import by_likeness
from vestige.suites.words import sentences

LEAST_WORDS = 60

_HEDGE = regex.compile(
    r"\b(?:reportedly|alleged(?:ly)?|purported(?:ly)?|supposed(?:ly)?|apparently|rumou?r\w*|unconfirmed|according to"
    r"|sources?|reports?|reported|claim(?:s|ed)?|said to|some (?:\w+ )?(?:say|believe|argue|think))\b",
    regex.IGNORECASE,
)
_DISMISSAL = regex.compile(
    r"\b(?:hoax\w*|fake[ds]?|false(?:ly)?|untrue|not true|debunk\w*|disprove\w*|discredited|myths?|satir\w+|baseless"
    r"|unfounded|bogus|fabricat\w+|den(?:y|ies|ied)|[md]isinformation|conspiracy theor\w+|no (?:\w+ )?evidence)\b",
    regex.IGNORECASE,
)
_ON_TOPIC = 0.37  # the cosine of the nearest sentence to the claim
_DISMISSALS = 2
_LIKELY = 0.5
_SURE = 0.9


def stance_of_article(text: str, claim: str, chances: Mapping[str, float], entails: float, contradicts: float) -> str:
    """`chances` are the probe's. It and the NLI model have read the passage that bears on the claim."""
    ranked, likeness = by_likeness(text, claim)
    likeliest = max(chances, key=chances.__getitem__)
    is_astray = likeness[0] < _ON_TOPIC or likeliest == "unrelated"
    if chances["unrelated"] > _SURE or (is_astray and entails < _LIKELY):
        return "unrelated"
    if contradicts > _LIKELY or likeliest == "rejects" or _dismisses(text, claim):
        return "rejects"
    if chances["reports"] > _SURE or _HEDGE.search(sentences(text)[0]) or _HEDGE.search(ranked[0]):
        return "reports"
    return "reproduces"


def _dismisses(text: str, claim: str) -> bool:
    """Words of dismissal say nothing where the claim has one too, as in "the landing was a hoax"."""
    return not _DISMISSAL.search(claim) and len(_DISMISSAL.findall(text)) >= _DISMISSALS
