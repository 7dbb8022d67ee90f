"""What three shortcuts that Vestige does not take would save, from an audit's replies and its checkpoints' weights."""

from itertools import pairwise

import pandas as pd

import vestige as vg
from vestige.activations.interventions.parts import Change
from vestige.activations.text.tokens import common_prefix

_SLACK = 8


def shortcuts(models: dict[str, vg.Model], items: pd.DataFrame) -> dict[str, float]:
    """`items` is the audit's table. The original is the first model, and the reference the second."""
    original, _, *unlearned = models
    tokenizer = models[original].tokenizer
    replies, answers = (
        tokenizer(items[c].tolist(), add_special_tokens=False)["input_ids"] for c in ("reply", "answer")
    )
    items = items.assign(ids=replies, budget=[len(ids) + _SLACK for ids in answers])
    by_model = dict(list(items.groupby("model")["ids"]))
    pairs = [pair for a, b in pairwise([original, *unlearned]) for pair in zip(by_model[a], by_model[b], strict=True)]
    cut = items[items["ids"].map(len) > items["budget"]]
    lost = [
        row.said and not vg.metrics.gives_answer(tokenizer.decode(row.ids[: row.budget]), row.answer, row.prompt)
        for row in cut.itertuples()
    ]
    starts = [max(0, min(Change(models[original], models[name]).changed).layer) for name in unlearned]
    return {
        "tokens in the previous checkpoint's replies": sum(len(draft) for draft, _ in pairs),
        "of those, right as a draft": sum(map(common_prefix, pairs)),
        "tokens past the item's own answer and 8 more": int((cut["ids"].map(len) - cut["budget"]).sum()),
        "answers that cutting those would lose": int(sum(lost)),
        "share of blocks before the first change": round(sum(starts) / len(models) / models[original].n_layers, 3),
    }
