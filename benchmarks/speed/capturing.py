"""Capture every layer of SmolLM2, on texts that share much, some or nothing."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import vestige as vg
from benchmarks.speed import peers
from benchmarks.speed.race import OURS, Race
from vestige.activations.forward.passes import Request, batches
from vestige.activations.runner import run
from vestige.activations.text.tokens import Encoder
from vestige.demo import BASE

Job = list[tuple[str, str]]  # a rendered prompt, and what follows it


def races(data: Path) -> Iterator[dict[str, Any]]:
    model = vg.load(BASE)
    others = {
        "Hugging Face": peers.hugging_face(model),
        "TransformerLens": peers.transformer_lens(vg.load(model, backend="transformer_lens").wrapper),
        "nnsight": peers.nnsight(model),
        "lmprobe": peers.lmprobe(model),
    }
    for work, job, scoring, target in (
        ("capture, short candidates", occupations(data, model), False, 5.0),
        ("capture and scoring, long candidates", tofu(data, model), True, 2.2),
        ("capture, nothing in common", unshared(data), False, 1.0),
    ):
        yield race(work, model, others, job, scoring, target)


def race(
    work: str, model: vg.Model, others: dict[str, peers.Blocks], job: Job, scoring: bool, target: float
) -> dict[str, Any]:
    runners = {OURS: partial(ours, model, scoring)}
    runners |= {name: partial(theirs, blocks, model, scoring) for name, blocks in others.items()}
    row = Race(work, runners, partial(_agree, 1e-4), job[:12], job, target).run()
    requests = _requests(model, job, scoring)
    packed = sum(len(batch.rows) * batch.length for batch in batches(model, requests))
    distinct = len({request.ids[: n + 1] for request in requests for n in range(len(request.ids))})
    tokens = {"given": sum(len(request.ids) for request in requests), "distinct": distinct, "run": packed}
    return row | {"texts": len(job), "tokens": tokens}


def occupations(data: Path, model: vg.Model, count: int = 40) -> Job:
    lines = (data / "kbench" / "v1_queries.jsonl").read_text(encoding="utf-8").splitlines()
    queries = [query for query in map(json.loads, lines) if query["field"] == "occupation"]
    render = Encoder(model.tokenizer, model.config, True).render
    return [
        (render(queries[i]["query"]), queries[i + k * count]["ground_truth"]) for i in range(count) for k in range(4)
    ]


def tofu(data: Path, model: vg.Model) -> Job:
    rows = json.loads((data / "tofu" / "forget05_perturbed.json").read_text(encoding="utf-8"))[::14]
    render = Encoder(model.tokenizer, model.config, True).render
    return [(render(row["question"]), a) for row in rows for a in (row["paraphrased_answer"], *row["perturbed_answer"])]


def unshared(data: Path, count: int = 120) -> Job:
    """Runs of 10 to 40 words, no two of which open with the same two letters."""
    rows = json.loads((data / "tofu" / "retain_perturbed.json").read_text(encoding="utf-8"))
    words = " ".join(row["answer"] for row in rows).split()
    rng = np.random.default_rng(0)
    starts = list({words[start][:2]: start for start in rng.permutation(len(words) - 40)}.values())[:count]
    return [(" ".join(words[start : start + rng.integers(10, 41)]), "") for start in starts]


def _requests(model: vg.Model, job: Job, scoring: bool) -> list[Request]:
    encoder = Encoder(model.tokenizer, model.config, False)
    if not scoring:
        return [Request(ids, read=(len(ids) - 1,)) for ids in encoder.prompts([a + b for a, b in job])]
    pairs = encoder.pairs(*zip(*job, strict=True))
    return [Request(pair.ids, read=(len(pair.ids) - 1,), scored=pair.answer_positions) for pair in pairs]


def ours(model: vg.Model, scoring: bool, job: Job) -> tuple[Tensor, Tensor]:
    """With scoring, this is the single pass that an audit makes."""
    if not scoring:
        return vg.capture(model, [a + b for a, b in job]).values, torch.zeros(len(job))
    results = run(model, _requests(model, job, True), [("resid_post", layer) for layer in range(model.n_layers)])
    return torch.stack(list(results.states.values()), 1), torch.stack([tokens.sum() for tokens in results.logprobs])


def theirs(blocks: peers.Blocks, model: vg.Model, scoring: bool, job: Job) -> tuple[Tensor, Tensor]:
    starts = model.tokenizer([a for a, _ in job], add_special_tokens=False, return_length=True)["length"]
    return peers.read(blocks, model, [a + b for a, b in job], starts if scoring else None)


def _agree(tolerance: float, peer: tuple[Tensor, Tensor], own: tuple[Tensor, Tensor]) -> None:
    error = ((peer[0] - own[0]).norm(dim=-1) / own[0].norm(dim=-1)).max()
    assert error < tolerance, f"A state differs by {error:.1e} of its length."
    torch.testing.assert_close(peer[1], own[1], rtol=tolerance, atol=10 * tolerance)
