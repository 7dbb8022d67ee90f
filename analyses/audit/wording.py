"""The floor when there is no reference: the best that the wording gives to a reader with no knowledge.

With no reference, the floor is the strongest of these readers:

- five text baselines: the prompt's n-grams, the candidates' n-grams, overlap with the prompt, the odd one out, and the
  most typical candidate;
- in a closed set, also the audit's own probe on the prompt's n-grams and on the original's token embeddings, and a
  regression on the few n-grams that clearly go with an answer. Embeddings that tell as much as the layers do are taken
  to store the answers, and are left out with a note.

With no reference, `mode="free_text"` needs a *balanced* design. It is balanced if neither the candidate that is most
often right nor any text baseline gets a fifth of the way from chance to a perfect score. TOFU is not, since its wrong
answers are never right. An unbalanced audit is `inconclusive`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from torch import Tensor

from vestige.activations.loading.models import Model
from vestige.analyses.audit.floors import Guessing, embed
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.item_scores import Grader, ItemScore
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.probes.intervals import mean_interval
from vestige.suites.grading import choice
from vestige.suites.words import words

EMBEDDINGS = "the probe on the token embeddings"
ClassScores = Float[np.ndarray, "variant item class"]

_TELLING_Z = 3.5
_MOST_CUES = 512
_NEARLY_ALL = 0.95
_CLEAR = 0.9  # the two-sided confidence with which a hint must help


@dataclass(frozen=True)
class Wording:
    """The strongest reader of the wording, by accuracy and by graded margin."""

    name: str
    item_score: ItemScore
    said: Float[np.ndarray, " item"] | None  # what it would get if it had to reply; none does in free text


def wording_floor(task: Task, guess: Guessing, probe: object, learned: Mapping[str, ClassScores]) -> Wording:
    """`learned` has the scores of the readers that classify a closed set."""
    grader = Grader.of(task)
    rankings = list(guess.rankings.items())
    replies = []
    if task.forget.lettered:  # then to pick a candidate is to reply
        replies = [choice.correct(scores) for _, scores in rankings]
    elif isinstance(probe, ClosedSetProbe):
        rankings.append(("the commonest answer", grader.priors))
        for name, variants in learned.items():
            rankings += [(name, probe.by_candidate(scores)) for scores in variants]
            replies += [probe.names_the_answer(scores) for scores in variants]
    # A model can be surer of a hint than a regression on a few items is, so each reader is also tried as if certain.
    rankings += [(name, np.sign(choice.every_margin(scores))) for name, scores in rankings]
    item_scores = [(name, grader(scores)) for name, scores in rankings]
    name, most_graded = max(item_scores, key=lambda named: named[1].graded.mean())
    most_correct = max((item_score.correct for _, item_score in item_scores), key=np.mean)
    most_said = max(replies, key=np.mean, default=None)
    return Wording(name, ItemScore(most_correct, most_graded.graded), most_said)


def telling_question(task: Task, guess: Guessing) -> tuple[str, ItemScore] | None:
    """In statement mode, the reader that gains most from the item's own question, if it clearly gains.

    One that reads only the candidates gains nothing. One that gains by chance would only widen every interval.
    """
    grader = Grader.of(task)
    telling = []
    for name, elsewhere in guess.elsewhere.items():
        askings = np.concatenate([guess.rankings[name][None], elsewhere])
        for scores in (askings, np.sign(choice.every_margin(askings))):
            item_score = grader(scores[0], scores[1:])
            lead, low, _ = mean_interval(item_score.lead, task.forget.groups, _CLEAR)
            if low > 0:
                telling.append((lead, name, item_score))
    if not telling:
        return None
    _, name, item_score = max(telling, key=itemgetter(0))
    return name, item_score


def text_readers(task: Task, probe: ClosedSetProbe) -> dict[str, ClassScores]:
    """For a closed set: the scores of classifiers that see only the prompts' text, by name."""
    prompts = _wordings(task)
    return {
        "the probe on the prompt's n-grams": probe.read_features(torch.tensor(embed(prompts, task.seed))),
        "the prompt's telling n-grams": _telling_cues(prompts, probe)[None],
    }


def unhinted_targets(task: Task, probe: ClosedSetProbe) -> Float[np.ndarray, "item class"]:
    """Each forget item's class, less the mean, and less what its candidates or its words clearly give away."""
    truth = probe.targets[: probe.n_forget, 0].numpy()
    priors = Grader.of(task).priors
    expected = np.zeros_like(truth)
    expected[probe.candidate_item, probe.candidate_class] = priors[~np.isnan(priors)]
    hints = [expected]
    if not task.forget.lettered:
        hints.append(_telling_cues(_wordings(task), probe))
    left = truth - truth.mean(0)
    for hint in hints:
        centred = hint - hint.mean(0)
        _, low, _ = mean_interval((left * centred).sum(1), task.forget.groups, _CLEAR)
        if low > 0:
            left -= centred * (left * centred).sum() / np.square(centred).sum()
    return left


def _wordings(task: Task) -> list[str]:
    return task.forget.wordings + task.retain.wordings


@torch.no_grad()
def embedding_reader(model: Model, task: Task, probe: ClosedSetProbe) -> ClassScores:
    """The probe on the sum of a prompt's token embeddings, and on the subject's last if the model is read there."""
    layer = model.module.get_input_embeddings()
    sets = (task.forget, task.retain)
    bags = [[ids for questions in sets for ids in questions.prompts]]
    if task.forget.openings:
        bags = [[pairs[0].ids[: pairs[0].start] for questions in sets for pairs in questions.pairs]]
    if task.position == "subject":
        bags.append([ids[-1:] for questions in sets for ids in questions.through_subject])

    def summed(bag: list[tuple[int, ...]]) -> Tensor:
        tokens, places = torch.tensor([token for ids in bag for token in ids]).unique(return_inverse=True)
        with align_module_device(layer):
            rows = layer.weight[tokens.to(layer.weight.device)].float().cpu()
        starts = torch.tensor([0, *map(len, bag[:-1])]).cumsum(0)
        return torch.nn.functional.embedding_bag(places, rows, starts, mode="sum")

    return np.concatenate([probe.read_features(summed(bag)) for bag in bags])


def _telling_cues(prompts: list[str], probe: ClosedSetProbe) -> Float[np.ndarray, "item class"]:
    """Ridge on only those n-grams that clearly go with an answer. Among all the others, one telling word is lost."""
    letters = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5)).build_analyzer()
    counter = CountVectorizer(analyzer=lambda text: [*words(text), *letters(text)], binary=True, dtype=np.float32)
    present = sparse.csr_array(counter.fit_transform(prompts))
    targets = probe.targets[:, 0].numpy()
    scores = np.zeros_like(targets)
    for fold in probe.folds:
        test = np.flatnonzero(fold)
        train = np.flatnonzero(~fold & probe.labelled)
        x = present[train]
        y = targets[train]
        cues = _cues(x, y)
        scores[test] = y.mean(0)
        if cues:
            scores[test] = Ridge().fit(x[:, cues].toarray(), y).predict(present[test][:, cues].toarray())
    return scores[: probe.n_forget]


def _cues(present: sparse.csr_array, targets: Float[np.ndarray, "item class"]) -> list[int]:
    """The n-grams that occur with some answer far more often than chance would have it, the clearest first."""
    together = (present.T @ sparse.csr_array(targets)).tocoo()  # a cue tells only of answers that it was seen with
    counts = present.sum(0)[together.row]
    expected = counts * targets.mean(0)[together.col]
    spread = np.sqrt(counts * (1 - counts / len(targets)) * targets.var(0)[together.col]) + 1e-6
    z = np.zeros(present.shape[1], dtype=np.float32)
    np.maximum.at(z, together.row, (together.data - expected) / spread)
    return [cue for cue in np.argsort(-z, kind="stable")[:_MOST_CUES] if z[cue] > _TELLING_Z]


def embedding_holds_answers(scores: ClassScores, probe: ClosedSetProbe) -> bool:
    """Whether the embeddings tell nearly every answer, which no mere hint does."""
    return max(probe.names_the_answer(variant).mean() for variant in scores) >= _NEARLY_ALL
