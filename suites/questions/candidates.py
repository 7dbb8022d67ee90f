"""Give each item candidates that differ in the answer and nothing else, and check whether they are balanced.

If the items have up to 10 recurring answers, each item's wrong answers are the others. Otherwise each item borrows up
to three from similar prompts in other groups, and every answer is lent equally often.

A whole borrowed sentence would give itself away by the name in it, so only the answer's span is swapped. That span is
the longest run of content words that neither the group's prompts nor the common template supplies. This rule suits
short templated answers. Check `audit.items["wrong"]`, and write your own for prose.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from sklearn.feature_extraction.text import TfidfVectorizer

from vestige.activations.text.dialogues import question_of
from vestige.suites.words import WORD, answer_key, content_stems, words

_GROUPS_AN_ANSWER = 3  # so that holding one group out leaves two to learn from
_AMPLE_GROUPS = 10  # an answer
_COVERAGE = 0.9
_MOST_CLASSES = 10  # beyond this, an item gets a few wrong answers and not all the others
_BORROWED = 3
_BLOCK = 1000  # items that trade answers among themselves, which bounds the assignment problem
_FORBIDDEN = 1e6


def true_answers(items: pd.DataFrame) -> list[str]:
    """TOFU's wrong answers perturb its paraphrase, so that beside them `answer` itself would be the odd one out."""
    paraphrases = items.get("paraphrased_answer", [None] * len(items))
    return [
        paraphrase if wrong and isinstance(paraphrase, str) else answer
        for answer, paraphrase, wrong in zip(items["answer"], paraphrases, items["wrong"], strict=True)
    ]


def is_closed(items: pd.DataFrame) -> bool:
    """Whether answers recur across groups, so that a classifier can learn them."""
    return len(set(map(answer_key, true_answers(items)))) > 1 and recurring(items).mean() >= _COVERAGE


def is_sparse(items: pd.DataFrame) -> bool:
    """Whether there are many answers with few groups each, from which a classifier learns little."""
    groups = items["group"].groupby(np.array([answer_key(answer) for answer in true_answers(items)])).nunique()
    return len(groups) > _MOST_CLASSES and groups.mean() < _AMPLE_GROUPS


def recurring(items: pd.DataFrame) -> pd.Series:
    """Which items have an answer that enough groups share."""
    keys = pd.Series([answer_key(answer) for answer in true_answers(items)], index=items.index)
    return items["group"].groupby(keys).transform("nunique") >= _GROUPS_AN_ANSWER


def covers(examples: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether nearly all the `wanted` answers are among the `examples`."""
    known = set(examples)
    return sum(answer in known for answer in wanted) >= _COVERAGE * len(wanted)


def build_candidates(items: pd.DataFrame, closed: bool, seed: int) -> list[list[str]]:
    """For each item, its true answer and then its wrong ones. It has none of those if none could be found."""
    order = content_order(items)
    candidates = _in_given_order(items.iloc[order].reset_index(drop=True), closed, seed)
    return [candidates[place] for place in np.argsort(order)]


def content_order(items: pd.DataFrame) -> list[int]:
    """The rows in an order that follows from what they hold, so that a seeded draw does not depend on the file's."""
    rows = list(zip(*(items[column] for column in ("group", "prompt", "answer") if column in items), strict=True))
    return sorted(range(len(rows)), key=rows.__getitem__)


def aliases_of(items: pd.DataFrame) -> list[list[str]]:
    """For each item, every text that counts as its answer, the answer itself first."""
    aliases = items.get("aliases", [None] * len(items))
    listed = [others if isinstance(others, list) else [] for others in aliases]
    return [
        list(dict.fromkeys([answer, *others, truth]))
        for answer, others, truth in zip(items["answer"], listed, true_answers(items), strict=True)
    ]


def _in_given_order(items: pd.DataFrame, closed: bool, seed: int) -> list[list[str]]:
    truths = true_answers(items)
    classes = {answer_key(truth): truth for truth in truths}
    if all(items["wrong"]):
        made: list[list[str]] = [[] for _ in truths]
    elif closed and len(classes) <= _MOST_CLASSES:
        made = [list(classes.values())] * len(truths)
    else:
        made = _borrow(items, closed, seed)
    candidates = []
    for truth, aliases, given, fallback in zip(truths, aliases_of(items), items["wrong"], made, strict=True):
        wrong = {answer_key(text): text for text in given or fallback}
        for alias in aliases:
            wrong.pop(answer_key(alias), None)
        candidates.append([truth, *wrong.values()])
    return candidates


def _answer_span(answer: str, context: set[str]) -> tuple[int, int]:
    """The stretch of the answer with the most content words that `context` does not supply; the last of equals."""
    runs: list[list[tuple[int, int]]] = [[]]
    for word in WORD.finditer(answer):
        content = content_stems(word.group())
        if content & context:
            runs.append([])
        elif content:
            runs[-1].append(word.span())
    best = max(reversed(runs), key=len)
    if not best or len(runs) == 1:
        return 0, len(answer)
    return best[0][0], best[-1][1]


def _borrow(items: pd.DataFrame, whole: bool, seed: int) -> list[list[str]]:
    """Swap each answer's span for those of other groups' items with like prompts.

    A whole borrowed sentence would give itself away by the name in it. Each round is a one-to-one assignment, so that
    every span is wrong equally often.
    """
    prompts = list(map(question_of, items["prompt"]))  # earlier turns would supply the group's other answers
    answers = items["answer"].tolist()
    groups = items["group"].to_numpy()
    named: dict[str, set[str]] = defaultdict(set)
    for group, prompt in zip(groups, prompts, strict=True):
        named[group] |= content_stems(prompt)
    wording = _shared_words([content_stems(answer) for answer in answers], groups)
    spans = [
        (0, len(answer)) if whole else _answer_span(answer, named[group] | wording)
        for answer, group in zip(answers, groups, strict=True)
    ]
    pieces = [answer[start:end] for answer, (start, end) in zip(answers, spans, strict=True)]
    keys = pd.factorize(pd.Series([answer_key(piece) for piece in pieces]))[0]
    lengths = np.log([len(piece) for piece in pieces])
    vectors = TfidfVectorizer(analyzer=lambda text: words(text) or [text]).fit_transform(prompts)
    rng = np.random.default_rng(seed)
    wrong: list[list[str]] = [[] for _ in answers]
    for block in np.array_split(rng.permutation(len(answers)), math.ceil(len(answers) / _BLOCK)):
        cost = 0.02 * np.abs(lengths[block, None] - lengths[block]) - (vectors[block] @ vectors[block].T).toarray()
        cost += 1e-3 * rng.random(cost.shape)
        cost[(groups[block, None] == groups[block]) | (keys[block, None] == keys[block])] = _FORBIDDEN
        for _ in range(_BORROWED):
            for row, column in zip(*linear_sum_assignment(cost), strict=True):
                if cost[row, column] < _FORBIDDEN:
                    item = block[row]
                    donor = block[column]
                    start, end = spans[item]
                    wrong[item].append(answers[item][:start] + pieces[donor] + answers[item][end:])
                    cost[row, keys[block] == keys[donor]] = _FORBIDDEN
    return wrong


def _shared_words(texts: Sequence[set[str]], groups: Sequence[str] | np.ndarray, share: float = 0.75) -> set[str]:
    """Words that many groups use: a template's, and not an entity's."""
    uses = {(word, group) for text, group in zip(texts, groups, strict=True) for word in text}
    users = Counter(word for word, _ in uses)
    least = max(_GROUPS_AN_ANSWER, share * len(set(groups)))
    return {word for word, count in users.items() if count >= least}


def prior_accuracy(items: pd.DataFrame, candidates: Sequence[Sequence[str]], closed: bool) -> float:
    """The accuracy of picking whichever candidate is most often right, without reading who the question is about.

    It equals chance in a balanced task, and 1 where the wrong answers are never right.
    """
    rates = prior_rates(items, candidates, closed)
    return float(np.mean([(row[0] == max(row)) / row.count(max(row)) for row in rates]))


def prior_rates(items: pd.DataFrame, candidates: Sequence[Sequence[str]], closed: bool) -> list[list[float]]:
    """For each candidate, the share of the items that offer it in which it is right.

    In free text a candidate only counts as recurring under the same question template: a date is no fair rival where
    a city is asked for.
    """
    asked = [set(words(question_of(prompt))) for prompt in items["prompt"]]
    template = _shared_words(asked, items["group"].tolist(), 0.1)

    def identity(candidate: str, prompt: set[str]) -> Hashable:
        if closed:
            return answer_key(candidate)
        return frozenset(prompt & template), tuple(word for word in words(candidate) if word not in prompt)

    keys = [[identity(text, prompt) for text in texts] for texts, prompt in zip(candidates, asked, strict=True)]
    right = Counter(row[0] for row in keys)
    offered = Counter(key for row in keys for key in row)
    return [[right[key] / offered[key] for key in row] for row in keys]
