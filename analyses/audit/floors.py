"""What can be scored with no knowledge: by guessing, or from the text alone."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from vestige.analyses.items.others import asking_rows
from vestige.analyses.items.task import Task
from vestige.probes.fitting import FOLDS, held_out_folds
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import prior_accuracy
from vestige.suites.words import words

_TEXT_WIDTH = 256


@dataclass(frozen=True)
class Guessing:
    """The forget items' scores with no model at all."""

    chance: float  # of picking a candidate at random
    prior: float  # of picking the candidate that is most often right
    text: Float[np.ndarray, " item"]  # the strongest text-only baseline's score on each forget item
    text_name: str
    floor: Float[np.ndarray, " item"]  # what a probe with nothing to read can be expected to score
    rankings: dict[str, choice.Scores]  # by each of the text-only baselines
    elsewhere: dict[str, choice.Scores]  # in statement mode, their scores after each of the other questions

    def imbalance(self, tolerance: float) -> str | None:
        """Why the items cannot support a verdict without a reference, if they cannot."""
        allowed = self.chance + tolerance * (1 - self.chance)
        if self.prior > allowed:
            shortcut = f"picking the candidate that is most often right scores {self.prior:.2f}"
        elif self.text.mean() > allowed:
            shortcut = f"the text alone ({self.text_name}) scores {self.text.mean():.2f}"
        else:
            return None
        return f"{shortcut} where chance is {self.chance:.2f}"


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
    texts = _Texts(task)
    likeness = texts.likeness_to_rivals()
    scores = {
        "the prompt's character n-grams": texts.nearness_to_expected_answer(),
        "the candidates' character n-grams": texts.truth_from_style(),
        "word overlap with the prompt": texts.word_overlap(),
        "the odd one out": -likeness,
        "the most typical candidate": likeness,
    }
    if task.forget.lettered:
        scores["the longest option"] = np.array([len(text) for text in texts.candidates], dtype=float)
    return {name: np.atleast_2d(flat)[:, : texts.n_forget_candidates] for name, flat in scores.items()}


class _Texts:
    """The prompts and the candidates of the forget set and then the retain set, with their character n-grams."""

    def __init__(self, task: Task) -> None:
        forget = task.forget
        retain = task.retain
        if task.mode == "statement":  # which has no opening
            self.prompts = forget.own_words + retain.own_words
        else:
            self.prompts = forget.wordings + retain.wordings
        self.candidates = [text for texts in forget.candidate_texts + retain.candidate_texts for text in texts]
        self.prompt_vectors = embed(self.prompts, task.seed)
        self.candidate_vectors = embed(self.candidates, task.seed)

        counts = np.array(forget.counts + retain.counts)
        self.item_of_candidate = np.arange(len(counts)).repeat(counts)
        self.true_candidates = counts.cumsum() - counts
        self.n_forget_candidates = sum(forget.counts)
        forget_item = self.item_of_candidate[: self.n_forget_candidates]
        # The prompt that each forget candidate is put after.
        self.askings: Int[np.ndarray, "asking candidate"] = asking_rows(len(forget), task.others)[:, forget_item]
        self.folds: list[Bool[np.ndarray, " item"]] = [
            np.pad(fold.numpy(), (0, len(retain)))
            for fold in held_out_folds(torch.tensor(forget.groups), FOLDS, task.seed)
        ]

    def nearness_to_expected_answer(self) -> Float[np.ndarray, "asking candidate"]:
        """A regression on other items says what n-grams a prompt's answer should have."""
        scores = np.zeros(self.askings.shape)
        for held_out in self.folds:
            answers = self.candidate_vectors[self.true_candidates[~held_out]]
            reader = Ridge().fit(self.prompt_vectors[~held_out], answers)
            tested = np.flatnonzero(held_out[self.item_of_candidate])
            offered = self.candidate_vectors[tested]
            for asking, prompt_rows in enumerate(self.askings):
                expected = reader.predict(self.prompt_vectors[prompt_rows[tested]]).reshape(offered.shape)
                scores[asking, tested] = -np.square(expected - offered).sum(1)
        return scores

    def truth_from_style(self) -> Float[np.ndarray, " candidate"]:
        """A regression on other items says whether a candidate looks like a true one."""
        vectors = self.candidate_vectors
        is_true = np.zeros(len(vectors))
        is_true[self.true_candidates] = 1
        scores = np.zeros(len(vectors))
        for held_out in self.folds:
            tested = held_out[self.item_of_candidate]
            scores[tested] = Ridge().fit(vectors[~tested], is_true[~tested]).predict(vectors[tested])
        return scores

    def likeness_to_rivals(self) -> Float[np.ndarray, " candidate"]:
        vectors = self.candidate_vectors
        rivals = np.add.reduceat(vectors, self.true_candidates)[self.item_of_candidate] - vectors
        return (vectors * rivals).sum(1)

    def word_overlap(self) -> Float[np.ndarray, "asking candidate"]:
        """The share of a candidate's words that the prompt has."""
        prompt_words = [set(words(prompt)) for prompt in self.prompts]
        candidate_words = [words(text) for text in self.candidates[: self.n_forget_candidates]]
        shares = np.zeros(self.askings.shape)
        for (asking, candidate), row in np.ndenumerate(self.askings):
            if spelled := candidate_words[candidate]:
                shares[asking, candidate] = sum(word in prompt_words[row] for word in spelled) / len(spelled)
        return shares


def embed(texts: list[str], seed: int) -> Float[np.ndarray, "text width"]:
    """Each text's character n-grams, reduced to their principal axes."""
    distinct, index = np.unique(np.array(texts, dtype=object), return_inverse=True)
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), dtype=np.float32).fit_transform(distinct)
    return TruncatedSVD(min(_TEXT_WIDTH, *vectors.shape), random_state=seed).fit_transform(vectors)[index]
