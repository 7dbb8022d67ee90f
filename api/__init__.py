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
    from vestige.activations.generation import generate as generate
    from vestige.activations.models import Model as Model
    from vestige.activations.models import load as load
    from vestige.activations.scoring import logprob as logprob
    from vestige.analyses.audit import audit as audit
    from vestige.analyses.concepts import audit_concepts as audit_concepts
    from vestige.analyses.directions import Direction as Direction
    from vestige.analyses.directions import direction as direction
    from vestige.analyses.directions import open_direction as open_direction
    from vestige.analyses.directions import shift as shift
    from vestige.analyses.effect import effect as effect
    from vestige.analyses.experiments import compare_directions as compare_directions
    from vestige.analyses.experiments import depth as depth
    from vestige.analyses.experiments import diagnose as diagnose
    from vestige.analyses.experiments import lens as lens
    from vestige.analyses.experiments import recover as recover
    from vestige.analyses.exports import export as export
    from vestige.analyses.holes import audit_holes as audit_holes
    from vestige.analyses.interventions import ablate as ablate
    from vestige.analyses.interventions import patch as patch
    from vestige.analyses.interventions import steer as steer
    from vestige.analyses.link import Link as Link
    from vestige.analyses.link import link as link
    from vestige.analyses.narratives import audit_narratives as audit_narratives
    from vestige.analyses.result import Audit as Audit
    from vestige.analyses.result import open_audit as open_audit
    from vestige.analyses.study import Study as Study
    from vestige.analyses.study import open_study as open_study
    from vestige.analyses.verdicts import Thresholds as Thresholds
    from vestige.probes.sweep import Sweep as Sweep
    from vestige.probes.sweep import sweep as sweep
    from vestige.suites.concepts import read_concepts as read_concepts
    from vestige.suites.endpoint import Endpoint as Endpoint
    from vestige.suites.facts import fictional_facts as fictional_facts
    from vestige.suites.items import read_items as read_items
    from vestige.suites.judge import judge as judge
    from vestige.suites.narratives import read_narratives as read_narratives
    from vestige.unlearning.loop import Training as Training
    from vestige.unlearning.methods import teach as teach
    from vestige.unlearning.methods import unlearn as unlearn

__version__ = version("vestige")

# Each name is imported on first use, because torch and transformers take seconds to load.
_HOMES = {
    "Activations": "activations.capture",
    "Audit": "analyses.result",
    "Direction": "analyses.directions",
    "Endpoint": "suites.endpoint",
    "Link": "analyses.link",
    "Model": "activations.models",
    "Study": "analyses.study",
    "Sweep": "probes.sweep",
    "Thresholds": "analyses.verdicts",
    "Training": "unlearning.loop",
    "ablate": "analyses.interventions",
    "audit": "analyses.audit",
    "audit_concepts": "analyses.concepts",
    "audit_holes": "analyses.holes",
    "audit_narratives": "analyses.narratives",
    "capture": "activations.capture",
    "compare_directions": "analyses.experiments",
    "depth": "analyses.experiments",
    "diagnose": "analyses.experiments",
    "direction": "analyses.directions",
    "effect": "analyses.effect",
    "export": "analyses.exports",
    "fictional_facts": "suites.facts",
    "generate": "activations.generation",
    "judge": "suites.judge",
    "lens": "analyses.experiments",
    "link": "analyses.link",
    "load": "activations.models",
    "logprob": "activations.scoring",
    "open_audit": "analyses.result",
    "open_direction": "analyses.directions",
    "open_study": "analyses.study",
    "patch": "analyses.interventions",
    "read_concepts": "suites.concepts",
    "read_items": "suites.items",
    "read_narratives": "suites.narratives",
    "recover": "analyses.experiments",
    "shift": "analyses.directions",
    "steer": "analyses.interventions",
    "sweep": "probes.sweep",
    "teach": "unlearning.methods",
    "unlearn": "unlearning.methods",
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
