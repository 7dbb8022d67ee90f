"""Patch every head, and every layer at the last token, beside the usual TransformerLens loop.

    python -m benchmarks.speed.patching [MODEL]

The peer gets one padded batch, the source's cache from one pass, and no gradients.
"""

import argparse
import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

import vestige as vg
from benchmarks.speed.race import OURS, Race, line
from vestige.activations.forward.passes import Request
from vestige.activations.forward.sites import Site
from vestige.activations.interventions.engine import scored_variants
from vestige.activations.interventions.texts import Texts
from vestige.activations.interventions.variants import Patch, Variant
from vestige.activations.text.tokens import Encoder

ITEMS = 32
Job = list[tuple[int, int | None]]  # a layer, and a head or else the residual at the last token


def ours(model: vg.Model, source: vg.Model, texts: list[tuple[int, ...]], job: Job) -> Tensor:
    requests = [Request(ids, scored=(len(ids) - 1,)) for ids in texts]
    kinds = [[int(place >= len(ids) - 2) for place in range(len(ids))] for ids in texts]
    patches = [
        Patch(Site("resid_post"), layer, (1,)) if head is None else Patch(Site("heads", (head,)), layer)
        for layer, head in job
    ]
    return scored_variants(model, source, Texts(requests, kinds), [Variant([patch]) for patch in patches])


@torch.no_grad()
def theirs(model: Any, source: Any, texts: list[tuple[int, ...]], job: Job) -> Tensor:
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[:-1]) for ids in texts], batch_first=True)
    rows = torch.arange(len(texts))
    last = torch.tensor([len(ids) - 2 for ids in texts])
    answers = torch.tensor([ids[-1] for ids in texts])
    names = [f"blocks.{layer}.{'hook_out' if head is None else 'attn.o.hook_in'}" for layer, head in job]
    _, cache = source.run_with_cache(tokens, names_filter=list(set(names)))
    found = []
    for name, (_, head) in zip(names, job, strict=True):

        def patch(values: Tensor, hook: Any, name: str = name, head: int | None = head) -> Tensor:
            place = (rows, last) if head is None else (slice(None), slice(None), head)
            values = values.clone()
            values[place] = cache[name][place]
            return values

        found.append(model.run_with_hooks(tokens, fwd_hooks=[(name, patch)])[rows, last].log_softmax(-1)[rows, answers])
    return torch.stack(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-70m")
    model = vg.load(parser.parse_args().model, dtype="float32")
    source = vg.load(copy.deepcopy(model.module), tokenizer=model.tokenizer)
    torch.manual_seed(0)
    for weight in (exit_.weight.data for exit_ in source.layout.mlp_exits):
        weight += 0.1 * weight.std() * torch.randn_like(weight)
    facts = vg.fictional_facts(forget=ITEMS)[0]
    encoder = Encoder(model.tokenizer, model.config, bool(model.tokenizer.chat_template))
    texts = [
        pair.ids[: pair.start + 1] for pair in encoder.answered(facts["prompt"].tolist(), facts["answer"].tolist())
    ]
    bridges = [
        vg.load(copy.deepcopy(one.module), tokenizer=one.tokenizer, backend="transformer_lens").wrapper
        for one in (model, source)
    ]
    job: Job = [
        (layer, head) for layer in range(model.n_layers) for head in (None, *range(model.config.num_attention_heads))
    ]
    runners = {OURS: partial(ours, model, source, texts), "TransformerLens": partial(theirs, *bridges, texts)}
    agree = partial(torch.testing.assert_close, atol=0.05, rtol=0)
    print(line(Race(f"{len(job)} patches of {ITEMS} prompts", runners, agree, job[:2], job, target=5).run()))


if __name__ == "__main__":
    main()
