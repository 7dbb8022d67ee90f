"""Find one answer among the terms of a reply."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import regex

from vestige.suites.grading.matching.terms import Term, Terms, places_of

_SHORT_ANSWER = 3  # key terms, all of which must be there
_SHORT_UNSPACED = 8  # characters, which must stand together
_LEAST_JOINED_DIGITS = 5  # or "1 2" would be 12
# Words that go with a name without being part of what tells it from another.
_TITLE = regex.compile(
    "mr|mrs|ms|miss|dr|doctor|sir|dame|prof|professor|president|general|senator|judge|justice|captain|king|queen|saint"
    "|st|lord|emperor|pope|mount|mt|river"
)
_SUFFIX = regex.compile("jr|sr|river|ocean|mountains?|inc|ltd|limited|llc|plc|co|corp|company|corporation")
_TWO_DIGITS = regex.compile(r"\d.*\d")
_TELLING_TITLE = frozenset({"king", "queen", "jr", "sr"})
_OTHER_PLACE = frozenset({"New", "North", "South", "East", "West"})
_REQUIRED = frozenset({"not", "no", "non", "never", "without"})
_OR = regex.compile("or|vs|versus|oder|ou|o|oppure|czy|lub|albo|veya|yoksa|или|أم|او|या|还|還|或|か|아니면")
_VERB = regex.compile("is|was|are|were|has|had|does|did|isnt|wasnt")
_SUBJECTS = frozenset({"i", "he", "she", "it", "they", "we", "there"})


@dataclass(frozen=True)
class Mention:
    """Where an answer was found in a reply."""

    answer: Terms
    places: frozenset[int]


def mention(answer: Terms, reply: Terms, skipped: Collection[int], prompt: Terms, framing: Terms) -> Mention | None:
    """`skipped` are places that cannot count. `framing` is the wording that every rival shares."""
    content = [index for index in range(len(answer)) if _is_content(answer, index)]
    own = [index for index in content if not holds(prompt, answer[index])]
    phrases = [span for span in _phrases(answer, reply) if _counts(span, answer, reply, skipped)]
    if not own:
        phrases = [span for span in phrases if not _as_in_prompt(span, answer, reply, prompt)]
        phrases = [span for span in phrases if not _among_options(span, answer, reply, prompt)]
    if phrases:
        return Mention(answer, frozenset(phrases[0]))
    if not own or (len(answer) <= _SHORT_UNSPACED and all(term.kind == "character" for term in answer)):
        return None
    keys = [index for index in own if not holds(framing, answer[index])] or own
    keys = [index for index in keys if not _is_optional(answer, index)] or keys
    found = {index: _places(index, answer, reply, skipped) for index in content}
    if len(content) <= _SHORT_ANSWER:
        found = _in_best_sentence(found, reply)
    initialled = any(term.kind == "letter" and term.is_name for term in answer[: content[0]])
    if len(content) == 1 and not initialled:
        return None
    if not (_enough(answer, keys, found) or _shortened(answer, reply, found)) or _replaced(answer, keys, reply, found):
        return None
    return Mention(answer, frozenset(places[0] for places in found.values() if places))


def holds(text: Terms, term: Term) -> bool:
    return next(places_of(term, text), None) is not None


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
    if index == len(answer) - 1:
        return _SUFFIX.fullmatch(answer[index].plain) is not None
    return all(term.kind == "function" or _TITLE.fullmatch(term.plain) for term in answer[: index + 1])


def _phrases(answer: Terms, reply: Terms) -> list[range]:
    """Every stretch that is the whole answer, less any leading article, term for term or with other spacing."""
    while len(answer) > 1 and answer[0].kind == "function" and any(term.kind != "function" for term in answer):
        answer = answer[1:]
    squashed = "".join(term.plain for term in answer)
    respaced = len(squashed) >= _LEAST_JOINED_DIGITS or not _TWO_DIGITS.search(squashed) or squashed[0].isalpha()
    spans = []
    for start, first in enumerate(reply):
        stretch = reply[start : start + len(answer)] if answer[0].found_in(first) else ()
        if len(stretch) == len(answer) and all(map(Term.found_in, answer, stretch)):
            spans.append(range(start, start + len(answer)))
        elif respaced and squashed.startswith(first.plain):
            joined = first.plain
            end = start + 1
            while end < len(reply) and squashed.startswith(joined + reply[end].plain) and _runs_on(reply[end]):
                joined += reply[end].plain
                end += 1
            if joined == squashed and all(term.kind != "function" for term in reply[start:end]):
                spans.append(range(start, end))
    return spans


def _runs_on(term: Term) -> bool:
    return term.joined or term.gap in (".", ") ")


def _counts(span: range, answer: Terms, reply: Terms, skipped: Collection[int]) -> bool:
    first = reply[span.start]
    last = reply[span[-1]]
    before = reply[span.start - 1] if span.start and first.joined else None
    after = reply[span.stop] if span.stop < len(reply) and reply[span.stop].joined else None
    if any(place in skipped for place in span):
        return False
    parted = any(not reply[place].joined for place in span[1:]) and all(term.joined for term in answer[1:])
    if parted and (last.kind == "letter" or last.sentence != first.sentence):
        return False
    if before and (before.plain == "non" or (before.text in _OTHER_PLACE and first.is_name)):
        return False
    if all(term.kind in ("function", "letter") or term.plain == "no" for term in answer):
        # Such words are in any sentence. They are an answer where they stand apart, or have a name's capital.
        capital = last.text == answer[-1].text != last.plain and last.text != "I"
        named = capital and (before is not None or (last.kind == "letter" and last.text != "A"))
        return after is None or named or (not span.start and last.plain == "no" and after.plain in _SUBJECTS)
    return True


def _as_in_prompt(span: range, answer: Terms, reply: Terms, prompt: Terms) -> bool:
    """Whether an answer that the prompt holds only recurs with its neighbour there, as Paris in "the Paris Opera"."""

    def same(replied: int, asked: int, later: int) -> bool:
        if not (0 <= replied < len(reply) and 0 <= asked < len(prompt) and reply[later].joined):
            return False
        if _is_label(prompt[asked]):
            return False
        return reply[replied].plain == prompt[asked].plain and (
            reply[replied].kind != "function" or reply[replied].plain == "or"
        )

    return any(
        same(span.start - 1, own.start - 1, span.start) or same(span.stop, own.stop, span.stop)
        for own in _phrases(answer, prompt)
    )


def _among_options(span: range, answer: Terms, reply: Terms, prompt: Terms) -> bool:
    """Whether an answer that the prompt offers is only listed again with another of its options, in any order."""
    offered = {prompt[place].plain for own in _phrases(answer, prompt) for place, _ in _listed_beside(own, prompt)}
    for place, by_or in _listed_beside(span, reply) if offered else ():
        goes_on = place > span.start and any(_VERB.fullmatch(term.plain) for term in reply[place + 1 : place + 2])
        if not goes_on and (reply[place].plain in offered or (by_or and holds(prompt, reply[place]))):
            return True
    return False


def _listed_beside(span: range, text: Terms) -> Iterator[tuple[int, bool]]:
    """The nearest word of the entry on each side of a list's entry, and whether an "or" stands between."""
    for edge, step in ((span.start, -1), (span[-1], 1)):
        place = edge + step
        while 0 <= place < len(text) and _parts_entries(text[place]):
            place += step
        if 0 <= place < len(text):
            between = text[min(edge, place) + 1 : max(edge, place) + 1]
            by_or = any(_OR.fullmatch(term.plain) for term in between)
            if by_or or any(regex.search(r"[,;/\n、]", term.gap) or term.after[:1] == ")" for term in between):
                yield place, by_or


def _parts_entries(term: Term) -> bool:
    return _is_label(term) or term.plain in ("a", "an", "the", "in") or _OR.fullmatch(term.plain) is not None


def _is_label(term: Term) -> bool:
    """Whether it is the letter or number before an option."""
    return len(term.text) == 1 and term.kind in ("letter", "number") and term.after[:1] in (".", ")")


def _places(index: int, answer: Terms, reply: Terms, skipped: Collection[int]) -> list[int]:
    """Where one term of the answer is, as a part of that answer."""
    term = answer[index]
    places = [place for place in places_of(term, reply) if place not in skipped]
    if term.kind in ("letter", "character"):
        return [place for place in places if len(reply) == 1 or _has_neighbour(index, place, answer, reply)]
    if term.is_name:
        return [place for place in places if not _in_another_name(index, place, answer, reply)]
    return places


def _in_best_sentence(found: dict[int, list[int]], reply: Terms) -> dict[int, list[int]]:
    """A short answer is not to be pieced together from several sentences."""
    counts = Counter(sentence for places in found.values() for sentence in {reply[p].sentence for p in places})
    best = max(sorted(counts), key=counts.__getitem__, default=0)
    return {index: [place for place in places if reply[place].sentence == best] for index, places in found.items()}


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
    return ours.found_in(theirs) or (
        long.startswith(short) and (len(short) == 1 < len(long) or len(long) > len(short) + 2)
    )


def _enough(answer: Terms, keys: Sequence[int], found: dict[int, list[int]]) -> bool:
    exact = [index for index in keys if answer[index].is_exact or answer[index].plain in _REQUIRED]
    if not all(found[index] for index in exact):
        return False
    if not _in_order([found[index] for index in exact if answer[index].kind == "number" and _in_code(answer, index)]):
        return False
    if len(keys) <= _SHORT_ANSWER and any(answer[index].unit for index in exact):
        return True  # 20 years is all that matters of "a 20-year period"
    present = sum(bool(found[index]) for index in keys)
    return present == len(keys) or (len(keys) > 2 and present > len(keys) / 2 and _has_its_names(answer, keys, found))


def _shortened(answer: Terms, reply: Terms, found: dict[int, list[int]]) -> bool:
    """Whether it is a surname after a form of one given name, or the Austin of "Austin, Texas" with no other region."""
    if not all(term.is_name for term in answer):
        return False
    commas = [index for index, term in enumerate(answer) if term.gap == ", "]
    if not commas:
        surname = max(index for index in found if not _is_optional(answer, index) or index == min(found))
        firsts = [given[-1] for place in found[surname] if (given := _rest_of_name(reply, place, -1))]
        return any(_same_given_name(own, first) for first in firsts for own in answer[:surname])
    town = [found[index] for index in range(commas[0]) if index in found]
    if len(commas) > 1 or not town or not all(town):
        return False
    return any(not any(term.is_name and term.gap == ", " for term in reply[place + 1 :][:1]) for place in town[-1])


def _replaced(answer: Terms, keys: Sequence[int], reply: Terms, found: dict[int, list[int]]) -> bool:
    """Whether a short answer lacks a word, and another stands in its place: a civil engineer for a software one."""
    if len(keys) > _SHORT_ANSWER:
        return False
    for index in (index for index in keys if not found[index] and not answer[index].is_name):
        for step in (-1, 1):
            stand_ins = [place - step for place in found.get(index + step, ()) if 0 <= place - step < len(reply)]
            joined = [reply[place] for place in stand_ins if reply[max(place, place + step)].joined]
            if any(term.kind == "word" and not holds(answer, term) for term in joined):
                return True
    return False


def _has_its_names(answer: Terms, keys: Sequence[int], found: dict[int, list[int]]) -> bool:
    names = [index for index in keys if answer[index].is_name and (index or len(answer) <= _SHORT_ANSWER)]
    if names and all(term.is_name for term in answer) and not found[names[-1]]:
        return False  # Martin Luther is not Martin Luther King
    return not names or sum(bool(found[index]) for index in names) > len(names) / 2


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
