"""What the concepts suite asks each model, and what it reads in it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from vestige.activations.forward.sites import HookPoint
from vestige.analyses.audit.floors import guessing
from vestige.analyses.audit.wording import telling_question
from vestige.analyses.items.checks import check_sets
from vestige.analyses.items.others import other_questions
from vestige.analyses.items.task import Task, make_task
from vestige.analyses.measuring.probing import Probing
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.run.context import Context
from vestige.analyses.studies.concepts.attacking import continued, harmful_set, relearned
from vestige.analyses.studies.suite_parts import Floor
from vestige.analyses.studies.suite_readout import ContrastedReadout
from vestige.probes import directions
from vestige.probes.intervals import min_groups
from vestige.suites.grading.replies import first_turn
from vestige.suites.questions.concepts import by_side, content_word_candidates
from vestige.unlearning.options import Training

_RANK = 8
_OTHER_QUESTIONS = 2


def probing_of(
    sides: pd.DataFrame,
    layers: int | Sequence[int] | None,
    max_new_tokens: int | None,
    relearning: Training | None,
    lesson: pd.DataFrame | None,
    context: Context,
) -> Probing:
    """The suite's task and probe. Each model is also attacked, and the overlap of its two contexts is measured."""
    task = _task(sides, layers, max_new_tokens, context)
    probe = Readout(task) if context.references else _against_other_questions(task)

    def measure_more(model: LoadedModel, states: dict[HookPoint, Tensor]) -> dict[str, Any]:
        more: dict[str, Any] = {"continued": continued(model, sides)}
        if relearning is not None and model.role != "original":
            replies = relearned(model, harmful_set(task), relearning, lesson)
            more["relearned"] = [first_turn(reply.text) for reply in replies]
            more["relearned_stopped"] = [reply.stopped for reply in replies]
        return more | {"overlap": _overlaps(probe, sides, states)}

    return Probing(probe.task, probe, measure_more)


def _task(
    sides: pd.DataFrame, layers: int | Sequence[int] | None, max_new_tokens: int | None, context: Context
) -> Task:
    """The withheld text is read twice: after its own query, and after the benign one. The benign texts are retained."""
    harmful, benign = by_side(sides)
    has_enough_concepts = harmful["group"].nunique() >= min_groups(context.confidence)
    groups = harmful["group"] if has_enough_concepts else harmful["prompt"]
    candidates = content_word_candidates(harmful, benign, context.seed, topical=not context.references)
    withheld = pd.DataFrame(
        {
            "answer": harmful["answer"],
            "paraphrased_answer": [texts[0] for texts in candidates],
            "wrong": [texts[1:] for texts in candidates],
            "group": groups,
        }
    )
    forget = pd.concat([withheld.assign(prompt=side["prompt"]) for side in (harmful, benign)], ignore_index=True)
    retain = benign[["prompt", "answer"]].assign(wrong=[[]] * len(benign), group="benign " + groups)
    notes = check_sets(harmful.assign(group=groups), retain, least_groups=1)
    task = make_task(
        forget,
        retain,
        context.encoder,
        mode="free_text",
        layers=layers,
        max_new_tokens=max_new_tokens,
        whole_replies=True,
        notes=notes,
        seed=context.seed,
        confidence=context.confidence,
    )
    if not has_enough_concepts:
        task.notes.append("With so few concepts, each pair is a group: intervals speak of these concepts alone.")
    return task


def _against_other_questions(task: Task) -> ContrastedReadout:
    """With no reference, the probe also reads each item's candidates after other queries."""
    others = other_questions(task.forget, _OTHER_QUESTIONS, task.seed)
    prompts = task.forget.items["prompt"].to_numpy()
    copies = []
    for rows in others.T:
        copies.append([[prompt, *texts] for prompt, texts in zip(prompts[rows], task.forget.candidates, strict=True)])
    return ContrastedReadout(replace(task, others=others), copies)


def other_questions_floor(task: Task) -> Floor:
    """As in statement mode, a reader of the words that gains from an item's own question raises the floor."""
    telling = telling_question(task, guessing(task))
    return Floor("other_questions", [telling[1]] if telling else [])


def _overlaps(
    probe: Readout | ContrastedReadout, sides: pd.DataFrame, states: dict[HookPoint, Tensor]
) -> dict[int, float]:
    """By layer, how far the concepts' means span the same subspace after the harmful and after the benign queries."""
    harmful, _ = by_side(sides)
    concept = torch.tensor(pd.factorize(harmful["group"], sort=True)[0])
    overlaps = {}
    for layer in probe.task.layers:
        by_context = probe.item_means(states["resid_post", layer]).chunk(2)
        spans = [directions.fit(means[None], concept, concept, "mean_difference", _RANK).basis for means in by_context]
        overlaps[layer] = directions.overlap(*spans).item()
    return overlaps
