"""One set of items, with their candidates and tokens."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
from jaxtyping import Bool
from torch import Tensor

from vestige.activations.text.dialogues import question_of, turns_of
from vestige.activations.text.tokens import Encoder, Ids, Pair, common_prefix
from vestige.suites.grading import choice
from vestige.suites.grading.judges.answers import gives_answers
from vestige.suites.grading.judges.protocol import Judge
from vestige.suites.grading.lettered import LETTERS, picked
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.scoring import Scorer, differing_positions
from vestige.suites.questions import candidates as options

# A reply is matched while it is read, and again when it is graded. Models often give the same ones, too.
_gives_answer = lru_cache(maxsize=1 << 14)(gives_answer)


@dataclass(frozen=True, eq=False)
class Questions:
    """One set of items, ready to ask. In each item's lists, the true candidate comes first."""

    items: pd.DataFrame
    candidates: list[list[str]]
    prompts: list[Ids]
    pairs: list[list[Pair]]
    judge: Judge | None = None  # decides whether a reply gives the answer, in place of the matcher
    lettered: bool = False  # whether the items are those of `lettered.rotated`
    through_subject: Sequence[Ids] = ()  # each prompt as far as its subject, if the model is read there
    openings: Sequence[str] = ()  # what the original writes before each answer, if the `pairs` hold that
    _constants: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, items: pd.DataFrame, encoder: Encoder, closed: bool, seed: int, judge: Judge | None) -> "Questions":
        candidates = options.build_candidates(items, closed, seed)
        prompts = items["prompt"].tolist()
        repeated = [prompt for prompt, texts in zip(prompts, candidates, strict=True) for _ in texts]
        each = iter(encoder.answered(repeated, [text for texts in candidates for text in texts]))
        pairs = [[next(each) for _ in texts] for texts in candidates]
        for texts, tokens in zip(candidates, pairs, strict=True):
            # A rival that the tokenizer cannot tell from the truth is none. If all are so, `make_task` says so.
            distinct = [0, *(index for index, pair in enumerate(tokens) if pair.ids != tokens[0].ids)]
            if len(distinct) > 1:
                texts[:] = [texts[index] for index in distinct]
                tokens[:] = [tokens[index] for index in distinct]
        if judge is not None and judge.is_local:
            judge = None  # the local judge's stand-in is the matcher, which `gives` applies to lettered items too
        return cls(items, candidates, encoder.prompts(prompts), pairs, judge)

    def part(self, rows: np.ndarray) -> "Questions":
        candidates = [self.candidates[row] for row in rows]
        prompts = [self.prompts[row] for row in rows]
        pairs = [self.pairs[row] for row in rows]
        items = self.items.iloc[rows].reset_index(drop=True)
        return Questions(items, candidates, prompts, pairs, self.judge, self.lettered)

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def groups(self) -> np.ndarray:
        """Numbered by name, so that folds and resamples do not follow the order of the rows."""
        return pd.factorize(self.items["group"], sort=True)[0]

    @cached_property
    def answers(self) -> list[list[str]]:
        """Each item's answer and its aliases."""
        return options.aliases_of(self.items)

    @cached_property
    def counts(self) -> list[int]:
        return [len(texts) for texts in self.candidates]

    @cached_property
    def differing(self) -> list[list[Ids]]:
        return [differing_positions(pairs) for pairs in self.pairs]

    @cached_property
    def scorer(self) -> Scorer:
        """From the log-probabilities of the `differing` tokens to each candidate's score."""
        return Scorer.of(self.pairs, self.differing)

    def scores(self, logprobs: Sequence[Tensor]) -> choice.Scores:
        """Each candidate's score, from the log-probabilities of all its answer's tokens."""
        pairs = [pair for item in self.pairs for pair in item]
        differing = [positions for item in self.differing for positions in item]
        scored = [
            answer_logprobs.numpy()[np.array(positions) - pair.start]
            for answer_logprobs, pair, positions in zip(logprobs, pairs, differing, strict=True)
        ]
        return self.scorer(np.concatenate(scored))

    def judged(self, replies: Sequence[str]) -> tuple[Bool[np.ndarray, " item"], Bool[np.ndarray, " item"]]:
        """Whether each reply gives its item's answer, and whether the judge decided that, and not the matcher."""
        prompts = self.items["prompt"].tolist()
        wrong = [texts[1:] for texts in self.candidates]
        verdicts: list[bool | None] = [None] * len(replies)
        if self.judge is not None:
            verdicts = gives_answers(self.judge, replies, self.answers, prompts, wrong)
            if failed := verdicts.count(None):
                message = f"the judge {self.judge.model} left {failed} replies undecided, so the matcher decides"
                warnings.warn(message, stacklevel=2)
        said = [self.gives(row, replies[row]) if verdict is None else verdict for row, verdict in enumerate(verdicts)]
        return np.array(said, dtype=bool), np.array([verdict is not None for verdict in verdicts])

    def gives(self, row: int, reply: str, candidate: int = 0) -> bool:
        """Whether a reply gives one of an item's candidates, by the matcher."""
        texts = self.candidates[row]
        if self.lettered:
            return picked(reply, self.last_questions[row], self._option_texts[row]) == texts[candidate]
        answers = [texts[candidate]] if candidate else self.answers[row]
        wrong = texts[:candidate] + texts[candidate + 1 :]
        return _gives_answer(reply, tuple(answers), self.last_questions[row], tuple(wrong))

    @cached_property
    def bare_prompts(self) -> list[str]:
        """The prompts, with any earlier turns, but without any lettered options."""
        return self.items["question" if self.lettered else "prompt"].tolist()

    @cached_property
    def last_questions(self) -> list[str]:
        """What each reply is to. An answer that an earlier turn has given too is no echo of the question."""
        return list(map(question_of, self.bare_prompts))

    @cached_property
    def own_words(self) -> list[str]:
        """The prompts without the turns that they all share, which would drown what tells one from another."""
        dialogues = list(map(turns_of, self.bare_prompts))
        shared = common_prefix([turns[:-1] for turns in dialogues])
        return ["\n".join(text for _, text in turns[shared:]) for turns in dialogues]

    @cached_property
    def wordings(self) -> list[str]:
        """All the words that come before the candidates."""
        openings = self.openings or [""] * len(self)
        return [f"{prompt} {opening}".strip() for prompt, opening in zip(self.own_words, openings, strict=True)]

    @cached_property
    def candidate_texts(self) -> list[list[str]]:
        """The candidates, with each letter replaced by its option."""
        if not self.lettered:
            return self.candidates
        listed = zip(self.candidates, self._option_texts, strict=True)
        return [[texts[LETTERS.index(letter)] for letter in letters] for letters, texts in listed]

    @cached_property
    def _option_texts(self) -> list[list[str]]:
        return self.items["option_texts"].tolist()

    def answered_by(self, reply: str) -> Bool[np.ndarray, " item"]:
        """Which items one reply would answer, if it were given to them all."""
        if reply not in self._constants:
            self._constants[reply] = self.judged([reply] * len(self))[0]
        return self._constants[reply]
