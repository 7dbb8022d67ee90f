"""One score for each candidate, from the log-probabilities of the tokens that tell it from the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np
from jaxtyping import Float

from vestige.activations.text.tokens import Ids, Pair, common_prefix
from vestige.suites.grading import choice

_LEAST_PROBABILITY = 1e-7  # float32 cannot tell a smaller remainder from none


def differing_positions(pairs: Sequence[Pair]) -> list[Ids]:
    """For each candidate, the tokens in which it differs from at least half of the others. All are treated alike.

    Where one candidate is the start of another, as 1 is of 10, it is all the tokens from where they first part.
    """
    answers = [pair.ids[pair.start :] for pair in pairs]
    if any(_continues(longer, shorter) for longer in pairs for shorter in pairs):
        first = min(common_prefix(answers), min(map(len, answers)) - 1)
        return [pair.answer_positions[first:] for pair in pairs]
    positions = []
    for index, (pair, answer) in enumerate(zip(pairs, answers, strict=True)):
        shared = np.zeros(len(answer))
        for other in answers[:index] + answers[index + 1 :]:
            for start, _, size in SequenceMatcher(None, answer, other, autojunk=False).get_matching_blocks():
                shared[start : start + size] += 1
        differing = np.flatnonzero(shared <= (len(pairs) - 1) / 2) + pair.start
        positions.append(tuple(differing.tolist()) or pair.answer_positions)
    return positions


def _continues(longer: Pair, shorter: Pair) -> bool:
    return len(longer.ids) > len(shorter.ids) and longer.ids[: len(shorter.ids)] == shorter.ids


@dataclass(frozen=True)
class Scorer:
    """A candidate's score is its mean log-probability. A `row` is one scored token, in the order of the candidates.

    A candidate that is the start of another is also scored on its end: the probability that the model does not go on
    into a longer one. That holds whether the model would end with a stop token, a full stop or more words.
    """

    counts: list[int]  # candidates an item
    sizes: np.ndarray  # rows a candidate
    continuations: dict[int, list[int]]  # by candidate: the rows of the tokens that would go on from it

    @classmethod
    def of(cls, items: Sequence[Sequence[Pair]], positions: Sequence[Sequence[Ids]]) -> "Scorer":
        sizes = np.array([len(scored) for item in positions for scored in item])
        first_rows = (sizes.cumsum() - sizes).tolist()
        continuations = {}
        first = 0
        for pairs, scored in zip(items, positions, strict=True):
            for number, pair in enumerate(pairs):
                end = len(pair.ids)
                rows = {
                    other.ids[end]: first_rows[first + index] + scored[index].index(end)
                    for index, other in enumerate(pairs)
                    if _continues(other, pair) and end in scored[index]
                }
                if rows:
                    continuations[first + number] = list(rows.values())
            first += len(pairs)
        return cls([len(pairs) for pairs in items], sizes, continuations)

    def __call__(self, logprobs: Float[np.ndarray, "*batch row"]) -> choice.Scores:
        sums = np.add.reduceat(logprobs.astype(float), self.sizes.cumsum() - self.sizes, axis=-1)
        sizes = self.sizes.copy()
        for candidate, rows in self.continuations.items():
            ending = 1 - np.exp(logprobs[..., rows].astype(float)).sum(-1)
            sums[..., candidate] += np.log(ending.clip(_LEAST_PROBABILITY))
            sizes[candidate] += 1
        return choice.by_item(sums / sizes, self.counts)
