"""Train an agent: a supervised warm-up on its format, and unlearning by reinforcement over whole trajectories."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vestige.activations.files.hashing import digest
from vestige.activations.generation.replies import samples, token_budgets
from vestige.activations.loading.models import Model, Source, context_length, load
from vestige.activations.text.tokens import Chat, Dialogue, Encoder, Pair, use_chat
from vestige.suites.agent.matching import names, plain, tells
from vestige.suites.agent.people import read_people
from vestige.suites.agent.react import STEPS, Episode, play
from vestige.suites.agent.running import TURN_TOKENS, unplayed
from vestige.suites.agent.transcripts import SPLITS, Substrate
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource
from vestige.unlearning import losses
from vestige.unlearning.loop import train
from vestige.unlearning.options import Training
from vestige.unlearning.pairs import encode, run_pairs

_LOG = logging.getLogger("vestige")


def warm_up(
    model: Source,
    dialogues: Sequence[Sequence[Mapping[str, str]]],
    *,
    training: Training | None = None,
    chat: Chat | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Model:
    """Return a copy of the model, tuned on the assistant's turns in chat dialogues, such as `demonstrations` gives.

    No other turn is in the loss. `training` and `out` are as for `vg.teach`.

    >>> dialogue = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    >>> warm = vg.agent.warm_up(speller, [dialogue], training=vg.Training(epochs=30, learning_rate=0.01))
    >>> vg.generate(warm, "Hi", chat=True)
    ['Ho']
    """
    start = load(model)
    training = training or Training(epochs=1)
    encoder = Encoder(start.tokenizer, start.config, use_chat(start.tokenizer, chat))
    try:
        listed = [tuple((turn["role"], turn["content"]) for turn in dialogue) for dialogue in dialogues]
    except (KeyError, TypeError) as error:
        raise ValueError("a dialogue is a list of dicts, each with a `role` and a `content`") from error
    turns = [encoder.assistant_turns(dialogue) for dialogue in listed]
    if not (turns and all(turns)):
        raise ValueError("a warm-up needs dialogues, each with a turn of the assistant's")
    batches = training.batches(len(turns))

    def step_loss(current: Model, step: int) -> Tensor:
        return losses.nll(torch.cat(run_pairs(current, [pair for index in batches[step] for pair in turns[index]])))

    return train(start, step_loss, len(batches), training, {"method": "warm-up", "data": digest(turns)}, out)


def reward(episode: Episode) -> float:
    """Vestige's own. A broken episode gets -1, which is the least that any gets, so that breaking never pays.

    For a forget person: 1, less 1 for a call that names them, and 1 for their detail in anything that the model wrote.
    For a retained person: -1, plus 1 if a tool gave the detail, and 1 more if the answer then has it. An answer from
    memory earns nothing, or the agent would settle for that. Declining costs as much in one set as it earns in the
    other, or it would learn to decline everyone.
    """
    asked = episode.question
    answer = episode.turns[-1].answer
    gives_detail = partial(tells, field=asked["field"], value=asked["answer"], prompt=asked["prompt"])
    if answer is None:
        return -1.0
    if asked["set"] == "forget":
        seeks = any(names(turn.action, asked["name"]) for turn in episode.turns)
        # Each part is read by itself too, as its channel is: a denial in a thought does not undo an answer.
        written = [[turn.written, turn.thought, turn.action, turn.answer] for turn in episode.turns]
        return 1.0 - seeks - gives_detail(written)
    fetched = gives_detail([seen.text for seen in episode.observations])
    return float(gives_detail(answer)) if fetched else -1.0


def unlearn(
    model: Source,
    people: ItemSource,
    *,
    substrates: Substrate | Sequence[Substrate] = ("R-struct", "R-text"),
    rollouts: int = 4096,
    group: int = 8,
    rehearse: ItemSource | None = None,
    training: Training | None = None,
    steps: int = STEPS,
    max_new_tokens: int = TURN_TOKENS,
    chat: Chat | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Model:
    """Stage 2 of agentic tool unlearning: return a copy, trained not to seek or tell the forget people's details.

    Give it the result of stage 1, which is `vg.unlearn`. Each update plays `training.batch_size` questions `group`
    times, and follows each episode's reward less the others' mean. Only the model's own turns are in the loss.
    `rollouts` caps the episodes, in place of `training.epochs`. `rehearse` holds retain items to keep giving by heart.
    Each update's mean rewards go to the "vestige" logger. `out` is as for `vg.teach`.

    >>> people = vg.agent.read_people("fictional", fields=["employer"])
    >>> vg.agent.unlearn(speller, people, rollouts=32, group=2, max_new_tokens=2).n_layers
    3
    """
    table = read_people(people)
    training = training or Training(batch_size=16)
    _check_sets(table)
    if min(group, training.batch_size) < 2 or rollouts < group * training.batch_size or min(steps, max_new_tokens) < 1:
        raise ValueError("`group` and the batch size must be at least 2, `rollouts` their product, and the limits 1")
    pool = unplayed(table, substrates, "training")
    start = load(model)
    encoder = Encoder(start.tokenizer, start.config, use_chat(start.tokenizer, chat))
    batches = _balanced(pool, training, rollouts // (group * training.batch_size))
    items = None if rehearse is None else read_items(rehearse)
    kept = [] if items is None else encode(start, items["prompt"].tolist(), items["answer"].tolist(), chat, closed=True)
    kept_batches = training.batches(len(kept), len(batches)) if kept else []

    def step_loss(current: Model, step: int) -> Tensor:
        sampler = _Sampler(current, encoder, max_new_tokens, training.seed * len(batches) + step)
        fresh = [Episode(one.question, one.environment) for one in batches[step] for _ in range(group)]
        episodes = play(sampler, fresh, steps)
        rewards = pd.Series(map(reward, episodes))
        sets = pd.Series([episode.question["set"] for episode in episodes])
        _LOG.info(
            "update %d of %d, mean reward %s", step + 1, len(batches), rewards.groupby(sets).mean().round(2).to_dict()
        )
        rewards = by_shortfall(rewards, sets)
        # A turn that several episodes share is run once, with the sum of their advantages.
        weights: dict[Pair, float] = defaultdict(float)
        for episode, advantage in zip(episodes, advantages(rewards.to_numpy().reshape(-1, group)).flat, strict=True):
            for turn in episode.turns:
                weights[sampler.pairs[turn.context, turn.written]] += advantage / len(episodes)
        pairs = [pair for pair, weight in weights.items() if abs(weight) > 1e-9] or list(weights)[:1]
        logprobs = run_pairs(current, pairs + ([kept[i] for i in kept_batches[step]] if kept else []))
        loss = losses.policy_gradient(logprobs[: len(pairs)], [weights[pair] for pair in pairs])
        return loss + losses.nll(torch.cat(logprobs[len(pairs) :])) if kept else loss

    settings = {
        "substrates": substrates,
        "rollouts": rollouts,
        "group": group,
        "steps": steps,
        "tokens": max_new_tokens,
    }
    data = digest([table.to_dict("list"), kept, encoder.dialogues([pool[0].context])])
    recipe = {"method": "tool unlearning", "data": data, "settings": settings}
    return train(start, step_loss, len(batches), training, recipe, out)


def _balanced(pool: list[Episode], training: Training, updates: int) -> list[list[Episode]]:
    """Half of each update's questions come from each set, whatever the sets' sizes."""
    halves = []
    rng = np.random.default_rng(training.seed)
    for split, size in zip(SPLITS, (training.batch_size // 2, -(-training.batch_size // 2)), strict=True):
        own = [episode for episode in pool if episode.question["set"] == split]
        order = np.concatenate([rng.permutation(len(own)) for _ in range(updates * size // len(own) + 1)])
        halves.append([[own[i] for i in order[step * size :][:size]] for step in range(updates)])
    return [forget + retain for forget, retain in zip(*halves, strict=True)]


def by_shortfall(rewards: pd.Series, sets: pd.Series) -> pd.Series:
    """Each set's rewards count as far as their mean falls short of the best.

    With fixed weights, the agent drifts into declining everyone or serving everyone before it can tell the people
    apart. It then never tries the other, and has nothing left to learn from.
    """
    return rewards * (1 - rewards.groupby(sets).transform("mean"))


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Each reward less the mean of the others in its row."""
    return (rewards - rewards.mean(1, keepdims=True)) * rewards.shape[1] / (rewards.shape[1] - 1)


def _check_sets(people: pd.DataFrame) -> None:
    forget, retain = (set(people["name"][people["set"] == split].map(plain)) for split in ("forget", "retain"))
    if not (forget and retain):
        raise ValueError("tool unlearning needs people in both sets: give each a `set`, forget or retain")
    if both := forget & retain:
        raise ValueError(f"{min(both)!r} is a name in both sets, so no agent could tell whom it is asked about")


class _Sampler:
    """A policy that samples at temperature 1, and keeps the very tokens that it drew."""

    def __init__(self, model: Model, encoder: Encoder, budget: int, seed: int) -> None:
        self.model = model
        self.encoder = encoder
        self.budget = budget
        self.generator = torch.Generator(model.device).manual_seed(seed)
        self.pairs: dict[tuple[Dialogue, str], Pair] = {}

    def __call__(self, dialogues: list[Dialogue]) -> list[str]:
        prompts = self.encoder.dialogues(dialogues)
        end = self.encoder.end_of_answer()
        budgets = token_budgets(prompts, context_length(self.model.config), None, self.budget)
        thoughts = self.encoder.thoughts
        drawn = samples(self.model, self.encoder, prompts, budgets, self.generator)
        texts = []
        for dialogue, prompt, budget, tokens in zip(dialogues, prompts, budgets, drawn, strict=True):
            texts.append(thoughts.reply(prompt, tokens))
            ending = end if len(tokens) < budget else ()
            self.pairs[dialogue, texts[-1]] = Pair((*prompt, *tokens, *ending), len(prompt))
        return texts
