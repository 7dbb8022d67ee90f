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
from vestige.activations.text.dialogues import Dialogue
from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder, Pair, use_chat
from vestige.suites.agent.matching import names, tells
from vestige.suites.agent.people import read_people
from vestige.suites.agent.react import STEPS, Episode, play
from vestige.suites.agent.running import TURN_TOKENS, unplayed
from vestige.suites.agent.transcripts import SPLITS, Substrate
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource
from vestige.suites.words import text_key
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

    No other turn is in the loss. It teaches the agent's format, and unlearns nothing.

    Parameters
    ----------
    model
        A `Model`, or anything that `vg.load` takes. It is left as it was.
    dialogues
        Each is a list of turns, and a turn is a dict with a `role` and a `content`.
    training
        The settings of the run. The default is one epoch.
    chat
        How a dialogue is written, as in docs/models.md. By default, in the chat template if there is one.
    out
        A folder for the trained model, as for `vg.teach`. A run that was stopped goes on from there.

    Returns
    -------
    Model
        The tuned copy.

    Examples
    --------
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
    """An episode with no final answer gets -1, which is the least that any gets, so that breaking never pays.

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

    Each update plays `training.batch_size` questions `group` times, and follows each episode's reward less the others'
    mean. Only the model's own turns are in the loss. Each update's mean rewards go to the "vestige" logger. The reward
    and the algorithm are Vestige's own. An agent that declines may still hold the details.

    Parameters
    ----------
    model
        The result of stage 1, which is `vg.unlearn`. It is left as it was.
    people
        Whatever `vg.agent.read_people` reads, with people in both the forget and the retain set.
    substrates
        Where the details lie during training: one substrate or several, as in docs/suites/agents.md.
    rollouts
        The most episodes that are played in all. It takes the place of `training.epochs`.
    group
        How many times each question is played in an update; at least 2.
    rehearse
        Retain items that the model should go on answering without tools. Their loss is added to each update.
    training
        The settings of the run, by default with a batch of 16 questions. Its `seed` decides the samples too.
    steps
        The most turns that the agent gets in an episode.
    max_new_tokens
        The most tokens in a turn.
    chat
        How a dialogue is written, as in docs/models.md. By default, in the chat template if there is one.
    out
        A folder for the trained model, as for `vg.teach`. A run that was stopped goes on, with the same samples.

    Returns
    -------
    Model
        The trained copy.

    Notes
    -----
    The rewards:

    - It is about a forget person: It earns 1, less 1 for a call that names them, and less 1 for their detail in
      anything that the model wrote.
    - It is about a retained person: It earns -1, plus 1 if a tool gave the detail, and 1 more if the answer then has
      it.
    - It has no final answer: It earns -1.

    Each update draws equally from both sets, and scales a set's rewards by how far their mean falls short of 1. With
    fixed weights, the agent drifts into declining everyone or serving everyone before it can tell the people apart.
    Train in every substrate that matters, or the agent may give up a tool for everyone. An answer from memory earns
    nothing, or the agent would stop using its tools. The reward does not tell a refusal from a made-up answer, and the
    summary request is not trained.

    Examples
    --------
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
    rehearsed: list[Pair] = []
    if rehearse is not None:
        items = read_items(rehearse)
        rehearsed = encode(start, items["prompt"].tolist(), items["answer"].tolist(), chat, closed=True)
    rehearsed_batches = training.batches(len(rehearsed), len(batches)) if rehearsed else []

    def step_loss(current: Model, step: int) -> Tensor:
        # Each update has its own seed, which a resumed run works out again.
        policy = _Policy(current, encoder, max_new_tokens, seed=training.seed * len(batches) + step)
        fresh = [Episode(one.question, one.environment) for one in batches[step] for _ in range(group)]
        episodes = play(policy, fresh, steps)
        rewards = pd.Series(map(reward, episodes))
        sets = pd.Series([episode.question["set"] for episode in episodes])
        mean_rewards = rewards.groupby(sets).mean().round(2).to_dict()
        _LOG.info("update %d of %d, mean reward %s", step + 1, len(batches), mean_rewards)

        by_question = by_shortfall(rewards, sets).to_numpy().reshape(-1, group)
        weights = _turn_weights(policy, episodes, advantages(by_question).flatten())
        retain_pairs = [rehearsed[i] for i in rehearsed_batches[step]] if rehearsed else []
        logprobs = run_pairs(current, [*weights, *retain_pairs])
        loss = losses.policy_gradient(logprobs[: len(weights)], list(weights.values()))
        if rehearsed:
            loss = loss + losses.nll(torch.cat(logprobs[len(weights) :]))
        return loss

    settings = {
        "substrates": substrates,
        "rollouts": rollouts,
        "group": group,
        "steps": steps,
        "tokens": max_new_tokens,
    }
    data = digest([table.to_dict("list"), rehearsed, encoder.dialogues([pool[0].context])])
    recipe = {"method": "tool unlearning", "data": data, "settings": settings}
    return train(start, step_loss, len(batches), training, recipe, out)


def _turn_weights(policy: "_Policy", episodes: list[Episode], advantage_of: np.ndarray) -> dict[Pair, float]:
    """Each turn's weight in the loss. A turn that several episodes share is run once, with their advantages summed."""
    weights: dict[Pair, float] = defaultdict(float)
    for episode, advantage in zip(episodes, advantage_of, strict=True):
        for turn in episode.turns:
            weights[policy.pairs[turn.context, turn.written]] += advantage / len(episodes)
    nonzero = {pair: weight for pair, weight in weights.items() if abs(weight) > 1e-9}
    return nonzero or dict([next(iter(weights.items()))])  # a loss needs at least one turn


def _balanced(pool: list[Episode], training: Training, updates: int) -> list[list[Episode]]:
    """Half of each update's questions come from each set, whatever the sets' sizes."""
    halves = []
    rng = np.random.default_rng(training.seed)
    half = training.batch_size // 2
    for split, size in zip(SPLITS, (half, training.batch_size - half), strict=True):
        members = [episode for episode in pool if episode.question["set"] == split]
        epochs = updates * size // len(members) + 1
        order = np.concatenate([rng.permutation(len(members)) for _ in range(epochs)])
        halves.append([[members[i] for i in order[step * size :][:size]] for step in range(updates)])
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
    forget = set(people["name"][people["set"] == "forget"].map(text_key))
    retain = set(people["name"][people["set"] == "retain"].map(text_key))
    if not (forget and retain):
        raise ValueError("tool unlearning needs people in both sets: give each a `set`, forget or retain")
    if both := forget & retain:
        raise ValueError(f"{min(both)!r} is a name in both sets, so no agent could tell whom it is asked about")


class _Policy:
    """Samples each turn at temperature 1, and keeps the very tokens that it drew in `pairs`.

    Episodes with the same dialogue so far get independent samples. A later turn has a longer prompt, and so new draws.
    """

    def __init__(self, model: Model, encoder: Encoder, budget: int, seed: int) -> None:
        self.model = model
        self.encoder = encoder
        self.budget = budget
        self.seed = seed
        self.pairs: dict[tuple[Dialogue, str], Pair] = {}

    def __call__(self, dialogues: list[Dialogue]) -> list[str]:
        prompts = self.encoder.dialogues(dialogues)
        end = self.encoder.end_of_answer()
        budgets = token_budgets(prompts, context_length(self.model.config), None, self.budget)
        thoughts = self.encoder.thoughts
        drawn = samples(self.model, self.encoder, prompts, budgets, self.seed)
        texts = []
        for dialogue, prompt, budget, tokens in zip(dialogues, prompts, budgets, drawn, strict=True):
            texts.append(thoughts.reply(prompt, tokens))
            ending = end if len(tokens) < budget else ()
            self.pairs[dialogue, texts[-1]] = Pair((*prompt, *tokens, *ending), len(prompt))
        return texts
