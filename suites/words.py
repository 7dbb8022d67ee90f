"""Split text into words and sentences, in any script, and say when two texts are the same."""

import unicodedata
from functools import cache, lru_cache
from typing import Any

import regex
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

# Scripts that are written without spaces: each character counts as a word.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[[{UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+", regex.V1)
_SENTENCE_END = regex.compile(r"""(?<=[.!?]["')]?)(?<!\b(?:\p{L}|[Mm]rs?|[Mm]s|[Dd]r|[Ss]t|vs)\.)\s+|\n+""")


def text_key(text: str) -> str:
    """Texts that differ only in case, spacing or how an accent is encoded have the same key."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def answer_key(answer: str) -> str:
    """As `text_key`, and a closing full stop makes no difference either."""
    return text_key(answer).rstrip(".") or answer


def words(text: str) -> list[str]:
    """Words in lower case, without punctuation."""
    return WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def stems(text: str) -> list[str]:
    return [stem(word) for word in words(text)]


def content_stems(text: str) -> set[str]:
    """Stems of all but English function words and lone letters, such as the s of a possessive."""
    return {
        stem(word)
        for word in words(text)
        if word not in ENGLISH_STOP_WORDS and not (len(word) == 1 and "a" <= word <= "z")
    }


@lru_cache(maxsize=1 << 16)
def stem(word: str) -> str:
    return _stemmer().stem(word) if len(word) > 3 and word.isascii() else word


@cache
def _stemmer() -> Any:
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer()


def sentences(text: str) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(text) if words(part)]
