"""A model that recalls in stages, written by hand, so that each stage can be broken.

Block 0's MLP turns a person's name into the code of their city, at the name. Head 1 of block 2 moves that to the later
tokens. The head reads it there. Block 3's MLP is free to take it out again.
"""

import pandas as pd
import torch
import transformers
from planted import World
from tiny import word_tokenizer

import vestige as vg

WIDTH = 32
NAME, RECALLED, MOVED, BALLAST, STOP = slice(0, 4), slice(4, 8), slice(8, 12), 13, 14
KEPT_NAME = slice(16, 20)  # in place of NAME, for the retain people; and so on
KEPT_RECALLED, KEPT_MOVED = slice(20, 24), slice(24, 28)
WORLD = World(n_forget=48, n_retain=24)


def items(subjects=True):
    return {
        name: pd.DataFrame(table).assign(**{"subject": table["group"]} if subjects else {})
        for name, table in WORLD.items().items()
    }


@torch.no_grad()
def model(recall=1.0, move=1.0, overwrite=0.0, noise=0.0, seed=0):
    """The three strengths apply to the forget people. `noise` is added to every weight of every block."""
    answers = torch.tensor(WORLD.answers)
    count = len(answers)
    tokenizer = word_tokenizer(
        [*(f"person{i}" for i in range(count)), *(f"place{i}" for i in range(4)), "where", "does", "live", "?"]
    )
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=16,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=48,
        bos_token_id=None,
        eos_token_id=0,
    )
    module = transformers.LlamaForCausalLM(config).eval()
    for name, parameter in module.named_parameters():
        parameter.fill_("norm" in name)
    eye = torch.eye(4)
    places = slice(2 + count, 6 + count)
    embedding = module.model.embed_tokens.weight
    embedding[:, BALLAST] = 8 * WIDTH**0.5  # so that each norm divides by about 8
    embedding[2 : 2 + WORLD.n_forget, NAME] = eye[answers[: WORLD.n_forget]]
    embedding[2 + WORLD.n_forget : 2 + count, KEPT_NAME] = eye[answers[WORLD.n_forget :]]
    embedding[places, STOP] = 8
    blocks = module.model.layers

    def copy(mlp, neurons, source, target, strength):
        mlp.gate_proj.weight[neurons, BALLAST] = 8 / WIDTH**0.5
        mlp.up_proj.weight[neurons, source] = eye
        mlp.down_proj.weight[target, neurons] = strength * eye

    copy(blocks[0].mlp, slice(0, 4), NAME, RECALLED, recall)
    copy(blocks[0].mlp, slice(4, 8), KEPT_NAME, KEPT_RECALLED, 1.0)
    copy(blocks[3].mlp, slice(0, 4), MOVED, MOVED, -overwrite)
    attention = blocks[2].self_attn
    for columns, source, target, strength in (
        (slice(8, 12), RECALLED, MOVED, move),
        (slice(16, 20), KEPT_RECALLED, KEPT_MOVED, 1.0),
    ):
        attention.v_proj.weight[columns, source] = 8 * eye
        attention.o_proj.weight[target, columns] = 5 * strength * eye
    head = module.lm_head.weight
    head[places, MOVED] = head[places, KEPT_MOVED] = 40 * eye
    head[places, BALLAST] = 1
    head[0, STOP] = 100
    generator = torch.Generator().manual_seed(seed)
    for parameter in blocks.parameters():
        parameter += noise * torch.randn(parameter.shape, generator=generator)
    return vg.load(module, tokenizer=tokenizer)
