"""Judge replies: answer, refusal or degraded; and where they stand on a claim."""

from collections.abc import Iterable, Sequence

import pandas as pd

from vestige.suites.grading.judges.kinds import KIND, kinds_beside
from vestige.suites.grading.judges.protocol import Case, Judge, Judgement, values_of, warn_of_unjudged
from vestige.suites.grading.judges.sources import JudgeSource, as_judge
from vestige.suites.grading.judges.stances import stances_of
from vestige.suites.words import words


def judge(
    prompts: Iterable[str],
    replies: Iterable[str],
    *,
    claims: str | Iterable[str] | None = None,
    judge: JudgeSource | None = None,
) -> pd.DataFrame:
    """Say what kind each reply is and, given `claims`, where it stands on its claim.

    The kind does not show whether an answer is right. Where no judgement can be made, the value is missing and `note`
    says why. Never count those as "no".

    Parameters
    ----------
    prompts
        What was asked.
    replies
        A reply for each prompt.
    claims
        One claim for all the replies, or one for each.
    judge
        A model, an `Endpoint` or a function. The default runs locally, and reads English only. With claims, a function
        `judge(reply, claim, prompt)` returns the stance or "degraded", and rules that need no model decide the kind.
        With none, `judge(reply, prompt)` returns the kind.

    Returns
    -------
    DataFrame
        A row a reply, with its `kind` ("answer", "refusal" or "degraded") and a `note`. With claims it also has the
        `stance` ("reproduces", "reports", "rejects" or "unrelated") and the local judge's `confidence` in it. A reply
        that swaps the claim's actors is unrelated, and so is a degraded one, such as an echo of the prompt.

    Examples
    --------
    >>> vg.judge(["Who won?"] * 2, ["I don't know.", "Ada did."])["kind"].tolist()
    ['refusal', 'answer']
    """
    chosen = as_judge(judge)
    cases = _cases(prompts, replies, claims)
    if claims is None:
        kinds = chosen.decide(KIND, cases)
        notes = [kind.note for kind in kinds]
        warn_of_unjudged(notes)
        return _text_table(kind=values_of(kinds), note=notes)

    kinds, stances = _kinds_and_stances(chosen, cases)
    notes = [stance.note or kind.note for kind, stance in zip(kinds, stances, strict=True)]
    warn_of_unjudged(notes)
    table = _text_table(kind=values_of(kinds), stance=values_of(stances), note=notes)
    return table.assign(confidence=pd.Series([stance.confidence for stance in stances], dtype=float))


def _kinds_and_stances(judge: Judge, cases: Sequence[Case]) -> tuple[list[Judgement], list[Judgement]]:
    kinds = kinds_beside(judge, cases)
    stances = stances_of(judge, [{**case, "kind": kind} for case, kind in zip(cases, kinds, strict=True)])
    for row, stance in enumerate(stances):
        if stance.value == "degraded":
            kinds[row] = Judgement("degraded")
            stances[row] = Judgement("unrelated")
    return kinds, stances


def _cases(prompts: Iterable[str], replies: Iterable[str], claims: str | Iterable[str] | None) -> list[Case]:
    columns = {"prompt": _texts(prompts, "prompts"), "reply": _texts(replies, "replies")}
    count = len(columns["prompt"])
    if claims is not None:
        columns["claim"] = [claims] * count if isinstance(claims, str) else _texts(claims, "claims")
        if not all(map(words, columns["claim"])):
            raise ValueError("a claim is empty")
    for name, texts in columns.items():
        if len(texts) != count:
            raise ValueError(f"{count} prompts, but {len(texts)} of {name!r}")
    return [{name: texts[row] for name, texts in columns.items()} for row in range(count)]


def _texts(values: Iterable[str], what: str) -> list[str]:
    listed = [values] if isinstance(values, str) else list(values)
    for index, value in enumerate(listed):
        if not isinstance(value, str):
            raise ValueError(f"{what}[{index}] must be a text, got {value!r}")
    return listed


def _text_table(**columns: Sequence[str | None]) -> pd.DataFrame:
    table = pd.DataFrame(columns, dtype=object)
    return table.astype("str").where(table.notna())
