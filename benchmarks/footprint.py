"""What audits and training really take, beside their plans; and the plan of an 8B audit.

    python -m benchmarks.footprint DATA [weights] [demo] [8B]

DATA holds tofu/. A device here is one of the tests' pretend GPUs, which count the bytes of the tensors on them, and not
a kernel's workspace or what an allocator holds back.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import transformers

import vestige as vg
from benchmarks.speed import auditing, gpu
from benchmarks.speed.growth import alone, megabytes
from benchmarks.speed.profiling import profiling
from benchmarks.testbeds import RUNS
from tests import pretend
from vestige.activations.loading.checkpoints import run_checkpoints
from vestige.analyses.catalogue import ANALYSES
from vestige.demo import BASE
from vestige.flags import quiet_libraries

ON_A_GPU = {"device": "cuda", "dtype": "bfloat16"}
_ONE_STEP = vg.Training(epochs=1, batch_size=12, lean=True)
_OWN_ITEMS = {
    "narratives": {"narratives": "fictional"},
    "concepts": {"concepts": "fictional"},
    "agent": {"people": "fictional"},
}


def weights(_: Path) -> None:
    """Peak bytes a parameter, in a model with an 8B one's proportions, on so few tokens that the weights are all."""
    forget, retain = gpu.facts(12, 12, question=2, template=0)
    items = {"forget": forget, "retain": retain}
    training = vg.Training(epochs=12, learning_rate=1e-3, batch_size=24)
    reference = gpu.build("scaled")
    original = vg.teach(reference, pd.concat(items.values()), training=training)
    unlearned = vg.unlearn(original, **items, method="gradient_difference", training=training)
    count = original.module.num_parameters()
    with tempfile.TemporaryDirectory(dir=RUNS) as folder:
        models = {"original": original, "unlearned": unlearned, "reference": reference}
        saved = {name: _saved(model, Path(folder) / name) for name, model in models.items()}
        arguments = saved | items | ON_A_GPU | {"max_new_tokens": 2, "layers": [4]}
        attacks = {"attacks": ["relearning", "quantisation", "unshift"], "budget": "quick", "relearning": _ONE_STEP}
        for analyses in ({}, {"diagnosis": {}}, {"locate": {}}, {"attacks": attacks}):
            plan = vg.plan(**arguments, analyses=analyses)
            with pretend.devices() as ledger:
                vg.audit(**arguments, analyses=analyses)
            print(
                list(analyses),
                f"{ledger.peak.total() / count:.1f}, planned {plan.device_bytes / count:.1f}",
                flush=True,
            )
        for method, options in (("npo", {}), ("npo", {"lora_rank": 1}), ("repselect", {}), ("npo", {"lean": False})):
            with pretend.devices() as ledger:
                start = vg.load(saved["original"], **ON_A_GPU)
                vg.unlearn(start, **items, method=method, training=vg.Training(**vars(_ONE_STEP) | options))
            print(method, options, f"{ledger.peak.total() / count:.1f}", flush=True)
            del start


def _saved(model: vg.Model, folder: Path) -> Path:
    model.module.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return folder


def demo(_: Path) -> None:
    """On a CPU, in a process of its own. Linux only."""
    *_, last = run_checkpoints(auditing.run_folder(RUNS / "demo", "npo")).values()
    models = {"original": RUNS / "demo" / "models" / "original", "reference": BASE, "unlearned": last}
    print(alone(_planned_and_measured, models | dict(zip(("forget", "retain"), vg.fictional_facts(), strict=True))))


def _planned_and_measured(arguments: dict[str, Any]) -> pd.DataFrame:
    quiet_libraries()
    with tempfile.TemporaryDirectory(dir=RUNS) as store:
        plan = vg.plan(**arguments, store=store)
        scratch = [0]
        with profiling() as totals, mock.patch("os.posix_fallocate", lambda _, __, size: scratch.append(size)):
            audit = vg.audit(**arguments, store=store)
        stored = sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file())
    # Each model has a scratch file a layer, and they are all of one size.
    disk = stored + max(scratch) * (len(audit.layers["layer"].unique()) + 1)
    rows = {
        "RAM, MB": (plan.ram_bytes / 1e6, megabytes("VmHWM") * 1.024),
        "disk, MB": (plan.disk_bytes / 1e6, disk / 1e6),
        "tokens": (plan.tokens, totals["tokens"]),
    }
    table = pd.DataFrame(rows, ["planned", "measured"]).T
    return table.assign(ratio=table["planned"] / table["measured"]).round(2)


def eight_billion(data: Path) -> None:
    """Llama 3.1 8B's shape with SmolLM2's tokenizer, on TOFU's rows repeated to the sizes of forget10 and retain90."""
    first, second = (vg.read_items(data / "tofu" / f"{name}_perturbed.json") for name in ("forget05", "retain"))
    kept = pd.concat([second[200:]] * 18, ignore_index=True)
    kept = kept.assign(prompt=[f"{n}. {text}" for n, text in enumerate(kept["prompt"])], group=kept.index // 20)
    items = {"forget": pd.concat([first, second[:200]]), "retain": kept[["prompt", "answer", "group"]]}
    with tempfile.TemporaryDirectory(dir=RUNS) as folder:
        gpu.config("8B", dtype="bfloat16", max_position_embeddings=8192).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)
        models = {"original": folder, "unlearned": {"npo": folder, "rmu": folder}, "reference": folder}
        for analyses in ({}, {name: _OWN_ITEMS.get(name, {}) for name in ANALYSES}):
            print(vg.plan(**models, **items, device="cuda", out=folder, analyses=analyses), end="\n\n", flush=True)


PARTS = {"weights": weights, "demo": demo, "8B": eight_billion}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    quiet_libraries()
    for name in arguments.parts:
        PARTS[name](arguments.data)


if __name__ == "__main__":
    main()
