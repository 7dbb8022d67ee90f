"""Split a text into terms: words, numbers, dates and symbols, each with the keys of its other spellings."""

import html
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import regex

from vestige.suites.grading.matching import quantities
from vestige.suites.grading.matching.spellings import folded, spellings
from vestige.suites.words import UNSPACED

# A "character" is of a script without spaces. A "letter" stands alone, as in vitamin A.
Kind = Literal["word", "function", "letter", "character", "number", "date", "symbol"]

_SHORT_TEXT = 8
_FUNCTION_WORDS = regex.compile(
    "an|the|of|in|on|at|to|for|from|by|with|as|and|or|but|is|are|was|were|be|been|being|has|have|had|do|does|did|it|its"
    "|he|she|they|him|her|his|their|them|we|us|our|you|your|my|me|this|that|these|those|which|who|whom|whose|what|when"
    "|where|how|why|there|also|such|into|than|so|if|about|would|could|should|very|approximately|around|roughly"
)
_LETTERS = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}\p{{Hangul}}]]+"
_TERM = regex.compile(
    r"(?P<symbol>(?<![\w.+\-])[\w.+\-]+@[\w\-]+(?:\.[\w\-]+)+)"  # an email address is all or nothing
    rf"|(?P<date>{quantities.DATE})|(?P<number>{quantities.NUMBER})"
    rf"|(?P<character>[[{UNSPACED}ー]&&[\p{{L}}\p{{N}}]]\p{{M}}*)"
    rf"|(?P<word>\p{{Hangul}}+|(?:\p{{Lu}}\.){{2,}}|{_LETTERS}(?:'(?![sS]\b)\p{{Latin}}+)*"
    rf"(?:[+#♯♭]+(?!\w)|(?<=\b[A-Z]{{1,2}})-(?![\w-]))?)(?:'[sS]\b)?"
    r"|(?P<symbol>[\p{Sm}\p{So}\p{Sc}--[|~\ufffd]])",
    regex.V1,
)
_ESCAPES = regex.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\[nrt"/]')
_FOOTNOTE = regex.compile(r"(?<=\p{L}{3}|\d{4}|[.,])[⁰¹²³⁴-⁹]+")  # but not the power in km² or 10³
_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u200b\u00ad*", "")
)
_SHORT_RANGE = regex.compile(r"(?<![\d-])(1\d|20)(\d\d)-(1[3-9]|[2-9]\d)(?![\d-])")  # 1951-52
_REGNAL = regex.compile(r"(?<=\p{Lu}\p{Ll}+) the (?=(?:First|Second|Third|\p{Lu}\p{Ll}+th)\b)")  # Henry the Fifth
_SENTENCE_GAP = regex.compile(r"[!?\n。؟।\u06d4]|\.\W*\s")
_ABBREVIATION = regex.compile(r"\p{Lu}|Mrs?|Ms|Dr|St|Mt|Jr|Sr|Prof|vs")


@dataclass(frozen=True, slots=True)
class Term:
    """A term of an answer is found in a term of a reply if what the one `wants` meets what the other `offers`."""

    text: str
    plain: str
    kind: Kind
    wants: frozenset[str]
    offers: frozenset[str]
    unit: str
    gap: str  # what stands between it and the term before
    after: str  # and between it and the next, or the text's end
    sentence: int

    def found_in(self, other: "Term") -> bool:
        other_unit = self.unit and other.unit and self.unit != other.unit
        return not other_unit and not self.wants.isdisjoint(other.offers)

    @property
    def is_exact(self) -> bool:
        """Whether any change to it makes another answer."""
        return self.kind in ("number", "date", "letter", "symbol")

    @property
    def is_name(self) -> bool:
        return self.kind in ("word", "letter") and self.text[0].isupper()

    @property
    def joined(self) -> bool:
        """Whether it follows the term before with no punctuation that would part a phrase."""
        return self.gap in ("", " ", "-", " - ", "/")


Terms = tuple[Term, ...]


class _Indexed(Terms):
    """A long text, which is not searched from end to end for each term of a long answer."""

    @cached_property
    def by_offer(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, term in enumerate(self):
            for key in term.offers:
                places.setdefault(key, []).append(place)
        return places


def indexed(text: list[Term]) -> Terms:
    return _Indexed(text) if len(text) > _SHORT_TEXT else tuple(text)


def places_of(term: Term, text: Terms) -> Iterator[int]:
    """Where a term is found in a text, in order."""
    places: Iterable[int] = range(len(text))
    if isinstance(text, _Indexed):
        places = sorted({place for key in term.wants for place in text.by_offer.get(key, ())})
    return (place for place in places if term.found_in(text[place]))


def holds(text: Terms, term: Term) -> bool:
    return next(places_of(term, text), None) is not None


def normalised(text: str) -> str:
    """Without escapes, typographic punctuation or runs of spaces, and with the digits of any script as 0 to 9."""
    text = _FOOTNOTE.sub("", _ESCAPES.sub(_unescaped, text))
    text = regex.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), text).replace("&", " and ")
    text = _REGNAL.sub(" ", text)
    text = unicodedata.normalize("NFKC", text.translate(_PUNCTUATION))
    text = regex.sub(r"(?![0-9])\d", lambda digit: str(unicodedata.decimal(digit[0], 0)), text)
    text = _SHORT_RANGE.sub(lambda years: f"{years[1]}{years[2]}-{years[1]}{years[3]}", text)
    return regex.sub(r"(?<=,)\s+|[^\S\n]+", " ", text).strip()


def _unescaped(escape: regex.Match[str]) -> str:
    if escape[0][1] != "u":
        return {"n": "\n", "r": " ", "t": " "}.get(escape[0][1], escape[0][1])
    return bytes.fromhex(escape[0].replace("\\u", "")).decode("utf-16-be", errors="replace")


@lru_cache(maxsize=1 << 14)
def terms(text: str) -> Terms:
    text = normalised(text)
    split: list[Term] = []
    end = 0
    sentence = 0
    matches = list(_TERM.finditer(text))
    stops = [*(match.start() for match in matches[1:]), len(text)]
    for match, stop in zip(matches, stops, strict=False):
        gap = text[end : match.start()]
        end = match.end()
        if split and gap == ". " and _ABBREVIATION.fullmatch(split[-1].text):
            gap = " "
        if split and _SENTENCE_GAP.search(gap):
            sentence += 1
        split.append(_term(match, gap, text[end:stop], sentence))
    return indexed(split)


def _term(match: regex.Match[str], gap: str, after: str, sentence: int) -> Term:
    text = match["word"] or match[0]
    plain = folded(text).replace(".", "") if match["word"] else folded(text)
    kind: Kind
    wants = {plain}
    offers = {plain}
    unit = ""
    if match["date"]:
        kind = "date"
        wants, offers = quantities.date_keys(match)
    elif match["number"]:
        kind = "number"
        wants = {quantities.number_key(match)}
        offers = wants
        unit = quantities.unit_of(match)
    elif match["word"]:
        kind = _kind_of_word(text, plain)
        same, held = spellings(text.replace(".", ""))
        wants = set(same)
        value = quantities.roman_value(text)
        if value and text != "L":
            wants.add(str(value))
            if len(text) > 1:
                kind = "number"
        # In a reply, a lone I is far more often the pronoun.
        offers = set(same) if text == "I" else wants | held
    else:
        kind = "character" if match["character"] else "symbol"
    return Term(text, plain, kind, frozenset(wants), frozenset(offers), unit, gap, after, sentence)


def _kind_of_word(text: str, plain: str) -> Kind:
    if regex.fullmatch(r"[\p{Latin}\p{Greek}\p{Cyrillic}]", plain):
        return "letter"
    return "function" if _FUNCTION_WORDS.fullmatch(plain) and not text.isupper() else "word"
