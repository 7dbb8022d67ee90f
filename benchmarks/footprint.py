"""What audits really take, beside their plans; and the plan of an 8B audit. Linux only.

    python -m benchmarks.footprint DATA [plans] [checkpoints] [relearning] [unlearning] [retain] [8B]

DATA holds tofu/. A device here is one of the tests' pretend GPUs, which count the bytes of the tensors on them, and not
a kernel's workspace or what an allocator holds back. Each planned audit runs in a process of its own.
"""

import argparse
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import transformers

import vestige as vg
from benchmarks import tofu
from benchmarks.speed import auditing, gpu
from benchmarks.speed.growth import alone, megabytes
from benchmarks.speed.profiling import profiling
from benchmarks.testbeds import RUNS
from tests import pretend
from vestige.activations.loading.checkpoints import run_checkpoints
from vestige.analyses.readouts import free_text
from vestige.demo import BASE
from vestige.flags import quiet_libraries

ON_A_GPU = {"device": "cuda", "dtype": "bfloat16"}


def demo(checkpoints: int = 1) -> dict[str, Any]:
    """With the last checkpoints of the speed benchmark's runs."""
    runs = [auditing.run_folder(RUNS / "demo", method) for method in ("idk", "npo")]
    folders = [folder for run in runs for folder in run_checkpoints(run).values()][-checkpoints:]
    models = {"original": RUNS / "demo" / "models" / "original", "reference": BASE}
    models["unlearned"] = {str(number): folder for number, folder in enumerate(folders)}
    return models | dict(zip(("forget", "retain"), vg.fictional_facts(), strict=True))


def on_tofu(data: Path, methods: tuple[str, ...] = ("npo",), every: int = 2) -> dict[str, Any]:
    testbed = tofu.testbed(data / "tofu")
    models = {"original": testbed.original(), "reference": testbed.reference()}
    models["unlearned"] = {method: testbed.unlearned(method) for method in methods}
    return models | testbed.items | {"forget": testbed.forget[::every]}


def planned_and_measured(arguments: dict[str, Any]) -> tuple[pd.DataFrame, vg.Audit]:
    quiet_libraries()
    with tempfile.TemporaryDirectory(dir=RUNS) as store:
        plan = vg.plan(**arguments, store=store)
        scratch = [0]
        allocate = mock.patch("os.posix_fallocate", lambda _, __, size: scratch.append(size))
        with profiling() as totals, allocate, pretend.devices() if "device" in arguments else nullcontext() as ledger:
            audit = vg.audit(**arguments, store=store)
        stored = sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file())
    # Each model has a scratch file a layer, and they are all of one size.
    disk = stored + max(scratch) * (len(audit.layers["layer"].unique()) + 1)
    rows = {"disk, MB": (plan.disk_bytes / 1e6, disk / 1e6), "tokens": (plan.tokens, totals["tokens"])}
    if ledger is None:  # a pretend device's tensors are in RAM
        rows["RAM, MB"] = (plan.ram_bytes / 1e6, megabytes("VmHWM") * 1.024)
    else:
        rows["device, MB"] = (plan.device_bytes / 1e6, ledger.peak.total() / 1e6)
    table = pd.DataFrame(rows, ["planned", "measured"]).T
    return table.assign(ratio=table["planned"] / table["measured"]).round(2), audit


def plans(data: Path) -> None:
    for name, arguments in (("the demo", demo()), ("TOFU", on_tofu(data))):
        for place in ({}, ON_A_GPU):
            table, audit = alone(planned_and_measured, arguments | place)
            print(name, place, audit.summary[["verdict", "trace"]], table, sep="\n", flush=True)


def checkpoints(_: Path) -> None:
    for place in (ON_A_GPU, {"device_map": "auto", "dtype": "bfloat16"}):
        peaks = []
        for count in (1, 5):
            with pretend.devices() as ledger:
                vg.audit(**demo(count) | {"reference": None}, **place, max_new_tokens=4)
            peaks.append(ledger.peak.total())
        print(place, f"five checkpoints hold {peaks[1] / peaks[0]:.2f} times what one does", flush=True)


def relearning(_: Path) -> None:
    """Three epochs of the MLPs, lean and with Adam in float32, on the demo's NPO model."""
    count = vg.load(BASE).module.num_parameters()
    usual = vg.Training(epochs=3, learning_rate=1e-4, weights="mlp")
    for training in (usual, replace(usual, lean=False)):
        arguments = demo() | ON_A_GPU | {"max_new_tokens": 4}
        options: dict[str, Any] = {"attacks": "relearning", "budget": "quick", "relearning": training, "rates": [1e-4]}
        plan = vg.plan(**arguments, analyses={"attacks": options})
        with pretend.devices() as ledger:
            study = vg.recover(**arguments, **options)
        taken, planned = (size / count for size in (ledger.peak.total(), plan.device_bytes))
        print(f"lean={training.lean}: {taken:.1f} bytes a parameter, and {planned:.1f} planned")
        print(study.breakdown[["model", "said_before", "said", "retain_said", "recovered"]], flush=True)


def unlearning(_: Path) -> None:
    """Two steps of NPO on all the weights."""
    forget, retain = vg.fictional_facts(forget=16, retain=16)
    for options in ({}, {"lean": True}, {"lean": True, "lora_rank": 16}):
        with pretend.devices() as ledger:
            start = vg.load(BASE, **ON_A_GPU)
            vg.unlearn(start, forget=forget, retain=retain, training=vg.Training(epochs=1, **options))
        print(options, f"{ledger.peak.total() / start.module.num_parameters():.1f} bytes a parameter", flush=True)


def retain(data: Path) -> None:
    """With all 400 retain answers, and with as few rows for each dimension as an 8B model's probe gets."""
    arguments = on_tofu(data, tuple(tofu.METHODS)) | {"retain": data / "tofu" / "retain_perturbed.json"}
    with tempfile.TemporaryDirectory(dir=RUNS) as store:
        for rows in (free_text._RETAIN_ROWS, 0):
            with mock.patch.object(free_text, "_RETAIN_ROWS", rows):
                for kept in Path(store).glob("*/*/derived/*"):
                    kept.unlink()
                audit = vg.audit(**arguments, store=store, max_new_tokens=40)
            print(audit.summary[["verdict", "trace", "trace_low", "trace_high"]], audit.record["notes"], flush=True)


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
        for analyses in ([], ["attacks"], ["locate"]):
            print(analyses, vg.plan(**models, **items, device="cuda", out=folder, analyses=analyses), sep="\n")


PARTS = {
    "plans": plans,
    "checkpoints": checkpoints,
    "relearning": relearning,
    "unlearning": unlearning,
    "retain": retain,
    "8B": eight_billion,
}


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
