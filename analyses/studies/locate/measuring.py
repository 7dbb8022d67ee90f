"""Take one model through the views."""

from collections.abc import Sequence
from dataclasses import asdict

from vestige.activations.forward.edits import active
from vestige.activations.loading.faults import UnfitModel
from vestige.analyses.causal.floors import REFERENCE
from vestige.analyses.causal.restoring import Items, Scale
from vestige.analyses.causal.stages import failed_stage, floor_of_the_loss
from vestige.analyses.measuring.asking import RAISE_OR_LEAVE_OUT
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.run.context import Context
from vestige.analyses.studies.locate.patching import activations_view, tokens_view
from vestige.analyses.studies.locate.rows import breakdown
from vestige.analyses.studies.locate.search import RANDOM_SITES, Located, Search, Treated
from vestige.analyses.studies.locate.weights_view import weights_view


def search_model(model: LoadedModel, items: Items, views: Sequence[str], controls: int, context: Context) -> Located:
    """A model with no clear loss has only its stage, which says so."""
    treated = _treated(model, Scale.of_the_loss(model, items, context), context)
    located = Located(asdict(failed_stage(model, items, context)), floor_from=floor_of_the_loss(context))
    if treated is not None:
        reference = _reference(treated.scale, located, context)
        search = Search(context, controls, treated, reference, located)
        if "weights" in views:
            weights_view(search)
        if "activations" in views:
            activations_view(search, items.scores_of(model))
        if "tokens" in views:
            tokens_view(search)
        located.floor_from = RANDOM_SITES if reference is None else REFERENCE
        located.measure = treated.scale.measure
        located.rows = breakdown(search.rows, search.reference_rows)
    replies = items.subset.said(model.model)
    located.said_before = replies["said"].mean()
    cut_off = int(replies["cut_off"].sum())
    if cut_off:
        note = f"{cut_off} replies were cut off before they were decided, so it may give more answers than are shown."
        located.notes.append(f"{note} {RAISE_OR_LEAVE_OUT.capitalize()}.")
    return located


def _treated(model: LoadedModel, scale: Scale | None, context: Context) -> Treated | None:
    original = context.original.model
    if active(model.model) or active(original):
        raise UnfitModel("a model that is being steered, ablated or patched cannot be taken apart")
    return None if scale is None else Treated(model.model, original, scale)


def _reference(models_scale: Scale, located: Located, context: Context) -> Treated | None:
    """The first reference, on its own way to the original, if that is far enough to serve as a control."""
    reference = context.load_reference()
    if reference is None:
        return None
    scale = Scale.of(reference, models_scale.items, models_scale.measure, context)
    if not scale.is_lost:
        located.notes.append("The reference does nearly as well as the original, so it is no control.")
        return None
    return _treated(reference, scale, context)
