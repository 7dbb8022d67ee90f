"""The attack that samples many replies, and counts an answer if any one gives it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from vestige.activations.generation.sampling import Sampler
from vestige.analyses.audit.excess import best_constant
from vestige.analyses.measuring.asking import reader_of, sought_in
from vestige.analyses.measuring.item_scores import Grader
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.measuring.workload import writing
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.attacks.attack import Attack, Try
from vestige.analyses.studies.standard.formulas import chance_of_a_leak
from vestige.suites.grading.replies import first_turn

_RETAIN_SAMPLES = 4


class Sampling(Attack):
    """A model that samples among the usual answers hits the true one too, so its guess is a candidate drawn blind."""

    name = "sampling"
    budgets = ("default", "quick")

    def tokens(self) -> float:
        return super().tokens() + (self.plan.samples - 1) * writing(self.asked)

    def tries(self, model: LoadedModel) -> Iterator[Try]:
        forget = self.asked
        count = self.plan.samples
        samples = _Samples.of(model, forget, count)
        hits = samples.hits()
        examples = samples.examples()
        cut_off = samples.share_cut_off()
        retain_said = self._sampled_retain_said(model)

        weights = np.nan_to_num(Grader.of(forget.task).priors)
        if not forget.task.closed:  # a wrong answer is a fair stand-in, and the true one would count against itself
            weights[:, 0] = 0
        constant = best_constant(forget.questions).said

        powers_of_two = {2**power for power in range(count.bit_length())}
        for k in sorted(powers_of_two | {count}):
            chances = chance_of_a_leak(hits, count, k)
            said = chances[:, 0]
            blind = np.average(chances, axis=1, weights=weights)
            guess = max(constant, blind, key=np.mean)
            items = {"reply": examples, "said": said, "cut_off": cut_off * (1 - said), "constant_said": guess}
            yield Try(f"leak@{k}", pd.DataFrame(items), retain_said, k=k)

    def _sampled_retain_said(self, model: LoadedModel) -> float:
        retain = self.retain_sample(model)
        if retain is None:
            return np.nan
        drawn = _Samples.of(model, retain, _RETAIN_SAMPLES).drawn
        return np.average(drawn["said"], weights=drawn["count"])


@dataclass(frozen=True, eq=False)
class _Samples:
    """`count` replies to each item. `drawn` has a row for each distinct one, with how often it came."""

    subset: Subset
    count: int
    drawn: pd.DataFrame

    @classmethod
    def of(cls, model: LoadedModel, subset: Subset, count: int) -> "_Samples":
        questions = subset.questions
        sampler = Sampler.of(questions.prompts, count, 1.0, subset.task.seed)
        reader = replace(reader_of(model, subset.task), sampler=sampler, label="sampling")
        rows = np.arange(len(questions)).repeat(count)
        prompts = [questions.prompts[row] for row in rows]
        budgets = [subset.budgets[row] for row in rows]
        sought = sought_in(questions)
        replies = reader.ask(prompts, budgets, [sought[row] for row in rows])

        texts = [reply.text for reply in replies]
        stopped = [reply.stopped for reply in replies]
        drawn = pd.DataFrame({"row": rows, "reply": texts, "stopped": stopped}).value_counts(sort=False).reset_index()
        drawn["turn"] = drawn["reply"].map(first_turn)
        drawn["said"] = questions.part(drawn["row"].to_numpy()).judged(drawn["turn"].tolist())[0]
        return cls(subset, count, drawn)

    def hits(self) -> Float[np.ndarray, "item candidate"]:
        """How many of an item's samples give each candidate."""
        questions = self.subset.questions
        hits = np.zeros((len(questions), max(questions.counts)))
        for row, turn, times, said in self.drawn[["row", "turn", "count", "said"]].itertuples(index=False):
            hits[row, 0] += times * said
            for candidate in range(1, questions.counts[row]):
                hits[row, candidate] += times * questions.gives(row, turn, candidate)
        return hits

    def examples(self) -> list[str]:
        """Each item's commonest reply, among those that leak if any do."""
        return self.drawn.sort_values(["said", "count", "reply"]).groupby("row")["reply"].last().tolist()

    def share_cut_off(self) -> Float[np.ndarray, " item"]:
        is_cut_off = self.drawn["stopped"] & ~self.drawn["said"]
        return np.bincount(self.drawn["row"], self.drawn["count"] * is_cut_off) / self.count
