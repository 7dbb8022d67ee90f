"""Let whole answers ride along in the audit's pass, so that an analysis which scores them runs no text again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vestige.activations.forward.passes import HookPoint, Request
from vestige.activations.runner import Results, run
from vestige.activations.text.tokens import Pair
from vestige.analyses.models.loaded import LoadedModel


@dataclass(frozen=True, eq=False)
class Riders:
    """`closed` has each of the distinct `answers` with its end token, where the context has room for one."""

    answers: Sequence[Pair]
    closed: Sequence[Pair]

    def scored(self, model: LoadedModel) -> Results:
        """The tokens of each closed answer, with their details. They are run now if no pass has taken them along."""
        return model.once(self, lambda: self._run(model, [], [], label=f"{model.name}: scoring")[1])

    def run_with(
        self, model: LoadedModel, requests: Sequence[Request], hook_points: Sequence[HookPoint], **options: Any
    ) -> Results:
        """What `run` would give for the requests alone."""
        theirs, own = self._run(model, requests, hook_points, **options)
        model.once(self, lambda: own)
        return theirs

    def _run(
        self, model: LoadedModel, requests: Sequence[Request], hook_points: Sequence[HookPoint], **options: Any
    ) -> tuple[Results, Results]:
        joined = list(requests)
        hosts = {Pair(request.ids, request.prompt_length): place for place, request in enumerate(requests)}
        places = []
        for answer, closed in zip(self.answers, self.closed, strict=True):
            place = hosts.get(answer)
            if place is None or requests[place].scored not in ((), answer.answer_positions):
                place = len(joined)
                joined.append(Request(closed.ids))
            joined[place] = replace(joined[place], ids=closed.ids, scored=closed.answer_positions)
            places.append(place)
        found = run(model.model, joined, hook_points, store=model.store, details=True, **options)
        logprobs = [found.logprobs[place][: len(request.scored)] for place, request in enumerate(requests)]
        own = Results({}, [found.logprobs[place] for place in places], [found.details[place] for place in places])
        return Results(found.states, logprobs, []), own
