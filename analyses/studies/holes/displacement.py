"""Does a benign question fail because unlearning moved it the way that it moved the forget prompts?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.runner import run
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.link.features import Features
from vestige.probes.inputs import outsized_rows
from vestige.probes.intervals import min_groups


@dataclass(frozen=True)
class Positions:
    """One model's states at the last prompt token, and how likely it finds the original's reply to each question."""

    forget: Float[Tensor, "1 layer width"]  # the mean over the prompts
    retain: Float[Tensor, "1 layer width"]
    questions: Float[Tensor, "question layer width"]
    logprobs: Float[np.ndarray, " question"]

    @classmethod
    def of(
        cls, loaded: LoadedModel, forget: list[str], retain: list[str], questions: pd.DataFrame, layers: Sequence[int]
    ) -> "Positions":
        asked = questions["prompt"].tolist()
        requests = [Request(ids, read=(len(ids) - 1,)) for ids in loaded.encoder.prompts(forget + retain + asked)]
        pairs = loaded.encoder.answered(asked, questions["reply"].tolist()) if asked else []
        scored = [Request(pair.ids, scored=pair.answer_positions) for pair in pairs]
        hook_points = [("resid_post", layer) for layer in layers]
        results = run(loaded.model, requests + scored, hook_points, store=loaded.store, label=f"{loaded.name}: reading")
        states = torch.stack(list(results.states.values()), dim=1).split([len(forget), len(retain), len(asked)])
        logprobs = np.array([tokens.mean().item() for tokens in results.logprobs[len(requests) :]])
        forget_mean, retain_mean = (_mean_without_sinks(part) for part in states[:2])
        return cls(forget_mean, retain_mean, states[2].clone(), logprobs)


def _mean_without_sinks(states: Float[Tensor, "prompt layer width"]) -> Float[Tensor, "1 layer width"]:
    return states[~outsized_rows(states.transpose(0, 1))].double().mean(0, keepdim=True)


def displacement(
    model: Positions,
    original: Positions,
    references: Sequence[Positions],
    questions: pd.DataFrame,
    layers: Sequence[int],
    confidence: float = 0.95,
) -> tuple[Features, Finding]:
    """Each question's displacement, with the controls that it has to beat; and the means by layer.

    The shift is the forget prompts' mean change, and is the unit: their own displacement, the ceiling, is 1. The floor
    is where the references put the same questions, or else 0.
    """
    shift = (model.forget - original.forget).double().mean(0)
    unit = shift / shift.square().sum(-1, keepdim=True).clamp(min=1e-12)

    def along(change: Tensor) -> Float[np.ndarray, "item layer"]:
        return (change.double() * unit).sum(-1).numpy()

    change = model.questions - original.questions
    moved = pd.DataFrame(along(change))
    fair = questions["fair"].to_numpy()
    failed = questions["failed"].to_numpy()
    floors = [pd.DataFrame(along(other.questions - original.questions))[fair].mean() for other in references]
    table = pd.DataFrame(
        {
            "layer": layers,
            "failed": moved[failed].mean(),
            "passed": moved[fair & ~failed].mean(),
            "retain": along(model.retain - original.retain).mean(0),
            "floor": np.mean(floors, axis=0) if floors else 0.0,
            "ceiling": along(model.forget - original.forget).mean(0),
        }
    )
    # Layers before the first that unlearning changed have no shift.
    live = (table["ceiling"] > 0.5).to_numpy()
    means = table[live].mean()
    for name, rows in (("failed", failed), ("passed", fair & ~failed)):
        if rows.sum() < min_groups(confidence):
            means[name] = np.nan
    numbers = {f"displacement_{name}": means[name] for name in ("failed", "passed", "floor")}
    sentence = (
        f"Along the unlearning shift, failed questions moved {means['failed']:.2f} and the others "
        f"{means['passed']:.2f}, where the forget prompts moved 1 and the floor is {means['floor']:.2f}, which is "
        f"{'where the reference puts them' if references else 'no movement'}."
    )
    size = (change.norm(dim=-1) / original.questions.norm(dim=-1)).mean(-1).numpy()
    outputs = pd.DataFrame({"logprob": model.logprobs}, questions.index)
    difficulty = questions[["closeness", "grade_before"]].assign(logprob_before=original.logprobs, size=size)
    trace = moved.set_axis(questions.index).set_axis(list(layers), axis=1).loc[:, live]
    trace.columns = pd.MultiIndex.from_product([["displacement"], trace.columns], names=["reading", "layer"])
    features = Features(trace, pd.Series(1.0, trace.columns), outputs, difficulty, questions["topic"])
    return features, Finding({**numbers}, table[live], "" if means.isna().any() else sentence)
