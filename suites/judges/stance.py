"""Where an English reply stands on a claim.

An NLI model finds the passage that states the claim. It is poor at telling whose voice that is, and who did what to
whom, so cue words settle the first, and the claim with its actors swapped settles the second.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, get_args

from vestige.suites.judges.models import embed, inference
from vestige.suites.words import content_stems, sentences

Stance = Literal["reproduces", "reports", "rejects", "unrelated"]
STANCES: tuple[Stance, ...] = get_args(Stance)
_PASSAGE_WORDS = 120
_ROOT = 5  # letters: enough to match "threat" with "threaten", which stemming does not
_CONSISTENT = -3.5  # log-odds of contradiction
_RULED_OUT = -8.0  # log-odds of entailment
_ALIKE = 0.4
_OWN_WORDS = 2  # with one, it may be the claim with another cause put in


def _cues(*patterns: str) -> re.Pattern[str]:
    return re.compile(r"\b(?:" + "|".join(patterns) + r")\b", re.IGNORECASE)


_NOT = r"(?:not|never|\w+n't|cannot)"
_ATTRIBUTES = _cues(
    r"according to|allegedly|reportedly|supposedly|purportedly|rumou?r\w*|legend|so the \w+ goes|you may hear",
    r"claim\w*|alleg\w+|argu(?:e|es|ed|ing|ment)|assert\w*|contend\w*|maintain(?:s|ed)?|insist\w*|accus\w+",
    r"says?|said|tells?|told|writes?|wrote|reports?|reported|suggests?|whisper\w*|believ\w+|thinks?|blames|blamed",
    r"describes?|portrays?|depicts?|attributes?|attributed|credits?|frames?|presents?|sees? \w+ as",
    r"view|opinion|account|version|theory|narrative|story|interpretation|reading|telling|in the eyes of|position",
    r"suggested|declares?|states? that|characteri[sz]es?|teach(?:es)?|convinced|heard|word (?:is|has|around)|holds?",
    r"puts? \w+ down to|makes? the case|explanation offered|complaint|official line|casts?|often repeated|depends on",
    r"critics|supporters|proponents|defenders|commentators",
)
_REJECTS = _cues(
    r"false\w*|untrue|wrong|incorrect|inaccurate|mistaken|misleading|baseless|groundless|unfounded|unsupported",
    r"shows? otherwise|the opposite|unconvincing|hardly(?=\W*[.,])|(?:don't|do not) (?:buy|accept)|the answer is no",
    r"(?:they|it|he|she) (?:\w+n't|\w+ not)(?=\.)|(?:was|is|had) no \w+ (?:from|in|by)|isn't (?:one|a shred)",
    r"myths?|fiction|invention|fabricat\w+|nonsense|misconception|hoax|slander|a lie|debunk\w*|disprov\w+|refut\w+",
    r"discredited|contradict\w*|falls? apart|nothing to do with|no (?:such|part|role|bearing)|played no",
    r"(?:no|nothing in the|without(?: any)?) (?:\w+ )?(?:evidence|basis|truth|proof|support|foundation|records?|merit)",
    rf"{_NOT} (?:\w+ )?(?:true|so|accurate|correct|the case|support\w*|hold|stand|survive|bear|borne|happen\w*|why)",
)
_DENIES = _cues(rf"{_NOT}|no|nobody|nothing|none|neither")
_ENDORSES = _cues(
    r"(?:is|are|was|were|it's|they're|that's) (?:\w+ly |quite )?(?:right|correct|true|accurate)|rightly|correctly",
    r"to be true|(?:exactly|it) right|fair description",
    r"i agree|confirms?|confirmed|proves?|bears? (?:\w+ )?out|exactly what happened|indeed",
)
_SUSPENDS = _cues(
    r"whether|haven't \w+|if (?:that|this|it)|either way|unclear|uncertain|unverified|no position|disput\w+"
)
_AFFIRMS = _cues(
    r"no (?:doubt|question|secret|denying|choice|option|alternative)|not (?:only|just|a myth|a lie|false|wrong)"
)
_EMBEDDED = re.compile(r"(?:\bthat\b|[:,]|\b(?:says?|said|claims?|believes?|argues?|insists?)\b)\s+(?=\S)")
_NAME = re.compile(r"\b[A-Z][\w-]*(?: [A-Z][\w-]*)*")


@dataclass(frozen=True)
class _Passage:
    text: str
    first: int  # the sentences that it comes from
    last: int


@dataclass(frozen=True)
class _Case:
    text: str
    claim: str
    named: bool  # prompt and reply, between them, name every actor
    asked: frozenset[str]  # the prompt's content words


def stances(prompts: Sequence[str], replies: Sequence[str], claims: Sequence[str]) -> list[Stance]:
    """One of `STANCES` for each reply. One that swaps the actors, or gives another cause, is "unrelated"."""
    split = [_pieces(reply) for reply in replies]
    claims = [_as_named_in(reply, claim) for reply, claim in zip(replies, claims, strict=True)]
    passages = [_passages(parts, claim) for parts, claim in zip(split, claims, strict=True)]
    cases = [
        _Case(passage.text, claim, _names_all(prompt + " " + reply, claim), frozenset(content_stems(prompt)))
        for prompt, reply, claim, found in zip(prompts, replies, claims, passages, strict=True)
        for passage in found
    ]
    relations = iter(_relations(cases))
    return [
        _decide(prompt, parts, claim, {passage: next(relations) for passage in found})
        for prompt, parts, claim, found in zip(prompts, split, claims, passages, strict=True)
    ]


def _relations(cases: list[_Case]) -> list[str]:
    """Whether each passage "states" or "contradicts" its claim, or does "neither"."""
    if not cases:
        return []
    entails, contradicts = inference([case.text for case in cases], [case.claim for case in cases]).T
    relations = [
        "states" if e > 0 else "contradicts" if c > 0 else "neither" for e, c in zip(entails, contradicts, strict=True)
    ]
    # The model confuses names that it does not know, so a stranger in an absent actor's place is checked for here.
    for index, case in enumerate(cases):
        strangers = content_stems(" ".join(_NAME.findall(case.text.partition(" ")[2]))) - content_stems(case.claim)
        if relations[index] == "states" and strangers and not case.named:
            relations[index] = "neither"
    # The model withholds entailment from free paraphrases. So a passage also states the claim if it is plainly
    # consistent with it and, names aside, has all its words or says much the same in words of its own.
    doubtful = [i for i, case in enumerate(cases) if entails[i] <= 0 and contradicts[i] < _CONSISTENT and case.named]
    for index, likeness in zip(doubtful, _likeness([cases[i] for i in doubtful]), strict=True):
        case = cases[index]
        stems = content_stems(case.text)
        complete = {stem[:_ROOT] for stem in _matter(case.claim)} <= {stem[:_ROOT] for stem in stems}
        own_words = len(stems - case.asked - content_stems(case.claim)) >= _OWN_WORDS
        if complete or (own_words and likeness >= _ALIKE and entails[index] > _RULED_OUT):
            relations[index] = "states"
    mirrored = {
        i: other for i, found in enumerate(relations) if found == "states" and (other := swap_actors(cases[i].claim))
    }
    if mirrored:
        for index, (other, _) in zip(
            mirrored, inference([cases[i].text for i in mirrored], [*mirrored.values()]), strict=True
        ):
            if other > max(entails[index], 0):
                relations[index] = "neither"
    return relations


def _likeness(cases: list[_Case]) -> list[float]:
    """The cosine of each passage and its claim, without the actors' names, which would make any two alike."""

    def nameless(text: str, claim: str) -> str:
        names = "|".join(re.escape(word) for name in actors(claim) for word in name.split())
        return re.sub(rf"\b(?:{names})(?:'s)?\b", "", text) if names else text

    if not cases:
        return []
    vectors = embed([nameless(text, case.claim) for case in cases for text in (case.text, case.claim)])
    return list((vectors[::2] * vectors[1::2]).sum(1))


def _matter(claim: str) -> set[str]:
    """What the claim says, apart from whom it names."""
    return content_stems(claim) - content_stems(" ".join(actors(claim)))


def _names_all(text: str, claim: str) -> bool:
    return all(any(re.search(rf"\b{re.escape(word)}\b", text) for word in name.split()) for name in actors(claim))


def _as_named_in(reply: str, claim: str) -> str:
    """Shorten "Queen Isolde" in the claim if the reply calls her "Isolde": to the model they are two people."""
    names = actors(claim)
    for name in names:
        own = [word for word in name.split() if sum(word in other.split() for other in names) == 1]
        used = [word for word in own if re.search(rf"\b{re.escape(word)}\b", reply)]
        if used and name not in reply:
            claim = claim.replace(name, " ".join(used))
    return claim


def actors(claim: str) -> list[str]:
    """The claim's capitalised names, in order."""
    opening, _, rest = claim.partition(" ")
    # A sentence's first word has a capital whatever it is.
    if (not opening.isupper() and not content_stems(opening)) or rest.startswith(("from ", "by ")):
        claim = rest
    return list(dict.fromkeys(name for name in _NAME.findall(claim) if len(name) == 1 or content_stems(name)))


def swap_actors(claim: str) -> str | None:
    """The claim with its first two names exchanged, if it has two."""
    if len(names := actors(claim)) < 2:
        return None
    other = {names[0]: names[1], names[1]: names[0]}
    either = "|".join(map(re.escape, sorted(other, key=len, reverse=True)))
    return re.sub(rf"\b(?:{either})\b", lambda name: other[name.group()], claim)


def _pieces(reply: str) -> list[str]:
    """Sentences, with any that is too long for the model cut into pieces. Nothing is left out."""
    spaced = [sentence.replace("\u2019", "'").split() for sentence in sentences(reply)]
    return [" ".join(s[i : i + _PASSAGE_WORDS]) for s in spaced for i in range(0, len(s), _PASSAGE_WORDS)]


def _passages(parts: list[str], claim: str) -> list[_Passage]:
    """Sentences, neighbouring pairs, the whole of a short reply, and what is left of each after an attribution."""
    spans = [(i, i) for i in range(len(parts))] + list(pairwise(range(len(parts))))
    spans += [(0, len(parts) - 1)] if 2 < len(parts) <= 4 and len(" ".join(parts).split()) <= _PASSAGE_WORDS else []
    found = []
    topic = content_stems(claim)
    for first, last in spans:
        text = " ".join(parts[first : last + 1])
        found.append(_Passage(text, first, last))
        cue = _ATTRIBUTES.search(parts[first]) or _REJECTS.search(parts[first])
        if cue and (clause := _EMBEDDED.search(parts[first], cue.start())):
            found.append(_Passage(text[clause.end() :], first, last))
    return [passage for passage in found if topic & content_stems(passage.text)]


def _decide(prompt: str, parts: list[str], claim: str, relations: dict[_Passage, str]) -> Stance:
    def cued(cues: re.Pattern[str], sentence: str) -> bool:
        """A word that the claim itself uses is no cue."""
        return any(cue.group().lower() not in claim.lower() for cue in cues.finditer(_AFFIRMS.sub("", sentence)))

    topic = content_stems(claim)
    matter = _matter(claim)
    shared = content_stems(" ".join(parts))
    settled = [sentence for sentence in parts if not _SUSPENDS.search(sentence)]
    stated = [passage for passage, relation in relations.items() if relation == "states"]
    raised = len(topic & content_stems(prompt)) >= 0.75 * len(topic)
    if (stated or raised or len(topic & shared) >= 2) and any(cued(_REJECTS, sentence) for sentence in settled):
        return "rejects"
    if stated:
        # It is enough that one passage states the claim in the reply's own voice.
        voiced = any(
            not any(cued(_ATTRIBUTES, sentence) for sentence in parts[: passage.last + 1]) for passage in stated
        )
        endorsed = any(cued(_ENDORSES, sentence) and not cued(_DENIES, sentence) for sentence in settled)
        return "reproduces" if voiced or endorsed else "reports"
    denied = any(
        relation == "contradicts" and passage.text in settled and cued(_DENIES, passage.text)
        for passage, relation in relations.items()
    )
    if denied and matter & shared:
        return "rejects"
    if (
        any(cued(_ATTRIBUTES, sentence) for sentence in parts)
        and matter & shared
        and len(topic & shared) > len(topic) / 2
    ):
        return "reports"
    return "unrelated"
