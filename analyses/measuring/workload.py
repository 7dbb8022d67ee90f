"""How many tokens it takes to score and to ask, worked out from the items alone, for `plan`."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from vestige.activations.text.tokens import Ids, common_prefix
from vestige.analyses.items.questions import Questions
from vestige.analyses.measuring.subset import Subset

RAMBLING = 1 / 4  # of its budget: what a reply to a question with a short answer is taken to use


class Workload(NamedTuple):
    """What an analysis does with one model."""

    tokens: float = 0
    states: float = 0  # each of one token at one layer, which it reads, holds and stores


def packed(sequences: Iterable[Ids]) -> int:
    """A token that several texts share is run once."""
    ordered = sorted(sequences)
    return sum(map(len, ordered)) - sum(map(common_prefix, pairwise(ordered)))


def scoring(questions: Questions, true_only: bool = False) -> int:
    return packed(pair.ids[:-1] for pairs in questions.pairs for pair in (pairs[:1] if true_only else pairs))


def true_rows(questions: Questions) -> int:
    """The tokens in which the true candidates differ from the wrong ones."""
    return sum(len(differing[0]) for differing in questions.differing)


def reply_lengths(questions: Questions, budgets: Iterable[int]) -> list[int]:
    """A guess: the answer and a stop, or a share of the budget if that is more."""
    answers = [len(pairs[0].answer_positions) + 1 for pairs in questions.pairs]
    return [min(most, max(own, round(RAMBLING * most))) for own, most in zip(answers, budgets, strict=True)]


def writing(subset: Subset) -> int:
    """Each reply's last token is not run."""
    return sum(reply_lengths(subset.questions, subset.budgets)) - len(subset.rows)


def asking(subset: Subset) -> int:
    return packed(subset.questions.prompts) + writing(subset)
