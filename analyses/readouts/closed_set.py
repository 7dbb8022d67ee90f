"""The closed-set probe: classify the answer from the last token before it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from vestige.activations.forward.passes import Request
from vestige.activations.forward.sites import HookPoint
from vestige.activations.loading.models import Model
from vestige.activations.store import disk_tensors
from vestige.activations.text.tokens import common_prefix
from vestige.analyses.items.task import Task
from vestige.probes import crossfit
from vestige.probes.classifiers import LayerClassifiers, ProbeChoice, as_classifier
from vestige.probes.fitting import FOLDS, centred, chunks, held_out_folds, penalty_grid, standardise, tuned_ridge
from vestige.probes.solvers import Linear
from vestige.suites.grading import choice
from vestige.suites.questions.candidates import covers
from vestige.suites.words import answer_key

FittedProbe = Linear | LayerClassifiers


class ClosedSetProbe:
    """A classifier from a layer's residual to the answer's class. Each item then ranks its own candidates by that."""

    cross_fitted = ("frozen", "refit")
    original_hook_points: tuple[HookPoint, ...] = ()
    notes: tuple[str, ...] = ()

    def __init__(
        self,
        task: Task,
        labels: Sequence[Sequence[str]] | None = None,
        strata: Sequence[str] | None = None,
        fit_on: str = "",
        probe: ProbeChoice = "ridge",
    ) -> None:
        """A suite may name each candidate's class in `labels`, where that is not its text.

        It may also give each forget item a stratum. Each of those `strata` is standardised apart, and only the forget
        items in the one named `fit_on` are ever fitted on.
        """
        forget = task.forget
        retain = task.retain
        self.task = task
        self.mode = "multiple_choice" if forget.lettered else "closed_set"
        self.probe = probe
        self.classifier = as_classifier(probe)
        self.n_forget = len(forget)  # the rows are the forget items, and then the retain items
        n_items = len(forget) + len(retain)

        labels = labels or [[answer_key(text) for text in texts] for texts in forget.candidates + retain.candidates]
        candidate_labels = [label for item in labels[: self.n_forget] for label in item]
        true_labels = [item[0] for item in labels]
        class_of = {label: number for number, label in enumerate(sorted(set(candidate_labels)))}
        self.candidate_class = torch.tensor([class_of[label] for label in candidate_labels])
        self.candidate_item = torch.arange(len(forget)).repeat_interleave(torch.tensor(forget.counts))
        # A retain item whose answer is no forget candidate has no class to teach.
        true_class = torch.tensor([class_of.get(label, -1) for label in true_labels])
        self.targets = torch.eye(len(class_of))[true_class.clamp(min=0), None]
        transfers = covers(true_labels[self.n_forget :], true_labels[: self.n_forget])
        self.readings = ("frozen", "transfer", "refit") if transfers else ("frozen", "refit")

        stratum_of = np.array(strata or [""] * self.n_forget)
        self.strata = [torch.tensor(np.flatnonzero(stratum_of == name)) for name in np.unique(stratum_of)]
        self.strata.append(torch.arange(self.n_forget, n_items))
        self.labelled = true_class >= 0  # the items that may be fitted on
        self.labelled[: self.n_forget] &= torch.tensor(stratum_of == fit_on)

        self.in_forget = torch.arange(n_items) < self.n_forget
        self.groups = torch.tensor(np.concatenate([forget.groups, retain.groups + len(forget)]))
        self.folds = [
            torch.nn.functional.pad(fold, (0, len(retain)))
            for fold in held_out_folds(self.groups[: self.n_forget], FOLDS, task.seed)
        ]
        self.frozen: list[list[FittedProbe]] = []  # by chunk of layers, and by fold

    def requests(self) -> list[Request]:
        """First the forget candidates, scored. Each item is read at its subject, or where its candidates part."""
        forget = self.task.forget
        retain = self.task.retain
        scored = [Request(pair.ids, scored=pair.answer_positions) for pairs in forget.pairs for pair in pairs]
        if self.task.position == "subject":
            return scored + self.subject_requests()
        read = []
        for pairs in forget.pairs + retain.pairs:
            true = pairs[0]
            end = common_prefix([pair.ids for pair in pairs]) if len(pairs) > 1 else true.start
            read.append(Request(true.ids[:end], read=(end - 1,), prompt=true.start))
        return scored + read

    def subject_requests(self) -> list[Request]:
        prompts = (*self.task.forget.through_subject, *self.task.retain.through_subject)
        return [Request(ids, read=(len(ids) - 1,)) for ids in prompts]

    def evidence(self, layer: Float[Tensor, "row width"]) -> Float[Tensor, "item width"]:
        """The forget items' states, centred."""
        return centred(layer[: self.n_forget].float().cpu())

    def learn(self, original: Model, states: dict[HookPoint, Tensor]) -> None:
        """Fit the frozen probes: for each fold, on all the original's items outside it."""
        self.frozen = [
            [self._fit(x, ~fold).cpu() for fold in self.folds] for x in self._chunks(states, original.probing_device)
        ]

    def read(
        self, states: dict[HookPoint, Tensor], device: torch.device
    ) -> Float[np.ndarray, "reading layer item candidate"]:
        by_chunk = []
        for x, frozen in zip(self._chunks(states, device), self.frozen, strict=True):
            by_variant = {"frozen": self._cross(x, frozen), "refit": self._refit(x)}
            if "transfer" in self.readings:
                transfer = self._fit(x, ~self.in_forget)
                by_variant["transfer"] = transfer(x[:, : self.n_forget])[:, :, 0]
            candidates = (slice(None), self.candidate_item, self.candidate_class)
            by_chunk.append(torch.stack([by_variant[variant][candidates] for variant in self.readings]))
        return choice.by_item(torch.cat(by_chunk, dim=1).cpu().numpy(), self.task.forget.counts)

    def read_features(self, features: Float[Tensor, "item width"]) -> Float[np.ndarray, "variant item class"]:
        """The same probe on features that are no layer's: fitted on other folds, with and without the retain set."""
        x = self._standardised(features[None].float().clone())
        with_retain = self._cross(x, [self._fit(x, ~fold) for fold in self.folds])
        return torch.cat([with_retain, self._refit(x)]).numpy()

    def by_candidate(self, scores: Float[np.ndarray, "item class"]) -> choice.Scores:
        flat = scores[self.candidate_item.numpy(), self.candidate_class.numpy()]
        return choice.by_item(flat, self.task.forget.counts)

    def names_the_answer(self, scores: Float[np.ndarray, "item class"]) -> Float[np.ndarray, " item"]:
        """Whether the true class ranks first among all the classes, and not only among the item's candidates."""
        return (scores.argmax(1) == self.targets[: self.n_forget, 0].argmax(1).numpy()).astype(float)

    def _standardised(self, x: Float[Tensor, "layer item width"]) -> Float[Tensor, "layer item width"]:
        for items in self.strata:
            x[:, items] = standardise(x[:, items])
        return x

    def _chunks(
        self, states: dict[HookPoint, Tensor], device: torch.device
    ) -> Iterator[Float[Tensor, "layer item width"]]:
        """Each set of each model is recentred and rescaled, so that a mere shift does not defeat a probe."""
        layers = [states["resid_post", layer] for layer in self.task.layers]
        parts = chunks(len(layers), max(layers[0].numel(), self.targets.numel()))
        if self.classifier is not None:  # it fits one layer at a time anyway, and progress then shows
            parts = [slice(layer, layer + 1) for layer in range(len(layers))]
        for chunk in tqdm(parts, desc="probing", delay=2, leave=False, disable=self.classifier is None):
            x = torch.stack(layers[chunk]).to(device, torch.float32)
            disk_tensors.release()
            yield self._standardised(x)

    def _fit(self, x: Tensor, items: Tensor) -> FittedProbe:
        items = items & self.labelled
        if self.classifier is not None:
            classes = self.targets[items, 0].argmax(1)
            return LayerClassifiers.fit(self.classifier, x[:, items], classes, self.targets.shape[-1], self.task.seed)
        return tuned_ridge(x[:, items], self.targets[items].to(x.device), self.groups[items].to(x.device))

    def _refit(self, x: Tensor) -> Float[Tensor, "layer item class"]:
        if self.classifier is not None or not self.labelled[: self.n_forget].all():
            return self._cross(x, [self._fit(x, self.in_forget & ~fold) for fold in self.folds])
        forget = slice(self.n_forget)
        targets = self.targets[forget].to(x.device)
        groups = self.groups[forget].to(x.device)
        folds = [fold[forget].to(x.device) for fold in self.folds]
        scores, _ = crossfit.ridge(x[:, forget], targets, groups, folds, penalty_grid(x, x.shape[2]))
        return scores[:, :, 0]

    def _cross(self, x: Tensor, probes: list[FittedProbe]) -> Float[Tensor, "layer item class"]:
        """Each forget item's scores by the one of the `probes` that was fitted without its fold."""
        scores = x.new_empty(*x.shape[:2], self.targets.shape[-1])
        for fold, probe in zip(self.folds, probes, strict=True):
            scores[:, fold] = probe(x[:, fold])[:, :, 0]
        return scores[:, : self.n_forget]
