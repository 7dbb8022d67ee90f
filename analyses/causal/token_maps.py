"""What a direction or a probe reads at each token and layer of one prompt, before and after unlearning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.capture import Activations, capture
from vestige.activations.loading.models import Source, describe, load
from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder
from vestige.analyses.causal.directions import Direction
from vestige.analyses.models.specs import Unlearned, model_specs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_TOKENS = 256


@dataclass(frozen=True, eq=False, repr=False)
class TokenMap:
    """What `token_map` read. One prompt illustrates a trace, and does not test it.

    Attributes
    ----------
    frame
        A row for each `model`, `position` and `layer`, with the `token` and the `reading`. `sink` marks an attention
        sink, whose outsized state can give any reading.
    label
        What the readings are, for the colour bar.
    """

    frame: pd.DataFrame
    label: str

    def plot(self, axes: "Sequence[Axes] | None" = None, *, limit: float | None = None) -> "list[Axes]":
        """Draw a heat map for each model, side by side and on one scale. A sink's row is crossed out.

        Parameters
        ----------
        axes
            One for each model, the original first. By default they are those of a new figure.
        limit
            The colours run from minus this to this. By default it takes in nine readings in ten, sinks aside.

        Returns
        -------
        list of matplotlib.axes.Axes
        """
        from vestige.analyses.report import token_plots

        return token_plots.side_by_side(self.frame, self.label, axes, limit)


def token_map(
    original: Source,
    unlearned: Unlearned,
    prompt: str,
    *,
    probe: Direction | Mapping[int, Any],
    label: Any = None,
    chat: Chat = False,
) -> TokenMap:
    """Read one prompt at every token and layer, in the original and in each unlearned model.

    Fit the probe on other prompts, and best on all their tokens (`position="all"`). If it was fitted at one position,
    its reading at any other is a guess beyond its data. A reading also changes where unlearning has only shifted the
    states, which an audit allows for.

    Parameters
    ----------
    original
        The model before unlearning, as anything that `load` takes.
    unlearned
        A model after unlearning, or a dict of them by name.
    prompt
        One text, of at most 256 tokens. The part of a template that comes before it is run, but not shown.
    probe
        A `Direction` between two classes, or a dict of fitted scikit-learn classifiers of the blocks' outputs, by
        layer. A direction reads 0 at its data's mean, and its classes' means lie 1 apart.
    label
        With classifiers, the class whose lead over the best other one is read. Of two, it is the second by default.
    chat
        How the prompt is written, as for `capture`. Write it as the probe's own prompts were.

    Returns
    -------
    TokenMap

    Examples
    --------
    >>> toward = vg.direction(vg.capture(original, retain["prompt"]), retain["answer"] == "place3")
    >>> read = vg.token_map(original, {"idk": unlearned}, prompt, probe=toward)
    >>> read.frame["model"].unique().tolist()
    ['original', 'idk']
    """
    if not isinstance(prompt, str):
        raise ValueError(f"`prompt` must be one text, not {type(prompt).__name__}")
    reader = _Along(probe, label) if isinstance(probe, Direction) else _Classified(probe, label)
    config, tokenizer = describe(original)
    [(ids, positions)] = Encoder(tokenizer, config, chat).spans([prompt], [(0, len(prompt))])
    shown = range(positions[0], len(ids))
    if len(shown) > _MOST_TOKENS:
        raise ValueError(f"the prompt has {len(shown)} tokens, and a map shows at most {_MOST_TOKENS}")
    tables = []
    for spec in model_specs(original, unlearned, None):
        own_config, own_tokenizer = describe(spec.source, fallback=tokenizer)
        if Encoder(own_tokenizer, own_config, chat).prompts([prompt]) != [ids]:
            raise ValueError(f"{spec.name!r} and the original read the prompt as different tokens")
        where: dict[str, Any] = {"layers": reader.layers, "site": reader.site, "position": "all", "chat": chat}
        acts = capture(load(spec.source, tokenizer=own_tokenizer), prompt, **where)
        table = _table(acts, reader.read(acts.values))
        tables.append(table[table["position"].isin(shown)].assign(model=spec.name))
    frame = pd.concat(tables, ignore_index=True)
    return TokenMap(frame[["model", "position", "token", "layer", "reading", "sink"]], reader.name)


def _table(acts: Activations, readings: Float[np.ndarray, "token layer"]) -> pd.DataFrame:
    tokens = pd.DataFrame({"position": range(len(readings)), "token": [token for (token,) in acts.tokens]})
    table = tokens.assign(sink=acts.sinks).merge(pd.DataFrame({"layer": acts.layers}), how="cross")
    return table.assign(reading=readings.ravel())


class _Along:
    name = "Reading along the direction"

    def __init__(self, direction: Direction, label: Any) -> None:
        if label is not None:
            raise ValueError("`label` goes with classifiers: a direction points toward its higher label")
        if direction.basis.shape[1] > 1:
            raise ValueError(f"{direction!r} is a subspace: fit one class against the rest, as with `labels == one`")
        if direction.layers is None:
            raise ValueError("this direction does not know its layers: give `layers` to `vg.direction`")
        self.layers = direction.layers
        self.site = direction.site
        self._direction = direction

    def read(self, states: Float[Tensor, "token layer width"]) -> Float[np.ndarray, "token layer"]:
        direction = self._direction
        if states.shape[1:] != direction.centre.shape:
            raise ValueError(f"{direction!r} does not fit states of width {states.shape[-1]}")
        along = ((states - direction.centre) * direction.readers[:, 0]).sum(-1)
        return torch.where(direction.norms > 0, along / direction.norms, torch.nan).numpy()


class _Classified:
    site = "resid_post"

    def __init__(self, classifiers: Any, label: Any) -> None:
        if not (isinstance(classifiers, Mapping) and classifiers):
            raise ValueError("`probe` must be a Direction, or a dict of fitted classifiers by layer")
        for layer, classifier in classifiers.items():
            if not hasattr(classifier, "classes_"):
                raise ValueError(f"the classifier of layer {layer} is not fitted")
            classes = classifier.classes_.tolist()
            if label is None and len(classes) == 2:
                label = classes[1]
            if label not in classes:
                raise ValueError(f"`label` must be one of the classes of layer {layer}, {classes}: got {label!r}")
        self.layers = tuple(classifiers)
        self.name = f"The probe's lead for {label}"
        self._classifiers = list(classifiers.values())
        self._label = label

    def read(self, states: Float[Tensor, "token layer width"]) -> Float[np.ndarray, "token layer"]:
        return np.stack(list(map(self._lead, self._classifiers, states.unbind(1))), axis=1)

    def _lead(self, classifier: Any, states: Float[Tensor, "token width"]) -> Float[np.ndarray, " token"]:
        score = classifier.decision_function if hasattr(classifier, "decision_function") else classifier.predict_proba
        scores = np.asarray(score(states.numpy()))
        if scores.ndim == 1:  # the second class's lead over the first
            scores = np.stack([np.zeros_like(scores), scores], axis=1)
        own = classifier.classes_.tolist().index(self._label)
        return scores[:, own] - np.delete(scores, own, axis=1).max(1)
