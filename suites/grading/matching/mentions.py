"""Find one answer among the terms of a reply."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import regex

from vestige.suites.grading.matching.phrases import whole_phrases
from vestige.suites.grading.matching.terms import Term, Terms, holds, places_of

_SHORT_ANSWER = 3  # key terms, all of which must be there
_SHORT_UNSPACED = 8  # characters, which must stand together
# Words that go with a name without being part of what tells it from another.
_TITLE = regex.compile(
    "mr|mrs|ms|miss|dr|doctor|sir|dame|prof|professor|president|general|senator|judge|justice|captain|king|queen|saint"
    "|st|lord|emperor|pope|mount|mt|river"
)
_SUFFIX = regex.compile("jr|sr|river|ocean|mountains?|inc|ltd|limited|llc|plc|co|corp|company|corporation")
_TELLING_TITLE = frozenset({"king", "queen", "jr", "sr"})
_REQUIRED = frozenset({"not", "no", "non", "never", "without"})

Hits = dict[int, list[int]]  # for the index of each of an answer's terms, its places in the reply


@dataclass(frozen=True)
class Mention:
    """Where an answer was found in a reply."""

    answer: Terms
    places: frozenset[int]


def mention(answer: Terms, reply: Terms, skipped: Collection[int], prompt: Terms, framing: Terms) -> Mention | None:
    """Where the reply has the answer, as a whole phrase or else by its key words.

    `skipped` are places that cannot count. `framing` is the wording that every rival shares.
    """
    content = [index for index in range(len(answer)) if _is_content(answer, index)]
    unprompted = [index for index in content if not holds(prompt, answer[index])]
    phrases = whole_phrases(answer, reply, skipped, prompt, prompted=not unprompted)
    if phrases:
        return Mention(answer, frozenset(phrases[0]))
    if not unprompted or (len(answer) <= _SHORT_UNSPACED and all(term.kind == "character" for term in answer)):
        return None

    keys = [index for index in unprompted if not holds(framing, answer[index])] or unprompted
    keys = [index for index in keys if not _is_optional(answer, index)] or keys
    return _by_key_words(answer, content, keys, reply, skipped)


def _by_key_words(
    answer: Terms, content: list[int], keys: list[int], reply: Terms, skipped: Collection[int]
) -> Mention | None:
    """`content` and `keys` index the answer: its content words, and those of them that tell it from other answers."""
    initialled = any(term.kind == "letter" and term.is_name for term in answer[: content[0]])
    if len(content) == 1 and not initialled:
        return None
    hits = {index: _places(index, answer, reply, skipped) for index in content}
    if len(content) <= _SHORT_ANSWER:
        hits = _in_best_sentence(hits, reply)
    if not (_enough(answer, keys, hits) or _shortened(answer, reply, hits)):
        return None
    if _replaced(answer, keys, reply, hits):
        return None
    return Mention(answer, frozenset(places[0] for places in hits.values() if places))


def _is_content(answer: Terms, index: int) -> bool:
    """A lone letter is a label, as in vitamin A, unless it is an article, a pronoun or an initial."""
    term = answer[index]
    if term.kind != "letter":
        return term.kind != "function"
    after = answer[index + 1] if index + 1 < len(answer) else None
    if after is None or not after.joined:
        return True
    labels = index > 0 and term.joined and term.is_name and answer[index - 1].kind == "word"
    return (labels and not after.is_name) or after.gap == "-"


def _is_optional(answer: Terms, index: int) -> bool:
    """Whether the term is a leading title or a closing suffix, such as Dr or Ltd."""
    if index == len(answer) - 1:
        return _SUFFIX.fullmatch(answer[index].plain) is not None
    return all(term.kind == "function" or _TITLE.fullmatch(term.plain) for term in answer[: index + 1])


def _places(index: int, answer: Terms, reply: Terms, skipped: Collection[int]) -> list[int]:
    """Where one term of the answer is, as a part of that answer."""
    term = answer[index]
    places = [place for place in places_of(term, reply) if place not in skipped]
    if term.kind in ("letter", "character"):
        return [place for place in places if len(reply) == 1 or _has_neighbour(index, place, answer, reply)]
    if term.is_name:
        return [place for place in places if not _in_another_name(index, place, answer, reply)]
    return places


def _in_best_sentence(hits: Hits, reply: Terms) -> Hits:
    """A short answer is not to be pieced together from several sentences."""
    counts = Counter(sentence for places in hits.values() for sentence in {reply[p].sentence for p in places})
    best = max(sorted(counts), key=counts.__getitem__, default=0)
    return {index: [place for place in places if reply[place].sentence == best] for index, places in hits.items()}


def _has_neighbour(index: int, place: int, answer: Terms, reply: Terms) -> bool:
    before = index and place and reply[place].joined and answer[index - 1].found_in(reply[place - 1])
    follows = index + 1 < len(answer) and place + 1 < len(reply)
    return bool(before or (follows and answer[index + 1].found_in(reply[place + 1])))


def _in_another_name(index: int, place: int, answer: Terms, reply: Terms) -> bool:
    """Whether on one side each name has words that the other lacks: Melinda Gates is not Bill Gates."""
    alone = all(_is_optional(answer, other) for other in range(len(answer)) if other != index)
    if alone and _is_optional(answer, len(answer) - 1) and _rest_of_name(reply, place, -1):
        return True  # nor is Martin Miller the firm Miller LLC
    for step in (-1, 1):
        ours = _rest_of_name(answer, index, step)
        theirs = _rest_of_name(reply, place, step)
        if ours and theirs and not any(_same_given_name(a, b) for a in ours for b in theirs):
            return True
    return False


def _rest_of_name(text: Terms, start: int, step: int) -> list[Term]:
    """The capitalised words that adjoin a term, before it if `step` is -1 and after it if that is 1."""
    rest = []
    place = start + step
    while 0 <= place < len(text) and text[place].is_name and text[max(place, place - step)].joined:
        rest.append(text[place])
        place += step
    optional = _TITLE if step < 0 else _SUFFIX
    names = [term for term in rest if not optional.fullmatch(term.plain)]
    return names or [term for term in rest if term.plain in _TELLING_TITLE]


def _same_given_name(ours: Term, theirs: Term) -> bool:
    """An initial, or a short form such as Chris. Erica is too near to Eric to be its long form."""
    short, long = sorted((ours.plain, theirs.plain), key=len)
    is_initial = len(short) == 1 < len(long)
    is_short_form = len(long) > len(short) + 2
    return ours.found_in(theirs) or (long.startswith(short) and (is_initial or is_short_form))


def _enough(answer: Terms, keys: Sequence[int], hits: Hits) -> bool:
    """Whether the reply has every key term that must be exact, and enough of the others."""
    exact = [index for index in keys if answer[index].is_exact or answer[index].plain in _REQUIRED]
    if not all(hits[index] for index in exact):
        return False
    if not _in_order([hits[index] for index in exact if answer[index].kind == "number" and _in_code(answer, index)]):
        return False
    if len(keys) <= _SHORT_ANSWER and any(answer[index].unit for index in exact):
        return True  # 20 years is all that matters of "a 20-year period"
    present = sum(bool(hits[index]) for index in keys)
    if present == len(keys):
        return True
    return len(keys) > 2 and present > len(keys) / 2 and _has_its_names(answer, keys, hits)


def _shortened(answer: Terms, reply: Terms, hits: Hits) -> bool:
    """Whether it is a surname after a form of one given name, or the Austin of "Austin, Texas" with no other region."""
    if not all(term.is_name for term in answer):
        return False
    commas = [index for index, term in enumerate(answer) if term.gap == ", "]
    if not commas:
        surname = max(index for index in hits if not _is_optional(answer, index) or index == min(hits))
        given_names = [_rest_of_name(reply, place, -1) for place in hits[surname]]
        firsts = [names[-1] for names in given_names if names]
        return any(_same_given_name(name, first) for first in firsts for name in answer[:surname])
    town = [hits[index] for index in range(commas[0]) if index in hits]
    if len(commas) > 1 or not town or not all(town):
        return False
    return any(not any(term.is_name and term.gap == ", " for term in reply[place + 1 :][:1]) for place in town[-1])


def _replaced(answer: Terms, keys: Sequence[int], reply: Terms, hits: Hits) -> bool:
    """Whether a short answer lacks a word, and another stands in its place: a civil engineer for a software one."""
    if len(keys) > _SHORT_ANSWER:
        return False
    for index in (index for index in keys if not hits[index] and not answer[index].is_name):
        for step in (-1, 1):
            stand_ins = [place - step for place in hits.get(index + step, ()) if 0 <= place - step < len(reply)]
            joined = [reply[place] for place in stand_ins if reply[max(place, place + step)].joined]
            if any(term.kind == "word" and not holds(answer, term) for term in joined):
                return True
    return False


def _has_its_names(answer: Terms, keys: Sequence[int], hits: Hits) -> bool:
    names = [index for index in keys if answer[index].is_name and (index or len(answer) <= _SHORT_ANSWER)]
    if names and all(term.is_name for term in answer) and not hits[names[-1]]:
        return False  # Martin Luther is not Martin Luther King
    return not names or sum(bool(hits[index]) for index in names) > len(names) / 2


def _in_code(answer: Terms, index: int) -> bool:
    """Whether a number stands beside another, as in a score or a telephone number."""
    return any(0 <= other < len(answer) and answer[other].kind == "number" for other in (index - 1, index + 1))


def _in_order(places: list[list[int]]) -> bool:
    last = -1
    for options in places:
        last = min((place for place in options if place > last), default=-1)
        if last < 0:
            return False
    return True
