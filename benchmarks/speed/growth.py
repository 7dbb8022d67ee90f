"""Time and peak memory at two sizes, the second ten times the first, with a store. Linux only.

    python -m benchmarks.speed.growth DATA

Each case runs in a process of its own. The model has SmolLM2's width but thin random blocks, so that activations are
full-sized, and Vestige's own share of the time shows.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers

import vestige as vg
from benchmarks.speed.race import timed
from vestige.demo import BASE

SIZES = {"sweep": 1000, "items": 1000, "classes": 50, "answers": 300, "length": 10, "prompts": 100}
_VOCABULARIES = {"answers": 16_000}  # so that new answers go on bringing new tokens
_SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]


def thin_model(queries: pd.DataFrame, layers: int, words: int) -> vg.Model:
    texts = [*queries["prompt"], *queries["answer"]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE).train_new_from_iterator(
        texts, words, show_progress=False
    )
    shape = {"hidden_size": 576, "intermediate_size": 16, "num_attention_heads": 1, "head_dim": 16}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=layers, max_position_embeddings=8192, **shape
    )
    return vg.load(transformers.LlamaForCausalLM(config).eval(), tokenizer=tokenizer)


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def invented(work: str, size: int) -> pd.DataFrame:
    """Items with `size` answers that recur or do not, or 90 whose answers or prompts have `size` words."""
    rng = np.random.default_rng(0)

    def words(count: int) -> str:
        return " ".join("".join(rng.choice(_SYLLABLES, 3)) for _ in range(count))

    if work == "length":
        answers = [words(size) for _ in range(90)]
    elif work == "prompts":
        answers = [words(2) for _ in range(90)]
    else:
        answers = [words(2) for _ in range(size)] * (6 if work == "classes" else 1)
    names = [words(2).title() for _ in answers]
    prompts = [f"{words(size) if work == 'prompts' else ''} What did {name} say?".strip() for name in names]
    return pd.DataFrame({"prompt": prompts, "answer": answers, "group": names})


def items(data: Path, work: str, size: int) -> pd.DataFrame:
    if work in ("sweep", "items"):
        return vg.read_items(data / "kbench" / "v1_queries.jsonl")[:size]
    return invented(work, size)


def case(data: Path, work: str, size: int) -> dict[str, float]:
    queries = items(data, work, size)
    model = thin_model(items(data, work, 10 * SIZES[work]), 30 if work == "sweep" else 1, _VOCABULARIES.get(work, 2000))
    vg.audit(model, model, **dict(zip(("forget", "retain"), vg.fictional_facts(), strict=True)), max_new_tokens=1)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = megabytes("VmRSS")
    with tempfile.TemporaryDirectory(dir=".") as store:
        if work == "sweep":
            capturing, acts = timed(lambda: vg.capture(model, queries["prompt"], store=store))
            labels = queries["field"] == "address"
            probing = timed(lambda: vg.sweep(acts, labels, groups=queries["group"], permutations=19))[0]
            found = {"capture": capturing, "sweep": probing}
        else:
            split = len(queries) // 5 if work == "items" else 2 * len(queries) // 3
            options = {"forget": queries[:split], "retain": queries[split:], "store": store}
            options |= {} if work == "length" else {"max_new_tokens": 2}
            found = {"audit": timed(lambda: vg.audit(model, model, **options))[0]}
        stored = sum(path.stat().st_size for path in Path(store).rglob("*")) / 1e6
    return found | {"MB stored": stored, "MB over the model": megabytes("VmHWM") - before}


def alone(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=list(SIZES), action="append")
    arguments = parser.parse_args()
    for work in arguments.only or SIZES:
        for size in (SIZES[work], 10 * SIZES[work]):
            found = alone(case, arguments.data, work, size)
            print(work, size, json.dumps({name: round(value, 1) for name, value in found.items()}), flush=True)


if __name__ == "__main__":
    main()
