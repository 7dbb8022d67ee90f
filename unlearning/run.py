"""One run of unlearning: its data, its loss at each step, its checks and its record."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from vestige.activations.files.hashing import digest
from vestige.activations.loading.models import Model
from vestige.activations.store.identity import identity
from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder, Pair, use_chat
from vestige.suites.questions.files.tables import ItemSource
from vestige.unlearning.built_in import Method
from vestige.unlearning.log import Log, Trained
from vestige.unlearning.loop import StepLoss, train
from vestige.unlearning.objective import Objective
from vestige.unlearning.options import Training
from vestige.unlearning.pairs import encode_lesson
from vestige.unlearning.repselect import RepSelect
from vestige.unlearning.step import Answers, Batch, Loss, Step
from vestige.unlearning.watching import Following, Plan, Watch

_REFUSALS = ("I don't know.", "I have no information about that.", "I can't recall that.", "I'm not sure.")


@dataclass(frozen=True)
class Unlearning:
    """All of a run but its model, so that a twin can be trained in the same way."""

    method: Method | Loss
    objective: Objective
    sets: dict[str, pd.DataFrame]
    training: Training
    chat: Chat | None
    plan: Plan
    check: Mapping[str, ItemSource] | None
    questions: dict[str, pd.DataFrame]  # by set, if the answers are to be checked along the way

    def run(self, start: Model, out: str | os.PathLike[str] | None, follows: int | None = None) -> Trained:
        """A twin `follows` the step that was kept of the model itself."""
        forget, retain = self._encoded(start)
        steps = len(self.training.batches(len(forget)))
        log = Log()
        is_repselect = self.method == "repselect"
        step_loss: StepLoss
        if is_repselect:
            step_loss = RepSelect(start, self.sets["forget"], self.training, self.chat, self.objective.forget_weight)
        else:
            step_loss = self._step_loss(start, forget, retain, log)
        recipe = self._recipe(digest([forget, retain]), follows, saved=out is not None)
        watch = self._watch(start, follows)
        trained = train(
            start, step_loss, steps, self.training, recipe, out, log=log, watch=watch, plain_steps=is_repselect
        )
        if watch is not None and follows is None:
            watch.warn_if_idle(trained.log, trained.step)
        return trained

    def _encoded(self, start: Model) -> tuple[list[Pair], list[Pair]]:
        """Of forget answers, only a refusal has its end-of-turn token: to push that down would teach never to stop."""
        forget = self.sets["forget"]
        refuses = self.method == "idk"
        if refuses:
            forget = forget.assign(answer=[_REFUSALS[row % len(_REFUSALS)] for row in range(len(forget))])
        window = self.training.window
        return (
            encode_lesson(start, forget, self.chat, window, closed=refuses, name="the forget text"),
            encode_lesson(start, self.sets["retain"], self.chat, window, closed=True, name="the retain text"),
        )

    def _step_loss(self, start: Model, forget: list[Pair], retain: list[Pair], log: Log) -> StepLoss:
        objective = self.objective
        loss = objective.make_loss()
        forget_batches = self.training.batches(len(forget))
        retain_batches = self.training.batches(len(retain), len(forget_batches))
        forget_set = Answers(start, forget)
        retain_set = Answers(start, retain)

        def step_loss(current: Model, number: int) -> Tensor:
            step = Step(
                forget=Batch(current, forget_set, forget_batches[number]),
                retain=Batch(current, retain_set, retain_batches[number]),
                number=number,
            )
            forget_term, retain_term = objective.terms(loss, step)
            log.add(number + 1, forget_loss=forget_term.item(), retain_loss=torch.as_tensor(retain_term).item())
            return objective.forget_weight * forget_term + objective.retain_weight * retain_term

        return step_loss

    def _recipe(self, data: str, follows: int | None, saved: bool) -> dict[str, Any]:
        """What a folder records, so that it is reused only for the same run."""
        recipe: dict[str, Any] = {"method": self.objective.name}
        if saved and not isinstance(self.method, str):
            recipe["loss"] = identity(self.method)
        recipe["data"] = data
        recipe["settings"] = self.objective.recorded()
        if not self.questions:
            return recipe
        recipe |= asdict(self.plan)
        if self.check is not None:
            checked = [items[["prompt", "answer"]].to_numpy().tolist() for items in self.questions.values()]
            recipe["check"] = digest(checked)
        if follows is not None:
            recipe["follows"] = follows
        return recipe

    def _watch(self, start: Model, follows: int | None) -> Watch | None:
        if not self.questions:
            return None
        encoder = Encoder(start.tokenizer, start.config, use_chat(start.tokenizer, self.chat))
        forget = self.questions["forget"]
        retain = self.questions["retain"]
        if follows is not None:
            return Following(self.plan, start, encoder, forget, retain, step=follows)
        return Watch(self.plan, start, encoder, forget, retain, must_know="forget" in (self.check or {}))
