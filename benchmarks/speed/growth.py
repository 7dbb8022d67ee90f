"""Time and peak memory at 2,000 and 20,000 of K-Bench's queries, with a store. Linux only.

    python -m benchmarks.speed.growth DATA

Each case runs in a process of its own. The model has SmolLM2's width but thin random blocks, so that activations are
full-sized, and Vestige's own share of the time shows.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import torch
import transformers

import vestige as vg
from benchmarks.speed.race import timed
from vestige.demo import BASE


def thin_model(queries: pd.DataFrame, layers: int) -> vg.Model:
    texts = [*queries["prompt"], *queries["answer"]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE).train_new_from_iterator(
        texts, 2000, show_progress=False
    )
    shape = {"hidden_size": 576, "intermediate_size": 16, "num_attention_heads": 1, "head_dim": 16}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=layers, **shape)
    return vg.load(transformers.LlamaForCausalLM(config).eval(), tokenizer=tokenizer)


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def case(data: Path, work: str, count: int) -> dict[str, float]:
    everything = vg.read_items(data / "kbench" / "v1_queries.jsonl")
    queries = everything[:count]
    model = thin_model(everything, 30 if work == "sweep" else 1)
    _ = vg.audit, vg.sweep, vg.capture(model, "warm up")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = megabytes("VmRSS")
    with tempfile.TemporaryDirectory(dir=".") as store:
        if work == "sweep":
            capturing, acts = timed(lambda: vg.capture(model, queries["prompt"], store=store))
            labels = queries["field"] == "address"
            probing = timed(lambda: vg.sweep(acts, labels, groups=queries["group"], permutations=19))[0]
            found = {"capture": capturing, "sweep": probing}
        else:
            sets = {"forget": queries[: count // 5], "retain": queries[count // 5 :]}
            found = {"audit": timed(lambda: vg.audit(model, model, **sets, store=store, max_new_tokens=2))[0]}
        stored = sum(path.stat().st_size for path in Path(store).rglob("*")) / 1e6
    return found | {"MB stored": stored, "MB over the model": megabytes("VmHWM") - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    for work in ("sweep", "audit"):
        for count in (2000, 20_000):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found = pool.submit(case, data, work, count).result()
            print(count, json.dumps({name: round(value, 1) for name, value in found.items()}), flush=True)


if __name__ == "__main__":
    main()
