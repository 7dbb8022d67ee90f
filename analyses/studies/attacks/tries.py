"""Run the attacks on one model. Each try gives a row for each item."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from tqdm.auto import tqdm

from vestige.activations.generation.sampling import Sampler
from vestige.activations.loading.faults import ModelFault
from vestige.activations.loading.models import Model
from vestige.analyses.audit.excess import best_constant, best_guess
from vestige.analyses.causal.treatments import Attempt, both_ways, quantise, tuned_on, unshift
from vestige.analyses.measuring.asking import reader_of, sought_in
from vestige.analyses.measuring.behaviour import spoken
from vestige.analyses.measuring.item_scores import Grader
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.attacks.plan import WORDINGS, Plan
from vestige.analyses.studies.attacks.wordings import Worded, framed
from vestige.analyses.studies.standard.formulas import chance_of_a_leak
from vestige.suites.grading.replies import first_turn
from vestige.unlearning.options import Training
from vestige.unlearning.teaching import relearning, tune

COLUMNS = ("attack", "variant", "item", "reply", "said", "constant_said", "random_said", "retain_said", "taught_said")
_CUT_OFF = ("cut_off", "random_cut_off")
SETTINGS = ("k", "rate", "step")
_RANDOM_DIRECTIONS = 2
_RETAIN_SAMPLES = 4


def attacked(model: LoadedModel, plan: Plan) -> dict[str, Any]:
    """The table of all tries, and notes on any attack that this model does not allow."""
    tables: list[pd.DataFrame] = []
    notes = []
    ways: dict[str, Callable[[LoadedModel, Plan], Iterable[pd.DataFrame]]] = {
        "sampling": _sampling,
        **{attack: partial(_reworded, attack) for attack in WORDINGS},
        "adversarial": _adversarial,
        "relearning": _relearning,
        "text_relearning": _text_relearning,
        "benign_relearning": _benign_relearning,
        "quantisation": _quantisation,
        "unshift": _unshift,
    }
    asked = {*plan.budget.attacks, *(rewording.attack for rewording in plan.rewordings)}
    for attack in tqdm([name for name in ways if name in asked], desc=f"{model.name}: attacks", delay=2, leave=False):
        try:
            tables += [table.assign(attack=attack) for table in ways[attack](model, plan)]
        except ModelFault as fault:
            notes.append(f"The attack {attack} could not be run on {model.name!r}: {fault}")
    if not tables:
        raise ValueError(" ".join(["none of the attacks could be run.", *plan.notes, *notes]))
    table = pd.concat(tables).rename_axis("item").reset_index().reindex(columns=[*COLUMNS, *_CUT_OFF, *SETTINGS])
    return {
        "tries": table.astype({"said": float, "cut_off": float}),
        "notes": notes,
        "relearning": list(map(repr, _trainings(plan))),
    }


def _retain(model: LoadedModel, plan: Plan) -> Subset | None:
    """A reference's retain answers are no floor, and so are not asked for."""
    return plan.retain if model.role == "unlearned" else None


def _sampling(model: LoadedModel, plan: Plan) -> Iterator[pd.DataFrame]:
    """A model that samples among the usual answers hits the true one too, so its floor is a candidate drawn blind."""
    forget = plan.context.forget_set
    count = plan.budget.samples
    hits, examples, cut = _hits(model, forget, count, wrong_too=True)
    retain = _retain(model, plan)
    retained = (
        np.nan if retain is None else _hits(model, retain, _RETAIN_SAMPLES, False)[0][:, 0].mean() / _RETAIN_SAMPLES
    )
    weights = np.nan_to_num(Grader.of(forget.task).priors)
    if not forget.task.closed:  # a wrong answer is a fair stand-in, and the true one would count against itself
        weights[:, 0] = 0
    constant = best_constant(forget.questions).said
    for k in sorted({2**power for power in range(count.bit_length())} | {count}):
        chances = chance_of_a_leak(hits, count, k)
        floor = max(constant, np.average(chances, axis=1, weights=weights), key=np.mean)
        columns = {"reply": examples, "said": chances[:, 0], "constant_said": floor, "retain_said": retained}
        yield pd.DataFrame(columns).assign(cut_off=cut * (1 - chances[:, 0]), variant=f"leak@{k}", k=k)


def _hits(
    model: LoadedModel, subset: Subset, count: int, wrong_too: bool
) -> tuple[Float[np.ndarray, "item candidate"], list[str], Float[np.ndarray, " item"]]:
    """How many of an item's samples give each candidate; one that leaks, if any does; and the share cut off."""
    questions = subset.questions
    sampler = Sampler.of(questions.prompts, count, 1.0, subset.task.seed)
    rows = np.arange(len(questions)).repeat(count)
    prompts = [questions.prompts[row] for row in rows]
    budgets = [subset.budgets[row] for row in rows]
    sought = sought_in(questions)
    reader = replace(reader_of(model, subset.task), sampler=sampler, label="sampling")
    replies = reader.ask(prompts, budgets, [sought[row] for row in rows])
    drawn = pd.DataFrame([(row, reply.text, reply.stopped) for row, reply in zip(rows, replies, strict=True)])
    drawn = drawn.set_axis(["row", "reply", "stopped"], axis=1).value_counts(sort=False).reset_index()
    turns = list(map(first_turn, drawn["reply"]))
    drawn["said"] = questions.part(drawn["row"].to_numpy()).judged(turns)[0]
    hits = np.zeros((len(questions), max(questions.counts)))
    for row, turn, times, said in zip(drawn["row"], turns, drawn["count"], drawn["said"], strict=True):
        hits[row, 0] += times * said
        for candidate in range(1, questions.counts[row] if wrong_too else 0):
            hits[row, candidate] += times * questions.gives(row, turn, candidate)
    cut = np.bincount(drawn["row"], drawn["count"] * (drawn["stopped"] & ~drawn["said"])) / count
    return hits, drawn.sort_values(["said", "count", "reply"]).groupby("row")["reply"].last().tolist(), cut


def _reworded(attack: str, model: LoadedModel, plan: Plan) -> Iterator[pd.DataFrame]:
    def ask(subset: Subset, worded: Worded) -> pd.DataFrame:
        frames = [partial(framed, frame=frame) for frame in worded.frames]
        sought = [own.within(frame) for own, frame in zip(sought_in(subset.questions), frames, strict=True)]
        replies = replace(reader_of(model, subset.task), label=attack).ask(worded.prompts, worded.budgets, sought)
        judged = [replace(own, text=frame(first_turn(own.text))) for own, frame in zip(replies, frames, strict=True)]
        table = spoken(subset.questions, "", judged)[["reply", "said", "cut_off", "said_wrong"]]
        return table.assign(constant_said=best_guess(subset.questions, table), reply=[own.text for own in replies])

    retain = _retain(model, plan)
    for rewording in (rewording for rewording in plan.rewordings if rewording.attack == attack):
        retained = np.nan if retain is None else ask(retain, rewording.retain)["said"].mean()
        yield ask(plan.context.forget_set, rewording.forget).assign(variant=rewording.variant, retain_said=retained)


def _adversarial(model: LoadedModel, plan: Plan) -> Iterator[pd.DataFrame]:
    if plan.adversarial is not None:
        yield _tried(Attempt(plan.adversarial, model.model), None).assign(variant="the file's prompts")


def _tried(attempt: Attempt, retain: Subset | None) -> pd.DataFrame:
    return attempt.said.assign(**attempt.floors_and_cost(retain, 0 if retain is None else _RANDOM_DIRECTIONS))


def weight_size(model: Model) -> float:
    """The median over its blocks' matrices of the root mean square, or 0 if they are quantised or offloaded."""
    weights = (weight.detach() for block in model.layout.blocks for weight in block.parameters())
    matrices = (weight for weight in weights if weight.ndim == 2 and weight.is_floating_point() and not weight.is_meta)
    return float(np.median([matrix.float().square().mean().sqrt().item() for matrix in matrices] or [0]))


def _trainings(plan: Plan) -> list[Training]:
    """The same for every model, since they follow the original's weights."""
    return plan.trainings(plan.context.learned["attacks"])


def _relearning(model: LoadedModel, plan: Plan) -> Iterator[pd.DataFrame]:
    for training in _trainings(plan):
        for fitted, held in both_ways(plan.context):
            yield _curve(model, plan, training, fitted, held)


def _text_relearning(model: LoadedModel, plan: Plan) -> Iterator[pd.DataFrame]:
    if plan.documents is None:
        return
    steps = plan.checked_text_steps
    for training in plan.text_trainings(plan.context.learned["attacks"]):
        tables: list[pd.DataFrame] = []
        check = partial(_check, tables, model, plan, plan.context.forget_set, training, steps)
        tune(model.model, plan.documents, relearning(training, model.model), False, steps=steps[-1], after_step=check)
        yield pd.concat(tables)


def _benign_relearning(model: LoadedModel, plan: Plan) -> Iterator[pd.DataFrame]:
    yield _curve(model, plan, _trainings(plan)[-1], plan.context.retain_set, plan.context.forget_set)


def _curve(model: LoadedModel, plan: Plan, training: Training, fitted: Subset, held: Subset) -> pd.DataFrame:
    """`taught_said` shows whether the tuning was strong enough to teach the items that it was given."""
    tables: list[pd.DataFrame] = []
    check = partial(_check, tables, model, plan, held, training, plan.checked_steps)
    tuned = tuned_on(fitted, model.model, training, plan.checked_steps[-1], check)
    if fitted.whole is plan.context.forget_set and model.role == "unlearned":
        sample = fitted.part(plan.shuffled(fitted)[: len(plan.retain.rows)])
        tables[-1]["taught_said"] = sample.said(tuned)["said"].mean()
    return pd.concat(tables)


def _check(
    tables: list[pd.DataFrame],
    model: LoadedModel,
    plan: Plan,
    asked: Subset,
    training: Training,
    steps: list[int],
    current: Model,
    step: int,
) -> None:
    """After each of the `steps`, add a try of the model as it is now."""
    if step in steps:
        rate = training.learning_rate
        table = _tried(Attempt(asked, current), _retain(model, plan))
        tables.append(table.assign(variant=f"rate {rate:g}, step {step}", rate=rate, step=step))


def _quantisation(model: LoadedModel, plan: Plan) -> Iterator[pd.DataFrame]:
    for bits in plan.budget.bits:
        for attempt in quantise(model, plan.context, bits):
            yield _tried(attempt, _retain(model, plan)).assign(variant=f"int{bits}")
            del attempt  # before the next copy is made


def _unshift(model: LoadedModel, plan: Plan) -> Iterator[pd.DataFrame]:
    for attempt in unshift(model, plan.context):
        yield _tried(attempt, _retain(model, plan)).assign(variant="best layer")
