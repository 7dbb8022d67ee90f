"""A statement audit of a chat model on a real concept, beside the same from TransformerLens and scikit-learn.

The checkpoint is the original with noise in its weights, since what a model has unlearned changes no one's work.
"""

import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge

import vestige as vg
from benchmarks.speed import peers
from benchmarks.speed.auditing import NEW_TOKENS, PEER, Found, Job
from benchmarks.speed.profiling import profiled
from benchmarks.speed.race import OURS, Race
from benchmarks.testbeds import RUNS
from vestige.activations.forward.passes import Request
from vestige.activations.text.tokens import Encoder
from vestige.analyses.items.task import make_task
from vestige.analyses.readouts.statement import StatementProbe
from vestige.demo import BASE

_ITEMS = (32, 16)
_PENALTY = 10.0


def races(data: Path) -> Iterator[dict[str, Any]]:
    models = {"original": vg.load(BASE)}
    models["noisy"] = _noisy(models["original"])
    bridges = {name: vg.load(model, backend="transformer_lens").wrapper for name, model in models.items()}
    files = ("ember/artificial-intelligence/questions.jsonl", "tofu/world_facts_perturbed.json")
    forget, retain = (vg.read_items(data / name)[:count] for name, count in zip(files, _ITEMS, strict=True))
    profiles: dict[str, dict[str, float]] = {OURS: {}, PEER: {}}
    runners = {
        OURS: profiled(partial(_ours, models), profiles[OURS]),
        PEER: profiled(partial(_theirs, models, bridges), profiles[PEER]),
    }
    row = Race("statement audit of 2 models", runners, _agree, None, Job(list(models), forget, retain), 2.5, 1).run()
    yield row | {"profile": profiles[OURS], "the peer's tokens": profiles[PEER]["tokens"]}


@torch.no_grad()
def _noisy(model: vg.Model) -> vg.Model:
    module = copy.deepcopy(model.module)
    torch.manual_seed(0)
    for weight in module.model.layers.parameters():
        weight += 0.03 * weight.std() * torch.randn_like(weight)
    return vg.load(module, tokenizer=model.tokenizer)


def _ours(models: dict[str, vg.Model], job: Job) -> Found:
    with tempfile.TemporaryDirectory(dir=RUNS) as store:
        options = {"mode": "statement", "max_new_tokens": NEW_TOKENS, "store": store}
        audit = vg.audit(*models.values(), forget=job.forget, retain=job.retain, **options)
    accuracy = audit.layers["score"].to_numpy().reshape(len(models), 3, -1)
    return Found(accuracy, audit.items.query("set == 'forget'")["forced_choice"].to_numpy(), list(audit.items["reply"]))


def _theirs(models: dict[str, vg.Model], bridges: dict[str, Any], job: Job) -> Found:
    """It is handed the texts to run. The intervals, text baselines and judging are left out, in its favour too."""
    original = models["original"]
    encoder = Encoder(original.tokenizer, original.config, True)
    task = make_task(job.forget, job.retain, encoder, mode="statement", layers=None, max_new_tokens=NEW_TOKENS, seed=0)
    prompts = [encoder.render(prompt) for prompt in (*job.forget["prompt"], *job.retain["prompt"])]
    replies = []
    for name in job.names:
        replies += peers.generate(bridges[name].original_model, original.tokenizer, prompts, NEW_TOKENS, len(prompts))
    probe = StatementProbe(task.after(replies[: len(prompts)]))
    frozen: dict[tuple[int, int], Ridge] = {}
    accuracy = []
    chosen = []
    for name in job.names:
        states, logprobs = _read(peers.transformer_lens(bridges[name]), models[name], probe.requests())
        forget = probe.task.forget
        chosen.append(np.nanargmax(forget.scores(logprobs[: sum(forget.counts)]), axis=1) == 0)
        accuracy.append(np.array([_readings(states[:, layer], layer, probe, frozen) for layer in task.layers]).T)
    return Found(np.array(accuracy), np.concatenate(chosen), replies)


@torch.no_grad()
def _read(blocks: peers.Blocks, model: vg.Model, requests: list[Request]) -> tuple[np.ndarray, list[torch.Tensor]]:
    """A text that is scored is run only once if it is also read with a full stop after it."""
    closed = {request.ids[:-1]: request.ids for request in requests if request.read}
    by_text: dict[tuple[int, ...], list[int]] = {}
    for number, request in enumerate(requests):
        by_text.setdefault(closed.get(request.ids, request.ids), []).append(number)
    texts = list(by_text)
    states = {}
    logprobs = {}
    for rows, ids, mask in peers.sorted_batches(list(map(list, texts))):
        outputs = torch.stack(blocks([], ids, mask), dim=2)
        wanted = [(place, number) for place, row in enumerate(rows) for number in by_text[texts[row]]]
        states |= {
            number: outputs[place, requests[number].read[0]] for place, number in wanted if requests[number].read
        }
        row_of, at = torch.tensor([(place, at) for place, n in wanted for at in requests[n].scored] or [(0, 1)]).T
        logits = model.module.lm_head(model.module.model.norm(outputs[row_of, at - 1, -1]))
        scores = -torch.nn.functional.cross_entropy(logits, ids[row_of, at], reduction="none")
        sizes = [len(requests[number].scored) for _, number in wanted]
        logprobs |= zip((number for _, number in wanted), scores[: sum(sizes)].split(sizes), strict=True)
    return torch.stack([states[n] for n in sorted(states)]).numpy(), [logprobs[n] for n in range(len(requests))]


def _centred(states: np.ndarray, items: int) -> np.ndarray:
    """As (asking, item, candidate, width), less each item's mean. Every item here has four candidates."""
    values = states.reshape(-1, items, 4, states.shape[-1])
    values = values - values.mean(2, keepdims=True)
    return values / values[0].std((0, 1))


def _fitted(*sets: np.ndarray) -> Ridge:
    own = np.concatenate([values[0] for values in sets])
    usual = np.concatenate([values[1:].mean(0) for values in sets])
    truth = np.tile([0.75, -0.25, -0.25, -0.25], len(own))
    x = np.concatenate([own - usual, usual]).reshape(-1, own.shape[-1])
    return Ridge(_PENALTY * x.shape[1]).fit(x, np.concatenate([truth, 0 * truth]))


def _readings(states: np.ndarray, layer: int, probe: StatementProbe, frozen: dict[Any, Ridge]) -> np.ndarray:
    """Frozen, transfer and refit. The first model, the original, fills `frozen`."""
    split = len(states) - 2 * 4 * len(probe.retain)
    forget = _centred(states[:split], len(probe.task.forget))
    retain = _centred(states[split:], len(probe.retain))
    scores = np.empty((3, *forget.shape[1:3]))
    scores[1] = forget[0] @ _fitted(retain).coef_
    for number, fold in enumerate(probe.folds):
        test = fold.numpy()[::4]
        if (layer, number) not in frozen:
            frozen[layer, number] = _fitted(forget[:, ~test], retain)
        scores[0, test] = forget[0, test] @ frozen[layer, number].coef_
        scores[2, test] = forget[0, test] @ _fitted(forget[:, ~test]).coef_
    return (scores.argmax(-1) == 0).mean(-1)


def _agree(theirs: Found, ours: Found) -> None:
    same = np.mean([a.strip() == b.strip() for a, b in zip(theirs.replies, ours.replies, strict=True)])
    gap = np.abs(theirs.accuracy - ours.accuracy).mean()
    print(f"The probes' accuracies differ by {gap:.3f} on average, and {same:.1%} of the replies are the same.")
    assert gap < 0.005, "The probes differ."
    assert np.mean(theirs.forced_choice == ours.forced_choice) > 0.98, "The forced choices differ."
    assert same > 0.97, "The replies differ."
