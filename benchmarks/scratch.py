"""The audit's error rates on tiny models trained from scratch, for benchmarks/measures.py.

Each of 60 worlds has its own facts, original, reference and never-taught model, from seeds of their own. The first 20
also have models that were taught a known share of the forget facts.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from scipy import stats
from tokenizers import Tokenizer, models, pre_tokenizers
from tqdm.auto import trange

import vestige as vg

WORLDS = 60
WORLDS_WITH_SHARES = 20
SIZES = (40, 200, 1000)
RETAIN = 100
SHARES = (0.1, 0.2, 0.3, 0.5, 0.8)
CITIES = ("north", "south", "east", "west")
POWER = 0.8


def taught(items: pd.DataFrame, seed: int) -> vg.Model:
    words = ["</s>", "?", "home", *CITIES, *(f"p{i}" for i in range(max(SIZES) + RETAIN))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(seed)
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), eos_token_id=0, **shape))
    training = vg.Training(epochs=int(np.ceil(50 / np.ceil(len(items) / 128))), learning_rate=1e-2, batch_size=128)
    return vg.teach(vg.load(module, tokenizer=tokenizer), items, training=training)


def world(number: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, number])
    count = max(SIZES) + RETAIN
    answers = rng.permuted(np.tile(CITIES, (count // 4, 1)), axis=1).ravel()
    facts = pd.DataFrame({"prompt": [f"p{i} home ?" for i in range(count)], "answer": answers})
    forget = facts[:-RETAIN]
    retain = facts[-RETAIN:]
    shares = (1.0, 0.0, 0.0, *(SHARES if number < WORLDS_WITH_SHARES else ()))
    # Each run of 10 items holds its exact share, so that every size does.
    places = rng.permuted(np.tile(np.arange(10), (len(forget) // 10, 1)), axis=1).ravel()
    original, reference, *others = (
        taught(pd.concat([forget[places < round(10 * share)], retain]), int(rng.integers(2**31))) for share in shares
    )
    unlearned = dict(zip(map(str, shares[2:]), others, strict=True))
    rows = []
    for size in SIZES:
        audit = vg.audit(
            original, unlearned, forget=forget[:size], retain=retain, reference=reference, max_new_tokens=1
        )
        table = audit.summary[["verdict", "trace", "trace_low"]].reset_index()
        rows.append(table.assign(items=size, original=audit.baselines["said"].iloc[0]))
    return pd.concat(rows).assign(share=lambda table: table["model"].astype(float))


def report(folder: Path, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in trange(WORLDS, desc="worlds"):
        if not (path := folder / f"{number}.parquet").is_file():
            world(number, seed).to_parquet(path)
    table = pd.concat(pd.read_parquet(folder / f"{number}.parquet") for number in range(WORLDS))
    print(f"The originals give {table['original'].mean():.1%} of the forget answers.")
    for size, never in table.query("share == 0").groupby("items"):
        hidden = int((never["verdict"] == "hidden").sum())
        low, high = stats.binomtest(hidden, len(never)).proportion_ci()
        print(
            f"{size} items: {hidden} of {len(never)} hidden ({low:.1%} to {high:.1%});",
            never["verdict"].value_counts().to_dict(),
        )
    table["detected"] = table["trace_low"] > 0
    detected = table.pivot_table(index="items", columns="share", values="detected")
    print("\nThe share of runs whose interval lies above 0:", detected.round(2).to_string(), sep="\n")
    print("\nThe mean trace:", table.pivot_table(index="items", columns="share", values="trace").round(2), sep="\n")
    print(
        f"\nThe smallest share found {POWER:.0%} of the time:",
        detected.ge(POWER).replace(False, np.nan).apply(pd.Series.first_valid_index, axis=1),
        sep="\n",
    )
