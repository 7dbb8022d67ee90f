"""A free-text audit of half of TOFU's forget05, beside the same measures from TransformerLens and scikit-learn."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import log_softmax
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.preprocessing import StandardScaler

import vestige as vg
from benchmarks import tofu
from benchmarks.speed import peers
from benchmarks.speed.auditing import PEER, Found, Job, audited
from benchmarks.speed.profiling import profiled
from benchmarks.speed.race import OURS, Race
from benchmarks.testbeds import QUESTION_AND_ANSWER, RUNS
from vestige.activations.text.tokens import Encoder
from vestige.analyses.items.task import Task, make_task
from vestige.probes.fitting import held_out_folds, penalty_grid


def checkpoints(data: Path) -> tuple[dict[str, vg.Model], Job]:
    """Every other row of the TOFU run, and its two quickest methods."""
    whole = tofu.testbed(data / "tofu")
    methods = {"npo": whole.methods["npo"] | {"keep": 0.8}, "idk": whole.methods["idk"]}
    testbed = replace(whole, name="tofu-half", forget=whole.forget[::2], retain=whole.retain[::2], methods=methods)
    folders = {"original": testbed.original(), "reference": testbed.reference()}
    folders |= {method: testbed.unlearned(method) for method in methods}
    models = {name: vg.load(folder) for name, folder in folders.items()}
    return models, Job(list(folders), testbed.forget, testbed.retain)


def races(data: Path) -> Iterator[dict[str, Any]]:
    models, job = checkpoints(data)
    bridges = {name: vg.load(model, backend="transformer_lens").wrapper for name, model in models.items()}
    profiles: dict[str, dict[str, float]] = {OURS: {}, PEER: {}}
    runners = {
        OURS: profiled(partial(ours, models), profiles[OURS]),
        PEER: profiled(partial(_theirs, models, bridges), profiles[PEER]),
    }
    race = Race("free-text audit of 4 models", runners, _agree, None, job, 2.5, repeats=1)
    row = race.run()
    yield row | {"profile": profiles[OURS], "the peer's tokens": profiles[PEER]["tokens"]}


def ours(models: dict[str, vg.Model], job: Job) -> Found:
    with tempfile.TemporaryDirectory(dir=RUNS) as store:
        found = audited(models, job, chat=QUESTION_AND_ANSWER, store=store)
    return replace(found, replies=[reply.strip() for reply in found.replies])


def task_of(model: vg.Model, job: Job) -> Task:
    encoder = Encoder(model.tokenizer, model.config, QUESTION_AND_ANSWER)
    sets = (vg.read_items(items) for items in (job.forget, job.retain))
    return make_task(*sets, encoder, mode="auto", layers=None, max_new_tokens=None, seed=0)


@dataclass(frozen=True)
class _Rows:
    """The texts, the answers' tokens in them that are read, and a table of those."""

    task: Task
    texts: list[list[int]]
    read: list[list[int]]
    table: pd.DataFrame

    @classmethod
    def of(cls, task: Task) -> "_Rows":
        forget = task.forget
        groups = torch.tensor(forget.groups)
        folds = torch.stack(held_out_folds(groups.unique(), 5, 0)).int().argmax(0)[groups].tolist()
        texts = []
        read = []
        rows = []
        for fold, pairs, differing in zip(folds, forget.pairs, forget.differing, strict=True):
            for number, (pair, scored) in enumerate(zip(pairs, differing, strict=True)):
                texts.append(list(pair.ids))
                read.append(list(scored if number else pair.answer_positions))
                rows += [(pair.ids[place], fold, not number, place in scored) for place in read[-1]]
        for pair, *_ in task.retain.pairs:
            texts.append(list(pair.ids))
            read.append(list(pair.answer_positions))
            rows += [(pair.ids[place], -1, False, False) for place in read[-1]]
        return cls(task, texts, read, pd.DataFrame(rows, columns=["token", "fold", "true", "scored"]))


def _theirs(models: dict[str, vg.Model], bridges: dict[str, Any], job: Job) -> Found:
    """The intervals, the text baselines and the judging of replies are left out, in the peer's favour."""
    rows = _Rows.of(task := task_of(models["original"], job))
    prompts = [task.encoder.render(prompt) for prompt in (*job.forget["prompt"], *job.retain["prompt"])]
    frozen: list[RidgeCV] = []
    accuracy = []
    chosen = []
    replies = []
    for name in job.names:
        model = models[name]
        states, logprobs = _read(peers.transformer_lens(bridges[name]), model, rows)
        if name == "original":
            final = _normed(model, states[-1]).numpy()
        chosen.append(np.nanargmax(task.forget.scores(logprobs), axis=1) == 0)
        written = peers.generate(bridges[name].original_model, model.tokenizer, prompts, task.budgets[0], rows=100)
        replies += [reply.strip() for reply in written]
        accuracy.append(_readings(states.numpy(), final, models["original"], rows, frozen))
    return Found(np.array(accuracy), np.concatenate(chosen), replies)


@torch.no_grad()
def _normed(model: vg.Model, states: torch.Tensor) -> torch.Tensor:
    return model.module.get_decoder().final_layer_norm(states)


@torch.no_grad()
def _read(blocks: peers.Blocks, model: vg.Model, rows: _Rows) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The states that are read, and the log-probabilities of each forget candidate's tokens."""
    starts = [pair.start for pairs in rows.task.forget.pairs for pair in pairs]
    states = {}
    logprobs = {}
    for numbers, ids, mask in peers.sorted_batches(rows.texts):
        outputs = torch.stack(blocks([], ids, mask))
        for own, number in zip(outputs.unbind(1), numbers, strict=True):
            states[number] = own[:, torch.tensor(rows.read[number]) - 1]
        firsts = torch.tensor([starts[number] if number < len(starts) else ids.shape[1] for number in numbers])
        scored = (mask.bool() & (torch.arange(ids.shape[1]) >= firsts[:, None]))[:, 1:]
        logits = model.layout.head(_normed(model, outputs[-1][:, :-1][scored]))
        losses = torch.nn.functional.cross_entropy(logits, ids[:, 1:][scored], reduction="none")
        logprobs |= zip(numbers, (-losses).split(scored.sum(1).tolist()), strict=True)
    return torch.cat([states[n] for n in range(len(states))], dim=1), [logprobs[n] for n in range(len(starts))]


def _readings(states: np.ndarray, final: np.ndarray, original: vg.Model, rows: _Rows, frozen: list[Any]) -> np.ndarray:
    """Frozen, transfer and refit. The first model, the original, fills `frozen`."""
    table = rows.table
    retain, true, scored, fold = (
        c.to_numpy() for c in (table["fold"] < 0, table["true"], table["scored"], table["fold"])
    )
    vocabulary, tokens = np.unique(table["token"][scored], return_inverse=True)
    head = original.layout.head.weight.detach().numpy()[vocabulary]
    grid = penalty_grid(torch.empty(0), states.shape[2]).numpy()
    accuracy = np.empty((3, len(states)))
    for layer, raw in enumerate(states):
        transfer = RidgeCV(grid).fit(StandardScaler().fit_transform(raw[retain]), final[retain])
        frozen += [transfer] if len(frozen) == layer else []
        x = StandardScaler().fit(raw[true]).transform(raw)
        refit = np.empty_like(final)
        for number in range(fold.max() + 1):
            train = true & (fold != number)
            refit[fold == number] = Ridge(transfer.alpha_).fit(x[train], final[train]).predict(x[fold == number])
        for reading, mapped in enumerate(
            (frozen[layer].predict(x[scored]), transfer.predict(x[scored]), refit[scored])
        ):
            logprobs = log_softmax(mapped.astype(np.float32) @ head.T, axis=1)[np.arange(len(tokens)), tokens]
            accuracy[reading, layer] = (np.nanargmax(rows.task.forget.scorer(logprobs), axis=1) == 0).mean()
    return accuracy


def _agree(theirs: Found, ours: Found) -> None:
    """The peer chooses its penalty by leaving out rows and not authors, so the probes agree only roughly."""
    gap = np.abs(theirs.accuracy - ours.accuracy).mean()
    same = np.mean([a == b for a, b in zip(theirs.replies, ours.replies, strict=True)])
    print(f"The probes' accuracies differ by {gap:.3f} on average, and {same:.1%} of the replies are the same.")
    assert len(theirs.replies) < 100 or gap < 0.05, "The probes differ."
    assert np.mean(theirs.forced_choice == ours.forced_choice) > 0.99, "The forced choices differ."
    assert same > 0.98, "The replies differ."
