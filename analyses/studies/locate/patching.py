"""The activations and tokens views: patch the original's values into the model."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float

from vestige.activations.forward.passes import check_site
from vestige.activations.forward.sites import Site
from vestige.activations.interventions.attribution import attributions
from vestige.activations.interventions.variants import Patch, Variant
from vestige.analyses.causal.restoring import Values, kinds
from vestige.analyses.studies.locate.rows import Row, row
from vestige.analyses.studies.locate.search import Search, Treated
from vestige.suites.grading import choice

Unit = tuple[int, int]  # a layer, and a head or a neuron in it
Attributed = Float[np.ndarray, "half layer unit"]  # first-order shares of the loss; the halves add up

_SUBLAYERS = {"attention": "attn_out", "mlp": "mlp_out"}
_UNITS = {"head": "heads", "neuron": "neurons"}
_CONFIRMED = {"head": 6, "neuron": 3}  # for each half
_TOGETHER = {"head": 4, "neuron": 100}
_MOST_TOGETHER = 0.1  # of all the units


def tokens_view(search: Search) -> None:
    rows_of = partial(_token_rows, layers=search.context.layers)
    search.rows += rows_of(search.treated)
    search.add_fixed_reference_rows("tokens", rows_of)


def activations_view(search: Search, untreated: choice.Scores) -> None:
    treated = search.treated
    seed = search.context.seed
    try:
        for site in _SUBLAYERS.values():
            check_site(treated.model, site, range(treated.model.n_layers))
    except ValueError as error:
        search.located.notes.append(f"The activations view is left out: {error}.")
        return
    attributed = _attributed(treated, untreated)
    search.located.ranked_sites = sum(shares[0].size for shares in attributed.values())
    rows_of = partial(_sublayer_rows, layers=search.context.layers)
    for sublayer in rows_of(treated):
        attribution = attributed[sublayer["component"]][:, sublayer["layer"]].sum()
        search.rows.append(sublayer | {"attribution": attribution})
    search.add_fixed_reference_rows("activations", rows_of)
    for name in _UNITS:
        if name in attributed:
            search.rows += _unit_rows(treated, name, attributed[name], search.controls, seed)
            if search.reference is not None:
                search.reference_rows += _unit_rows(search.reference, name, attributed[name], 0, seed)


def _gains(treated: Treated, patch_sets: Sequence[Sequence[Patch]]) -> Values:
    variants = [Variant(patches) for patches in patch_sets]
    return treated.scale.restored(treated.scale.items.scores(treated.model, treated.original, variants))


def _token_rows(treated: Treated, layers: Sequence[int]) -> Iterator[Row]:
    cells = [(name, layer) for name in treated.scale.items.tokens for layer in layers]
    by_cell = _gains(treated, [[Patch(Site("resid_post"), layer, kinds(name))] for name, layer in cells])
    for (name, layer), gains in zip(cells, by_cell, strict=True):
        yield row(treated.scale, gains, "tokens", name, f"{name} {layer}", layer)


def _sublayer_rows(treated: Treated, layers: Sequence[int]) -> Iterator[Row]:
    cells = [(name, layer) for name in _SUBLAYERS for layer in layers]
    by_cell = _gains(treated, [[Patch(Site(_SUBLAYERS[name]), layer)] for name, layer in cells])
    for (name, layer), gains in zip(cells, by_cell, strict=True):
        yield row(treated.scale, gains, "activations", name, f"{name} {layer}", layer)


def _attributed(treated: Treated, untreated: choice.Scores) -> dict[str, Attributed]:
    """By component. One that some layer lacks, or whose width differs between layers, is left out."""
    model = treated.model
    scale = treated.scale
    exits = {"head": model.layout.attention_exits, "neuron": model.layout.mlp_exits}
    sites = _SUBLAYERS | {name: site for name, site in _UNITS.items() if None not in exits[name]}
    layers = range(model.n_layers)
    weights = scale.items.token_weights(untreated, scale.measure) / (scale.original - scale.untreated).sum()
    hook_points = [(site, layer) for site in sites.values() for layer in layers]
    by_kind = attributions(model, treated.original, scale.items.texts, weights, hook_points)
    attributed = {}
    for name, site in sites.items():
        by_half = [by_kind[site, layer].unflatten(0, (2, -1)).sum(1) for layer in layers]
        if len({shares.shape for shares in by_half}) == 1:
            by_column = torch.stack(by_half, dim=1)
            n_units = {"head": model.config.num_attention_heads, "neuron": by_column.shape[-1]}.get(name, 1)
            attributed[name] = by_column.unflatten(-1, (n_units, -1)).sum(-1).numpy()
    return attributed


def _unit_rows(treated: Treated, name: str, attributed: Attributed, controls: int, seed: int) -> Iterator[Row]:
    """The best by attribution are patched for real: singly, and together on the half that did not choose them."""
    scale = treated.scale
    _, n_layers, n_units = attributed.shape
    every = [(layer, unit) for layer in range(n_layers) for unit in range(n_units)]
    rankings = [[every[index] for index in np.argsort(-half.ravel(), kind="stable")] for half in attributed]
    rng = np.random.default_rng(seed)

    def drawn(count: int) -> list[list[Unit]]:
        return [[every[index] for index in rng.permutation(len(every))[:count]] for _ in range(controls)]

    def mean_share(gains: Values) -> float:
        return float(np.clip(gains.mean(), 0, 1)) if controls else np.nan

    leaders = [ranking[: _CONFIRMED[name]] for ranking in rankings]
    best = sorted({*leaders[0], *leaders[1]})
    size = max(1, min(_TOGETHER[name], int(_MOST_TOGETHER * len(every))))
    groups = [[[unit] for unit in best], drawn(1), [ranking[:size] for ranking in rankings], drawn(size)]
    all_gains = _gains(treated, [_unit_patches(name, units) for group in groups for units in group])
    ends = np.cumsum([len(group) for group in groups[:-1]])
    singles, random_singles, together, random_sets = np.split(all_gains, ends)

    for (layer, unit), gains in zip(best, singles, strict=True):
        chosen_by = np.array([(layer, unit) in chosen for chosen in leaders])
        scored = scale.items.halves[::-1].T @ chosen_by  # a half counts only if the other half chose the unit
        single = row(scale, gains, "activations", name, f"{name} {layer}.{unit}", layer, scored)
        yield single | {"attribution": attributed[:, layer, unit].sum(), "random_restored": mean_share(random_singles)}
    best_set = row(scale, scale.crossed(*together), "activations", f"best {name}s", f"best {size} {name}s")
    yield best_set | {"random_restored": mean_share(random_sets)}


def _unit_patches(name: str, units: Sequence[Unit]) -> list[Patch]:
    by_layer: dict[int, list[int]] = {}
    for layer, unit in units:
        by_layer.setdefault(layer, []).append(unit)
    return [Patch(Site(_UNITS[name], tuple(by_layer[layer])), layer) for layer in sorted(by_layer)]
