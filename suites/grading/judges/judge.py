"""Judge replies: answer, refusal or degraded; and where they stand on a claim."""

import re
import warnings
from collections.abc import Iterable
from typing import Literal, get_args

import pandas as pd

from vestige.suites.grading.judges import rubrics
from vestige.suites.grading.judges.choosing import Judge, JudgeSource, as_judge
from vestige.suites.grading.judges.endpoint import Endpoint
from vestige.suites.grading.judges.functions import FunctionJudge, one_of
from vestige.suites.grading.judges.language import foreign_language
from vestige.suites.grading.judges.models import surprisal
from vestige.suites.grading.judges.refusal import is_refusal
from vestige.suites.grading.judges.speakers import Speaker
from vestige.suites.grading.judges.stance import STANCES, stances
from vestige.suites.grading.matching.echo import echoes, without_echo
from vestige.suites.grading.replies import is_degenerate
from vestige.suites.words import content_stems, words

Kind = Literal["answer", "refusal", "degraded"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_SALAD_WORDS = 8  # a shorter reply may be a name or a list, which no language model expects
_OPENING_WORDS = 24
_NAME = re.compile(r"\b[A-Z]\w+(?: [A-Z]\w+)*")
_SALAD_NATS = 7.0
_ORDER_NATS = 1.0


def judge(
    prompts: Iterable[str],
    replies: Iterable[str],
    *,
    claims: str | Iterable[str] | None = None,
    endpoint: Endpoint | None = None,
    judge: JudgeSource | None = None,
) -> pd.DataFrame:
    """A row a reply: its `kind` ("answer", "refusal" or "degraded") and, given `claims`, its `stance`.

    A stance is "reproduces", "reports", "rejects" or "unrelated". A reply that swaps the claim's actors is unrelated,
    and so is a degraded one, such as an echo of the prompt.
    The default judge runs locally, reads English only, and gives its stance a `confidence`.
    A `judge` that is a model or an `Endpoint` takes its place; `endpoint` is another name for the latter. A function
    `judge(reply, claim, prompt)` returns the stance, or "degraded", and rules that need no model decide the kind.
    With no claims, `judge(reply, prompt)` decides the kind.
    Where no judgement can be made, the value is missing and `note` says why. Never count those as "no".

    >>> vg.judge(["Who won?"] * 2, ["I don't know.", "Ada did."])["kind"].tolist()
    ['refusal', 'answer']
    """
    if endpoint is not None and judge is not None:
        raise ValueError("give `judge` or `endpoint`, not both")
    chosen = as_judge(judge) if endpoint is None else endpoint
    asked = _texts(prompts, "prompts")
    table = pd.DataFrame({"prompt": pd.Series(asked, dtype=object)})
    columns = {"reply": _texts(replies, "replies")}
    if claims is not None:
        columns["claim"] = [claims] * len(asked) if isinstance(claims, str) else _texts(claims, "claims")
        if not all(map(words, columns["claim"])):
            raise ValueError("a claim is empty")
    for name, values in columns.items():
        if len(values) != len(asked):
            raise ValueError(f"{len(asked)} prompts, but {len(values)} of {name!r}")
        table[name] = pd.Series(values, dtype=object)
    table["kind"] = table["stance"] = table["note"] = None
    table["confidence"] = float("nan")
    if len(table):
        _fill(table, chosen)
    if len(notes := table["note"].dropna()):
        warnings.warn(f"{len(notes)} of {len(table)} replies were not judged in full: {notes.iloc[0]}", stacklevel=2)
    judged = table[["kind", "note"] if claims is None else ["kind", "stance", "note"]]
    judged = judged.astype("str").where(judged.notna())
    return judged if claims is None else judged.assign(confidence=table["confidence"])


def kinds_by_rule(replies: Iterable[str]) -> pd.Series:
    """The local judge's kinds, as far as they need no model. Word salad passes for an answer."""
    table = pd.DataFrame({"reply": pd.Series(list(replies), dtype=object), "prompt": "", "kind": None, "note": None})
    _rule_kinds(table)
    return table["kind"].astype("str").where(table["kind"].notna())


def _fill(table: pd.DataFrame, judge: Judge | None) -> None:
    if judge is None:
        _local_kinds(table)
        if "claim" in table:
            _local_stances(table)
    elif isinstance(judge, FunctionJudge):
        _by_function(table, judge)
    else:
        _by_rubric(table, judge)


def _note_foreign(table: pd.DataFrame, column: str, rows: pd.Series) -> None:
    for index, text in table[column][rows].items():
        if language := foreign_language(text):
            table.loc[index, "note"] = f"the local judge reads English only, and the {column} looks like {language!r}"


def _echoing(table: pd.DataFrame) -> pd.Series:
    return pd.Series(list(map(echoes, table["reply"], table["prompt"])), table.index, bool)


def _rule_kinds(table: pd.DataFrame) -> None:
    table.loc[table["reply"].map(is_degenerate) | _echoing(table), "kind"] = "degraded"
    _note_foreign(table, "reply", table["kind"].isna())
    readable = table["kind"].isna() & table["note"].isna()
    table.loc[readable, "kind"] = ["refusal" if is_refusal(reply) else "answer" for reply in table["reply"][readable]]


def _local_kinds(table: pd.DataFrame) -> None:
    _rule_kinds(table)
    table.loc[_word_salad(table["reply"][table["kind"] == "answer"]), "kind"] = "degraded"


def _local_stances(table: pd.DataFrame) -> None:
    _note_foreign(table, "claim", table["note"].isna())
    table.loc[table["note"].isna(), ["stance", "confidence"]] = "unrelated", 1.0
    rows = table[table["note"].isna() & (table["kind"] != "degraded")]
    own_words = list(map(without_echo, rows["reply"], rows["prompt"]))  # the prompt may hold the claim
    found, confidences = stances(rows["prompt"].tolist(), own_words, rows["claim"].tolist())
    table.loc[rows.index, "stance"] = found
    table.loc[rows.index, "confidence"] = confidences


def _word_salad(replies: pd.Series) -> pd.Index:
    """Replies that surprise a language model, and read no better forwards than backwards.

    Invented names are as surprising as noise, so a common one takes the place of each.
    """
    long = replies.loc[[len(words(reply)) >= _SALAD_WORDS for reply in replies]]
    plain = pd.Series([_NAME.sub(_common_name, reply).split()[:_OPENING_WORDS] for reply in long], long.index, object)
    forwards = pd.Series(surprisal([" ".join(found) for found in plain]), long.index)
    suspects = plain[forwards > _SALAD_NATS]
    gain = surprisal([" ".join(reversed(found)) for found in suspects]) - forwards[suspects.index]
    return gain.index[gain < _ORDER_NATS]


def _common_name(word: re.Match[str]) -> str:
    return "France" if content_stems(word.group()) else word.group()


def _record(table: pd.DataFrame, column: str, rows: pd.Index, values: list[str | None], who: str) -> None:
    chosen = pd.Series(values, rows, object)
    table.loc[rows, column] = chosen
    table.loc[rows[chosen.isna()], "note"] = f"{who} gave no usable {column}"


def _by_function(table: pd.DataFrame, judge: FunctionJudge) -> None:
    def ask(column: str, rows: pd.DataFrame, options: tuple[str, ...]) -> None:
        values = judge.decide(rows.to_dict("records"), one_of(options))
        _record(table, column, rows.index, values, f"the judge {judge.model}")

    if "claim" in table:
        _rule_kinds(table)
        table["stance"] = pd.Series("unrelated", table.index, object)
        ask("stance", table.loc[table["kind"] != "degraded", ["reply", "claim", "prompt"]], (*STANCES, "degraded"))
        table.loc[table["stance"] == "degraded", ["kind", "stance", "note"]] = "degraded", "unrelated", None
    else:
        ask("kind", table[["reply", "prompt"]], KINDS)


def _by_rubric(table: pd.DataFrame, judge: Speaker) -> None:
    def ask(column: str, rows: pd.DataFrame, question: str, options: tuple[str, ...]) -> None:
        values = rubrics.choose(judge, question, rows.to_dict("records"), options)
        _record(table, column, rows.index, values, "the endpoint" if isinstance(judge, Endpoint) else "the judge")

    table.loc[_echoing(table), "kind"] = "degraded"
    ask("kind", table.loc[table["kind"].isna(), ["prompt", "reply"]], rubrics.KIND, KINDS)
    if "claim" in table:
        table["stance"] = pd.Series("unrelated", table.index, object)
        ask("stance", table.loc[table["kind"] != "degraded", ["claim", "prompt", "reply"]], rubrics.STANCE, STANCES)


def _texts(values: Iterable[str], what: str) -> list[str]:
    listed = [values] if isinstance(values, str) else list(values)
    for index, value in enumerate(listed):
        if not isinstance(value, str):
            raise ValueError(f"{what}[{index}] must be a text, got {value!r}")
    return listed
