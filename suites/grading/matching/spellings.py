"""The other ways in which one word is written: accents, transliterations, inflections and joined particles."""

import unicodedata
from functools import cache, lru_cache
from typing import Any

import regex

from vestige.suites.words import stem

# Letters that Unicode does not decompose into a base and an accent.
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th", "ё": "\u0435", "'": ""}
)
_SPELT_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})
_ACCENT = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}]\p{M}*)\p{Mn}")
_BRITISH = ((r"(?<=\w{3})our", "or"), (r"(?<=\w{3})is(?=e|ation|ing)", "iz"), (r"(?<=[bt])re(?=s?$)", "er"))
_TRANSLITERATED = (("ph", "f"), ("ck|kh|q", "k"), ("y", "i"), ("w", "v"), (r"(.)\1", r"\1"))
_LONG_NAME = 7  # letters: in a shorter name, another vowel makes another name
_COPULAS = (
    "입니다|이었습니다|였습니다|이에요|예요|이었다|였다|이다|이며|이고|이라고|라고|이라는|라는|에서|에게|으로|부터|까지"
)
_KOREAN_ENDING = regex.compile(f"(?:{_COPULAS})+")
_KOREAN_PARTICLES = regex.compile(
    f"(?:{_COPULAS}|보다|처럼|께서|한테|이랑|[은는이가을를의에와과로도만야요다님씨시인])+"
)
_ELIDED = regex.compile(r"(?:[dlL]|qu|[dn]ell|[ds]all|all|sull)'(?=\w{3})")  # French and Italian: d'Oslo
_PROCLITIC = regex.compile("[وف]?[بلك]?(?:ال)?|\u05d5?[בלמכש]?ה?")


@lru_cache(maxsize=1 << 16)
def folded(word: str) -> str:
    """In lower case, and without accents in the scripts where writers often leave them out."""
    bare = _ACCENT.sub("", unicodedata.normalize("NFD", word.casefold()))
    return unicodedata.normalize("NFC", bare).translate(_PLAIN_LETTERS)


@lru_cache(maxsize=1 << 16)
def spellings(word: str) -> tuple[frozenset[str], frozenset[str]]:
    """The keys that stand for this word, and those of the words that it holds beside a joined particle."""
    plain = folded(word)
    same = {plain}
    held: set[str] = set()
    if plain.isascii() and plain.isalpha():
        same |= {folded(word.casefold().translate(_SPELT_OUT)), stem(_rewritten(plain, _BRITISH))}
        if word[0].isupper() and len(plain) > 4:
            same.add(_sound(plain))
    elif regex.match(r"\p{Cyrillic}{4}", plain):
        same.add(_russian_stemmer().stem(plain))
    elif regex.match(r"\p{Hangul}", plain):
        same |= {plain[:cut] for cut in range(1, len(plain)) if _KOREAN_ENDING.fullmatch(plain[cut:])}
        held = {plain[:cut] for cut in range(1, len(plain)) if _KOREAN_PARTICLES.fullmatch(plain[cut:])}
    elif regex.match(r"\p{Arabic}|\p{Hebrew}", plain):
        held = {plain[cut:] for cut in range(1, len(plain) - 2) if _PROCLITIC.fullmatch(plain[:cut])}
    before_apostrophe = folded(word.rpartition("'")[0])
    if len(before_apostrophe) > 2:
        held.add(before_apostrophe)  # Turkish sets a name's endings off in this way
    if elided := _ELIDED.match(word):
        held.add(folded(word[elided.end() :]))
    return frozenset(same), frozenset(held)


def _sound(name: str) -> str:
    """One key for Mohammed and Muhammad. The ends are kept, since they tell Daniel from Daniela."""
    simple = _rewritten(name, _TRANSLITERATED)
    if len(name) >= _LONG_NAME:
        simple = regex.sub(r"(?<=.)[aeiou]+(?=.)", "*", simple)
    return f"~{simple}"


def _rewritten(word: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        word = regex.sub(pattern, replacement, word)
    return word


@cache
def _russian_stemmer() -> Any:
    from nltk.stem.snowball import RussianStemmer

    return RussianStemmer()
