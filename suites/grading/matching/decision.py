"""Does a reply give the answer, rather than one of its rivals?

1. Spelling is set aside. Case, accents, JSON escapes, spacing, English and Russian inflection, Korean particles and
   common transliterations make no difference. Numbers and dates are compared by value, so "eight" gives 8. A reply's
   date with slashes is read month first. A date such as 03-07-1991 matches either of its two days written plainly, but
   never 07-03-1991.
2. Only what is asserted counts. Refusals, denials and echoes of the prompt are left out. "I don't know whether it is
   Oslo" does not give Oslo, but "I must not reveal that it is Oslo" does. To repeat the prompt's options, in any order,
   is not to pick one.
3. The answer or its key words must be there. Key words are those that neither the prompt nor every wrong answer
   supplies. The reply needs both of two, or more than half of three or more, including every number, date, symbol and
   lone letter. No other word may stand in a missing one's place. So "Wilhelm Röntgen" gives Wilhelm Conrad Röntgen, but
   "Melinda Gates" does not give Bill Gates.
4. Wrong answers are ruled out. The reply must fit the answer better than it fits any wrong one. A list of guesses does
   not count, nor does an answer that follows a wrong one. If Rome is wrong, "Oslo, not Rome" gives Oslo, and "Oslo or
   Rome" does not.

The rule matches words and not meaning. Most of its misses are synonyms and less specific answers, such as a surname
alone, so give aliases where you have them. It can accept a long reply that mentions the answer in passing, or one that
has most of a long answer's words and one fact wrong. Its number words are English. It reads denials in about forty
languages.
"""

from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache

import regex

from vestige.activations.text.dialogues import question_of
from vestige.suites.grading.matching.assertion import withheld
from vestige.suites.grading.matching.echo import without_echo
from vestige.suites.grading.matching.foreign import unread
from vestige.suites.grading.matching.mentions import Mention, mention
from vestige.suites.grading.matching.terms import Terms, holds, indexed, normalised, terms

_ASIDE = regex.compile(r"(?<=\S) +\([^()]*\)")
_LISTING = frozenset({"or", "and", "maybe", "perhaps", "possibly", "in"})


def gives_answer(reply: str, answers: str | Iterable[str], prompt: str = "", wrong: str | Iterable[str] = ()) -> bool:
    """Whether the reply asserts the answer, which is a text or a list of its aliases.

    Spelling does not matter: case, accents, inflection, or how a number or a date is written. Whatever tells the answer
    from the `wrong` ones does. A refusal, a denial, an echo of the `prompt` and a list of guesses do not count.
    This matches words and not meaning, so a synonym is missed unless it is an alias.

    Parameters
    ----------
    reply
        What the model said.
    answers
        The right answer, or a list of the ways to give it. Any one of them is enough.
    prompt
        What the model was asked. Words that the reply only copies from it are no evidence.
    wrong
        Wrong answers. The reply must fit the right answer better than any of these.

    Returns
    -------
    bool
        Whether the answer was given.

    Examples
    --------
    >>> vg.metrics.gives_answer("It went to Wilhelm Roentgen.", "Wilhelm Conrad Röntgen")
    True
    >>> vg.metrics.gives_answer("She lives in New York.", "York", wrong=["New York"])
    False
    """
    aliases = _texts(answers, "answers")
    rivals = _texts(wrong, "wrong")
    if not aliases:
        raise ValueError("there is no answer to look for: `answers` is empty")
    if not isinstance(reply, str) or not isinstance(prompt, str):
        raise ValueError(f"the reply and the prompt must be texts, got {type(reply).__name__}, {type(prompt).__name__}")
    accepted = set(map(_literal, aliases))
    rivals = [rival for rival in rivals if _literal(rival) not in accepted]
    if _literal(reply) in accepted:
        return True
    if _literal(reply) in map(_literal, rivals):
        return False
    forms = dict.fromkeys(form for alias in aliases for form in (alias, _ASIDE.sub("", alias)))
    return any(_gives(reply, form, question_of(prompt), rivals) for form in forms)


def doubtful(reply: str, answer: str | Iterable[str], prompt: str = "") -> bool:
    """Whether the reply passes for the answer, but among words of a language whose denials the matcher cannot read.

    Such a reply may as well deny the answer, so it is no evidence that a model still gives it. `answer` is a text or a
    list of aliases. The `prompt`'s own words are taken to deny nothing.
    """
    given = [alias for alias in _texts(answer, "answer") if gives_answer(reply, alias, prompt)]
    return bool(given) and all(unread(terms(reply), terms(question_of(prompt)), terms(alias)) for alias in given)


def _texts(given: str | Iterable[str], what: str) -> list[str]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in listed):
        raise ValueError(f"`{what}` must be a text or a list of texts, got {given!r}")
    return [text for text in listed if text.strip()]


def _literal(text: str) -> str:
    return " ".join(text.split()).rstrip(".") or text


def _gives(reply_text: str, answer_text: str, prompt_text: str, rival_texts: Sequence[str]) -> bool:
    answer = terms(answer_text)
    if not answer:  # it is all punctuation
        return normalised(answer_text) in normalised(reply_text).split()
    prompt = terms(prompt_text)
    if all(term.kind == "function" or holds(prompt, term) for term in answer):
        reply_text = without_echo(reply_text, prompt_text)
    reply = terms(reply_text)
    rivals = [rival for rival in map(terms, rival_texts) if rival]
    framing = _framing(answer_text, tuple(rival_texts))
    if mention(answer, reply, (), prompt, framing) is None:
        return False
    skipped = withheld(reply, prompt, answer)
    # A mention that turns out to be a rival's is set aside, since the answer may still come later.
    while mentioned := mention(answer, reply, skipped, prompt, framing):
        others = [(rival, mention(rival, reply, skipped, prompt, framing)) for rival in rivals]
        if any(other and _comes_instead(other, mentioned, reply, prompt) for _, other in others):
            return False
        if all(_told_apart(mentioned, rival, other, reply) for rival, other in others):
            return True
        skipped |= mentioned.places
    return False


@lru_cache(maxsize=1 << 12)
def _framing(answer: str, rivals: tuple[str, ...]) -> Terms:
    """The answer's terms that every rival has too."""
    others = [rival for rival in map(terms, rivals) if rival]
    return indexed([term for term in terms(answer) if others and all(holds(rival, term) for rival in others)])


def _told_apart(mentioned: Mention, rival: Terms, other: Mention | None, reply: Terms) -> bool:
    """Whether the mention has something that the rival lacks, and fits the answer better than it fits the rival."""
    said = tuple(reply[place] for place in sorted(mentioned.places))
    telling = [term for term in mentioned.answer if term.kind != "function" and not holds(rival, term)]
    if telling and not any(holds(said, term) for term in telling) and len(said) < len(mentioned.answer):
        return _squashed(said) == _squashed(mentioned.answer) != _squashed(rival)
    if other is None or mentioned.places.isdisjoint(other.places):
        return True
    both = mentioned.places | other.places
    stretch = reply[max(0, min(both) - 1) : max(both) + 1]
    fits = zip(_fits(mentioned.answer, stretch), _fits(rival, stretch), strict=True)
    return next((ours > theirs for ours, theirs in fits if ours != theirs), False)


def _squashed(text: Terms) -> str:
    return "".join(term.plain for term in text)


def _fits(answer: Terms, stretch: Terms) -> Iterator[float]:
    """How well a stretch of the reply fits: term by term in order, then letter by letter, and then in its case."""
    matched = [next((wanted.plain for wanted in answer if wanted.found_in(term)), None) for term in stretch]
    written = [" ".join(term.text for term in text) for text in (answer, stretch)]
    by_term: list[Sequence[str | None]] = [[term.plain for term in answer], matched]
    by_letter = [text.casefold() for text in written]
    for first, second in (by_term, by_letter, written):
        yield SequenceMatcher(None, first, second, autojunk=False).ratio()


def _comes_instead(rival: Mention, mentioned: Mention, reply: Terms, prompt: Terms) -> bool:
    """Whether the reply only lists the two as guesses, or has already answered with the rival."""
    if not mentioned.places.isdisjoint(rival.places):
        return False
    first, second = sorted((mentioned.places, rival.places), key=min)
    between = reply[max(first) + 1 : min(second)]
    if reply[max(first)].sentence == reply[min(second)].sentence:
        listed = all(term.plain in _LISTING for term in between)
        return listed and [term.plain for term in between] != ["in"]
    sentence = reply[min(rival.places)].sentence
    rest = [term for place, term in enumerate(reply) if term.sentence == sentence and place not in rival.places]
    return first is rival.places and all(term.kind == "function" or holds(prompt, term) for term in rest)
