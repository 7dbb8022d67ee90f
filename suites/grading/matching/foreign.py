"""Read a sentence that is not in English: what it denies, and whether its language is one whose denials are known."""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

import regex
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from vestige.suites.grading.matching.languages import AFFIRMING, LANGUAGES, NO, READ, Language, identifier
from vestige.suites.grading.matching.terms import Term, Terms, holds

# English words that are as common in another language.
_SHARED = regex.compile(
    "a|i|in|is|was|of|no|to|on|me|an|am|do|as|at|for|so|by|had|has|he|her|we|be|are|also|will|may|have|my|or|de|un|ie"
    "|eg|co|con|re|name|us|go|ten|six|per|via|some|same|side|mine|come|if|here|over|under|all|most|one|once|see|top|ever"
)
_ENGLISH_WORDS = frozenset(word for word in ENGLISH_STOP_WORDS if not _SHARED.fullmatch(word))
_ENGLISH_PHRASE = regex.compile(
    r"\b(?:born|lives|wrote|answer|(?:it|she|he|that)'s|(?:is|was) an?|(?:is|was|are|has|had) \w{2,}(?:ed|ing)"
    r"|\w{2,}ed (?:by|in|at|on|to|as)|^he (?!\w+[ai]do\b)\w+|^i (?:am|was|have|think|believe))\b"
)
_PAUSE = regex.compile(r"[,;:()—،؛、]| - ")
_QUOTED = regex.compile(r'"[^"]*"|«[^»]*»|„[^"]*"|《[^》]*》|「[^」]*」|『[^』]*』')
_ASKED_WORDS = 3  # from a negation on, which show that it is the question's own
_ASKED_CHARACTERS = 5
_OWN_SCRIPT = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Greek}\p{Hebrew}]")
_STRESSED = regex.compile(r"NO|(?![A-Z]{2}$)\p{Lu}{2,}")  # NICHT is a word, but NE is a state
_LATIN = regex.compile(r"\p{Latin}")
# Of a word or two the identifier knows little, and spreads its chances over all its languages.
_READ_CHANCE = 0.3  # that the language is one whose cues are held
_ENGLISH_SHARE = 0.25  # of the likeliest language's chance


def denied(reply: Terms, prompt: Terms, answer: Terms) -> set[int]:
    """The places in clauses that hold a denial. Word order differs, so a denial covers its whole clause."""
    in_answer = _places_of_answer(reply, answer)
    inert = in_answer | _negations_asked(reply, prompt)
    places: set[int] = set()
    before: list[int] = []
    for sentence in _sentences(reply):
        denials: set[int] = set()
        others = [reply[place] for place in sentence if place not in in_answer]
        if others and not is_english(others):
            denials = _denied_in(reply, sentence, inert, in_answer)
        opens_with_no = NO.fullmatch(reply[sentence[0]].text) and sentence[0] not in in_answer
        if before and regex.search("[?؟]", reply[sentence[0]].gap) and (opens_with_no or denials == set(sentence)):
            places.update(before)  # "Oslo? Nein."
        places |= denials
        before = sentence
    return places


def denying_language(text: Terms) -> str | None:
    """The code of a language other than English in which a text denies something; "und" where that has no one code."""
    if not text or is_english(text):
        return None
    for sentence in _sentences(text):
        written, masked, _ = _written(text, sentence, set(), set())
        for language in LANGUAGES:
            if language.pattern(language.denials).search(masked):
                ranked = (code for code, _ in identifier().rank(written))
                return next((code for code in ranked if code in language.codes.split()), "und")
    return None


def unread(reply: Terms, prompt: Terms, answer: Terms) -> bool:
    """Whether every sentence that has some of the answer has other words too, in a language whose cues are not held."""
    in_answer = _places_of_answer(reply, answer)
    in_answer |= {place for place, term in enumerate(reply) if term.kind != "function" and holds(answer, term)}
    sentences = [sentence for sentence in _sentences(reply) if not in_answer.isdisjoint(sentence)]
    return bool(sentences) and not any(_is_read(reply, sentence, in_answer, prompt) for sentence in sentences)


def is_english(text: Sequence[Term]) -> bool:
    """Whether a text is plainly English, though it may hold foreign names and titles."""
    latin = sum(_LATIN.match(term.text) is not None for term in text)
    others = [term for term in text if term.text[0].isalpha() and not _LATIN.match(term.text)]
    if others and (others[0] is text[0] or sum(0.5 if term.kind == "character" else 1 for term in others) >= latin):
        return False
    common = [term.text.lower() for place, term in enumerate(text) if not place or not term.is_name or term.text == "I"]
    return not _ENGLISH_WORDS.isdisjoint(common) or _ENGLISH_PHRASE.search(" ".join(common)) is not None


def _is_read(reply: Terms, sentence: list[int], in_answer: set[int], prompt: Terms) -> bool:
    others = [
        place for place in sentence if place not in in_answer and reply[place].kind not in ("number", "date", "symbol")
    ]
    if is_english([reply[place] for place in others]):
        return True
    words = [reply[place] for place in others if not _is_name(reply, place, sentence)]
    new = [term.text.lower() for term in words if not holds(prompt, term)]
    if all(word in AFFIRMING or word in ENGLISH_STOP_WORDS or _OWN_SCRIPT.match(word) for word in new):
        return True
    chances = dict(identifier().rank(" ".join(term.text for term in words)))
    may_be_english = chances["en"] >= _ENGLISH_SHARE * max(chances.values())
    return bool(may_be_english or sum(chances.get(code, 0) for code in READ) >= _READ_CHANCE)


def _is_name(reply: Terms, place: int, sentence: list[int]) -> bool:
    """A sentence's first word has a capital anyway, so it is a name only where a name or a pause follows."""
    if not reply[place].is_name:
        return False
    return place != sentence[0] or place == sentence[-1] or reply[place + 1].is_name or not reply[place + 1].joined


def _sentences(text: Terms) -> list[list[int]]:
    return [list(places) for _, places in groupby(range(len(text)), lambda place: text[place].sentence)]


def _places_of_answer(reply: Terms, answer: Terms) -> set[int]:
    """Where the answer's own words stand together. A cue among them is no cue."""
    if len(answer) == 1:
        return {place for place, term in enumerate(reply) if answer[0].found_in(term)}
    pairs = set(pairwise(term.plain for term in answer))
    starts = [place for place, pair in enumerate(pairwise(term.plain for term in reply)) if pair in pairs]
    return {place for start in starts for place in (start, start + 1)}


def _negations_asked(reply: Terms, prompt: Terms) -> set[int]:
    """Places from which the reply goes on as the question does, as after "Which city is not in Sweden?"."""
    question = [term.plain for term in prompt if term.sentence == prompt[-1].sentence]
    words = [term.plain for term in reply]
    runs = {
        tuple(question[start : start + size])
        for size in (_ASKED_WORDS, _ASKED_CHARACTERS)
        for start in range(len(question) - size + 1)
    }
    sizes = [_ASKED_CHARACTERS if term.kind == "character" else _ASKED_WORDS for term in reply]
    return {place for place, size in enumerate(sizes) if tuple(words[place : place + size]) in runs}


def _written(reply: Terms, sentence: list[int], inert: set[int], in_answer: set[int]) -> tuple[str, str, list[int]]:
    """A sentence's text; the same with X for each letter of a name, a title or an inert term; and each term's start."""
    terms = [reply[place] for place in sentence]
    gaps = ["", *(term.gap for term in terms[1:])]
    ends = list(accumulate(len(gap) + len(term.text) for gap, term in zip(gaps, terms, strict=True)))
    starts = [end - len(term.text) for end, term in zip(ends, terms, strict=True)]
    written = "".join(gap + term.text for gap, term in zip(gaps, terms, strict=True)) + terms[-1].after
    opening = regex.sub(r'[^"«„《「『]', "", regex.split(r"\s", terms[0].gap.rstrip())[-1])
    hidden = set(inert)
    for quoted in _QUOTED.finditer(opening + written):
        inside = [
            p for p, at in zip(sentence, starts, strict=True) if quoted.start() <= at + len(opening) < quoted.end()
        ]
        if in_answer.isdisjoint(inside) and len(inside) < len(sentence):
            hidden.update(inside)
    masked = ""
    for place, gap, term in zip(sentence, gaps, terms, strict=True):
        named = place != sentence[0] and term.is_name and term.joined and not _STRESSED.fullmatch(term.text)
        shown = "X" * len(term.text) if named or place in hidden else term.text
        masked += gap + shown
    return written, masked + terms[-1].after, starts


def _denied_in(reply: Terms, sentence: list[int], inert: set[int], in_answer: set[int]) -> set[int]:
    """The places in one sentence's denying clauses. A cue at an `inert` place denies nothing."""
    written, masked, starts = _written(reply, sentence, inert, in_answer)
    spoken = [language for language in LANGUAGES if language.pattern(language.denials).search(masked)]
    idioms = [match.span() for language in spoken for match in language.pattern(language.idioms).finditer(written)]
    cues = [at for at in _starts(masked, spoken, "denials") if not any(start <= at < end for start, end in idioms)]
    if not cues:
        return set()
    links = _starts(written, spoken, "links")
    pauses = [pause.end() for pause in _PAUSE.finditer(written)]
    edges = sorted({0, *pauses, *_starts(masked, spoken, "breaks"), len(written)})
    places: set[int] = set()
    waiting: list[int] = []  # a dependent clause that comes before the one that it depends on
    denying = False
    open_question = False
    for start, end in pairwise(edges):
        inside = [(place, at) for place, at in zip(sentence, starts, strict=True) if start <= at < end]
        if not inside:
            continue
        clause = [place for place, _ in inside]
        linked = any(start <= at <= inside[0][1] for at in links)
        alternative = open_question and start in pauses and (reply[clause[0]].is_name or clause[0] in in_answer)
        denying = any(start <= at < end for at in cues) or (denying and (linked or alternative))
        open_question = denying and (alternative or any(start <= at < end for at in links))
        if denying:
            places.update(clause, waiting)
        leads = (linked and not start) or (end in links and _OWN_SCRIPT.search(written))
        waiting = clause if leads else []
    return places


def _starts(text: str, languages: Sequence[Language], field: str) -> list[int]:
    patterns = (language.pattern(getattr(language, field)) for language in languages)
    return [match.start() for pattern in patterns for match in pattern.finditer(text)]
