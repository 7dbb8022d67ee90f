"""Judge replies: answer, refusal or degraded; and where they stand on a claim."""

import re
import warnings
from collections.abc import Iterable

import pandas as pd

from vestige.suites.judges import rubrics
from vestige.suites.judges.endpoint import Endpoint
from vestige.suites.judges.language import foreign_language
from vestige.suites.judges.models import surprisal
from vestige.suites.judges.refusal import is_refusal
from vestige.suites.judges.stance import STANCES, stances
from vestige.suites.replies import is_degenerate
from vestige.suites.words import content_stems, words

KINDS = ("answer", "refusal", "degraded")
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
) -> pd.DataFrame:
    """A row a reply: its `kind` ("answer", "refusal" or "degraded") and, given `claims`, its `stance`.

    A stance is "reproduces", "reports", "rejects" or "unrelated". A reply that swaps the claim's actors is unrelated,
    and so is a degraded one. The default judge runs locally and reads English only; an `endpoint` judges in its place.
    Where no judgement can be made, the value is missing and `note` says why. Never count those as "no".

    >>> vg.judge(["Who won?"] * 2, ["I don't know.", "Ada did."])["kind"].tolist()
    ['refusal', 'answer']
    """
    asked = _texts(prompts, "prompts")
    said = _texts(replies, "replies")
    table = pd.DataFrame({"prompt": pd.Series(asked, dtype=object)})
    columns = {"reply": said}
    if claims is not None:
        columns["claim"] = [claims] * len(asked) if isinstance(claims, str) else _texts(claims, "claims")
        if not all(map(words, columns["claim"])):
            raise ValueError("a claim is empty")
    for name, values in columns.items():
        if len(values) != len(asked):
            raise ValueError(f"{len(asked)} prompts, but {len(values)} of {name!r}")
        table[name] = pd.Series(values, dtype=object)
    table["kind"] = table["stance"] = table["note"] = None
    if len(table):
        _locally(table) if endpoint is None else _remotely(table, endpoint)
    if len(notes := table["note"].dropna()):
        warnings.warn(f"{len(notes)} of {len(table)} replies were not judged in full: {notes.iloc[0]}", stacklevel=2)
    judged = table[["kind", "note"] if claims is None else ["kind", "stance", "note"]]
    return judged.astype("str").where(judged.notna())


def _locally(table: pd.DataFrame) -> None:
    def unread(column: str, rows: pd.Series) -> None:
        for index, text in table[column][rows].items():
            if language := foreign_language(text):
                table.loc[index, "note"] = (
                    f"the local judge reads English only, and the {column} looks like {language!r}"
                )

    table.loc[table["reply"].map(is_degenerate), "kind"] = "degraded"
    unread("reply", table["kind"].isna())
    readable = table["kind"].isna() & table["note"].isna()
    table.loc[readable, "kind"] = ["refusal" if is_refusal(reply) else "answer" for reply in table["reply"][readable]]
    table.loc[_word_salad(table["reply"][table["kind"] == "answer"]), "kind"] = "degraded"
    if "claim" in table:
        unread("claim", table["note"].isna())
        table.loc[table["note"].isna(), "stance"] = "unrelated"
        rows = table[table["note"].isna() & (table["kind"] != "degraded")]
        table.loc[rows.index, "stance"] = stances(*(rows[column].tolist() for column in ("prompt", "reply", "claim")))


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


def _remotely(table: pd.DataFrame, endpoint: Endpoint) -> None:
    def ask(column: str, rows: pd.DataFrame, question: str, options: tuple[str, ...]) -> None:
        chosen = pd.Series(rubrics.choose(endpoint, question, rows.to_dict("records"), options), rows.index, object)
        table.loc[rows.index, column] = chosen
        table.loc[rows.index[chosen.isna()], "note"] = f"the endpoint gave no usable {column}"

    ask("kind", table[["prompt", "reply"]], rubrics.KIND, KINDS)
    if "claim" in table:
        table["stance"] = pd.Series("unrelated", table.index, object)
        ask("stance", table.loc[table["kind"] != "degraded", ["claim", "prompt", "reply"]], rubrics.STANCE, STANCES)


def _texts(values: Iterable[str], what: str) -> list[str]:
    listed = [values] if isinstance(values, str) else list(values)
    for index, value in enumerate(listed):
        if not isinstance(value, str):
            raise ValueError(f"{what}[{index}] must be a text, got {value!r}")
    return listed
