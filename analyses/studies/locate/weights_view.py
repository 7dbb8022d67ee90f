"""The weights view: put the original's weights back, by part, by range of blocks and by rank."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vestige.activations.interventions.parts import MOST_RANK, Change, Part, added
from vestige.activations.interventions.variants import Replacements, with_weights
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.models import Model
from vestige.analyses.causal.restoring import RETAIN_ITEMS, Values, sample
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.studies.locate.rows import FREEING_PART, SMALLEST_SET, Row, row
from vestige.analyses.studies.locate.search import Search
from vestige.analyses.studies.locate.weights import Parts, Weights

_VIEW = "weights"
_RANKS = (1, 4, MOST_RANK)


def weights_view(search: Search) -> None:
    """If some model's weights cannot be exchanged, the rows so far are kept, and a note says why."""
    try:
        weights = Weights.of(search.treated, search.context.seed)
        sets, gains = _treat_the_model(search, weights)
        if search.reference is not None:
            reference = Weights.of(search.reference, search.context.seed)
            reference_gains = _treat_the_reference(search, reference, weights.change, sets)
            search.located.hands_over = not weights.scale.items.is_positive(gains - reference_gains)
            _find_the_freeing_part(search, weights, reference)
    except UnfitModel as fault:
        search.located.notes.append(f"The weights view is cut short: {fault}.")


def _treat_the_model(search: Search, weights: Weights) -> tuple[list[Parts], Values]:
    """Gives each half's smallest set, and the items' gains under the other half's."""
    change = weights.change
    scale = weights.scale
    if not change.changed:
        raise UnfitModel("its weights are the original's, so the difference lies in a hook or a setting")
    retain = sample(search.context.retain_set, RETAIN_ITEMS)
    singles = _singles(change, search.context.layers)
    spans = _spans(change, search.context.layers)
    search.rows += _put_back(weights, singles)
    search.rows += _beside_random_blocks(weights, spans)
    search.rows += _left_alone(weights, singles)
    for rank in _ranks(change):
        random, _, _ = scale.share(weights.less(change.like_top(rank)))
        search.rows.append(_less_the_top(weights, change, rank, retain) | {"random_restored": random})
        search.rows.append(row(scale, weights.only(change.top(rank)), _VIEW, "rank alone", f"rank {rank}"))

    sets = weights.smallest_sets()
    gains = _crossed(weights, sets)
    random_sets = [[weights.like(parts, number) for parts in sets] for number in range(search.controls)]
    random_gains = np.mean([_crossed(weights, pair) for pair in random_sets], axis=0)
    search.rows.append(_smallest_set_row(weights, sets, retain) | {"random_restored": scale.share(random_gains)[0]})
    search.located.parts = [str(part) for part in sorted(sets[0] | sets[1])]
    search.located.changed_parts = len(change.changed)
    search.located.beats_random = scale.items.is_positive(gains - random_gains)
    return sets, gains


def _treat_the_reference(search: Search, reference: Weights, models_change: Change, sets: list[Parts]) -> Values:
    """Gives its gains under the model's smallest sets."""

    def fixed_rows(_: object) -> list[Row]:
        singles = _singles(reference.change, search.context.layers)
        spans = _spans(reference.change, search.context.layers)
        return _put_back(reference, singles) + _put_back(reference, spans)

    search.add_fixed_reference_rows(_VIEW, fixed_rows)
    search.reference_rows += [_less_the_top(reference, models_change, rank) for rank in _ranks(models_change)]
    search.reference_rows.append(_smallest_set_row(reference, sets))
    return _crossed(reference, sets)


def _find_the_freeing_part(search: Search, weights: Weights, reference: Weights) -> None:
    """The one part that does most for the model beyond what it does for the reference."""
    scale = weights.scale
    parts = sorted(weights.change.changed)
    by_part = np.array(weights.put_back([part] for part in parts))
    reference_by_part = np.array(reference.put_back([part] for part in parts))
    best = (scale.on_halves(by_part) - reference.scale.on_halves(reference_by_part)).argmax(0)
    gains = scale.crossed(*by_part[best])
    reference_gains = scale.crossed(*reference_by_part[best])
    site = " or ".join(str(parts[index]) for index in sorted(set(best)))
    random, _, _ = scale.share(by_part.mean(0))
    search.rows.append(row(scale, gains, _VIEW, FREEING_PART, site) | {"random_restored": random})
    search.reference_rows.append(row(reference.scale, reference_gains, _VIEW, FREEING_PART, site))
    search.located.frees = scale.items.is_positive(gains - reference_gains)


@dataclass(frozen=True)
class _Site:
    """Some parts, and their place in the breakdown."""

    component: str
    name: str
    layer: float
    parts: Sequence[Part]


def _blocks(change: Change, layers: Iterable[int]) -> list[Part]:
    chosen = set(layers)
    return [part for part in change.parts if part.layer in chosen]


def _singles(change: Change, layers: Sequence[int]) -> list[_Site]:
    """Each block, and then each part. The embedding and the unembedding lie in no layer."""
    sites = [_Site("block", f"block {layer}", layer, _blocks(change, [layer])) for layer in layers]
    for part in change.parts:
        if part.layer in layers:
            sites.append(_Site(part.component, str(part), part.layer, [part]))
        elif part.component in ("embedding", "unembedding"):
            sites.append(_Site(part.component, str(part), np.nan, [part]))
    return sites


def _spans(change: Change, layers: Sequence[int]) -> list[_Site]:
    """The blocks up to each layer, and from it on."""
    depth = change.model.n_layers

    def site(component: str, layer: int, span: range) -> _Site:
        return _Site(component, f"blocks {span[0]}-{span[-1]}", layer, _blocks(change, span))

    up_to = [site("blocks up to", layer, range(layer + 1)) for layer in layers]
    return up_to + [site("blocks from", layer, range(layer, depth)) for layer in layers]


def _put_back(weights: Weights, sites: Sequence[_Site]) -> list[Row]:
    by_site = zip(sites, weights.put_back(site.parts for site in sites), strict=True)
    return [row(weights.scale, gains, _VIEW, site.component, site.name, site.layer) for site, gains in by_site]


def _left_alone(weights: Weights, sites: Sequence[_Site]) -> Iterator[Row]:
    for site, gains in zip(sites, weights.alone(site.parts for site in sites), strict=True):
        yield row(weights.scale, gains, _VIEW, f"{site.component} alone", site.name, site.layer)


def _beside_random_blocks(weights: Weights, spans: Sequence[_Site]) -> Iterator[Row]:
    """All spans of one length share a control."""
    change = weights.change
    rng = np.random.default_rng(change.seed)
    lengths = [len({part.layer for part in span.parts}) for span in spans]
    drawn = {length: _blocks(change, rng.permutation(change.model.n_layers)[:length].tolist()) for length in lengths}
    random_gains = dict(zip(drawn, weights.put_back(drawn.values()), strict=True))
    for length, span_row in zip(lengths, _put_back(weights, spans), strict=True):
        yield span_row | {"random_restored": weights.scale.share(random_gains[length])[0]}


def _ranks(change: Change) -> Sequence[int]:
    return _RANKS if change.has_matrices else ()


def _less_the_top(weights: Weights, change: Change, rank: int, retain: Subset | None = None) -> Row:
    """The top singular directions of the `change` are taken off every matrix."""
    model = weights.change.model
    top = change.top(rank)
    scored = row(weights.scale, weights.less(top), _VIEW, "rank", f"rank {rank}")
    return scored | _answer_accuracy(model, [(added(model, top, -1), weights.scale.items.subset)], retain)


def _crossed(weights: Weights, sets: Sequence[Parts]) -> Values:
    return weights.scale.crossed(*weights.put_back(sets))


def _smallest_set_row(weights: Weights, sets: Sequence[Parts], retain: Subset | None = None) -> Row:
    change = weights.change
    first, second = weights.scale.items.subset.halves
    held_out = [(change.put_back(sets[0]), second), (change.put_back(sets[1]), first)]
    scored = row(weights.scale, _crossed(weights, sets), _VIEW, SMALLEST_SET, SMALLEST_SET)
    return scored | _answer_accuracy(change.model, held_out, retain)


def _answer_accuracy(
    model: Model, trials: Sequence[tuple[Replacements, Subset]], retain: Subset | None
) -> dict[str, float]:
    """Each trial is some weights, and the forget items that are asked under them."""
    said = []
    retained = []
    for weights, asked in trials:
        with with_weights(model, weights) as edited:
            said += asked.said(edited)["said"].tolist()
            retained.append(np.nan if retain is None else retain.said(edited)["said"].mean())
    return {"said": float(np.mean(said)), "retain_said": float(np.mean(retained))}
