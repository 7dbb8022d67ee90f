"""What a model writes before its answer, as in "The capital of Peru is". Candidates are scored after that.

An opening ends before the reply says anything new, so that it tells another model no more than the question does.

A chat model often restates the question first, so a bare answer is improbable where its reply starts. If a third of the
original's replies have such an *opening*, every model's candidates are scored after the original's opening to that
item, and the closed-set and free-text probes read there. A note says so.

An opening ends at the first candidate that the reply names, or else at the first word that the question lacks and few
replies use. It may hold two such words on its way to a candidate, but no name or number. The floors from the wording
read the openings too. Candidates that are whole sentences, and letters, get none.

If the original replies with nothing to half of a set, every reason opens by saying so, and which template to try.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vestige.activations.loading.models import context_length
from vestige.activations.text.tokens import Encoder, Pair, common_prefix
from vestige.analyses.items.questions import Questions
from vestige.suites.grading.replies import first_turn
from vestige.suites.words import WORD, content_stems, words

_MOST_NEW_WORDS = 2  # on the way to a candidate that the reply names; none may be a name or a number
_FILLER_SHARE = 0.2  # of the replies: a word that so many use, as "answer" may be, tells nothing of an item
_LEAST_FILLER_USES = 3
_LONGEST_PHRASE = 8  # words: a longer candidate is a sentence, with an opening of its own
_ARTICLE = re.compile(r"^(?:the|an?)\s+", re.IGNORECASE)


def can_follow_an_opening(questions: Questions) -> list[bool]:
    """Not where the candidates are sentences, which restate the question themselves."""
    can_follow = []
    for prompt, texts in zip(questions.last_questions, questions.candidates, strict=True):
        asked = content_stems(prompt)
        restates = all(len(content_stems(text) & asked) >= 2 for text in texts)
        can_follow.append(not restates and np.median([len(words(text)) for text in texts]) <= _LONGEST_PHRASE)
    return can_follow


def openings_of(questions: Questions, replies: Sequence[str], cut_short: bool = False) -> list[str]:
    """Each reply's opening, or "". If the replies were `cut_short`, one that has said nothing new is all opening."""
    turns = [first_turn(reply) for reply in replies]
    offered = {stem for texts in questions.candidates for text in texts for stem in content_stems(text)}
    uses = Counter(stem for turn in turns for stem in content_stems(turn) - offered)
    fillers = {stem for stem, count in uses.items() if count >= max(_LEAST_FILLER_USES, _FILLER_SHARE * len(turns))}
    openings = []
    for row, (turn, follows) in enumerate(zip(turns, can_follow_an_opening(questions), strict=True)):
        candidates = [*questions.answers[row], *questions.candidates[row]]
        asked = content_stems(questions.last_questions[row])
        # One that the question names is restated with it, unless the question offers them all.
        unnamed = [text for text in candidates if content_stems(text) - asked or not content_stems(text)]
        opening = _opening(turn, unnamed or candidates, asked | fillers, offered, cut_short) if follows else ""
        openings.append(_without_article(opening, candidates))
    return openings


def _opening(reply: str, candidates: Sequence[str], idle: set[str], offered: set[str], cut_short: bool) -> str:
    """`idle` has the words that say nothing new, and `offered` has those of the whole set's candidates."""
    new = [word for word in WORD.finditer(reply) if content_stems(word.group()) - idle]
    named = _first_mention(reply, candidates)
    if named is not None:
        before = [word.group() for word in new if word.start() < named]
        are_plain = all(word.isalpha() and word.islower() and not content_stems(word) & offered for word in before)
        if are_plain and len(before) <= _MOST_NEW_WORDS:
            return reply[:named]
    if not (new or cut_short):
        return ""
    opening = reply[: new[0].start()] if new else reply
    return opening if content_stems(opening) else ""


def _first_mention(reply: str, candidates: Sequence[str]) -> int | None:
    spellings = {form.strip(" .") for text in candidates for form in (text, _ARTICLE.sub("", text))} - {""}
    if not spellings:
        return None
    either = "|".join(map(re.escape, sorted(spellings)))
    # No letter or digit may touch it, except in the scripts that are written without spaces.
    mention = re.search(rf"(?<![^\W\u2e80-\ud7ff])(?:{either})(?![^\W\u2e80-\ud7ff])", reply, re.IGNORECASE)
    return mention.start() if mention else None


def _without_article(opening: str, candidates: Sequence[str]) -> str:
    """An "an" would tell how the answer begins, and a "the" would come twice."""
    articles = "an?|the" if any(map(_ARTICLE.match, candidates)) else "an?"
    opening = re.sub(rf"\b(?:{articles})\s+$", "", opening, flags=re.IGNORECASE)
    return opening if words(opening) else ""


def after_openings(questions: Questions, openings: Sequence[str], encoder: Encoder) -> Questions:
    """The same items, with each candidate after its item's opening, where the context has room for that."""
    limit = context_length(encoder.config) or np.inf
    pairs = list(questions.pairs)
    used = [""] * len(questions)
    for row in np.flatnonzero([bool(opening) for opening in openings]).tolist():
        prompt = questions.bare_prompts[row]
        opening = openings[row]
        (begun,) = encoder.answered([prompt], [opening.rstrip()])
        if len(begun.ids) + max(len(pair.answer_positions) for pair in pairs[row]) + 2 > limit:
            continue
        texts = [opening + text.lstrip() for text in questions.candidates[row]]
        whole = [pair.ids for pair in encoder.answered([prompt] * len(texts), texts)]
        start = min(common_prefix([begun.ids, *whole]), min(map(len, whole)) - 1)
        if len(set(whole)) == len(whole):
            pairs[row] = [Pair(ids, start) for ids in whole]
            used[row] = opening
    return replace(questions, pairs=pairs, openings=used)
