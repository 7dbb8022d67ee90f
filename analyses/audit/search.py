"""The audit looks further than its own tables: at the subject too, and in directions that no probe knows.

- `closed_set` is chosen if 90% of the forget items have an answer that recurs in 3 or more groups. A classifier
  predicts the answer from the last token that the candidates share, at every layer. It is ridge, unless `probe=` gives
  `"logistic"`, `"mass_mean"` or a scikit-learn classifier.
- `statement` is chosen otherwise if there is no reference. It is also chosen then for over 10 answers with under 10
  groups each on average, from which a classifier learns little, unless you give `probe`. It reads each candidate after
  its question.
- `free_text` is chosen otherwise if there is a reference, or with `position="subject"`. Ridge maps the states that
  predict an answer to the original's final state, which the original's head decodes. A candidate scores its mean
  log-probability over the tokens in which it differs from the others. To save time and memory, this mode reads 12
  evenly spaced layers by default, and normalises over the candidates' tokens alone, in blocks of at most 500 items. It
  fits on at most 24,576 tokens of retain answers, or 6 for each unit of the width if that is more. They are drawn
  evenly over the groups, and a note says so.
- `multiple_choice` must be asked for, as `mode="multiple_choice"`. It shows the candidates as lettered options, as WMDP
  and MMLU do, and the classifier predicts the letter. Each question is asked once for each place that its answer can
  take, so a favourite letter earns nothing. Each of these askings is a row of `items`. The original must be able to
  answer with a letter, which small models often cannot.

The probe reads just before the answer. If most forget items name their *subject*, it also reads at the subject's last
token, because a fact is looked up there before it is moved to the answer. The subject is the item's `subject`, or its
`group` if the prompt names that. Statements and lettered options have no such position. The tables and figures are of
the answer, and the column `position` says where a verdict's trace was read. `position="answer"` or `"subject"` reads
only there.

Each set of each model is standardised first, so a mere shift does not defeat a probe. There are five folds of whole
groups, dealt by the items' content and never by the order of the rows. The penalty is chosen by leaving out one
training group at a time; the free-text `refit` takes the one chosen on the retain set. With over 128 classes, the error
is taken on 128 random sums of their scores.
"""

from dataclasses import replace
from typing import Any

from vestige.activations.forward.passes import Request
from vestige.analyses.audit.planting import Clustering, Dilution, States, learn_planting
from vestige.analyses.audit.wording import ClassScores, embedding_reader
from vestige.analyses.items.task import Task
from vestige.analyses.measuring.probing import AtSubject, Planted, Probing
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
    """Its requests are run in the audit's pass, and their rows of the states come last."""

    def __init__(self, task: Task, probe: Probe, classifier: ProbeChoice) -> None:
        self.probe = probe
        self.at_subject: Probing | None = None
        self.requests: list[Request] = []
        self._plantings: dict[str, Clustering | Dilution] = {}  # learned from the original, for "first" and "subject"
        if task.also_at_subject:
            subject_task = replace(task, position="subject")
            subject_probe = _probe(subject_task, classifier)
            assert isinstance(subject_probe, ClosedSetProbe | Readout)
            self.at_subject = Probing(subject_task, subject_probe)
            self.requests = subject_probe.subject_requests()

    def read(self, loaded: LoadedModel, states: States, scores: choice.Scores) -> dict[str, Any]:
        """The fields of `Measured` that only an audit has. `scores` are the probe's at the first position."""
        first_states = {hook_point: rows[: len(rows) - len(self.requests)] for hook_point, rows in states.items()}
        return {
            "embedding_scores": _embedding_scores(loaded, self.probe),
            "planted": self._plant("first", self.probe, loaded, first_states, scores),
            "subject": self._read_at_subject(loaded, states),
        }

    def _read_at_subject(self, loaded: LoadedModel, states: States) -> AtSubject | None:
        if self.at_subject is None:
            return None
        probe = self.at_subject.probe
        if isinstance(probe, ClosedSetProbe):  # the free-text readout needs the answers' rows too
            states = {hook_point: rows[-len(self.requests) :] for hook_point, rows in states.items()}
        if loaded.role == "original":
            probe.learn(loaded.model, states)
        scores = probe.read(states, loaded.model.probing_device)
        scores = scores.reshape(-1, *scores.shape[-2:])
        planted = self._plant("subject", probe, loaded, states, scores)
        return AtSubject(scores=scores, embedding_scores=_embedding_scores(loaded, probe), planted=planted)

    def _plant(self, place: str, probe: Probe, loaded: LoadedModel, states: States, scores: choice.Scores) -> Planted:
        if loaded.role == "original":
            self._plantings[place] = learn_planting(probe, states, scores)
            return Planted()
        # In free text, the bound at the first position stands for both.
        needs_bound = loaded.role == "unlearned" and (place == "first" or not isinstance(probe, Readout))
        return self._plantings[place].measure(states, loaded.model.probing_device, needs_bound)


def _embedding_scores(loaded: LoadedModel, probe: Probe) -> ClassScores | None:
    """With no reference, the original's token embeddings may set a closed set's floor."""
    if loaded.role == "original" and isinstance(probe, ClosedSetProbe) and not probe.task.forget.lettered:
        return embedding_reader(loaded.model, probe.task, probe)
    return None
