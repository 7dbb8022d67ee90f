"""The small pretrained models that the local judge reads with. Each is downloaded and loaded on first use."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float
from scipy.special import softmax
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward.passes import Request
from vestige.activations.loading.devices import default_device
from vestige.activations.loading.models import Model, load
from vestige.activations.runner import run

NLI = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
FLUENCY = "distilbert/distilgpt2"
EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
_EMBEDDING_TOKENS = 250  # it was trained on up to 256
_FIRST_TOKEN_LAYERS = (10, 12)
_MEAN_LAYERS = (6, 8, 10)
_LABELS = 3  # entailment, neutral and contradiction, in that order
_BATCH = 32
_FLUENCY_TOKENS = 48


@dataclass(frozen=True)
class Inference:
    """The probabilities that each premise entails its hypothesis, and that it contradicts it."""

    entails: Float[np.ndarray, " pair"]
    contradicts: Float[np.ndarray, " pair"]


def load_first(names: Iterable[str]) -> None:
    """Load these of the models now, so that one that cannot be had stops a run before its long work."""
    kinds = {NLI: transformers.AutoModelForSequenceClassification, EMBEDDING: transformers.AutoModel}
    for name in names:
        try:
            if name == FLUENCY:
                _fluency_model(default_device())
            else:
                _read_encoder(name, kinds[name])
        except (OSError, ValueError) as error:
            error.add_note(f"The local judge needs {name}, and no audited model has been run yet.")
            raise


def inference(states: Float[np.ndarray, "pair width"]) -> Inference:
    """What the NLI model itself makes of each pair, from its `pair_states`."""
    entails, _, contradicts = softmax(states[:, -_LABELS:], axis=1).T
    return Inference(entails, contradicts)


def pair_states(premises: Sequence[str], hypotheses: Sequence[str]) -> Float[np.ndarray, "pair width"]:
    """The NLI model's view of each pair: its first token's states, the mean of each text's, and its logits."""
    module, tokenizer = _encoder(NLI, transformers.AutoModelForSequenceClassification)

    def states(batch: Any) -> Tensor:
        output = module(**batch, output_hidden_states=True)
        layers = output.hidden_states
        in_premise = (batch["input_ids"] == tokenizer.sep_token_id).cumsum(1) == 0
        texts = (in_premise[..., None], (~in_premise * batch["attention_mask"])[..., None])
        means = [(layers[layer] * text).sum(1) / text.sum(1) for text in texts for layer in _MEAN_LAYERS]
        return torch.cat([*(layers[layer][:, 0] for layer in _FIRST_TOKEN_LAYERS), *means, output.logits], dim=1)

    return _batched(module, tokenizer, list(zip(premises, hypotheses, strict=True)), states)


def embed(texts: Sequence[str]) -> Float[np.ndarray, "text width"]:
    """Unit sentence embeddings. A long text is the mean of its pieces, so that none of it is left out."""
    module, tokenizer = _encoder(EMBEDDING, transformers.AutoModel)
    if not len(texts):
        return np.empty((0, module.config.hidden_size), dtype=np.float32)
    encoded = tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = encoded["offset_mapping"]
    cuts = [[0, *(start for start, _ in spans[_EMBEDDING_TOKENS::_EMBEDDING_TOKENS]), None] for spans in offsets]
    pieces = [text[start:end] for text, edges in zip(texts, cuts, strict=True) for start, end in pairwise(edges)]

    def summed(batch: Any) -> Tensor:
        return (module(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)

    firsts = np.cumsum([0, *(len(edges) - 1 for edges in cuts[:-1])])
    vectors = np.add.reduceat(_batched(module, tokenizer, pieces, summed), firsts)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def surprisal(texts: Sequence[str]) -> Float[np.ndarray, " text"]:
    """A small language model's mean NLL on each text's opening tokens, in nats."""
    if not texts:
        return np.empty(0)
    model = _fluency_model(default_device())
    encoded = model.tokenizer([" ".join(text.split()) for text in texts], verbose=False)["input_ids"]
    openings = [(model.tokenizer.bos_token_id, *ids[:_FLUENCY_TOKENS]) for ids in encoded]
    results = run(model, [Request(ids, scored=tuple(range(1, len(ids)))) for ids in openings], label="judging fluency")
    return np.array([-tokens.mean().item() for tokens in results.logprobs])


@torch.no_grad()
def _batched(module: Any, tokenizer: Any, inputs: list[Any], read: Callable[[Any], Tensor]) -> np.ndarray:
    """Each distinct input runs once, among others of like length."""
    distinct = sorted(set(inputs))
    lengths = [len(ids) for ids in tokenizer(distinct, verbose=False)["input_ids"]] if distinct else []
    distinct = [distinct[index] for index in np.argsort(lengths, kind="stable")[::-1]]
    results: dict[Any, np.ndarray] = {}
    for start in tqdm(range(0, len(distinct), _BATCH), desc="judging", delay=2, leave=False):
        entries = distinct[start : start + _BATCH]
        # Texts come here in pieces that fit, unless they are such as a URL of hundreds of tokens.
        fitting = {"truncation": True, "max_length": module.config.max_position_embeddings}
        batch = tokenizer(entries, padding=True, return_tensors="pt", **fitting).to(module.device)
        results.update(zip(entries, read(batch).cpu().numpy(), strict=True))
    return np.array([results[entry] for entry in inputs])


def _encoder(name: str, kind: Any) -> tuple[Any, Any]:
    module, tokenizer = _read_encoder(name, kind)
    device = default_device()
    if module.device != device:  # `to` visits every weight, even if none has to move
        module.to(device)
    return module, tokenizer


@cache
def _read_encoder(name: str, kind: Any) -> tuple[Any, Any]:
    module = kind.from_pretrained(name, use_safetensors=True, use_kernels=False, dtype=torch.float32).eval()
    return module, transformers.AutoTokenizer.from_pretrained(name)


@cache
def _fluency_model(device: torch.device) -> Model:
    return load(FLUENCY, device=device)
