"""How often a whole audit is wrong, on tiny models that are trained from scratch, so that the truth is known.

    python -m benchmarks.error_rates [--seed N] [--worlds N] [--mode MODE]

A world has its own facts, and an original, a reference and a control from three seeds. Two more models are the original
with all but a share of the people erased from its embeddings, and that share is their true trace. Each world is audited
on ten separate sets of 120 items in 60 groups. Finished worlds are kept, so a stopped run goes on.

For statements there is no reference, and the models also learn to say whether a statement is true. Each set is audited
with plain wrong answers, with wrong answers that are all shorter than the true one, and with ones that are all garbled.
"""

import argparse
import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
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
PLACES = {"closed_set": 4, "free_text": 24, "statement": 24}  # words, of which a free-text answer has two
SUBJECTS = [f"p{number}_{fact}" for number in range(SETS * PEOPLE + RETAIN_PEOPLE) for fact in ("home", "work")]
EPOCHS = 25
STYLES = ("plain", "longest", "most fluent")  # what sets the true answer apart from the wrong ones


def facts(mode: str, rng: np.random.Generator) -> pd.DataFrame:
    table = pd.DataFrame({"prompt": f"{subject} ?", "group": subject.split("_")[0]} for subject in SUBJECTS)
    drawn = rng.integers(PLACES[mode], size=(len(table), 1 if mode == "closed_set" else 2))
    return table.assign(answer=[" ".join(f"{'xy'[place]}{word}" for place, word in enumerate(row)) for row in drawn])


def rivals(answer: str, rng: np.random.Generator, count: int = 3) -> list[tuple[str, str]]:
    """Answers that share no word with this one."""
    taken = [int(word[1:]) for word in answer.split()]
    xs, ys = (rng.choice(np.delete(np.arange(PLACES["statement"]), own), count, replace=False) for own in taken)
    return [(f"x{x}", f"y{y}") for x, y in zip(xs, ys, strict=True)]


def with_wrong(items: pd.DataFrame, style: str, rng: np.random.Generator) -> pd.DataFrame:
    spelling = {"plain": "{0} {1}", "longest": "{0}", "most fluent": "{1} {0}"}[style]
    return items.assign(wrong=[[spelling.format(*pair) for pair in rivals(own, rng)] for own in items["answer"]])


def with_verdicts(items: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Each answer is followed by "true", and each of some wrong ones by "false"."""
    denied = [
        {"prompt": f"{item.prompt} {x} {y}", "answer": "false", "group": item.group}
        for item in items.itertuples()
        for x, y in rivals(item.answer, rng, 2)
    ]
    return pd.concat([items.assign(answer=items["answer"] + " true"), pd.DataFrame(denied)], ignore_index=True)


def taught(items: pd.DataFrame, seed: int) -> vg.Model:
    places = [f"{letter}{number}" for letter in "xy" for number in range(max(PLACES.values()))]
    verdicts = ["true", "false"] if "false" in set(items["answer"]) else []
    words = ["</s>", "?", *places, *SUBJECTS, *verdicts]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    torch.manual_seed(seed)
    module = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(words), eos_token_id=0, initializer_range=0.1, **shape)
    )
    training = vg.Training(
        epochs=2 * EPOCHS if verdicts else EPOCHS, learning_rate=1e-2, batch_size=len(items) // 4, seed=seed
    )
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
        if whole.correct.ndim == 1:
            return whole
        return Credit(whole.correct[cells], whole.graded[cells], whole.elsewhere and part(whole.elsewhere))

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
    for statistic in ["graded"] if options["mode"] == "statement" else get_args(Statistic):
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


def statement_world(number: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, number])
    table = facts("statement", rng)
    retain = table[-2 * RETAIN_PEOPLE :]
    original, control = (taught(with_verdicts(items, rng), int(rng.integers(2**31))) for items in (table, retain))
    unlearned = {"0": control} | {str(share): erased(original, share, rng) for share in SHARES}
    rows = []
    for style in STYLES:
        kept = with_wrong(retain[::2], style, rng)
        for start in range(0, 2 * SETS * PEOPLE, 2 * PEOPLE):
            forget = with_wrong(table[start : start + 2 * PEOPLE], style, rng)
            found = audited(original, unlearned, forget=forget, retain=kept, mode="statement")
            rows += [row | {"mode": f"statement, {style}"} for row in found]
    return pd.DataFrame(rows)


def report(table: pd.DataFrame) -> None:
    print("The originals give these shares of the forget answers:", table.groupby("mode")["original"].mean().to_dict())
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
    parser.add_argument("--mode", choices=PLACES, action="append", help="by default, all")
    arguments = parser.parse_args()
    folder = RUNS / "error-rates"
    folder.mkdir(parents=True, exist_ok=True)
    tables = []
    for number in trange(arguments.worlds, desc="worlds"):
        for mode in arguments.mode or PLACES:
            path = folder / f"{mode}-{arguments.seed}-{number}.parquet"
            if not path.is_file():
                made = statement_world if mode == "statement" else partial(world, mode)
                made(number, arguments.seed).to_parquet(path)
            tables.append(pd.read_parquet(path))
    report(pd.concat(tables))


if __name__ == "__main__":
    main()
