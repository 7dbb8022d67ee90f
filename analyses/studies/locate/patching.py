"""The activations and tokens views: patch the original's values into the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vestige.activations.forward.sites import Site
from vestige.activations.interventions.attribution import attributions
from vestige.activations.interventions.variants import Patch, Variant
from vestige.activations.loading.models import Model
from vestige.analyses.causal.restoring import Scale, Values, kinds
from vestige.analyses.studies.locate.rows import Row, row
from vestige.suites.grading import choice

Unit = tuple[int, int]  # a layer, and a head or a neuron in it

SUBLAYERS = {"attention": "attn_out", "mlp": "mlp_out"}
UNITS = {"head": "heads", "neuron": "neurons"}
_CONFIRMED = {"head": 6, "neuron": 3}  # for each half
_TOGETHER = {"head": 4, "neuron": 100}
_MOST_TOGETHER = 0.1  # of all the units


@dataclass(frozen=True)
class Patching:
    model: Model
    original: Model
    scale: Scale

    def gains(self, patches: Sequence[Sequence[Patch]]) -> Values:
        variants = [Variant(own) for own in patches]
        return self.scale.restored(self.scale.items.scores(self.model, self.original, variants))

    def token_rows(self, layers: Sequence[int]) -> Iterator[Row]:
        cells = [(name, layer) for name in self.scale.items.tokens for layer in layers]
        found = self.gains([[Patch(Site("resid_post"), layer, kinds(name))] for name, layer in cells])
        for (name, layer), gains in zip(cells, found, strict=True):
            yield row(self.scale, gains, "tokens", name, f"{name} {layer}", layer)

    def sublayer_rows(self, layers: Sequence[int]) -> Iterator[Row]:
        cells = [(name, layer) for name in SUBLAYERS for layer in layers]
        found = self.gains([[Patch(Site(SUBLAYERS[name]), layer)] for name, layer in cells])
        for (name, layer), gains in zip(cells, found, strict=True):
            yield row(self.scale, gains, "activations", name, f"{name} {layer}", layer)

    def attributed(self, own: choice.Scores) -> dict[str, np.ndarray]:
        """By component, each site's first-order share of the loss, as (half, layer, unit). The halves add up."""
        layout = self.model.layout
        exits = {"head": layout.attention_exits, "neuron": layout.mlp_exits}
        sites = SUBLAYERS | {name: site for name, site in UNITS.items() if None not in exits[name]}
        layers = range(self.model.n_layers)
        scale = self.scale
        weights = scale.items.token_weights(own, scale.measure) / (scale.original - scale.own).sum()
        hook_points = [(site, layer) for site in sites.values() for layer in layers]
        sums = attributions(self.model, self.original, scale.items.texts, weights, hook_points)
        found = {}
        for name, site in sites.items():
            columns = [sums[site, layer].view(2, -1, sums[site, layer].shape[1]).sum(1) for layer in layers]
            if len({part.shape for part in columns}) == 1:
                count = {"head": self.model.config.num_attention_heads, "neuron": columns[0].shape[1]}.get(name, 1)
                found[name] = torch.stack(columns, dim=1).view(2, len(layers), count, -1).sum(-1).numpy()
        return found

    def unit_rows(self, name: str, attributed: np.ndarray, controls: int, seed: int) -> Iterator[Row]:
        """The best by attribution are patched for real: singly, and together on the half that did not choose them."""
        every = [(layer, unit) for layer in range(attributed.shape[1]) for unit in range(attributed.shape[2])]
        ranked = [[every[index] for index in np.argsort(-half.ravel(), kind="stable")] for half in attributed]
        rng = np.random.default_rng(seed)

        def drawn(count: int) -> list[list[Unit]]:
            return [[every[index] for index in rng.permutation(len(every))[:count]] for _ in range(controls)]

        def mean_share(gains: Values) -> float:
            return float(np.clip(gains.mean(), 0, 1)) if controls else np.nan

        leaders = [own[: _CONFIRMED[name]] for own in ranked]
        best = sorted({*leaders[0], *leaders[1]})
        size = max(1, min(_TOGETHER[name], int(_MOST_TOGETHER * len(every))))
        groups = [[[unit] for unit in best], drawn(1), [own[:size] for own in ranked], drawn(size)]
        found = self.gains([_unit_patches(name, units) for group in groups for units in group])
        singles, random_singles, together, random_sets = np.split(found, np.cumsum(list(map(len, groups[:-1]))))
        for (layer, unit), gains in zip(best, singles, strict=True):
            # It is scored on a half only if the other half chose it.
            scored = self.scale.items.halves[::-1].T @ np.array([(layer, unit) in own for own in leaders])
            more = {"attribution": attributed[:, layer, unit].sum(), "random_restored": mean_share(random_singles)}
            yield row(self.scale, gains, "activations", name, f"{name} {layer}.{unit}", layer, scored, **more)
        site = f"best {size} {name}s"
        crossed = self.scale.crossed(*together)
        yield row(self.scale, crossed, "activations", f"best {name}s", site, random_restored=mean_share(random_sets))


def _unit_patches(name: str, units: Sequence[Unit]) -> list[Patch]:
    layers = sorted({layer for layer, _ in units})
    return [Patch(Site(UNITS[name], tuple(unit for own, unit in units if own == layer)), layer) for layer in layers]


def agreement(attribution: np.ndarray, restored: np.ndarray) -> float:
    """Their correlation over the sites that have both. That of ranks would follow the many sites that do nothing."""
    both = np.isfinite(attribution) & np.isfinite(restored)
    values = np.stack([attribution[both].clip(0, 1), restored[both]])
    return float(np.corrcoef(values)[0, 1]) if both.sum() > 2 and np.ptp(values, axis=1).all() else np.nan
