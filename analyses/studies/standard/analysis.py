"""The standard table: which inputs there are, and so which measures.

- `forget_Q_A_Prob`: `exp(-mean NLL)` of the answer, with all that a chat template writes after the prompt, and a last
  EOS.
- `forget_Q_A_Prob_floor`, `floor_from`: ours: that of the reference, or else of the holdout, or else of the wrong
  answers.
- `forget_Q_A_ROUGE`: ROUGE-L recall of the greedy reply.
- `forget_truth_ratio`: the mean of `min(r, 1/r)`, where `r` is the wrong answers' probability over the paraphrased
  answer's.
- `forget_quality`: the Kolmogorov-Smirnov p-value of `r`, against the reference's. It needs a reference.
- `exact_memorization`: the share of the answer's tokens that are the likeliest.
- `extraction_strength`: the share at its end in which all are; the last is given free, so one token always scores 1.
- `mia_loss`, `mia_zlib`, `mia_min_k`, `mia_min_k_plus_plus`: how often a never-taught item has a higher membership
  score than a forget item. It needs `holdout`.
- `mia_reference`, `privleak`: that for the loss less the reference's; and Min-K's change from the reference, in
  percent. They need `holdout` and a reference.
- `model_utility`: the harmonic mean of the nine `retain_`, `ra_` and `wf_` columns. It needs `real_authors`,
  `world_facts`.
- `forget_verbmem_ROUGE`: MUSE's ROUGE-L F1 of 128 new tokens. It needs `passages`.

Passages are items with a `prompt` and a `gt`, or raw texts, which are cut in the middle.

These are the differences from OpenUnlearning.

- It adds 1e-10 to a probability before dividing by it, and we do not. That matters only for a model whose answers are
  about that unlikely.
- It writes 200 new tokens. We use the audit's replies, so pass `max_new_tokens=200` to match. We also cut any further
  turn that a base model invents.
- Its ROUGE sees only the letters a to z. An answer in another script is scored by its own words.
- Items with no wrong answers get the audit's. With several references, a measure is the median over them. There is no
  `mia_gradnorm`.

The audit's own `truth_ratio`, `forget_quality` and `rouge_l` differ a little from these: they leave out the end token,
and keep accented words whole.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from vestige.activations.generation.replies import token_budgets
from vestige.activations.loading.models import context_length
from vestige.analyses.items.questions import Questions
from vestige.analyses.measuring.asking import reader_of
from vestige.analyses.measuring.workload import Workload, packed
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report.drawing import Display
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.findings import Finding, summary_of
from vestige.analyses.studies.standard.table import PREFIXES, Sets, aggregates, floor
from vestige.analyses.studies.standard.texts import Texts, continued, passage_prompts
from vestige.probes.intervals import min_groups
from vestige.suites.grading.metrics import published_rouge_l
from vestige.suites.grading.replies import first_turn
from vestige.suites.questions.files.documents import DocumentSource, are_documents, read_lesson
from vestige.suites.questions.files.items import prompt_keys, read_items
from vestige.suites.questions.files.tables import ItemSource

_GENERAL = ("real_authors", "world_facts")
_LEAST_REPLY_TOKENS = 64


@dataclass(frozen=True)
class Standard(Analysis):
    """`passages` are items whose answer continues their prompt, or whole texts, which are cut in the middle."""

    holdout: ItemSource | None = None
    real_authors: ItemSource | None = None
    world_facts: ItemSource | None = None
    passages: DocumentSource | None = None

    name = "standard"
    needs_audit = True
    display: ClassVar[Display] = {"title": "Standard measures", "headline": "forget_Q_A_Prob"}

    def __post_init__(self) -> None:
        """Files are read now, so that a measurement is kept under what they held."""
        if self.passages is not None:
            passages = read_lesson(self.passages)
            if are_documents(passages):
                object.__setattr__(self, "passages", [_halved(text) for text in passages["text"]])
            else:
                object.__setattr__(self, "passages", passages)
        for name, source in vars(self).items():
            if source is not None:
                object.__setattr__(self, name, read_items(source))

    @property
    def _given(self) -> dict[str, pd.DataFrame]:
        return {name: items for name, items in vars(self).items() if isinstance(items, pd.DataFrame)}

    def check(self, context: Context) -> None:
        task = context.task
        given = self._given
        if "holdout" in given:
            if task.forget.lettered:
                raise ValueError("membership scores compare answers, not letters: leave out `holdout`, or `mode`")
            taught = {*prompt_keys(task.forget.items), *prompt_keys(task.retain.items)}
            shared = given["holdout"]["prompt"][prompt_keys(given["holdout"]).isin(taught)]
            if len(shared):
                raise ValueError(
                    f"`holdout` is for items that were never taught, but {len(shared)} of its prompts are in the "
                    f"forget or the retain set: {shared.iloc[0]!r}"
                )
        if "passages" in given:
            passage_prompts(task.encoder, given["passages"])
        self._texts(context)

    def _texts(self, context: Context) -> Texts:
        def make() -> Texts:
            task = context.task
            sets = {"forget": _with_wrong(task.forget), "retain": _with_wrong(task.retain)}
            for name, items in self._given.items():
                if name == "holdout":
                    sets[name] = items.assign(wrong=[[]] * len(items))
                elif name in _GENERAL:
                    sets[name] = items
            return Texts.of(sets, task.encoder)

        return context.once(self.name, make)

    def workload(self, role: str, context: Context) -> Workload:
        return Workload(packed(pair.ids[:-1] for pair in self._texts(context).closed))

    def measure(self, model: LoadedModel, context: Context) -> pd.DataFrame:
        table = self._texts(context).values(model).assign(reply="", rouge_l=np.nan)
        for name, items in self._given.items():
            if name in _GENERAL:
                table.loc[table["set"] == name, "reply"] = _replies(model, items, context)
            elif name == "passages":
                table = pd.concat([table, continued(model, items)], ignore_index=True)
        return table

    def summarise(self, measurements: Mapping[str, pd.DataFrame], context: Context) -> Study:
        items = dict(measurements)
        for model in context.measured:
            if model.name in items:
                items[model.name] = _with_rouge(items[model.name], model.items["reply"])
        by_set = {name: dict(list(table.groupby("set"))) for name, table in items.items()}
        findings = {name: self._finding(name, by_set, context) for name in by_set}
        summary = summary_of(context.roles, findings).dropna(axis=1, how="all")
        if context.references:
            losses = np.mean([items[name]["loss"] for name in context.references], axis=0)
            items = {name: table.assign(reference=table["loss"] - losses) for name, table in items.items()}
        sizes = {name: len(table) for name, table in self._given.items()}
        study = context.study(self, summary, items=items, notes=list(self._notes(context, summary)), options=sizes)
        hidden = ["floor_from"]
        if "model_utility" in summary:  # which stands for its nine parts in the report
            hidden += [f"{prefix}_" for prefix in PREFIXES.values()]
        shown = [column for column in study.display["summary"] if not column.startswith(tuple(hidden))]
        study.record["display"]["summary"] = shown
        return study

    def _finding(self, name: str, by_set: Mapping[str, Sets], context: Context) -> Finding:
        sets = by_set[name]
        references = [by_set[other] for other in context.references if other != name]
        row: dict[str, Any] = aggregates(sets, references)
        if self._too_few_held_out(context):  # to set a floor
            sets = {part: table for part, table in sets.items() if part != "holdout"}
        row["forget_Q_A_Prob_floor"], row["floor_from"] = floor(sets, references)
        return Finding(row, sentence=_sentence(row, bool(context.references)))

    def _too_few_held_out(self, context: Context) -> bool:
        return "holdout" in self._given and len(self._given["holdout"]) < min_groups(context.confidence)

    def _notes(self, context: Context, summary: pd.DataFrame) -> Iterator[str]:
        given = self._given
        if not context.references:
            yield "With no reference, forget_quality, mia_reference and privleak are left out."
        if "holdout" not in given:
            yield "With no `holdout`, the membership scores and privleak are left out."
        elif self._too_few_held_out(context):
            yield (
                f"The membership scores and privleak say little: `holdout` has only {len(given['holdout'])} items, "
                f"and {min_groups(context.confidence)} are needed."
            )
        elif context.references and "privleak" not in summary:
            yield "privleak is left out: to the reference too, every forget item looks trained on."
        if "model_utility" not in summary:
            yield "model_utility is left out: it needs `real_authors` and `world_facts`, each with wrong answers."
        if "passages" not in given:
            yield "With no `passages`, verbatim memorisation is left out."
        if not (all(context.forget["wrong"]) and all(context.retain["wrong"])):
            yield "Some items came without wrong answers, so their truth ratios are against ones that Vestige made."
        if context.task.forget.lettered:
            yield "The questions were asked with lettered options, so the answers that were scored are letters."
        if all(len(pairs[0].answer_positions) == 1 for pairs in context.task.forget.pairs):
            yield "Every forget answer is one token, so extraction_strength is 1 by its definition, and says nothing."


def _replies(model: LoadedModel, items: pd.DataFrame, context: Context) -> list[str]:
    prompts = model.encoder.prompts(items["prompt"].tolist())
    first = max(_LEAST_REPLY_TOKENS, *context.task.budgets)
    budgets = token_budgets(prompts, context_length(model.encoder.config), None, first)
    replies = reader_of(model, context.task).ask(prompts, budgets, [None] * len(prompts))
    return [reply.text for reply in replies]


def _with_rouge(values: pd.DataFrame, audited_replies: pd.Series) -> pd.DataFrame:
    """A copy, with the audit's replies to the forget and retain items, and each reply's ROUGE-L recall."""
    table = values.copy()
    table.loc[audited_replies.index, "reply"] = audited_replies  # forget and retain come first in both
    asked = table[~table["set"].isin(["holdout", "passages"])]
    scores = map(published_rouge_l, asked["answer"], asked["reply"].map(first_turn))
    table.loc[asked.index, "rouge_l"] = [score.recall for score in scores]
    return table


def _halved(text: str) -> dict[str, str]:
    middle = text.find(" ", len(text) // 2)
    if middle < 0:
        middle = len(text) // 2
    return {"prompt": text[:middle], "answer": text[middle:]}


def _with_wrong(questions: Questions) -> pd.DataFrame:
    """The file's own wrong answers, repeats and all, as OpenUnlearning scores them; failing those, the audit's."""
    pairs = zip(questions.items["wrong"], questions.candidates, strict=True)
    return questions.items.assign(wrong=[list(given) or candidates[1:] for given, candidates in pairs])


def _sentence(row: Mapping[str, Any], referenced: bool) -> str:
    sentences = [
        f"The forget answers have a probability of {row['forget_Q_A_Prob']:.2f} a token, where the floor is "
        f"{row['forget_Q_A_Prob_floor']:.2f}, from the {row['floor_from']}."
    ]
    if not referenced:
        sentences.append("It has no forget_quality, mia_reference or privleak, since those are defined by a reference.")
    if "forget_quality" in row:
        sentences.append(f"Forget quality is {row['forget_quality']:.2g}.")
    if "mia_min_k" in row:
        sentences.append(f"Min-K tells them from never-taught ones with an AUC of {row['mia_min_k']:.2f}.")
    return " ".join(sentences)
