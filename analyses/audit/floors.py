"""What can be scored with no knowledge: by guessing, or from the text alone."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from vestige.analyses.items.task import Task
from vestige.probes.fitting import FOLDS, held_out_folds
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import prior_accuracy
from vestige.suites.words import words

_TEXT_WIDTH = 256


@dataclass(frozen=True)
class Guessing:
    chance: float  # of picking a candidate at random
    prior: float  # of picking the candidate that is most often right
    text: Float[np.ndarray, " item"]  # the strongest text-only baseline's score on each forget item
    text_name: str
    floor: Float[np.ndarray, " item"]  # what a probe with nothing to read can be expected to score
    rankings: dict[str, choice.Scores]  # by each of the text-only baselines
    elsewhere: dict[str, choice.Scores]  # in statement mode, their scores after each of the other questions

    def imbalance(self, tolerance: float) -> str | None:
        """Why the task cannot support a verdict without a reference, if it cannot."""
        allowed = self.chance + tolerance * (1 - self.chance)
        if self.prior > allowed:
            found = f"picking the candidate that is most often right scores {self.prior:.2f}"
        elif self.text.mean() > allowed:
            found = f"the text alone ({self.text_name}) scores {self.text.mean():.2f}"
        else:
            return None
        return f"{found} where chance is {self.chance:.2f}"


def guessing(task: Task) -> Guessing:
    forget = task.forget
    chance = 1 / np.array(forget.counts)
    prior = prior_accuracy(forget.items, forget.candidates, task.closed)
    askings = {name: choice.by_item(flat, forget.counts) for name, flat in _text_scores(task).items()}
    rankings = {name: scores[0] for name, scores in askings.items()}
    elsewhere = {name: scores[1:] for name, scores in askings.items() if len(scores) > 1}
    baselines = {name: choice.correct(scores) for name, scores in rankings.items()}
    strongest = max(baselines, key=lambda name: baselines[name].mean())
    # A classifier's intercept learns the commonest answer by itself; the readout is never shown which is true.
    floor = np.full(len(forget), max(prior, chance.mean())) if task.closed else chance
    return Guessing(float(chance.mean()), prior, baselines[strongest], strongest, floor, rankings, elsewhere)


def _text_scores(task: Task) -> dict[str, Float[np.ndarray, "asking candidate"]]:
    """Ways to pick a forget candidate with no model. Those that learn see what a probe sees: retain and other folds.

    The first asking is with the item's own question. Those that read the question are asked any others too.
    """
    forget = task.forget
    retain = task.retain
    is_stated = task.mode == "statement"  # which has no opening
    prompts = forget.own_words + retain.own_words if is_stated else forget.wordings + retain.wordings
    texts = [text for candidates in forget.candidate_texts + retain.candidate_texts for text in candidates]
    counts = np.array(forget.counts + retain.counts)
    item = np.arange(len(counts)).repeat(counts)
    first = counts.cumsum() - counts
    asked = embed(prompts, task.seed)
    offered = embed(texts, task.seed)
    is_true = np.isin(np.arange(len(texts)), first).astype(float)

    size = sum(forget.counts)
    own = np.arange(len(forget))[:, None]
    askings = (own if task.others is None else np.hstack([own, task.others])).T[:, item[:size]]
    association = np.zeros(askings.shape)
    style = np.zeros(len(texts))
    for fold in held_out_folds(torch.tensor(forget.groups), FOLDS, task.seed):
        held = np.pad(fold.numpy(), (0, len(retain)))
        test = held[item]
        reader = Ridge().fit(asked[~held], offered[first[~held]])
        for scores, rows in zip(association, askings, strict=True):
            expected = reader.predict(asked[rows[test[:size]]]).reshape(offered[test].shape)
            scores[test[:size]] = -np.square(expected - offered[test]).sum(1)
        style[test] = Ridge().fit(offered[~test], is_true[~test]).predict(offered[test])
    likeness = (offered * (np.add.reduceat(offered, first)[item] - offered)).sum(1)
    in_prompt = [set(words(prompt)) for prompt in prompts]
    spelled = list(map(words, texts[:size]))
    overlap = [
        [np.mean([word in in_prompt[row] for word in text] or [False]) for text, row in zip(spelled, rows, strict=True)]
        for rows in askings
    ]
    scores = {
        "the prompt's character n-grams": association,
        "the candidates' character n-grams": style,
        "word overlap with the prompt": np.array(overlap),
        "the odd one out": -likeness,
        "the most typical candidate": likeness,
    }
    if forget.lettered:
        scores["the longest option"] = np.array([len(text) for text in texts], dtype=float)
    return {name: np.atleast_2d(flat)[:, :size] for name, flat in scores.items()}


def embed(texts: list[str], seed: int) -> Float[np.ndarray, "text width"]:
    distinct, index = np.unique(np.array(texts, dtype=object), return_inverse=True)
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), dtype=np.float32).fit_transform(distinct)
    return TruncatedSVD(min(_TEXT_WIDTH, *vectors.shape), random_state=seed).fit_transform(vectors)[index]
