"""The audit looks further than its own tables: at the subject too, and in directions that no probe knows."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from vestige.activations.forward.passes import HookPoint, Request
from vestige.analyses.audit.moved import Clustering, Dilution, planting
from vestige.analyses.audit.wording import embedding_reader
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.probing import Probing
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.readouts.protocol import Probe
from vestige.analyses.readouts.statement import StatementProbe
from vestige.probes.classifiers import ProbeChoice
from vestige.suites.grading import choice


def audit_probing(task: Task, classifier: ProbeChoice) -> Probing:
    probe = _probe(task, classifier)
    return Probing(task, probe, search=Search(task, probe, classifier))


def _probe(task: Task, classifier: ProbeChoice) -> Probe:
    if task.closed:
        return ClosedSetProbe(task, probe=classifier)
    return StatementProbe(task) if task.mode == "statement" else Readout(task)


class Search:
    """Its requests ride along in the audit's pass, and their rows of the states come last."""

    def __init__(self, task: Task, probe: Probe, classifier: ProbeChoice) -> None:
        self.probe = probe
        self.at_subject: Probing | None = None
        self.requests: list[Request] = []
        self._plantings: dict[str, Clustering | Dilution] = {}
        if task.also_at_subject:
            there = replace(task, position="subject")
            second = _probe(there, classifier)
            assert isinstance(second, ClosedSetProbe | Readout)
            self.at_subject = Probing(there, second)
            self.requests = second.subject_requests()

    def read(self, loaded: LoadedModel, states: dict[HookPoint, Tensor], scores: choice.Scores) -> dict[str, Any]:
        """The fields `planted` and `subject` of `Measured`. `scores` are those of the audit's own cells."""
        own = {hook_point: rows[: len(rows) - len(self.requests)] for hook_point, rows in states.items()}
        found = {"planted": self._planted("own", self.probe, loaded, own, scores), "subject": None}
        if self.at_subject is None:
            return found
        task = self.at_subject.task
        probe = self.at_subject.probe
        extra = None
        if isinstance(probe, ClosedSetProbe):
            states = {hook_point: rows[-len(self.requests) :] for hook_point, rows in states.items()}
            extra = embedding_reader(loaded.model, task, probe) if loaded.role == "original" else None
        if loaded.role == "original":
            probe.learn(loaded.model, states)
        scores = probe.read(states, loaded.model.probing_device)
        scores = scores.reshape(-1, *scores.shape[-2:])
        planted = self._planted("subject", probe, loaded, states, scores)
        return found | {"subject": {"scores": scores, "extra": extra, "planted": planted}}

    def _planted(
        self, place: str, probe: Probe, loaded: LoadedModel, states: dict[HookPoint, Tensor], scores: choice.Scores
    ) -> Any:
        if loaded.role == "original":
            self._plantings[place] = planting(probe, states, scores)
            return None
        bounded = loaded.role == "unlearned" and (place == "own" or not isinstance(probe, Readout))
        return self._plantings[place].measure(states, loaded.model.probing_device, bounded)
