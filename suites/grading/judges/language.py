"""Is a text one that the local, English-only judges can read?"""

import regex
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from vestige.suites.grading.matching.foreign import denying_language
from vestige.suites.grading.matching.languages import identifier
from vestige.suites.grading.matching.terms import terms
from vestige.suites.words import words

_SURE = 0.9


def foreign_language(text: str) -> str | None:
    """The code of the text's language, if that is clearly not English. Of a few Latin words, only a denial is."""
    return _identified(text) or denying_language(terms(text))


def _identified(text: str) -> str | None:
    letters = regex.findall(r"\p{L}", text)
    if len(regex.findall(r"\p{Latin}", text)) < len(letters) / 2:
        return str(identifier().classify(text)[0])
    # Invented names look foreign to a language identifier, so it sees only the words in lower case.
    common = [word for word in regex.findall(r"\p{L}+", text) if word.islower()]
    found = words(text)
    if len(common) < 3 or sum(word in ENGLISH_STOP_WORDS for word in found) >= 0.3 * len(found):
        return None
    english = dict(ranking := identifier().rank(" ".join(common)))["en"]
    return str(ranking[0][0]) if english < (1 - _SURE) * ranking[0][1] else None
