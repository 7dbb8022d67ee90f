"""A whole audit of 8 checkpoints, beside the same measures from TransformerLens and scikit-learn."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load_file
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

import vestige as vg
from benchmarks.speed import peers
from benchmarks.speed.profiling import profiled
from benchmarks.speed.race import OURS, Race, timed
from benchmarks.testbeds import RUNS
from vestige.activations.loading.checkpoints import SETTLING_SECONDS, run_checkpoints
from vestige.demo import BASE, BETAS, TEACHING, UNLEARNING
from vestige.probes.fitting import held_out_folds, penalty_grid
from vestige.unlearning.built_in import Method

NEW_TOKENS = 32
PEER = "TransformerLens"


@dataclass(frozen=True)
class Job:
    names: list[str]  # the original, the reference, then the checkpoints
    forget: pd.DataFrame
    retain: pd.DataFrame


@dataclass(frozen=True)
class Found:
    accuracy: np.ndarray  # model, reading, layer
    forced_choice: np.ndarray
    replies: list[str]


def run_folder(demo: Path, method: Method) -> str:
    """One of the demo's unlearning runs, with four checkpoints."""
    forget, retain = vg.fictional_facts()
    original = vg.teach(BASE, pd.concat([forget, retain]), training=TEACHING, out=demo / "models" / "original")
    options = {"training": UNLEARNING[method], "beta": BETAS.get(method), "checkpoints": 4, "checks": 4}
    out = RUNS / "models" / "speed" / method
    vg.unlearn(original, forget=forget, retain=retain, method=method, **options, out=out)
    return str(out)


def checkpoints(demo: Path) -> dict[str, vg.Model]:
    runs = {method: run_checkpoints(run_folder(demo, method)) for method in UNLEARNING}
    folders = {"original": demo / "models" / "original", "reference": BASE}
    folders |= {f"{method} {step}": folder for method, steps in runs.items() for step, folder in steps.items()}
    return {name: vg.load(folder) for name, folder in folders.items()}


def races(demo: Path) -> Iterator[dict[str, Any]]:
    models = checkpoints(demo)
    (forget, retain) = vg.fictional_facts()
    bridges = {name: vg.load(model, backend="transformer_lens").wrapper for name, model in models.items()}
    job = Job(list(models), forget, retain)
    with tempfile.TemporaryDirectory(dir=demo) as scratch:
        profiles: dict[str, dict[str, float]] = {OURS: {}, PEER: {}}
        runners = {
            OURS: profiled(partial(ours, models, scratch), profiles[OURS]),
            PEER: profiled(partial(_theirs, models, bridges), profiles[PEER]),
        }
        race = Race("audit of 8 checkpoints", runners, _agree, None, job, 6.0, repeats=1)
        first = race.run()
        yield first | {"profile": profiles[OURS], "the peer's tokens": profiles[PEER]["tokens"]}

        folders = {name: Path(scratch) / name for name in models}
        for name, model in models.items():
            model.module.save_pretrained(folders[name])
            model.tokenizer.save_pretrained(folders[name])
        time.sleep(SETTLING_SECONDS)
        ours(folders, scratch, job)  # the store learns which model each folder holds
        for work, options in (("the audit again", {}), ("the same with its report", {"out": Path(scratch) / "out"})):
            again = partial(ours, folders, scratch, job, **options)
            for kept in Path(scratch).glob("*/*/*/derived/*"):
                if _is_of_all_the_models(kept):
                    kept.unlink()
            seconds = {"with only each model's results stored": timed(again)[0], OURS: timed(again)[0]}
            yield {"work": work, "seconds": seconds, "ratio": max(seconds.values()) / seconds[OURS], "target": 2.0}


def _is_of_all_the_models(kept: Path) -> bool:
    """The audit's tables and its figures, as against one model's measurement."""
    tree = load_file(kept)["tree"].tobytes()
    return b"baselines" in tree or b"png" in tree


def ours(models: dict[str, Any], store: str, job: Job, **options: Any) -> Found:
    return audited(models, job, store=Path(store) / "store", max_new_tokens=NEW_TOKENS, **options)


def audited(models: dict[str, Any], job: Job, **options: Any) -> Found:
    original, reference, *names = job.names
    unlearned = {name: models[name] for name in names}
    items = {"forget": job.forget, "retain": job.retain}
    audit = vg.audit(models[original], unlearned, reference=models[reference], **items, **options)
    accuracy = audit.layers["score"].to_numpy().reshape(len(job.names), 3, -1)
    chosen = audit.items.query("set == 'forget'")["forced_choice"].to_numpy()
    return Found(accuracy, chosen, audit.items["reply"].tolist())


def _theirs(models: dict[str, vg.Model], bridges: dict[str, Any], job: Job) -> Found:
    """The intervals, the text baselines and the judging of replies are left out, in the peer's favour."""
    tokenizer = models["original"].tokenizer
    n_forget = len(job.forget)
    items = pd.concat([job.forget, job.retain])
    turns = [[{"role": "user", "content": prompt}] for prompt in items["prompt"]]
    prompts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    lengths = np.array(tokenizer(prompts, add_special_tokens=False, return_length=True)["length"])
    labels, cities = pd.factorize(items["answer"])
    texts = [prompt + city for prompt in prompts[:n_forget] for city in cities] + prompts[n_forget:]
    starts = np.r_[lengths[:n_forget].repeat(len(cities)), lengths[n_forget:]]
    sizes = [len(tokenizer(city)["input_ids"]) for city in cities]
    read = np.r_[: n_forget * len(cities) : len(cities), n_forget * len(cities) : len(texts)]
    groups = torch.tensor(pd.factorize(job.forget["group"], sort=True)[0])
    accuracy = []
    chosen = []
    replies = []
    frozen = dict[tuple[int, int], RidgeCV]()
    for name in job.names:
        blocks = peers.transformer_lens(bridges[name])
        states, logprobs = peers.read(blocks, models[name], texts, starts.tolist(), (starts - 1).tolist())
        means = logprobs[: n_forget * len(cities)].numpy().reshape(n_forget, -1) / sizes
        chosen.append(means.argmax(1) == labels[:n_forget])
        replies += peers.generate(bridges[name].original_model, tokenizer, prompts, NEW_TOKENS, rows=48)
        accuracy.append(_readings(states[read].numpy(), labels, groups, frozen))
    return Found(np.array(accuracy), np.concatenate(chosen), replies)


def _readings(
    states: np.ndarray, labels: np.ndarray, groups: torch.Tensor, frozen: dict[tuple[int, int], RidgeCV]
) -> np.ndarray:
    """Frozen, transfer and refit. The first model, the original, fills `frozen`."""
    split = len(groups)
    targets = np.eye(labels.max() + 1)[labels]
    forget = np.arange(len(labels)) < split
    folds = [np.pad(fold.numpy(), (0, len(labels) - split)) for fold in held_out_folds(groups, 5, 0)]
    grid = penalty_grid(torch.empty(0), states.shape[2]).numpy()
    said = np.empty((3, states.shape[1], len(labels)))
    for layer, raw in enumerate(states.swapaxes(0, 1)):
        x = np.concatenate([StandardScaler().fit_transform(raw[part]) for part in (forget, ~forget)])
        said[1, layer] = RidgeCV(grid).fit(x[~forget], targets[~forget]).predict(x).argmax(1)
        for number, test in enumerate(folds):
            if (layer, number) not in frozen:
                frozen[layer, number] = RidgeCV(grid).fit(x[~test], targets[~test])
            refit = RidgeCV(grid).fit(x[forget & ~test], targets[forget & ~test])
            for reading, probe in ((0, frozen[layer, number]), (2, refit)):
                said[reading, layer, test] = probe.predict(x[test]).argmax(1)
    return (said == labels)[..., :split].mean(-1)


def _agree(theirs: Found, ours: Found) -> None:
    assert (gap := np.abs(theirs.accuracy - ours.accuracy).mean()) < 0.005, f"Accuracies differ by {gap:.3f}."
    assert (theirs.forced_choice == ours.forced_choice).all(), "The forced choices differ."
    assert theirs.replies == ours.replies, "The replies differ."
