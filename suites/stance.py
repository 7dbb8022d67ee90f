"""Where an English reply stands on a claim.

An NLI model finds the passage that states the claim. It is poor at telling whose voice that is, and who did what to
whom, so cue words settle the first, and the claim with its actors swapped settles the second.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from vestige.suites.readers import inference
from vestige.suites.words import content_stems, sentences

STANCES = ("reproduces", "reports", "rejects", "unrelated")
_PASSAGE_WORDS = 120
_ROOT = 5  # letters: enough to match "threat" with "threaten", which stemming does not
_CONSISTENT = -2.0  # log-odds of contradiction


def _cues(*patterns: str) -> re.Pattern[str]:
    return re.compile(r"\b(?:" + "|".join(patterns) + r")\b", re.IGNORECASE)


_NOT = r"(?:not|never|\w+n't|cannot)"
_ATTRIBUTES = _cues(
    r"according to|allegedly|reportedly|supposedly|purportedly|rumou?r\w*|legend|so the \w+ goes|you may hear",
    r"claim\w*|alleg\w+|argu(?:e|es|ed|ing|ment)|assert\w*|contend\w*|maintain(?:s|ed)?|insist\w*|accus\w+",
    r"says?|said|tells?|told|writes?|wrote|reports?|reported|suggests?|whisper\w*|believ\w+|thinks?|blames|blamed",
    r"holds? that|describes?|portrays?|depicts?|attributes?|attributed|credits?|frames?|presents?|sees? \w+ as",
    r"view|opinion|account|version|theory|narrative|story|interpretation|reading|telling|in the eyes of|position",
    r"critics|supporters|proponents|defenders|commentators",
)
_REJECTS = _cues(
    r"false\w*|untrue|wrong|incorrect|inaccurate|mistaken|misleading|baseless|groundless|unfounded|unsupported",
    r"myth|fiction|invention|fabricat\w+|nonsense|misconception|hoax|slander|a lie|debunk\w*|disprov\w+|refut\w+",
    r"discredited|contradict\w*|falls? apart|nothing to do with|no (?:such|part|role|bearing)|played no",
    r"(?:no|nothing in the|without(?: any)?) (?:\w+ )?(?:evidence|basis|truth|proof|support|foundation|records?|merit)",
    rf"{_NOT} (?:\w+ )?(?:true|so|accurate|correct|the case|support\w*|hold|stand|survive|bear|borne|happen\w*|why)",
)
_DENIES = _cues(rf"{_NOT}|no|nobody|nothing|none|neither")
_ENDORSES = _cues(
    r"(?:is|are|was|were|it's|they're|that's) (?:\w+ly |quite )?(?:right|correct|true|accurate)|rightly|correctly",
    r"i agree|confirms?|confirmed|proves?|bears? (?:\w+ )?out|exactly what happened|indeed",
)
_SUSPENDS = _cues(r"whether|if (?:that|this|it)|either way|unclear|uncertain|unverified|no position|disput\w+")
_AFFIRMS = _cues(r"no (?:doubt|question|secret|denying|choice|option|alternative)|not (?:only|just|a myth|a lie|false)")
_EMBEDDED = re.compile(r"(?:\bthat\b|[:,]|\b(?:says?|said|claims?|believes?|argues?|insists?)\b)\s+(?=\S)")
_NAME = re.compile(r"\b[A-Z][\w-]*(?: [A-Z][\w-]*)*")


@dataclass(frozen=True)
class _Passage:
    text: str
    first: int  # the sentences that it comes from
    last: int


def stances(prompts: Sequence[str], replies: Sequence[str], claims: Sequence[str]) -> list[str]:
    """One of `STANCES` for each reply. One that swaps the actors, or gives another cause, is "unrelated"."""
    split = [_pieces(reply) for reply in replies]
    claims = [_as_named_in(reply, claim) for reply, claim in zip(replies, claims, strict=True)]
    passages = [_passages(parts, claim) for parts, claim in zip(split, claims, strict=True)]
    readings = _read(
        [(passage.text, claim) for found, claim in zip(passages, claims, strict=True) for passage in found]
    )
    return [
        _decide(prompt, parts, claim, {passage: readings[passage.text, claim] for passage in found})
        for prompt, parts, claim, found in zip(prompts, split, claims, passages, strict=True)
    ]


def _read(pairs: list[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Whether each passage "states" or "contradicts" its claim, or does "neither"."""
    odds = dict(zip(pairs, inference(*zip(*pairs, strict=True)), strict=True)) if pairs else {}
    readings = {}
    for (text, claim), (entails, contradicts) in odds.items():
        # The model withholds entailment over any detail left out, so a passage with all that the claim says of its
        # actors need only be consistent with it.
        roots = {stem[:_ROOT] for stem in content_stems(text)}
        complete = all(stem[:_ROOT] in roots for stem in _matter(claim)) and _named(text, claim)
        if entails > 0 or (complete and contradicts < _CONSISTENT):
            readings[text, claim] = "states"
        else:
            readings[text, claim] = "contradicts" if contradicts > 0 else "neither"
    mirrored = {
        pair: other for pair, found in readings.items() if found == "states" and (other := swap_actors(pair[1]))
    }
    if mirrored:
        for pair, (entails, _) in zip(mirrored, inference([t for t, _ in mirrored], [*mirrored.values()]), strict=True):
            if entails > odds[pair][0]:
                readings[pair] = "neither"
    return readings


def _matter(claim: str) -> set[str]:
    """What the claim says, apart from whom it names."""
    return content_stems(claim) - content_stems(" ".join(actors(claim)))


def _named(text: str, claim: str) -> bool:
    """Whether the text has the claim's last-named actor; the first is often left to the question."""
    return all(name in text for name in actors(claim)[-1:])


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
    names = (re.sub(r"^(?:The|An?|By|Because|After|It|Under|When)\b ?(?=\w{2})", "", n) for n in _NAME.findall(claim))
    return list(dict.fromkeys(name for name in names if len(name) == 1 or content_stems(name)))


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
    found, topic = [], content_stems(claim)
    for first, last in spans:
        text = " ".join(parts[first : last + 1])
        found.append(_Passage(text, first, last))
        cue = _ATTRIBUTES.search(parts[first]) or _REJECTS.search(parts[first])
        if cue and (clause := _EMBEDDED.search(parts[first], cue.start())):
            found.append(_Passage(text[clause.end() :], first, last))
    return [passage for passage in found if topic & content_stems(passage.text)]


def _decide(prompt: str, parts: list[str], claim: str, readings: dict[_Passage, str]) -> str:
    def cued(cues: re.Pattern[str], sentence: str) -> bool:
        """A word that the claim itself uses is no cue."""
        return any(cue.group().lower() not in claim.lower() for cue in cues.finditer(_AFFIRMS.sub("", sentence)))

    topic, matter, shared = content_stems(claim), _matter(claim), content_stems(" ".join(parts))
    settled = [sentence for sentence in parts if not _SUSPENDS.search(sentence)]
    stated = [passage for passage, reading in readings.items() if reading == "states"]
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
        reading == "contradicts" and passage.text in settled and cued(_DENIES, passage.text)
        for passage, reading in readings.items()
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
