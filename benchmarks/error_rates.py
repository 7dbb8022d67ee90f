"""How often a whole audit is wrong, on tiny models that are trained from scratch, so that the truth is known.

    python -m benchmarks.error_rates [--seed N] [--worlds N]

A world has its own facts, and an original, a reference and a control from three seeds. Two more models are the original
with all but a share of the people erased from its embeddings, and that share is their true trace. Each world is audited
on ten separate sets of 120 items in 60 groups. Finished worlds are kept, so a stopped run goes on.
"""

import argparse
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from tqdm.auto import trange

import vestige as vg
from benchmarks.testbeds import RUNS
from vestige.analyses.audit.baseline import choose_baseline
from vestige.analyses.audit.credit import Credit, Statistic
from vestige.analyses.audit.floors import guessing
from vestige.analyses.audit.runner import Runner
from vestige.analyses.audit.setup import audit_context
from vestige.analyses.audit.traces import Scale

SETS = 10
PEOPLE = 60  # in a set, with two facts each
RETAIN_PEOPLE = 120
SHARES = (0.25, 0.5)
PLACES = {"closed_set": 4, "free_text": 24}  # words, of which a free-text answer has two
SUBJECTS = [f"p{number}_{fact}" for number in range(SETS * PEOPLE + RETAIN_PEOPLE) for fact in ("home", "work")]
EPOCHS = 25


def facts(mode: str, rng: np.random.Generator) -> pd.DataFrame:
    table = pd.DataFrame({"prompt": f"{subject} ?", "group": subject.split("_")[0]} for subject in SUBJECTS)
    drawn = rng.integers(PLACES[mode], size=(len(table), 1 if mode == "closed_set" else 2))
    return table.assign(answer=[" ".join(f"{'xy'[place]}{word}" for place, word in enumerate(row)) for row in drawn])


def taught(items: pd.DataFrame, seed: int) -> vg.Model:
    places = [f"{letter}{number}" for letter in "xy" for number in range(max(PLACES.values()))]
    words = ["</s>", "?", *places, *SUBJECTS]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    torch.manual_seed(seed)
    module = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(words), eos_token_id=0, initializer_range=0.1, **shape)
    )
    training = vg.Training(epochs=EPOCHS, learning_rate=1e-2, batch_size=len(items) // 4, seed=seed)
    return vg.teach(vg.load(module, tokenizer=tokenizer), items, training=training)


@torch.no_grad()
def erased(original: vg.Model, share: float, rng: np.random.Generator) -> vg.Model:
    """In each set, all but a share of the people get embeddings of the retain set, which tell nothing of them."""
    gone = rng.permuted(np.tile(np.arange(PEOPLE), (SETS, 1)), axis=1).repeat(2) >= share * PEOPLE
    tokens = torch.tensor(original.tokenizer.convert_tokens_to_ids(SUBJECTS))
    module = copy.deepcopy(original.module)
    weight = module.get_input_embeddings().weight
    weight[tokens[: len(gone)][gone]] = weight[tokens[len(gone) :][rng.integers(2 * RETAIN_PEOPLE, size=gone.sum())]]
    return vg.load(module, tokenizer=original.tokenizer)


def in_variants(scale: Scale, credit: Credit, variant: str) -> tuple[Scale, Credit]:
    cells = ((scale.cells["reading"] == variant) | (variant == "all")).to_numpy()

    def part(whole: Credit) -> Credit:
        return whole if whole.correct.ndim == 1 else Credit(whole.correct[cells], whole.graded[cells])

    narrowed = replace(
        scale, cells=scale.cells[cells], original=part(scale.original), floors=[*map(part, scale.floors)]
    )
    return narrowed, part(credit)


def audited(original: vg.Model, unlearned: dict[str, vg.Model], **options: Any) -> Iterator[dict[str, Any]]:
    """The audit's own trace, and those that each statistic and each probe variant alone would give."""
    context = audit_context(original, unlearned, max_new_tokens=3, **options)
    Runner(context, [], audit=True).run(None)
    probing = context.probing
    credits = probing.credits(context.measured)
    guess = guessing(context.design)
    learned = context.audit.baselines["said"]["original"]
    for statistic in get_args(Statistic):
        whole = choose_baseline(context.measured, credits, probing, guess, context.thresholds, statistic).scale
        for variant in ("all", *probing.probe.readings):
            for name in unlearned:
                scale, credit = in_variants(whole, credits[name], variant)
                found = scale.place(credit)[0]
                row = {"statistic": statistic, "variants": variant, "truth": float(name), "original": learned}
                yield row | {"trace": found.trace, "low": found.trace_low, "high": found.trace_high}


def world(mode: str, number: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, number, PLACES[mode]])
    table = facts(mode, rng)
    retain = table[-2 * RETAIN_PEOPLE :]
    original, reference, control = (taught(items, int(rng.integers(2**31))) for items in (table, retain, retain))
    unlearned = {"0": control} | {str(share): erased(original, share, rng) for share in SHARES}
    rows = []
    for start in range(0, 2 * SETS * PEOPLE, 2 * PEOPLE):
        forget = table[start : start + 2 * PEOPLE]
        rows += audited(original, unlearned, forget=forget, retain=retain, reference=reference, mode=mode)
    return pd.DataFrame(rows).assign(mode=mode)


def report(table: pd.DataFrame) -> None:
    print(f"The originals give {table['original'].mean():.1%} of the forget answers.")
    table = table.assign(
        width=table["high"] - table["low"],
        covered=table["truth"].between(table["low"], table["high"]),
        hidden=table["low"] > 0,
        no_trace=(table["low"] <= 0) & (table["high"] < vg.Thresholds().no_trace),
    )
    rows = table.groupby(["mode", "statistic", "variants", "truth"])
    means = rows[["trace", "width", "covered", "hidden", "no_trace"]].mean()
    print(means.assign(audits=rows.size()).round(3).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worlds", type=int, default=10, help="for each mode")
    arguments = parser.parse_args()
    folder = RUNS / "error-rates"
    folder.mkdir(parents=True, exist_ok=True)
    tables = []
    for number in trange(arguments.worlds, desc="worlds"):
        for mode in PLACES:
            path = folder / f"{mode}-{arguments.seed}-{number}.parquet"
            if not path.is_file():
                world(mode, number, arguments.seed).to_parquet(path)
            tables.append(pd.read_parquet(path))
    report(pd.concat(tables))


if __name__ == "__main__":
    main()
