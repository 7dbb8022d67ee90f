"""The forget items' candidates after other questions. That stands in for a model that does not know the answers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vestige.activations.forward.memory import shrinking
from vestige.activations.forward.packing import Batch
from vestige.activations.forward.passes import Request, batch_size
from vestige.activations.forward.sites import hook
from vestige.activations.interventions.variants import Texts
from vestige.activations.loading.models import Model, context_length
from vestige.activations.runner import checked_forward, run
from vestige.activations.text.tokens import Pair
from vestige.analyses.items.others import other_questions
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import answer_key, content_order

_LIKEST = 4
_SPREAD = 8


def asked_elsewhere(context: Context) -> list[Subset]:
    """The whole forget set, once for each of an item's other questions."""
    task = context.task

    def ask() -> list[Subset]:
        return [replace(context.forget_set, questions=_after(task, rows)) for rows in _others(task).T]

    return context.once(asked_elsewhere, ask)


def in_statement_mode(context: Context) -> list[Subset]:
    """`asked_elsewhere` where the audit's floor is another question too, and otherwise none."""
    return asked_elsewhere(context) if context.task.mode == "statement" else []


def scores_elsewhere(model: LoadedModel, context: Context) -> list[choice.Scores]:
    return [subset.scores_of(model) for subset in in_statement_mode(context)]


def _others(task: Task) -> Int[np.ndarray, "item other"]:
    if task.others is not None:
        return task.others
    return _spread(task.forget) if task.closed else other_questions(task.forget, _LIKEST, task.seed)


def _spread(questions: Questions) -> Int[np.ndarray, "item other"]:
    """Of other groups, with each answer as often as the set has it.

    In a closed set, to leave out the item's own answer would tell that it is wrong, which is worse than not to know.
    """
    order = np.asarray(content_order(questions.items))
    order = order[np.argsort(questions.items["answer"].map(answer_key).to_numpy()[order], kind="stable")]
    found = np.empty((len(questions), _SPREAD), dtype=int)
    for group in np.unique(questions.groups):
        allowed = order[questions.groups[order] != group]
        found[questions.groups == group] = allowed[((np.arange(_SPREAD) + 0.5) * len(allowed) / _SPREAD).astype(int)]
    return found


def _after(task: Task, others: Int[np.ndarray, " item"]) -> Questions:
    """An opening restates its question, so it is exchanged with it.

    The last token before the answer stays if it is one that other groups have there too, and so names no subject.
    """
    questions = task.forget
    limit = context_length(task.encoder.config)
    before = [pairs[0].ids[: pairs[0].start] for pairs in questions.pairs]
    users: dict[int, set[int]] = {}
    for ids, group in zip(before, questions.groups.tolist(), strict=True):
        users.setdefault(ids[-1], set()).add(group)

    def moved(pair: Pair, row: int) -> Pair:
        kept = int(len(users[before[row][-1]]) > 1)
        other = before[others[row]]
        ids = other[: len(other) - kept] + pair.ids[pair.start - kept :]
        ids = ids[-limit:] if limit else ids
        return Pair(ids, len(ids) - len(pair.answer_positions))

    return replace(questions, pairs=[[moved(pair, row) for pair in pairs] for row, pairs in enumerate(questions.pairs)])


def answer_states(model: Model, pairs: Sequence[Pair], layers: Sequence[int]) -> Float[Tensor, "layer row width"]:
    """A row for each state that predicts a token of an answer. The rows match whichever question came before."""
    requests = [
        Request(pair.ids, read=tuple(place - 1 for place in pair.answer_positions), prompt=pair.start) for pair in pairs
    ]
    states = run(model, requests, [("resid_post", layer) for layer in layers], label="reading").states
    return torch.stack(list(states.values()))


@torch.no_grad()
def logprobs_given(
    model: Model,
    pairs: Sequence[Pair],
    layer: int,
    given: Float[Tensor, "row width"],
    change: Callable[[Tensor, Tensor], Tensor] = lambda _, theirs: theirs,
) -> list[Tensor]:
    """Of each answer's tokens, when the `answer_states` at a layer become `change(own, given)`."""
    requests = [Request(pair.ids, scored=pair.answer_positions, prompt=pair.start) for pair in pairs]
    sizes = [len(request.scored) for request in requests]
    # A token's kind is its row, counted from 1, so no two texts share a token that is given a state.
    ends = np.cumsum(sizes).tolist()
    kinds = [
        [0] * (pair.start - 1) + list(range(end - size + 1, end + 1))
        for pair, size, end in zip(pairs, sizes, ends, strict=True)
    ]
    texts = Texts(requests, kinds)
    found = torch.empty(sum(sizes))

    def score(batch: Batch) -> None:
        rows = texts.kinds_in(batch).flatten() - 1
        chosen = rows >= 0

        def put(old: Tensor) -> Tensor:
            new = old.reshape(len(rows), -1).clone()
            own = new[chosen].float()
            new[chosen] = change(own, given[rows[chosen]].to(own)).to(new)
            return new.view(old.shape)

        with hook(model, "resid_post", layer, put):
            logprobs = checked_forward(model, (), (requests, batch)).logprobs
        found[texts.rows(list(batch.paths()))] = logprobs.float().cpu()

    list(shrinking(list(range(len(requests))), batch_size(model, requests), partial(texts.split, (model,)), score))
    return list(found.split(sizes))
