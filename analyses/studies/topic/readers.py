"""Tell each passage's side with a probe that was fitted without its fold: from states, or from the words alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

from vestige.analyses.studies.topic.passages import Passages
from vestige.probes.fitting import standardise, tuned_ridge
from vestige.probes.solvers import Linear

Features = Float[Tensor, "passage width"]
ItemScores = Float[np.ndarray, " passage"]  # 1 where the side is told rightly, and a half for a tie

_TIE = 1e-5
_VECTORISERS: dict[str, dict[str, Any]] = {
    "word n-grams": {"token_pattern": r"\w+|[^\w\s]", "ngram_range": (1, 2)},
    "character n-grams": {"analyzer": "char_wb", "ngram_range": (2, 5)},
    "single words": {"token_pattern": r"\S+", "lowercase": False, "use_idf": False},
}


@dataclass(frozen=True)
class Reader:
    """A ridge probe for each fold, whose penalty was chosen on held-out groups of the other folds."""

    probes: list[Linear]

    @classmethod
    def fit(cls, x: Features, passages: Passages) -> "Reader":
        labels = passages.labels.to(x)
        groups = passages.groups.to(x.device)
        probes = []
        for fold in passages.folds:
            rest = ~fold.to(x.device)
            # About the labels' mean, 0 is the threshold under equal priors, however unequal the sides are.
            targets = labels[rest] - labels[rest].mean()
            probes.append(tuned_ridge(x[None, rest], targets[:, None, None], groups[rest]).cpu())
        return cls(probes)

    def item_scores(self, x: Features, passages: Passages) -> ItemScores:
        scores = torch.zeros(len(x))
        for fold, probe in zip(passages.folds, self.probes, strict=True):
            scores[fold] = probe(x[None, fold.to(x.device)]).flatten().float().cpu()
        toward = (scores * (2 * passages.labels - 1)).numpy()
        return np.where(np.abs(toward) < _TIE, 0.5, toward > 0)


def scaled(states: Features, device: torch.device) -> Features:
    """Each model's features are standardised over all the passages, as in the audit. That uses no label."""
    return standardise(states[None].to(device))[0]


def word_scores(passages: Passages, embeddings: Features) -> dict[str, ItemScores]:
    """What each reader of the words alone makes of the passages. `embeddings` are their tokens' means."""
    features = {name: _counted(passages, options) for name, options in _VECTORISERS.items()}
    features["the mean token embedding"] = scaled(embeddings, embeddings.device)
    return {name: Reader.fit(x, passages).item_scores(x, passages) for name, x in features.items()}


def _counted(passages: Passages, options: dict[str, Any]) -> Features:
    """TF-IDF vectors, in the few coordinates that their span needs, and as long as standardised features are."""
    vectors = TfidfVectorizer(sublinear_tf=True, **options).fit_transform(passages.table["text"])
    sizes, axes = torch.linalg.eigh(torch.tensor((vectors @ vectors.T).toarray()))
    return (axes * (len(sizes) * sizes.clamp(min=0)).sqrt()).float()
