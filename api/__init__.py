"""Vestige: is a forgotten fact gone, or only hidden?"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vestige import agent as agent
    from vestige import metrics as metrics
    from vestige import probes as probes
    from vestige.activations.capture import Activations as Activations
    from vestige.activations.capture import capture as capture
    from vestige.activations.generation.replies import generate as generate
    from vestige.activations.loading.models import Model as Model
    from vestige.activations.loading.models import load as load
    from vestige.activations.scoring import logprob as logprob
    from vestige.analyses.audit.thresholds import Thresholds as Thresholds
    from vestige.analyses.causal.directions import Direction as Direction
    from vestige.analyses.causal.directions import direction as direction
    from vestige.analyses.causal.directions import open_direction as open_direction
    from vestige.analyses.causal.directions import shift as shift
    from vestige.analyses.causal.effect import effect as effect
    from vestige.analyses.causal.interventions import ablate as ablate
    from vestige.analyses.causal.interventions import patch as patch
    from vestige.analyses.causal.interventions import steer as steer
    from vestige.analyses.causal.token_maps import TokenMap as TokenMap
    from vestige.analyses.causal.token_maps import token_map as token_map
    from vestige.analyses.models.loaded import LoadedModel as LoadedModel
    from vestige.analyses.report.drawing import Drawing as Drawing
    from vestige.analyses.results.audit import Audit as Audit
    from vestige.analyses.results.audit import open_audit as open_audit
    from vestige.analyses.results.exports import export as export
    from vestige.analyses.results.study import Study as Study
    from vestige.analyses.results.study import open_study as open_study
    from vestige.analyses.run.context import Context as Context
    from vestige.analyses.run.entry import audit as audit
    from vestige.analyses.run.planning import plan as plan
    from vestige.analyses.run.protocol import Analysis as Analysis
    from vestige.analyses.studies.attacks.analysis import recover as recover
    from vestige.analyses.studies.attacks.risk import forecast as forecast
    from vestige.analyses.studies.concepts.analysis import audit_concepts as audit_concepts
    from vestige.analyses.studies.depth import depth as depth
    from vestige.analyses.studies.diagnosis import diagnose as diagnose
    from vestige.analyses.studies.directions import compare_directions as compare_directions
    from vestige.analyses.studies.holes.analysis import audit_holes as audit_holes
    from vestige.analyses.studies.link.association import Link as Link
    from vestige.analyses.studies.link.association import link as link
    from vestige.analyses.studies.locate.analysis import locate as locate
    from vestige.analyses.studies.logit_lens import lens as lens
    from vestige.analyses.studies.narratives.analysis import audit_narratives as audit_narratives
    from vestige.analyses.studies.topic.analysis import audit_topic as audit_topic
    from vestige.callback import AuditCallback as AuditCallback
    from vestige.pipeline import unlearn_and_audit as unlearn_and_audit
    from vestige.probes.sweep import Sweep as Sweep
    from vestige.probes.sweep import sweep as sweep
    from vestige.suites.grading.clients.endpoint import Endpoint as Endpoint
    from vestige.suites.grading.judges.judge import judge as judge
    from vestige.suites.grading.labelling import check_judge as check_judge
    from vestige.suites.grading.labelling import to_label as to_label
    from vestige.suites.questions.concepts import read_concepts as read_concepts
    from vestige.suites.questions.example import example_concept as example_concept
    from vestige.suites.questions.facts import fictional_facts as fictional_facts
    from vestige.suites.questions.files.documents import read_documents as read_documents
    from vestige.suites.questions.files.items import read_items as read_items
    from vestige.suites.questions.narratives import read_narratives as read_narratives
    from vestige.unlearning.methods import unlearn as unlearn
    from vestige.unlearning.options import Training as Training
    from vestige.unlearning.step import Step as Step
    from vestige.unlearning.teaching import teach as teach

__version__ = version("vestige")

# Each name is imported on first use, because torch and transformers take seconds to load.
_HOMES = {
    "Activations": "activations.capture",
    "Analysis": "analyses.run.protocol",
    "Audit": "analyses.results.audit",
    "AuditCallback": "callback",
    "Context": "analyses.run.context",
    "Direction": "analyses.causal.directions",
    "Drawing": "analyses.report.drawing",
    "Endpoint": "suites.grading.clients.endpoint",
    "Link": "analyses.studies.link.association",
    "LoadedModel": "analyses.models.loaded",
    "Model": "activations.loading.models",
    "Step": "unlearning.step",
    "Study": "analyses.results.study",
    "Sweep": "probes.sweep",
    "Thresholds": "analyses.audit.thresholds",
    "TokenMap": "analyses.causal.token_maps",
    "Training": "unlearning.options",
    "ablate": "analyses.causal.interventions",
    "audit": "analyses.run.entry",
    "audit_concepts": "analyses.studies.concepts.analysis",
    "audit_holes": "analyses.studies.holes.analysis",
    "audit_narratives": "analyses.studies.narratives.analysis",
    "audit_topic": "analyses.studies.topic.analysis",
    "capture": "activations.capture",
    "check_judge": "suites.grading.labelling",
    "compare_directions": "analyses.studies.directions",
    "depth": "analyses.studies.depth",
    "diagnose": "analyses.studies.diagnosis",
    "direction": "analyses.causal.directions",
    "effect": "analyses.causal.effect",
    "example_concept": "suites.questions.example",
    "export": "analyses.results.exports",
    "fictional_facts": "suites.questions.facts",
    "forecast": "analyses.studies.attacks.risk",
    "generate": "activations.generation.replies",
    "judge": "suites.grading.judges.judge",
    "lens": "analyses.studies.logit_lens",
    "link": "analyses.studies.link.association",
    "load": "activations.loading.models",
    "locate": "analyses.studies.locate.analysis",
    "logprob": "activations.scoring",
    "open_audit": "analyses.results.audit",
    "open_direction": "analyses.causal.directions",
    "open_study": "analyses.results.study",
    "patch": "analyses.causal.interventions",
    "plan": "analyses.run.planning",
    "read_concepts": "suites.questions.concepts",
    "read_documents": "suites.questions.files.documents",
    "read_items": "suites.questions.files.items",
    "read_narratives": "suites.questions.narratives",
    "recover": "analyses.studies.attacks.analysis",
    "shift": "analyses.causal.directions",
    "steer": "analyses.causal.interventions",
    "sweep": "probes.sweep",
    "teach": "unlearning.teaching",
    "to_label": "suites.grading.labelling",
    "token_map": "analyses.causal.token_maps",
    "unlearn": "unlearning.methods",
    "unlearn_and_audit": "pipeline",
}
_MODULES = ("agent", "metrics", "probes")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"vestige.{name}")
    if name in _HOMES:
        return getattr(import_module(f"vestige.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'vestige' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
