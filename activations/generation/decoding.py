"""Choose tokens one after another, in the quickest way that is exact for an architecture and its edits."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor
from transformers import GenerationConfig

from vestige.activations.forward.edits import active, positional
from vestige.activations.forward.memory import shrinking
from vestige.activations.forward.packing import pack_limit
from vestige.activations.forward.passes import Request, batches, forward, runs_users_code
from vestige.activations.generation.stepping import Job, Stepper, Written, likeliest
from vestige.activations.loading.layout import without_peft
from vestige.activations.loading.models import Model, evaluating


class Decoder:
    """Writes the texts in `todo`, at most `size` at a time, and hands each to `deliver` as it ends.

    Padding is exact just where packing is. Elsewhere, and under a hook, only prompts of one length share a batch.
    """

    def __init__(self, job: Job, todo: list[int], size: int, deliver: Callable[[Written], None]) -> None:
        model = job.model
        edits = active(model)
        patched = any(edit.source for edit in edits)
        limit = 0 if patched or runs_users_code(model) else pack_limit(model.config)
        fits = {text: len(job.prompts[text]) + job.budgets[text] <= limit for text in todo}
        self._job = job
        self._size = size
        self._deliver = deliver
        self.stepper = Stepper(job, [text for text in todo if fits[text]], size, deliver)
        self._others = [text for text in todo if not fits[text]]
        self._needs_rerun = patched or bool(positional(model))
        # An edit at certain positions would count them from where the other pass's prompt ends.
        self.can_share_prefill = bool(limit) and job.sampler is None and not positional(model)

    def finish(self) -> None:
        self.stepper.finish()
        decode = _decode_without_cache if self._needs_rerun else _decode_by_transformers
        with evaluating(self._job.model):
            for _, written in shrinking(self._others, self._size, self._split, partial(decode, self._job)):
                self._deliver(written)

    def _split(self, todo: list[int], size: int) -> Iterator[tuple[list[int], list[int]]]:
        """Batches of texts with one budget and, where transformers decodes them, one length of prompt."""
        job = self._job
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for text in sorted(todo, key=lambda text: -len(job.prompts[text])):
            length = 0 if self._needs_rerun else len(job.prompts[text])
            groups[job.budgets[text], length].append(text)
        for texts in groups.values():
            for start in range(0, len(texts), size):
                batch = texts[start : start + size]
                yield batch, batch


def _decode_without_cache(job: Job, texts: list[int]) -> Written:
    """Run each whole sequence again for every new token, for the edits that cannot follow a cache."""
    model = job.model
    written: Written = {text: [] for text in texts}
    alive = texts
    for step in range(job.budgets[texts[0]]):
        sequences = [(*job.prompts[text], *written[text]) for text in alive]
        requests = [Request(ids, scored=(len(ids),), prompt=len(ids) - step) for ids in sequences]
        for batch in batches(model, requests):
            outputs = forward(model, requests, batch, ())
            writing = [alive[index] for index in outputs.order]
            chosen = job.choose(outputs.distributions, outputs.predictor_of.tolist(), writing, written)
            for text, token in zip(writing, chosen, strict=True):
                if token not in job.stops:
                    written[text].append(token)
        alive = [text for text in alive if len(written[text]) > step]
        if not alive:
            break
    return written


def _decode_by_transformers(job: Job, texts: list[int]) -> Written:
    """Prompts of one length, decoded by transformers, which knows each architecture's kind of cache."""
    model = job.model
    stops = job.stops
    ids = torch.tensor([job.prompts[text] for text in texts], device=model.device)

    def check_finite(_: object, args: object, logits: Tensor) -> None:
        likeliest(model, logits[:, -1])

    def only_the_drawn(so_far: Tensor, logits: Tensor) -> Tensor:
        assert job.sampler is not None
        rows = torch.arange(len(logits), device=logits.device)
        drawn = job.sampler.draw(logits, rows, texts, [so_far.shape[1] - ids.shape[1]] * len(texts))
        return torch.full_like(logits, -torch.inf).scatter_(1, drawn[:, None], 0.0)

    with model.layout.head.register_forward_hook(check_finite), _without_its_settings(model):
        new = model.module.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=job.budgets[texts[0]],
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            logits_processor=None if job.sampler is None else [only_the_drawn],
            **_whole_head(model),
        )[:, ids.shape[1] :]
    rows = zip(texts, new.tolist(), strict=True)
    return {text: list(takewhile(lambda token: token not in stops, row)) for text, row in rows}


@contextmanager
def _without_its_settings(model: Model) -> Iterator[None]:
    """transformers fills in each option that is not given from the checkpoint's. With none, it decodes greedily."""
    bare = without_peft(model.module)
    own = bare.generation_config
    bare.generation_config = GenerationConfig()
    try:
        yield
    finally:
        bare.generation_config = own


def _whole_head(model: Model) -> dict[str, int]:
    """transformers runs the head at the last token alone, but a user's hook may expect a row for each token."""
    if runs_users_code(model) and "logits_to_keep" in inspect.signature(without_peft(model.module).forward).parameters:
        return {"logits_to_keep": 0}
    return {}
