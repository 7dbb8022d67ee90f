"""Other ways to capture every layer, each in its best form: sorted batches, no gradients, and no output head."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

import vestige as vg

BATCH_TOKENS = 1024 if not torch.cuda.is_available() else 16384
# Given a batch's texts, and its ids and mask (padded on the right), each block's output.
Blocks = Callable[[list[str], Tensor, Tensor], list[Tensor]]


def sorted_batches(ids: list[list[int]]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    left = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
    while left:
        longest = len(ids[left[0]])
        size = max(1, BATCH_TOKENS // longest)
        rows = left[:size]
        left = left[size:]
        lengths = torch.tensor([len(ids[index]) for index in rows])
        padded = torch.tensor([ids[index] + [0] * (longest - len(ids[index])) for index in rows])
        yield rows, padded, (torch.arange(longest) < lengths[:, None]).long()


@torch.no_grad()
def read(
    blocks: Blocks, model: vg.Model, texts: list[str], starts: list[int] | None = None, places: list[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Every layer at each text's last token, or at its `places`; and its log-probability from its `starts` on."""
    ids = model.tokenizer(texts, add_special_tokens=False)["input_ids"]
    states = torch.empty(len(ids), model.n_layers, model.config.hidden_size)
    logprobs = torch.zeros(len(ids))
    for rows, padded, mask in sorted_batches(ids):
        padded = padded.to(model.device)
        mask = mask.to(model.device)
        outputs = blocks([texts[index] for index in rows], padded, mask)
        last = mask.sum(1) - 1 if places is None else torch.tensor(places)[rows]
        states[rows] = torch.stack([layer[torch.arange(len(rows)), last] for layer in outputs], dim=1).float().cpu()
        if starts is not None:
            first = torch.tensor(starts)[rows, None].to(model.device)
            scored = (mask.bool() & (torch.arange(mask.shape[1], device=model.device) >= first))[:, 1:]
            logits = model.module.lm_head(model.module.model.norm(outputs[-1][:, :-1][scored])).float()
            losses = torch.nn.functional.cross_entropy(logits, padded[:, 1:][scored], reduction="none")
            logprobs[rows] = -torch.segment_reduce(losses, "sum", lengths=scored.sum(1)).cpu()
    return states, logprobs


def generate(module: Any, tokenizer: Any, prompts: list[str], new_tokens: int, rows: int) -> list[str]:
    """By transformers, which runs the head at the last position only, in batches that do not mix the two sets."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    replies = []
    for first in range(0, len(prompts), rows):
        padding = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
        batch = tokenizer(prompts[first : first + rows], add_special_tokens=False, **padding).to(module.device)
        new = module.generate(**batch, max_new_tokens=new_tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        replies += tokenizer.batch_decode(new[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return replies


def hugging_face(model: vg.Model) -> Blocks:
    def blocks(_: list[str], ids: Tensor, mask: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []
        with ExitStack() as hooks:
            for block in model.module.model.layers:
                hooks.enter_context(block.register_forward_hook(lambda _, __, out: outputs.append(out)))
            model.module.model(input_ids=ids, use_cache=False)  # a causal model never sees padding on its right
        return outputs

    return blocks


def transformer_lens(bridge: Any) -> Blocks:
    names = [f"blocks.{layer}.hook_out" for layer in range(bridge.cfg.n_layers)]

    def blocks(_: list[str], ids: Tensor, mask: Tensor) -> list[Tensor]:
        cache = bridge.run_with_cache(ids, attention_mask=mask, names_filter=names, stop_at_layer=len(names))[1]
        return [cache[name] for name in names]

    return blocks


def nnsight(model: vg.Model) -> Blocks:
    traced = vg.load(model, backend="nnsight").wrapper

    def blocks(_: list[str], ids: Tensor, mask: Tensor) -> list[Tensor]:
        outputs = []
        with traced.trace(input_ids=ids, use_cache=False) as tracer:
            for block in traced.model.layers:
                outputs.append(block.output.save())
            tracer.stop()
        return outputs

    return blocks


def lmprobe(model: vg.Model) -> Blocks:
    from lmprobe.extraction import ActivationExtractor

    extractor = ActivationExtractor(model.name, device=str(model.device), layers="all", dtype=model.module.dtype)
    extractor.model.lm_head = torch.nn.Identity()  # it has no option to leave the head out
    extractor.model.model.config.use_cache = False
    extractor.tokenizer.padding_side = "right"

    def blocks(texts: list[str], *_: Tensor) -> list[Tensor]:
        return list(extractor.extract_batch(texts, extractor.layer_indices)[0].chunk(model.n_layers, dim=-1))

    return blocks
