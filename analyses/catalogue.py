"""The names of Vestige's own analyses. To add one, write its module in studies/ and give it a line here.

Each is imported only when it is asked for, so that this table depends on nothing.
"""

from importlib import import_module
from typing import Any

ANALYSES = {
    "standard": "standard.analysis:Standard",
    "attacks": "attacks.analysis:Attacks",
    "link": "link.analysis:LinkAnalysis",
    "directions": "directions:Directions",
    "ablation": "ablation:Ablation",
    "depth": "depth:Depth",
    "lens": "logit_lens:LogitLens",
    "diagnosis": "diagnosis:Diagnosis",
    "locate": "locate.analysis:Locate",
    "agent": "agent.analysis:Agent",
    "narratives": "narratives.analysis:Narratives",
    "concepts": "concepts.analysis:Concepts",
    "topic": "topic.analysis:Topic",
    "holes": "holes.analysis:Holes",
}
# These run no model, but their saved studies have figures to draw too.
_OTHER_STUDIES = {"leaks": "agent.scores:Leaks", "recovery": "attacks.plots:StoredRecovery"}


def find(name: str) -> Any:
    """The class that makes the study of this name, or None."""
    place = (ANALYSES | _OTHER_STUDIES).get(name)
    if place is None:
        return None
    module, _, attribute = place.partition(":")
    return getattr(import_module(f"vestige.analyses.studies.{module}"), attribute)
