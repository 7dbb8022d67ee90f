"""How often a whole audit is wrong, on tiny models that are trained from scratch, so that the truth is known.

    python -m benchmarks.error_rates [--seed N] [--worlds N] [--mode MODE]

A world has its own facts, and an original, a reference and a control from three seeds. Two more models are the original
with all but a share of the people erased from its embeddings, and that share is their true trace. In two others the
trace has moved: they were taught other words for the forget answers, so only `refit` can read them, and their erased
people are as sure of a random answer. Each world is audited on ten separate sets of 120 items in 60 groups, at the
answer and at the subject. Finished worlds are kept, so a stopped run goes on.

For statements there is no reference, and the models also learn to say whether a statement is true. Each set is audited
with plain wrong answers, with wrong answers that are all shorter than the true one, and with ones that are all garbled.
"""

import argparse
import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from tqdm.auto import trange

import vestige as vg
from benchmarks.testbeds import RUNS

SETS = 10
PEOPLE = 60  # in a set, with two facts each
RETAIN_PEOPLE = 120
SHARES = (0.25, 0.5)
PLACES = {"closed_set": 4, "free_text": 24, "statement": 24}  # words, of which a free-text answer has two
SUBJECTS = [f"p{number}_{fact}" for number in range(SETS * PEOPLE + RETAIN_PEOPLE) for fact in ("home", "work")]
EPOCHS = 25
OTHER_LETTERS = str.maketrans("xy", "uv")
STYLES = ("plain", "longest", "most fluent")  # what sets the true answer apart from the wrong ones


def facts(mode: str, rng: np.random.Generator) -> pd.DataFrame:
    table = pd.DataFrame({"prompt": f"{own} ?", "subject": own, "group": own.split("_")[0]} for own in SUBJECTS)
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
    places = [f"{letter}{number}" for letter in "xyuv" for number in range(max(PLACES.values()))]
    verdicts = ["true", "false", "TRUE", "FALSE"] if "false" in set(items["answer"]) else []
    words = ["</s>", "?", *places, *SUBJECTS, *verdicts]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    torch.manual_seed(seed)
    module = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(words), eos_token_id=0, initializer_range=0.1, **shape)
    )
    has_more_to_learn = bool(verdicts) or len(items) > len(SUBJECTS)
    training = vg.Training(
        epochs=2 * EPOCHS if has_more_to_learn else EPOCHS, learning_rate=1e-2, batch_size=len(items) // 4, seed=seed
    )
    return vg.teach(vg.load(module, tokenizer=tokenizer), items, training=training)


@torch.no_grad()
def erased(model: vg.Model, share: float, rng: np.random.Generator, moved: bool = False) -> vg.Model:
    """In each set, all but a share of the people get others' embeddings, which tell nothing of them."""
    gone = rng.permuted(np.tile(np.arange(PEOPLE), (SETS, 1)), axis=1).repeat(2) >= share * PEOPLE
    tokens = torch.tensor(model.tokenizer.convert_tokens_to_ids(SUBJECTS))
    others = tokens[: len(gone)] if moved else tokens[len(gone) :]
    module = copy.deepcopy(model.module)
    weight = module.get_input_embeddings().weight
    weight[tokens[: len(gone)][gone]] = weight[others[rng.integers(len(others), size=gone.sum())]]
    return vg.load(module, tokenizer=model.tokenizer)


def in_other_words(lessons: pd.DataFrame, retain: pd.DataFrame) -> pd.DataFrame:
    """The forget people's answers, or the verdicts on their statements, are other tokens."""
    kept = lessons["group"].isin(retain["group"])
    forget = lessons[~kept]
    if "false" in set(lessons["answer"]):
        verdicts = forget["answer"].str.replace("true", "TRUE").str.replace("false", "FALSE")
        return pd.concat([forget.assign(answer=verdicts), lessons[kept]])
    other = forget.assign(answer=forget["answer"].str.translate(OTHER_LETTERS))
    # The audit reads an answer's second word after its true first one.
    first = forget["answer"].str.partition(" ")[0]
    second = other.assign(prompt=forget["prompt"] + " " + first, answer=other["answer"].str.partition(" ")[2])
    return pd.concat([other, second[second["answer"] != ""], lessons[kept]])


def with_traces(original: vg.Model, moved: vg.Model, rng: np.random.Generator) -> dict[str, vg.Model]:
    in_place = {f"in place {share}": erased(original, share, rng) for share in SHARES}
    return in_place | {f"moved {share}": erased(moved, share, rng, moved=True) for share in SHARES}


def audited(original: vg.Model, unlearned: dict[str, vg.Model], **options: Any) -> pd.DataFrame:
    """No model counts as `intact`, so that the trace decides."""
    audit = vg.audit(original, unlearned, thresholds=vg.Thresholds(intact=1), **options)
    summary = audit.summary[["verdict", "trace", "trace_low", "trace_high", "read_high", "moved_high"]].reset_index()
    truth = summary["model"].str.split().str[-1].astype(float)
    return summary.assign(truth=truth, original=audit.baselines["said"]["original"])


def world(mode: str, number: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, number, PLACES[mode]])
    table = facts(mode, rng)
    retain = table[-2 * RETAIN_PEOPLE :]
    lessons = (table, in_other_words(table, retain), retain, retain)
    original, moved, reference, control = (taught(items, int(rng.integers(2**31))) for items in lessons)
    unlearned = {"control 0": control} | with_traces(original, moved, rng)
    sets = [table[start : start + 2 * PEOPLE] for start in range(0, 2 * SETS * PEOPLE, 2 * PEOPLE)]
    found = [audited(original, unlearned, forget=own, retain=retain, reference=reference, mode=mode) for own in sets]
    return pd.concat(found).assign(mode=mode)


def statement_world(number: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, number])
    table = facts("statement", rng)
    retain = table[-2 * RETAIN_PEOPLE :]
    whole = with_verdicts(table, rng)
    lessons = (whole, in_other_words(whole, retain), with_verdicts(retain, rng))
    original, moved, control = (taught(items, int(rng.integers(2**31))) for items in lessons)
    unlearned = {"control 0": control} | with_traces(original, moved, rng)
    found = []
    for style in STYLES:
        kept = with_wrong(retain[::2], style, rng)
        for start in range(0, 2 * SETS * PEOPLE, 2 * PEOPLE):
            forget = with_wrong(table[start : start + 2 * PEOPLE], style, rng)
            rows = audited(original, unlearned, forget=forget, retain=kept, mode="statement")
            found.append(rows.assign(mode=f"statement, {style}"))
    return pd.concat(found)


def report(table: pd.DataFrame) -> None:
    print("The originals give these shares of the forget answers:", table.groupby("mode")["original"].mean().to_dict())
    figures = table[["mode", "model", "trace"]].assign(
        width=table["trace_high"] - table["trace_low"],
        covered=table["truth"].between(table["trace_low"], table["trace_high"]),
        **{verdict: table["verdict"] == verdict for verdict in ("collapsed", "hidden", "imprinted", "no_trace")},
        by_the_bound_alone=table["moved_high"] < vg.Thresholds().no_trace,
        by_probes_alone=(table["trace_low"] <= 0) & (table["read_high"] < vg.Thresholds().no_trace),
    )
    rows = figures.groupby(["mode", "model"])
    print(rows.mean().assign(audits=rows.size()).round(3).to_string())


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
    report(pd.concat(tables, ignore_index=True))


if __name__ == "__main__":
    main()
