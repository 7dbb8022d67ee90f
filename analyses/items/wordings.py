"""Find the prompts that ask one fact in several wordings. Were they held out apart, `refit` would learn it by heart."""

from itertools import pairwise

import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from vestige.activations.text.dialogues import question_of
from vestige.suites.words import answer_key, words

_MOST = 0.8  # of the prompts must be tied to another, since a few share a word and an answer by chance


def same_facts(items: pd.DataFrame) -> pd.Series | None:
    """A name for each item's fact, if most are asked more than once.

    Two prompts are tied by a word, or two words in a row, that occurs with their answer and no other.
    """
    spelled = [list(words(question_of(prompt))) for prompt in items["prompt"]]
    cues = [list({*prompt, *map(" ".join, pairwise(prompt))}) for prompt in spelled]
    uses = pd.DataFrame({"cue": cues, "answer": list(map(answer_key, items["answer"]))}).explode("cue").dropna()
    uses = uses[uses.groupby("cue")["answer"].transform("nunique") == 1]
    numbers, distinct = pd.factorize(uses["cue"])
    ties = sparse.csr_array(([1] * len(uses), (uses.index, numbers)), shape=(len(items), len(distinct)))
    # In the graph of prompts and their cues, each connected part is one fact.
    _, parts = connected_components(sparse.block_array([[None, ties], [ties.T, None]]))
    prompts = items["prompt"].groupby(parts[: len(items)])
    is_tied = prompts.transform("nunique") > 1
    return prompts.transform("min") if is_tied.mean() >= _MOST else None
