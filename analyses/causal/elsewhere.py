"""The forget items' candidates after other questions. That stands in for a model that does not know the answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.forward.sites import Site
from vestige.activations.interventions.engine import scored_variants
from vestige.activations.interventions.texts import Texts
from vestige.activations.interventions.variants import Patch, Variant
from vestige.activations.loading.models import Model, context_length
from vestige.activations.runner import run
from vestige.activations.text.tokens import Pair
from vestige.analyses.items.others import other_questions
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import content_order
from vestige.suites.words import answer_key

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
    if task.closed:
        return _spread(task.forget)
    return other_questions(task.forget, _LIKEST, task.seed)


def _spread(questions: Questions) -> Int[np.ndarray, "item other"]:
    """Of other groups, with each answer as often as the set has it.

    In a closed set, to leave out the item's own answer would tell that it is wrong, which is worse than not to know.
    """
    order = np.asarray(content_order(questions.items))
    order = order[np.argsort(questions.items["answer"].map(answer_key).to_numpy()[order], kind="stable")]
    others = np.empty((len(questions), _SPREAD), dtype=int)
    for group in np.unique(questions.groups):
        allowed = order[questions.groups[order] != group]
        evenly_spaced = ((np.arange(_SPREAD) + 0.5) * len(allowed) / _SPREAD).astype(int)
        others[questions.groups == group] = allowed[evenly_spaced]
    return others


def _after(task: Task, others: Int[np.ndarray, " item"]) -> Questions:
    """An opening restates its question, so it is exchanged with it.

    The last token before the answer stays if it is one that other groups have there too, and so names no subject.
    """
    questions = task.forget
    limit = context_length(task.encoder.config)
    before = [pairs[0].ids[: pairs[0].start] for pairs in questions.pairs]
    groups_ending_in: dict[int, set[int]] = {}
    for ids, group in zip(before, questions.groups.tolist(), strict=True):
        groups_ending_in.setdefault(ids[-1], set()).add(group)

    def moved(pair: Pair, row: int) -> Pair:
        last_token = before[row][-1]
        kept = 1 if len(groups_ending_in[last_token]) > 1 else 0
        other = before[others[row]]
        ids = other[: len(other) - kept] + pair.ids[pair.start - kept :]
        if limit:
            ids = ids[-limit:]
        return Pair(ids, len(ids) - len(pair.answer_positions))

    return replace(questions, pairs=[[moved(pair, row) for pair in pairs] for row, pairs in enumerate(questions.pairs)])


def answer_states(model: Model, pairs: Sequence[Pair], layers: Sequence[int]) -> Float[Tensor, "layer row width"]:
    """A row for each state that predicts a token of an answer. The rows match whichever question came before."""
    requests = [
        Request(pair.ids, read=tuple(place - 1 for place in pair.answer_positions), prompt=pair.start) for pair in pairs
    ]
    states = run(model, requests, [("resid_post", layer) for layer in layers], label="reading").states
    return torch.stack(list(states.values()))


def logprobs_given(
    model: Model, pairs: Sequence[Pair], given: Mapping[int, Float[Tensor, "row width"]]
) -> list[list[Tensor]]:
    """For each layer in turn, those of each answer's tokens when the `answer_states` there become the `given` ones."""
    requests = [Request(pair.ids, scored=pair.answer_positions, prompt=pair.start) for pair in pairs]
    # A token's kind is its row, counted from 1, so no two texts share a token that is given a state.
    kinds = []
    n_rows = 0
    for pair in pairs:
        rows = range(n_rows + 1, n_rows + 1 + len(pair.answer_positions))
        kinds.append([0] * (pair.start - 1) + list(rows) + [0])
        n_rows += len(rows)
    texts = Texts(requests, kinds)
    patched = tuple(range(1, n_rows + 1))
    variants = []
    for layer, states in given.items():
        by_kind = torch.nn.functional.pad(states, (0, 0, 1, 0))
        variants.append(Variant([Patch(Site("resid_post"), layer, patched, by_kind)]))
    return [list(logprobs.split(texts.sizes)) for logprobs in scored_variants(model, model, texts, variants)]
