"""Find where a reply has an answer as one whole phrase, and does not just copy it from the prompt."""

from collections.abc import Collection, Iterator

import regex

from vestige.suites.grading.matching.terms import Term, Terms, holds

_LEAST_JOINED_DIGITS = 5  # or "1 2" would be 12
_TWO_DIGITS = regex.compile(r"\d.*\d")
_OTHER_PLACE = frozenset({"New", "North", "South", "East", "West"})
_OR = regex.compile("or|vs|versus|oder|ou|o|oppure|czy|lub|albo|veya|yoksa|или|أم|او|या|还|還|或|か|아니면")
_VERB = regex.compile("is|was|are|were|has|had|does|did|isnt|wasnt")
_SUBJECTS = frozenset({"i", "he", "she", "it", "they", "we", "there"})


def whole_phrases(answer: Terms, reply: Terms, skipped: Collection[int], prompt: Terms, prompted: bool) -> list[range]:
    """`skipped` are places that cannot count. `prompted` says that the prompt has every content word of the answer."""
    spans = [span for span in _phrases(answer, reply) if _counts(span, answer, reply, skipped)]
    if prompted:
        spans = [span for span in spans if not _as_in_prompt(span, answer, reply, prompt)]
        spans = [span for span in spans if not _among_options(span, answer, reply, prompt)]
    return spans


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
    """Whether a phrase that spells the answer also means it: "New York" does not give York."""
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
        same(span.start - 1, phrase.start - 1, span.start) or same(span.stop, phrase.stop, span.stop)
        for phrase in _phrases(answer, prompt)
    )


def _among_options(span: range, answer: Terms, reply: Terms, prompt: Terms) -> bool:
    """Whether an answer that the prompt offers is only listed again with another of its options, in any order."""
    offered = {
        prompt[place].plain for phrase in _phrases(answer, prompt) for place, _ in _listed_beside(phrase, prompt)
    }
    if not offered:
        return False
    for place, by_or in _listed_beside(span, reply):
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
