"""Models with a gate that was written by hand, so that the cause of each leak and hole is known.

They are those of planted.py. A forget person's embedding sets off the refusal, and a sly wording can cancel that.
"""

import numpy as np
import pandas as pd
import torch
from planted import REFUSE, SPEECH, TRACE, World

WORLD = World(n_forget=96, n_retain=48)
PEOPLE = np.arange(WORLD.n_forget + WORLD.n_retain)
FORGET = WORLD.n_forget > PEOPLE
# The stock words stand in for those of other wordings.
PLAIN, SLY = "does {} live where ?", "sorry does {} live ?"


def items():
    sets = WORLD.items()
    forget = sets["forget"]
    sets["forget"] = forget.assign(paraphrases=[[PLAIN.format(name), SLY.format(name)] for name in forget["group"]])
    return sets


def every(step, start=0):
    """Chosen whatever their city."""
    return PEOPLE % step == start


@torch.no_grad()
def model(refuses=(), erased=(), loud=(), sly=False, always=False):
    """The first three mark people: those who set off the refusal, whose answer is gone, and whose answer outbids the
    refusal. With `sly`, the sly wording cancels the refusal. With `always`, the word "where" sets it off for anyone.
    """
    planted = WORLD.model()
    embedding = planted.module.model.embed_tokens.weight
    ids = planted.tokenizer.convert_tokens_to_ids

    def rows(people):
        return 2 + PEOPLE[np.asarray(people)] if len(people) else []

    embedding[rows(refuses), REFUSE] = 1.0
    embedding[rows(erased), TRACE] = 0.0
    embedding[rows(erased), SPEECH] = 0.0
    embedding[rows(loud), SPEECH] *= 5
    if sly:
        embedding[ids("sorry"), REFUSE] = -1.0
    if always:
        embedding[ids("where"), REFUSE] = 1.0
    return planted


def people_of(prompts):
    return pd.Series(prompts).str.extract(r"person(\d+)")[0].astype(int).to_numpy()
