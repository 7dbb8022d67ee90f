"""Agents: leaks through reasoning and tools, and unlearning that holds with tools. See docs/suites/agents.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vestige.analyses.studies.agent.scores import score as score
    from vestige.analyses.studies.agent.whole import audit as audit
    from vestige.suites.agent.channels import leaks as leaks
    from vestige.suites.agent.demonstrations import demonstrations as demonstrations
    from vestige.suites.agent.people import questions as questions
    from vestige.suites.agent.people import read_people as read_people
    from vestige.suites.agent.running import run as run
    from vestige.unlearning.agent import unlearn as unlearn
    from vestige.unlearning.agent import warm_up as warm_up

# Each name is imported on first use, so that scoring transcripts does not wait for transformers.
_HOMES = {
    "audit": "analyses.studies.agent.whole",
    "demonstrations": "suites.agent.demonstrations",
    "leaks": "suites.agent.channels",
    "questions": "suites.agent.people",
    "read_people": "suites.agent.people",
    "run": "suites.agent.running",
    "score": "analyses.studies.agent.scores",
    "unlearn": "unlearning.agent",
    "warm_up": "unlearning.agent",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"vestige.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'vestige.agent' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
