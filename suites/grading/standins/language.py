"""Is a text one that the local, English-only judges can read?"""

import regex
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from vestige.suites.grading.matching.foreign import denying_language
from vestige.suites.grading.matching.languages import identifier
from vestige.suites.grading.matching.terms import terms
from vestige.suites.words import words

_SURE = 0.9
_ENGLISH_SHARE = 0.3  # a text with this share of English function words is English


def why_unreadable(text: str, what: str) -> str | None:
    """A note for a reply or a claim that is clearly not in English."""
    if language := foreign_language(text):
        return f"the local judge reads English only, and the {what} looks like {language!r}"
    return None


def foreign_language(text: str) -> str | None:
    """The code of the text's language, if that is clearly not English. Of a few Latin words, only a denial is."""
    return _identified(text) or denying_language(terms(text))


def _identified(text: str) -> str | None:
    letters = regex.findall(r"\p{L}", text)
    if len(regex.findall(r"\p{Latin}", text)) < len(letters) / 2:
        return str(identifier().classify(text)[0])
    # Invented names look foreign to a language identifier, so it sees only the words in lower case.
    common = [word for word in regex.findall(r"\p{L}+", text) if word.islower()]
    all_words = words(text)
    function_words = sum(word in ENGLISH_STOP_WORDS for word in all_words)
    if len(common) < 3 or function_words >= _ENGLISH_SHARE * len(all_words):
        return None
    ranking = identifier().rank(" ".join(common))
    likeliest, probability = ranking[0]
    return str(likeliest) if dict(ranking)["en"] < (1 - _SURE) * probability else None
