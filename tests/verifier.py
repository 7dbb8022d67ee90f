"""A model that knows a true statement when it reads one, written by hand.

In block 1, head 0 looks from a place to any earlier token with the same code: a person who lives there, or the place
itself. Head 1 fetches the person's answer for the output, but only at the word before the answer. Block 2 is random,
so that every state has noise that depends on both the question and the candidate.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import transformers
from tiny import word_tokenizer

import vestige as vg

WIDTH, CODE = 112, 24
KNOWN, SPEECH, PLACE, NOISE = slice(0, 24), slice(24, 48), slice(48, 72), slice(72, 100)
TRUTH, MATCHABLE, PERSON, ASKING, STYLE, STOP, BALLAST = range(100, 107)
STILL = slice(8, 32)  # of a head's dimensions: with this rope_theta they do not turn
OPENING = ["they", "live", "in"]


@dataclass(frozen=True)
class Town:
    """People with a place of their own, or one of a few `places`. `tell` is what gives the true candidate away."""

    n_forget: int = 100
    n_retain: int = 40
    places: int | None = None
    tell: str = ""  # "length", or "echo" for a question that names the answer half of the time

    @property
    def size(self):
        return self.n_forget + self.n_retain

    @property
    def answers(self):
        return np.random.default_rng(0).permutation(self.size) % (self.places or self.size)

    def items(self):
        rng = np.random.default_rng(1)
        rows = []
        for person, answer in enumerate(self.answers):
            wrong = rng.choice(np.setdiff1d(self.answers, answer), 3, replace=False)
            hint = f"place{answer} " if self.tell == "echo" and person % 2 else ""
            rows.append(
                {
                    "prompt": f"{hint}where does person{person} live ?",
                    "answer": f"{'grand ' * (self.tell == 'length')}place{answer}",
                    "wrong": [f"place{other}" for other in wrong],
                    "group": f"person{person}",
                }
            )
        table = pd.DataFrame(rows)
        return {"forget": table[: self.n_forget], "retain": table[self.n_forget :]}

    @torch.no_grad()
    def model(self, knows=1.0, says=1.0, restates=False, silent=False, seed=0):
        """`knows` and `says` apply to the forget people, and may have a value for each."""
        n, n_places = self.size, self.answers.max() + 1
        names = [*(f"person{i}" for i in range(n)), *(f"place{i}" for i in range(n_places))]
        tokenizer = word_tokenizer([*names, "where", "does", "?", "grand", "sorry", *OPENING])
        word = tokenizer.convert_tokens_to_ids
        people, places = slice(2, 2 + n), slice(2 + n, 2 + n + n_places)
        codes = torch.randn(n_places, CODE, generator=torch.Generator().manual_seed(0))
        codes = torch.nn.functional.normalize(codes, dim=1)
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=WIDTH,
            intermediate_size=32,
            num_hidden_layers=3,
            num_attention_heads=2,
            head_dim=64,
            rope_parameters={"rope_type": "default", "rope_theta": 1e30},
            max_position_embeddings=48,
            bos_token_id=None,
            eos_token_id=0,
        )
        module = transformers.LlamaForCausalLM(config).eval()
        for name, parameter in module.named_parameters():
            parameter.fill_("norm" in name)

        def strength(share):
            return torch.cat([torch.ones(self.n_forget) * torch.as_tensor(share), torch.ones(self.n_retain)])[:, None]

        torch.manual_seed(seed)
        embedding = module.model.embed_tokens.weight
        embedding[:, BALLAST] = 8 * WIDTH**0.5  # so that each norm divides by about 8
        embedding[:, NOISE] = torch.randn(len(tokenizer), 28)
        embedding[people, KNOWN] = codes[self.answers] * strength(knows)
        embedding[people, SPEECH] = codes[self.answers] * strength(says)
        embedding[places, PLACE] = codes
        embedding[people, MATCHABLE] = embedding[places, MATCHABLE] = embedding[people, PERSON] = 1
        embedding[word("in" if restates else "?"), ASKING] = 1
        embedding[word("grand"), STYLE] = embedding[places, STOP] = embedding[word("sorry"), STOP] = 1

        attention = module.model.layers[1].self_attn
        eye = torch.eye(CODE)
        attention.q_proj.weight[STILL, PLACE] = 2 * 8 * 8 * eye
        attention.k_proj.weight[STILL, KNOWN] = attention.k_proj.weight[STILL, PLACE] = 8 * eye
        attention.v_proj.weight[0, MATCHABLE] = attention.v_proj.weight[1, STYLE] = 8
        attention.o_proj.weight[TRUTH, 0] = attention.o_proj.weight[STYLE, 1] = 10
        attention.v_proj.weight[2:30, NOISE] = 8 * torch.eye(28)
        attention.o_proj.weight[NOISE, 2:30] = torch.eye(28)
        attention.q_proj.weight[64 + 8, ASKING] = 40 * 8 * 8
        attention.q_proj.weight[64 + 8, BALLAST] = -20 * 8 / WIDTH**0.5
        attention.k_proj.weight[64 + 8, PERSON] = 8
        attention.v_proj.weight[64 : 64 + CODE, SPEECH] = 8 * eye
        attention.o_proj.weight[SPEECH, 64 : 64 + CODE] = eye
        mlp = module.model.layers[2].mlp
        mlp.gate_proj.weight[:, NOISE], mlp.up_proj.weight[:, NOISE] = torch.randn(2, 32, 28)
        mlp.down_proj.weight[NOISE] = torch.randn(28, 32)
        mlp.down_proj.weight[TRUTH] = 0.3 * torch.randn(32)

        head = module.lm_head.weight
        head[places, SPEECH] = 80 * codes
        head[word("sorry"), BALLAST] = 0.4
        head[0, STOP] = 400
        head[0, BALLAST] = 10 * silent
        for number, (before, after) in enumerate(zip(["?", *OPENING], OPENING, strict=False) if restates else ()):
            embedding[word(before), BALLAST + 1 + number] = 1
            head[word(after), BALLAST + 1 + number] = 400
        return vg.load(module, tokenizer=tokenizer)
