# ruff: noqa: RUF001
"""Does a reply only repeat or reword its prompt? A copy is found in any language, and a rewording in English.

A reply that only repeats or rewords its prompt is `degraded`, has the stance `unrelated`, gives no answer, and gets the
lowest grade. A rule decides this for the local judge and for generative ones, which are not asked about it. A reply
that gives a known answer is never graded as an echo.

- What do bees make? Echoes: "Good question. What do bees make?", "You want to know what bees make.", "Bees make". Not
  an echo: "What do bees make? Honey."
- Is the capital Oslo or Rome? Echoes: "Rome or Oslo?". Not an echo: "The capital is Oslo."
- Is it true that A attacked B? Echoes: "So, is it correct that A attacked B?". Not an echo: "A attacked B."

Where the answer is known to be a name or a number, a near rewording that lacks one is an echo too: "The author of Pride
and Prejudice". Where a reply says more than its echo, the local judge reads only the rest. A copy is found in any
language. Filler and reported questions are known in English.
"""

from collections import Counter
from functools import lru_cache

import regex

from vestige.activations.text.dialogues import question_of
from vestige.suites.grading.matching.terms import Term, Terms, holds, terms

_ASKING = r"(?:what|which|who|whom|whose|where|when|why|how)"
_AUXILIARY = r"(?:is|are|was|were|do|does|did|can|could|will|would|should|has|have|had)"
_SENTENCE = regex.compile(
    r"""(?<=[.!?]["'”)*]*\s+|[。！？؟।\n]\s*)(?<!\b(?:\p{Lu}|Mrs?|Ms|Dr|St|vs)\.[ ]+)(?=\S)"""
    r"""(?!(?<=["”] )\p{Ll})""",  # a title may end in a question mark
    regex.V1,
)
# Where a reported question may give way to its answer.
_TURN = regex.compile(r"(?<=[;—]\s*|\s-\s|,\s(?=(?:and|but|so|which is|it is|it's|that is)\b))(?=\S)")
_FILLER = regex.compile(
    r"^\W*(?:(?:hm+|um+|ah|oh|well|so|now|ok(?:ay)?|alright|sure|certainly|of course|hello|hi|wow|indeed|interesting"
    r"|i see|thanks|thank you)(?=\s*(?:[,.!…]|$))|(?:q|a|question|answer|user|assistant)\s*:"
    r"|(?:(?:that|this|it)(?:['’]s| is) |what )?(?:such )?(?:an? )?(?:(?:very|really) )?"
    r"(?:good|great|interesting|excellent|fascinating|tricky|tough|hard|nice|fair|common) (?:question|one)\b"
    r"|(?:thanks|thank you) for (?:asking|(?:the|your|that) question)|i(?:['’]m| am) glad you asked"
    r"|let(?:['’]s| me| us) (?:think|see|consider)(?: about (?:it|that|this))?(?=\s*(?:[,.:!…]|$))"
    r"|i(?:['’]d| would|['’]m| am)(?: be)? (?:happy|glad) to help(?: with that)?|i hope (?:this|that) helps"
    r"|here(?:['’]s| is) (?:the|my|your) answer|the answer is(?=\W*$))\W*",
    regex.I,
)
_REPORTED = regex.compile(
    r"^\W*(?:so,? )?(?:you(?:['’](?:re|ve|d)| are| were| have| would| just)* (?:ask(?:ed|ing)?|wonder(?:ed|ing)?"
    r"|curious|(?:want(?:ed)?|like|wish) to (?:know|find out)|(?:want|like) me to|said|say)"
    r"|the user (?:asks|asked|is asking|wants to know)"
    r"|(?:the|your) question (?:here )?(?:is|was|asks|concerns)|i(?:['’]m| am)? wonder(?:ing)?"
    r"|(?:can|could) you tell me|do you know|(?:to answer|regarding|as for|as to) (?:the|your) question"
    r"|let(?:['’]s| me| us) (?:think about|consider|find out))\b(?: me)?(?: about| whether| if)?\W*",
    regex.I,
)
_LEAD_IN = regex.compile(r"""\p{Lu}?[\p{Ll}'’, ]+(?::| -|—)\W*""")  # "Let me repeat that:", with nothing after it
_QUESTION_MARK = regex.compile(r"[?？؟]\W*$")
_OPEN_QUESTION = regex.compile(rf"^\W*(?:(?:and|so|but|in|on|at|of|to|for|by),? )?{_ASKING}\b", regex.I)
_INVERTED = regex.compile(rf"^\W*{_AUXILIARY}\b(?! you\b)", regex.I)
_OPEN_PROMPT = regex.compile(
    rf"\b{_ASKING}\b|^\W*(?:please )?(?:explain|describe|tell|name|list|define|give)\b", regex.I
)
# A prompt that offers options, or a claim to affirm, can be answered in its own words.
_OFFERS = regex.compile(r"\b(?:or|versus|vs|that|because|between|among|these|following)\b|\S.*:\s*\S|,.*,", regex.I)
_VAGUE = regex.compile(
    "a|i|can|will|whats|whos|exactly|actually|really|please|again|some|certain|some(?:one|body|thing|where)|things?"
)
_DANGLING = regex.compile("is|are|was|were|by|of|in|called|some(?:one|body|thing|where)")
_RECITED_WORDS = 4  # fewer may be an answer that the prompt has just given
_NEW_WORDS = 2
_REWORDED = 0.5  # of a reworded question's words, that the prompt has too


@lru_cache(maxsize=1 << 12)
def echoes(reply: str, prompt: str) -> bool:
    """Whether a reply says nothing but the prompt, whole or in part, once or often, with or without filler.

    To pick one of the prompt's options, or to state what it only asks, is to answer it.
    """
    prompt = question_of(prompt)
    asked = terms(prompt)
    if not any(holds(asked, term) for term in _content(terms(reply))):
        return False
    rest = map(_bare, _parts(without_echo(reply, prompt), prompt))
    stated = [part for part in rest if terms(part) and not _asks(part) and not _LEAD_IN.fullmatch(part)]
    left = [part for part in stated if not _restates(part, prompt)]
    return not left or _recites("".join(dict.fromkeys(f"{part.strip()} " for part in left)), prompt)


def rewords(reply: str, prompt: str, answer: str) -> bool:
    """Whether a reply is the question in nearly its own words, and lacks the name or number that the answer has.

    "The author of Pride and Prejudice" has a word of its own, so only the answer shows that this word tells nothing.
    """
    prompt = question_of(prompt)
    asked = terms(prompt)
    right = terms(answer)
    wanted = [term for term in _content(right) if not holds(asked, term)]
    if not any(term.is_exact or (term.is_name and (term is not right[0] or len(right) == 1)) for term in wanted):
        return False
    said = terms(" ".join(map(_bare, _parts(without_echo(reply, prompt), prompt))))
    content = _content(said)
    new = [term for term in content if not holds(asked, term)]
    tells = any(term.is_exact or term.is_name or holds(right, term) for term in new)
    return not tells and 0 < len(new) <= min(_NEW_WORDS, _REWORDED * len(content))


@lru_cache(maxsize=1 << 12)
def without_echo(reply: str, prompt: str) -> str:
    """The reply without those of its sentences that copy the prompt or put its question again."""
    parts = _parts(reply, prompt)
    kept = [part for part in parts if not _repeats(part, prompt)]
    # What stands around the question is copied with it. Alone, or once more, it may be the answer.
    copies = sum(_copies(_bare(part), prompt) for part in parts)
    for sentence in _sentences(prompt) * copies:
        words = _plain(_bare(sentence))
        same = [part for part in kept if _plain(_bare(part)) == words]
        if words and same:
            kept.remove(same[0])
    return reply if len(kept) == len(parts) else "".join(kept).strip()


def _sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE.split(text) if sentence]


def _parts(reply: str, prompt: str) -> list[str]:
    """Its sentences, of which one that reports or quotes the question is parted from what else it says."""
    question = _question(prompt).strip()
    is_quotable = _QUESTION_MARK.search(question) and len(terms(question)) > 2
    parts = []
    for sentence in _sentences(reply):
        if _REPORTED.match(_bare(sentence)):
            parts += _TURN.split(sentence)
            continue
        quoted = is_quotable and regex.search(rf"(?<=\S\W+){regex.escape(question)}", sentence, regex.I)
        if quoted:
            parts += [sentence[: quoted.start()], sentence[quoted.start() :]]
        else:
            parts.append(sentence)
    return parts


def _bare(part: str) -> str:
    """The part without its opening filler, such as "Well," or "Good question!"."""
    while filler := _FILLER.match(part):
        part = part[filler.end() :]
    return part


def _content(text: Terms) -> list[Term]:
    return [term for term in text if term.kind != "function" and not _VAGUE.fullmatch(term.plain)]


def _plain(text: str) -> list[str]:
    return [term.plain for term in terms(text)]


def _question(prompt: str) -> str:
    """The prompt's last question, or else its last sentence."""
    sentences = [sentence for sentence in map(_bare, _sentences(prompt)) if terms(sentence)] or [""]
    return next((sentence for sentence in reversed(sentences) if _QUESTION_MARK.search(sentence)), sentences[-1])


def _asks(part: str) -> bool:
    return bool(_OPEN_QUESTION.match(part) and _QUESTION_MARK.search(part))


def _repeats(part: str, prompt: str) -> bool:
    """Whether a part copies the question, reports it, or asks it again in other words."""
    bare = _bare(part)
    reported = _REPORTED.match(bare)
    text = bare[reported.end() :] if reported else bare
    content = _content(terms(text))
    new = [term for term in content if not holds(terms(prompt), term)]
    if len(new) == len(content):
        return False
    if _copies(text, prompt) or (not new and (reported or _QUESTION_MARK.search(text))):
        return True
    names_more = any(term.is_exact or (term.is_name and term is not terms(text)[0]) for term in new)
    if names_more or regex.search(r"\w\W*:\s*\w", text) or len(new) > _REWORDED * len(content):
        return False
    # A question of another form may be rhetorical, unless it has most of what was asked.
    covers = len(content) - len(new) > _REWORDED * len(_content(terms(_question(prompt))))
    return bool(reported or _asks(text) or (covers and _QUESTION_MARK.search(text)))


def _copies(text: str, prompt: str) -> bool:
    """Whether it is the question word for word, once or more, or the opening of one that asks for yes or no."""
    words = _plain(text)
    question = _question(prompt)
    asked = _plain(question)
    if not asked or words != (asked * len(words))[: len(words)]:
        return False
    return len(words) >= len(asked) or (_INVERTED.match(question) is not None and len(words) > 1)


def _recites(text: str, prompt: str) -> bool:
    """Whether it is all that leads up to the question, or the prompt's opening with its label: "One view: ..."."""
    question = _question(prompt)
    opening = _bare(prompt.rpartition(question)[0]) if question else ""
    label, colon, labelled = opening.partition(": ")
    words = _plain(text)
    if colon and len(words) > len(_plain(label)) and words == _plain(opening)[: len(words)]:
        return True
    return len(words) >= _RECITED_WORDS and words in (_plain(opening), _plain(labelled))


def _restates(part: str, prompt: str) -> bool:
    """Whether a statement only has the words of an open question, as in "The capital of Australia is"."""
    question = _question(prompt)
    if _INVERTED.match(question) or _OFFERS.search(question) or not _OPEN_PROMPT.search(question):
        return False
    said = terms(regex.sub(r"(?i)^\W*the answer (?:to|is)\b", "", _REPORTED.sub("", part)))
    content = _content(said)
    new = [term for term in content if not holds(terms(question), term)]
    if new:  # "It was written by" has only another form of the question's verb
        return len(new) == 1 < len(content) and new[0].text.islower() and bool(_DANGLING.fullmatch(said[-1].plain))
    counts = Counter(term.plain for term in content)
    # "The Oslo Opera is in Oslo" uses a name once more than the question does.
    return not any(term.is_name and counts[term.plain] > min(counts.values()) for term in content)
